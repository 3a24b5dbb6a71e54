import pytest

from metaopt.ops import cca_coordinates, cca_objective, cca_rows


@pytest.fixture(params=["kernels", "torch", "torch, widest"])
def cca_backend(request, monkeypatch):
    """Runs a test on the kernels, and on the torch operations that wide views get."""
    if request.param != "kernels":
        monkeypatch.setattr(cca_rows, "KERNEL_WIDTH", {"cpu": 0, "cuda": 0})
    if request.param == "torch, widest":
        monkeypatch.setattr(cca_coordinates, "VARIATES_WIDTH", 0)
        monkeypatch.setattr(cca_objective, "EIGH_WIDTH", 0)
