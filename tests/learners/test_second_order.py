"""MAML's gradient on the kinds of model that resist second derivatives."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import metaopt
from tests import oracles
from tests.helpers import GENERAL_ENGINES, assert_equal, gradients_of, random_tasks, small_mlp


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


MODELS = {
    "conv4": (lambda: metaopt.models.conv4(1, 3, 2, image_size=16), (1, 16, 16)),
    "residual": (Residual, (2, 4, 4)),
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


@pytest.mark.parametrize("engine", GENERAL_ENGINES)
def test_pulling_back_replays_dropout_and_mini_batches(engine, device):
    model = nn.Sequential(small_mlp(widths=(3, 4, 4)), nn.Dropout(), small_mlp(widths=(4, 2)))
    tasks, weight = random_tasks(device), model.to(device)[0][0].weight

    def loss(shift):
        torch.manual_seed(3)
        weight.data[0, 0] += shift
        value = metaopt.MAML(model, F.mse_loss, 0.1, 3, 2, engine=engine).closure(tasks)()
        weight.data[0, 0] -= shift
        return value

    slope = (loss(1e-6) - loss(-1e-6)) / 2e-6
    loss(0)
    assert_equal(weight.grad[0, 0], slope, 1e-7)
