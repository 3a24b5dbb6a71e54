"""`engine="auto"` against the engines that could be fastest, on both sides of each threshold."""

from functools import lru_cache

import pytest
import torch
import torch.nn.functional as F

import metaopt
from bench import networks
from bench.gpu.contest import DEVICE, MARKS, Target, attempted, record, share_machine, warmed
from metaopt.models import conv4, mlp

pytestmark = MARKS

ROWS, IMAGES = ("fused", "low-rank", "batched"), ("batched", "convolutional")
# The model, the shape of the tasks' inputs, and the engines to try.
MODELS = {
    "MLP 64": (lambda: mlp([32, 64, 64, 5]), (32, 10, 32), ROWS),
    "MLP 128": (lambda: mlp([64, 128, 128, 5]), (32, 10, 64), ROWS),
    "MLP 256": (lambda: mlp([128, 256, 256, 5]), (32, 10, 128), ROWS),
    "MLP 512": (lambda: mlp([768, 512, 512, 5]), (16, 5, 768), ROWS[1:]),
    "MLP 1024": (lambda: mlp([1024, 1024, 1024, 5]), (32, 10, 1024), ROWS[1:]),
    "MLP 40, 200 rows": (lambda: mlp([8, 40, 40, 5]), (32, 200, 8), ROWS[::2]),
    "MLP 40, 4096 tasks": (lambda: mlp([8, 40, 40, 5]), (4096, 10, 8), ROWS[::2]),
    "Conv4, 8 tasks": (lambda: conv4(1, 64, 5, 28), (8, 25, 1, 28, 28), IMAGES),
    "Conv4, 1 shot": (lambda: conv4(1, 64, 5, 28), (32, 5, 1, 28, 28), IMAGES),
    "Conv4, 2 tasks": (lambda: conv4(3, 32, 5, 84), (2, 25, 3, 84, 84), IMAGES),
    "ResNet-12": (lambda: networks.resnet12(5), (4, 5, 3, 32, 32), IMAGES),
}
METHODS = "Reptile", "MAML", "MUSML"
GROUP = "Engines: {}, {}"
TARGETS = {
    GROUP.format(method, model): Target(0.9, engines)
    for method in METHODS
    for model, (*_, engines) in MODELS.items()
}


@lru_cache(maxsize=1)
def subjects(model_name, method):
    share_machine()
    build, shape, engines = MODELS[model_name]
    x, y = torch.randn(shape, device=DEVICE), torch.randint(5, shape[:2], device=DEVICE)
    model = build().to(DEVICE)

    def prepare(engine):
        learner = getattr(metaopt, method)(model, F.cross_entropy, engine=engine)
        step = learner.closure(metaopt.Tasks(x, y, x, y))
        return step, warmed(step), learner.explain(metaopt.Tasks(x, y, x, y)).split()[1]

    return {engine: attempted(prepare, engine) for engine in ("auto", *engines)}


@pytest.mark.parametrize(
    ("model", "method", "engine"),
    [
        (model, method, engine)
        for model, (*_, engines) in MODELS.items()
        for method in METHODS
        for engine in ("auto", *engines)
    ],
)
def test_engine(benchmark, model, method, engine):
    step, first, chosen = subjects(model, method)[engine]()
    name = f"metaopt, auto ({chosen})" if engine == "auto" else engine
    record(benchmark, GROUP.format(method, model), name, step, first=first)
