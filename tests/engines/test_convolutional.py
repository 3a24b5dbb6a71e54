"""The convolutional engine against the loop, on the ways in which people write such networks."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import metaopt
from metaopt.engines import batched
from tests.helpers import assert_equal, gradients_of


class Network(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.first, self.conv = nn.Conv2d(2, 6, 3, padding=1), nn.Conv2d(6, 6, 3, padding="same")
        self.norm, self.other, self.head = nn.BatchNorm2d(6), nn.BatchNorm2d(6), nn.Linear(24, 3)
        self.block = block
        self.norm.weight.data = torch.tensor([1.0, -0.5, 0.0, 2.0, -1.0, 0.3])
        self.norm.bias.data.normal_()

    def forward(self, x):
        x = F.adaptive_avg_pool2d(self.block(self, self.first(x)), 2)
        return self.head(x.view(len(x), -1))


def residual(net, x):
    y = net.other(net.conv(F.relu(net.norm(x), inplace=True)))
    y += x
    return F.max_pool2d(F.leaky_relu(y, 0.1), 2)


def used_twice(net, x):
    y = net.norm(x)
    return F.max_pool2d(y.relu(), 2) + F.avg_pool2d(y, 2) + torch.cat([y, y], 2).mean()


def changed_in_place(net, x):
    y = net.norm(x)
    before = F.relu(y)
    F.leaky_relu(y, 0.3, inplace=True)
    return before + y


def unused_norm(net, x):
    net.other(x)
    return net.norm(net.norm(x) * 2)


def view_changed(net, x):
    y = net.conv(x)
    y.view(len(y), -1).mul_(2)
    return y


def flattened_changed(net, x):
    y = net.conv(x)
    y.flatten(1).relu_()
    return y


def copy_changed(net, x):
    y = net.conv(x)
    pixels = y.permute(0, 2, 3, 1).contiguous()
    pixels += 1
    return y * pixels.mean()


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def records(net, x):
    net.features = net.norm(x)
    return net.features


FUSED = {
    "functional": lambda net, x: F.max_pool2d(F.relu(net.norm(x)), 2),
    "pooled first": lambda net, x: torch.relu(F.max_pool2d(net.norm(x), (2, 2), 2)),
    "activated first": lambda net, x: F.max_pool2d(net.norm(net.conv(x).relu()), 2),
    "leaky": lambda net, x: F.leaky_relu(net.norm(x), 0.2, inplace=True),
    "decreasing": lambda net, x: F.max_pool2d(F.leaky_relu(net.norm(x), -0.5), 2),
    "overlapping": lambda net, x: F.max_pool2d(net.norm(x).relu(), 3, 2, 1),
    "rounding up": lambda net, x: F.max_pool2d(net.norm(x).relu(), 2, ceil_mode=True),
    "smooth": lambda net, x: F.silu(net.norm(x)),
    "not affine": lambda net, x: F.batch_norm(x, None, None, training=True).relu(),
    "checkpointed": lambda net, x: checkpoint(partial(residual, net), x, use_reentrant=False),
    "residual": residual,
    "used twice": used_twice,
    "changed in place": changed_in_place,
    "unused norm": unused_norm,
    "reads its statistics": lambda net, x: (net.norm(x), net.norm.running_var.sum())[1] * x,
}
REFUSED = {
    "gradients are off": lambda net, x: Reverse.apply(net.norm(x)),
    "is reshaped": view_changed,
    "reshaped and then changed": flattened_changed,
    "changed in place": copy_changed,
    "as_strided": lambda net, x: net.conv(x).as_strided((len(x), 6, 2, 2), (7, 5, 3, 1)),
    "sets Network.features": records,
}


def image_tasks(device):
    x = torch.randn(2, 2, 4, 2, 7, 6, dtype=torch.float64)
    x[..., :4, :] = 0  # a blank background, which ties in the pooling
    y = torch.randint(3, (2, 2, 4))
    return metaopt.Tasks(x[0], y[0], x[1], y[1]).to(device)


def results(make, model, tasks, engine):
    torch.manual_seed(0)
    learner = make(
        copy.deepcopy(model), F.cross_entropy, inner_lr=0.1, inner_steps=2, engine=engine
    )
    optimizer = metaopt.optim.STORM(learner.parameters(), 0.1)
    losses = [optimizer.step(learner.closure(tasks)) for _ in range(2)]
    return losses, gradients_of(learner), learner.state_dict(), learner.eval().predict(tasks)


@pytest.fixture
def only_faster_blocks(monkeypatch):
    """The batched engine would otherwise fall back on torch's operators."""
    monkeypatch.setattr(batched, "BatchedPasses", None)


