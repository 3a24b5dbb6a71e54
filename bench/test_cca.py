"""The CCA layer's forward and backward pass, against the published scheme and against torch.

Run as `OMP_NUM_THREADS=1 pytest bench/test_cca.py`. Each entry's `extra_info` holds its errors
against a float64 solve.
"""

import numpy as np
import pytest
import torch

from bench import cca_lean, cca_published
from metaopt.nn import CCAProx
from metaopt.ops import cca_rows
from metaopt.ops.cca_curvature import Curvature

LAM = 10.0
SHAPES = [(100, 20, 20), (1000, 64, 16), (32_000, 20, 20)]  # rows, columns of a view, rank
CASES = [
    *((kind, *shape) for kind in ("standard", "fresh") for shape in SHAPES),
    ("raw", *SHAPES[0]),
    ("narrow", *SHAPES[0]),
    ("standard", 37, 7, 5),
    ("standard", 3000, 100, 50),
]


def layer_step(x, y, upstream, rank):
    # The inputs are scaled already, and the published layer has no scale to differentiate.
    layer = CCAProx(x.shape[1], y.shape[1], rank, LAM, normalize=False)
    inputs = [view.detach().requires_grad_() for view in (x, y)]

    def step():
        outputs = layer(*inputs)
        return outputs, torch.autograd.grad(outputs, inputs, upstream)

    return step


def as_arrays(result):
    return [cca_published.flatten(*(t.detach().numpy() for t in pair)) for pair in result]


def use_torch(monkeypatch, compiled):
    monkeypatch.setattr(cca_rows, "KERNEL_WIDTH", {"cpu": 0})
    torch.compiler.reset()
    for name in ("hessian", "precondition") if compiled else ():
        monkeypatch.setattr(Curvature, name, torch.compile(getattr(Curvature, name)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "method", ["metaopt", "published", "torch", "torch compiled", "torch lean"]
)
@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_layer(benchmark, monkeypatch, case, method):
    kind, rows, width, rank = case
    if method == "torch compiled" and rows != 100:
        pytest.skip("compiling only saves dispatch time, which larger products hide")
    if method == "torch lean" and (kind != "standard" or rank < width):
        pytest.skip("it needs full rank and a well-conditioned batch")
    x, y = cca_published.make_views(kind, rows, width)
    upstream = [torch.randn_like(view) for view in (x, y)]
    exact = as_arrays(layer_step(x.double(), y.double(), [g.double() for g in upstream], rank)())

    benchmark.group = f"CCA layer, {kind}, n={rows}, d={width}, k={rank}"
    if method == "published":
        arrays = [tensor.double().numpy() for tensor in (x, y, *upstream)]
        result = benchmark(cca_published.forward_and_backward, *arrays, rank, LAM)
    elif method == "torch lean":
        result = as_arrays(benchmark(cca_lean.forward_and_backward, x, y, *upstream, LAM))
    else:
        if method != "metaopt":
            use_torch(monkeypatch, compiled=method == "torch compiled")
        step = layer_step(x, y, upstream, rank)
        step()
        result = as_arrays(benchmark(step))

    for name, value, reference in zip(("output", "gradient"), result, exact, strict=True):
        error = float(np.linalg.norm(value - reference) / np.linalg.norm(reference))
        benchmark.extra_info[f"{name} error"] = error
        assert method == "published" or error < 1e-3


@pytest.mark.parametrize("kind", ["standard", "fresh"])
@pytest.mark.parametrize(("rows", "rank"), [(256, 512), (2048, 32), (2048, 512)])
def test_wide_views(benchmark, kind, rows, rank):
    x, y = cca_published.make_views(kind, rows, 512)
    benchmark.group = "CCA layer, 512 + 512 columns"
    benchmark.pedantic(layer_step(x, y, [torch.randn_like(x), torch.randn_like(y)], rank))
