import pytest

from metaopt.ops import cca_coordinates, cca_rows


@pytest.fixture(params=["kernels", "torch", "torch in variates"])
def cca_backend(request, monkeypatch):
    """Runs a test on the kernels, and on the torch operations that wide views get."""
    if request.param != "kernels":
        monkeypatch.setattr(cca_rows, "KERNEL_WIDTH", {"cpu": 0, "cuda": 0})
    if request.param == "torch in variates":
        monkeypatch.setattr(cca_coordinates, "VARIATES_WIDTH", 0)