@pytest.mark.usefixtures("only_faster_blocks")
@pytest.mark.parametrize("engine", ["convolutional", "batched"])
@pytest.mark.parametrize("name", FUSED)
def test_blocks_give_what_the_loop_does(name, engine, device):
    if (name, engine) == ("checkpointed", "batched"):
        pytest.skip("vmap cannot run a block again")
    model, tasks = Network(FUSED[name]).to(device, torch.float64), image_tasks(device)
    found, expected = (results(metaopt.MAML, model, tasks, e) for e in (engine, "loop"))
    assert_equal(found, expected, 1e-9)


@pytest.mark.usefixtures("only_faster_blocks")
@pytest.mark.parametrize("make", [metaopt.Reptile, metaopt.MAML, metaopt.MUSML])
def test_conv4_with_a_group_for_each_run(make, device):
    model = metaopt.models.conv4(3, 8, 3, 17).to(device, torch.float64)
    x, y = torch.randn(2, 3, 4, 3, 17, 17, dtype=torch.float64), torch.randint(3, (2, 3, 4))
    tasks = metaopt.Tasks(x[0], y[0], x[1], y[1]).to(device)
    found, expected = (results(make, model, tasks, engine) for engine in ("batched", "loop"))
    assert_equal(found, expected, 1e-8)


@pytest.mark.parametrize("block", [view_changed, flattened_changed, copy_changed])
def test_what_it_cannot_follow_is_batched_on_torchs_operators(block, device):
    model, tasks = Network(block).to(device, torch.float64), image_tasks(device)
    found, expected = (results(metaopt.MAML, model, tasks, e) for e in ("batched", "loop"))
    assert_equal(found, expected, 1e-9)


@pytest.mark.parametrize("reason", REFUSED)
def test_what_it_cannot_follow_goes_to_the_loop(reason):
    model, tasks = Network(REFUSED[reason]).double(), image_tasks("cpu")
    found, expected = (results(metaopt.MAML, model, tasks, e) for e in ("auto", "loop"))
    assert_equal(found, expected, 1e-9)
    assert reason in metaopt.MAML(model, F.cross_entropy).explain(tasks)


@pytest.mark.parametrize(
    "make",
    [
        metaopt.Reptile,
        metaopt.BMG,
        metaopt.IMAML,
        metaopt.MetaCurvature,
        partial(metaopt.ANIL, head="head"),
        partial(metaopt.MAML, transductive=False),
    ],
)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_learners_give_what_the_loop_does(make, is_frozen, device):
    model, tasks = Network(residual).to(device, torch.float64), image_tasks(device)
    model.norm.train(not is_frozen).requires_grad_(not is_frozen)
    found, expected = (results(make, model, tasks, engine) for engine in ("auto", "loop"))
    assert_equal(found, expected, 1e-9)


def test_auto_takes_conv4():
    x, y = torch.randn(2, 4, 1, 16, 16), torch.randint(2, (2, 4))
    learner = metaopt.Reptile(metaopt.models.conv4(1, 4, 2, 16), F.cross_entropy)
    assert learner.explain(metaopt.Tasks(x, y)).startswith("engine: convolutional")


def test_blank_patches_leave_a_relu_shut():
    layers = [nn.Conv2d(2, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8 * 7 * 6, 3)).double()
    for layer in layers[::2]:
        nn.init.zeros_(layer.bias)
    tasks = image_tasks("cpu")
    found, expected = (results(metaopt.MAML, model, tasks, e) for e in ("convolutional", "loop"))
    assert_equal(found, expected, 1e-9)
