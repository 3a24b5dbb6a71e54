"""MAML's gradient on the kinds of model that resist second derivatives."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import metaopt
from tests import oracles
from tests.helpers import (
    GENERAL_ENGINES,
    assert_equal,
    assert_gradient_is_the_slope,
    gradients_of,
    random_tasks,
    small_mlp,
)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.body, self.head = kind(3, 3, batch_first=True), nn.Linear(3, 2)

    def forward(self, x):
        return self.head(self.body(x)[0][:, -1])


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2), nn.ReLU())
        self.head, self.unused = nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, x):
        return self.head((x + self.block(x)).mean((2, 3)))


class LowRank(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(3, 2).requires_grad_(False)
        self.down, self.up = nn.Linear(3, 1, bias=False), nn.Linear(1, 2, bias=False)

    def forward(self, x):
        return (self.frozen(x) + self.up(self.down(x))).tanh()


def transformer():
    layer = nn.TransformerEncoderLayer(4, 2, 4, dropout=0, batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(layer, 2), nn.Flatten(), nn.Linear(12, 2))


def resnet():
    stem = nn.Conv2d(2, 2, 3, stride=2, bias=False), nn.BatchNorm2d(2), nn.ReLU(inplace=True)
    return nn.Sequential(*stem, Residual())


MODELS = {
    "conv4": (lambda: metaopt.models.conv4(1, 3, 2, image_size=16), (1, 16, 16)),
    "residual": (resnet, (2, 7, 7)),
    "lstm": (lambda: Recurrent(nn.LSTM), (2, 3)),
    "gru": (lambda: Recurrent(nn.GRU), (2, 3)),
    "transformer": (transformer, (3, 4)),
    "low rank": (LowRank, (3,)),
}


@pytest.mark.parametrize(
    ("name", "engine"),
    [(name, engine) for name in MODELS for engine in ("auto", "loop")]
    + [(name, "batched") for name in ("conv4", "residual")],
)
@pytest.mark.parametrize("training", [True, False])
def test_the_gradient_is_that_of_the_unrolled_loop(name, engine, training, device):
    build, shape = MODELS[name]
    model = build().to(device, torch.float64).train(training)
    x, y = torch.randn(2, 4, 5, *shape, dtype=torch.float64), torch.randint(2, (2, 4, 5))
    tasks = metaopt.Tasks(x[0], y[0], x[1], y[1]).to(device)
    sets = zip(tasks.support_x, tasks.support_y, tasks.query_x, tasks.query_y, strict=True)
    twin, start = copy.deepcopy(model), oracles.weights_of(model)
    with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
        expected = oracles.mean_of(
            oracles.maml(twin, F.cross_entropy, start, [s[:2]] * 2, s[2:], 0.05) for s in sets
        )
    loss = metaopt.MAML(model, F.cross_entropy, 0.05, 2, engine=engine).closure(tasks)()
    found = {k: start[k] * 0 if g is None else g for k, g in gradients_of(model).items()}
    assert_equal((loss, found), expected, 1e-9)


def images(device):
    x, y = torch.randn(2, 4, 6, 1, 16, 16, dtype=torch.float64), torch.arange(2).repeat(2, 4, 3)
    return metaopt.Tasks(x[0], y[0], x[1], y[1]).to(device)


@pytest.mark.parametrize("engine", ["auto", *GENERAL_ENGINES])
@pytest.mark.parametrize("learner", [metaopt.MAML, partial(metaopt.ANIL, head="18")])
def test_conv4_with_dropout_and_mini_batches(learner, engine, device):
    model = metaopt.models.conv4(1, 3, 2, image_size=16)
    model.insert(8, nn.Dropout(0.2)).to(device, torch.float64)
    options = {"inner_lr": 0.05, "inner_steps": 2, "inner_batch_size": 4, "engine": engine}
    assert_gradient_is_the_slope(
        partial(learner, model, F.cross_entropy, **options), model, images(device)
    )


@pytest.mark.parametrize("engine", ["auto", *GENERAL_ENGINES])
@pytest.mark.parametrize("readout", [None, metaopt.nn.PrototypeHead("cosine")])
@pytest.mark.parametrize("training", [True, False])
def test_the_support_statistics_are_differentiated(training, readout, engine, device):
    model = metaopt.models.conv4(1, 3, 2, image_size=16).to(device, torch.float64)

    def learner():
        options = {"readout": readout, "transductive": False, "engine": engine}
        return metaopt.MAML(model.train(), F.cross_entropy, 0.01, 1, **options).train(training)

    assert_gradient_is_the_slope(learner, model, images(device))


@pytest.mark.parametrize("engine", ["batched", "convolutional"])
def test_any_number_of_steps_may_keep_their_graphs(engine, device):
    model = metaopt.models.conv4(1, 3, 2, image_size=16).insert(8, nn.Dropout(0.2))
    model, tasks = model.to(device, torch.float64), images(device)

    def meta_gradient(graph_memory):
        torch.manual_seed(1)
        options = {"inner_optimizer": "momentum", "graph_memory": graph_memory, "engine": engine}
        loss = metaopt.MAML(model, F.cross_entropy, 0.05, 3, **options).closure(tasks)()
        return loss, gradients_of(model)

    for graph_memory in (1 << 19, 1 << 21, 1 << 30):
        assert_equal(meta_gradient(graph_memory), meta_gradient(0), 1e-10)


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(small_mlp(widths=(3, 4, 4)), nn.BatchNorm1d(4), nn.Dropout())
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        return self.head(checkpoint(self.block, x, use_reentrant=False))


@pytest.mark.parametrize("transductive", [True, False])
def test_activation_checkpointing(transductive, device):
    model = Checkpointed().to(device, torch.float64)
    learner = partial(metaopt.MAML, model, F.mse_loss, 0.1, 2, transductive=transductive)
    assert_gradient_is_the_slope(learner, model, random_tasks(device))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_model_is_still_second_order(device):
    model = Checkpointed().to(device, torch.float64)
    compiled = torch.compile(model, backend="aot_eager")
    learner = partial(metaopt.MAML, compiled, F.mse_loss, {"block.0": 0.1, "head": 0.2}, 2)
    assert_gradient_is_the_slope(learner, model, random_tasks(device))
