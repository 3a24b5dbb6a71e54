import pytest

from metaopt.ops import cca_rows


@pytest.fixture(params=["kernels", "torch"])
def cca_backend(request, monkeypatch):
    """Runs a test on the kernels, and on the torch operations that wide views get."""
    if request.param == "torch":
        monkeypatch.setattr(cca_rows, "KERNEL_WIDTH", {"cpu": 0, "cuda": 0})
