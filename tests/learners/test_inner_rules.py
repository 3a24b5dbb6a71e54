"""Inner rates, inner optimizers, and the parameters that learners own."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import metaopt
from metaopt.engines.step_rule import multiply_modes
from tests.helpers import (
    ENGINES,
    GENERAL_ENGINES,
    assert_equal,
    gradients_of,
    nothing_changes,
    random_tasks,
    small_mlp,
)


@pytest.mark.parametrize(
    ("choice", "stock"),
    [
        ("momentum", partial(torch.optim.SGD, momentum=0.9)),
        ("adam", torch.optim.Adam),
        (
            metaopt.InnerAdam((0.0, 0.9), 1e-4),
            partial(torch.optim.Adam, betas=(0.0, 0.9), eps=1e-4),
        ),
    ],
)
def test_inner_optimizers_step_as_torchs_do(choice, stock, device):
    model, tasks = small_mlp(device), random_tasks(device)
    x, y = tasks.support_x[0], tasks.support_y[0]
    fitted = metaopt.MAML(model, F.mse_loss, 0.05, 6, inner_optimizer=choice).adapt(x, y)
    optimizer = stock(model.parameters(), lr=0.05)
    for _ in range(6):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
    assert_equal(fitted.state_dict(), model.state_dict(), 1e-12)


@pytest.mark.parametrize("engine", GENERAL_ENGINES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_inner_adam_is_differentiable_at_a_zero_gradient(engine, dtype, device):
    model = metaopt.models.mlp([3, 4, 2]).to(device, dtype)
    model[0].bias.data[:2] = -100  # dead units
    learner = metaopt.MAML(model, F.mse_loss, inner_optimizer="adam", engine=engine)
    learner.closure(random_tasks(device, dtype))()
    assert all(gradient.isfinite().all() for gradient in gradients_of(model).values())
    assert model[0].weight.grad[:2].eq(0).all()
    assert model[0].weight.grad[2:].ne(0).any()


@pytest.mark.parametrize("engine", ENGINES)
def test_bmg_with_one_target_step_is_maml_times_the_rate(engine, device):
    model, tasks = small_mlp(device), random_tasks(device)
    metaopt.MAML(model, F.mse_loss, 0.1, engine=engine).closure(tasks)()
    expected = {name: 0.1 * gradient for name, gradient in gradients_of(model).items()}
    metaopt.BMG(model, F.mse_loss, 0.1, target_steps=1, engine=engine).closure(tasks)()
    assert_equal(gradients_of(model), expected, 1e-12)


@pytest.mark.parametrize("cg_steps", [1, 3])
def test_imaml_stops_at_negative_curvature_on_every_engine(cg_steps, device):
    model, tasks = small_mlp(device), random_tasks(device, count=12)
    tasks.support_y.mul_(30)

    def meta_gradient(engine):
        learner = metaopt.IMAML(model, F.mse_loss, 1e-3, lam=0.1, cg_steps=cg_steps, engine=engine)
        return learner.closure(tasks)(), gradients_of(model)

    for engine in ENGINES[1:]:
        assert_equal(meta_gradient(engine), meta_gradient("loop"), 1e-9)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["BMG", "IMAML", "MinibatchProx", "VFML", "MetaSGD"])
def test_a_nan_in_the_data_skips_the_step(name, engine):
    learner, tasks = getattr(metaopt, name)(small_mlp(), F.mse_loss, engine=engine), random_tasks()
    optimizer = metaopt.optim.STORM(learner.parameters(), 0.1)
    tasks.support_x[1, 0, 0] = torch.nan
    with (
        nothing_changes(learner.model),
        nothing_changes(getattr(learner, "estimates", learner.model)),
    ):
        optimizer.step(learner.closure(tasks))
    assert optimizer.skipped_steps == 1


@pytest.mark.parametrize("name", ["BMG", "IMAML", "VFML", "MetaSGD", "MetaCurvature"])
def test_previous_gives_what_the_closure_does(name):
    first = getattr(metaopt, name)(small_mlp(), F.mse_loss, inner_batch_size=4)
    second = copy.deepcopy(first)
    together, apart = (metaopt.optim.STORM(own.parameters(), 0.1) for own in (first, second))
    for tasks in [random_tasks() for _ in range(3)]:
        together.step(first.closure(tasks))
        apart.zero_grad()
        with apart.previous():
            second(tasks).mean().backward()
        second(tasks).mean().backward()
        apart.step()
    assert_equal(first.state_dict(), second.state_dict(), 1e-10)


def test_meta_curvature_multiplies_a_convolutions_three_modes():
    gradient = torch.randn(2, 3, 4, 2, 5, dtype=torch.float64)
    outputs, filters = (torch.randn(2, n, n, dtype=torch.float64) for n in (3, 10))
    inputs = torch.randn(2, 4, dtype=torch.float64)  # a diagonal
    expected = torch.einsum("rao,ri,rcf,roif->raic", outputs, inputs, filters, gradient.flatten(3))
    found = multiply_modes(gradient, [outputs, inputs, filters], leading=1)
    assert_equal(found, expected.view_as(gradient), 1e-12)


@pytest.mark.parametrize("widths", [(3, 70, 2), (3, 19, 33, 2)])
def test_fused_meta_curvature_on_wider_layers(widths, kernel_device):
    learner = metaopt.MetaCurvature(small_mlp(kernel_device, widths=widths), F.mse_loss, 0.05, 3)
    for factor in learner.factors.values():
        factor.data += 0.05 * torch.randn_like(factor)
    tasks, results = random_tasks(kernel_device), []
    for learner.engine in ("fused", "loop"):
        loss = learner.closure(tasks)()
        results.append((loss, gradients_of(learner), learner.predict(tasks, safeguard=True)))
    assert_equal(*results, 1e-10)


def test_meta_curvature_of_a_vocabulary_is_diagonal():
    learner = metaopt.MetaCurvature(nn.Embedding(30_000, 4), F.mse_loss)
    assert [factor.shape for factor in learner.factors.values()] == [(30_000,), (4, 4)]


@pytest.mark.parametrize("name", ["MetaSGD", "MetaCurvature"])
def test_changes_after_construction_take_effect(name):
    model, tasks = small_mlp(widths=(3, 7, 5, 2)), random_tasks()
    learner = getattr(metaopt, name)(model, F.mse_loss, 0.01)
    learner.inner_lr = 0.1
    model[0].bias.requires_grad_(False)
    model[2], model[4] = nn.Linear(7, 4).double(), nn.Linear(4, 2).double()
    assert_equal(learner(tasks), metaopt.MAML(model, F.mse_loss, 0.1)(tasks), 1e-12)


def test_meta_sgd_is_stable_under_its_defaults():
    learner = metaopt.MetaSGD(metaopt.models.mlp([1, 40, 40, 1]), F.mse_loss)
    optimizer = metaopt.optim.STORMAdam(learner.parameters(), gamma=1)
    for tasks in metaopt.data.Sinusoids(batches=2000):
        optimizer.step(learner.closure(tasks))
    unseen = metaopt.data.Sinusoids(batches=8, seed=1)
    assert metaopt.evaluate(learner, unseen, F.mse_loss, inner_steps=10, progress=False).mean < 0.3


def with_learned_scale(model, loss_fn):
    return metaopt.ProtoNet(model, readout=metaopt.nn.PrototypeHead(learn_scale=True).double())


def labelled_tasks():
    tasks, labels = random_tasks(), torch.arange(2).repeat(4, 3)
    return metaopt.Tasks(tasks.support_x, labels, tasks.query_x, labels[:, :4])


@pytest.mark.parametrize("make", [metaopt.MetaSGD, metaopt.MetaCurvature, with_learned_scale])
@pytest.mark.parametrize("optimizer_type", [torch.optim.Adam, metaopt.optim.STORM])
def test_own_parameters_are_not_left_untrained(make, optimizer_type):
    def train(learner, *optimizers):
        for _ in range(3):
            optimizers[0].step(learner.closure(labelled_tasks()))
            for other in optimizers[1:]:
                other.step()

    learner = make(small_mlp(), F.cross_entropy)
    on_model = optimizer_type(learner.model.parameters(), 0.01)
    with pytest.raises(ValueError, match=r"build it on learner\.parameters\(\)"):
        train(learner, on_model)

    own = [param for name, param in learner.named_parameters() if not name.startswith("model.")]
    before = copy.deepcopy(own)
    train(learner, on_model, torch.optim.SGD(own, 0.1))
    assert not any(map(torch.equal, own, before))

    frozen = make(small_mlp(), F.cross_entropy).requires_grad_(False)
    train(frozen, optimizer_type(frozen.model.requires_grad_().parameters(), 0.01))


def test_the_losses_refuse_a_second_derivative():
    model = small_mlp()
    weight = model[0].weight
    loss = metaopt.MAML(model, F.mse_loss)(random_tasks()).mean() + weight.square().sum()
    (gradient,) = torch.autograd.grad(loss, weight, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(gradient.sum(), weight)


def test_an_encoder_in_front_of_the_learner_is_trained():
    model, tasks = small_mlp(widths=(3, 5, 2)), random_tasks()
    encoder, head = model[:2], model[2]
    metaopt.ANIL(model, F.mse_loss, head, engine="loop").closure(tasks)()
    expected = gradients_of(model)
    model.zero_grad()
    features = encoder(tasks.support_x), tasks.support_y, encoder(tasks.query_x), tasks.query_y
    metaopt.MAML(head, F.mse_loss, engine="fused")(metaopt.Tasks(*features)).mean().backward()
    assert_equal(gradients_of(model), expected, 1e-12)


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (metaopt.MAML, {"inner_lr": {"fc": 0.1}}, ValueError, "matches no parameter"),
        (metaopt.MAML, {"inner_lr": {"0": -1}}, ValueError, "not negative"),
        (metaopt.MAML, {"inner_lr": {nn.Tanh(): 1}}, TypeError, "must be names"),
        (metaopt.MAML, {"inner_optimizer": torch.optim.Adam}, ValueError, "inner_optimizer"),
        (metaopt.MAML, {"readout": metaopt.nn.PrototypeHead}, TypeError, "module instance"),
        (metaopt.BMG, {"matching": "kl2"}, ValueError, "matching"),
        (metaopt.BMG, {"target_steps": 0}, ValueError, "target_steps"),
        (metaopt.IMAML, {"lam": 0}, ValueError, "lam"),
        (metaopt.IMAML, {"cg_steps": 0}, ValueError, "cg_steps"),
        (metaopt.VFML, {"mix": 0}, ValueError, "mix"),
    ],
)
def test_bad_arguments_are_named(make, options, error, message):
    with pytest.raises(error, match=message):
        make(small_mlp(), F.mse_loss, **options)


def test_kl_matching_refuses_a_single_output():
    learner = metaopt.BMG(metaopt.models.mlp([1, 4, 1]), F.mse_loss, matching="kl")
    with pytest.raises(ValueError, match="two classes or more"):
        learner(next(iter(metaopt.data.Sinusoids())))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("ignored", [-100, 255])
def test_kl_matching_leaves_out_ignored_queries(ignored, engine, device):
    model, tasks = small_mlp(device), random_tasks(device)
    support = tasks.support_x, tasks.support_y.argmax(-1)
    x, y = tasks.query_x, tasks.query_y.argmax(-1)
    learner = metaopt.BMG(model, partial(F.cross_entropy, ignore_index=ignored), 0.1, engine=engine)

    def meta_gradient(*queries):
        return learner.closure(metaopt.Tasks(*support, *queries))(), gradients_of(model)

    padded = F.pad(x, (0, 0, 0, 3), value=5.0), F.pad(y, (0, 3), value=ignored)
    assert_equal(meta_gradient(*padded), meta_gradient(x, y), 1e-12)
