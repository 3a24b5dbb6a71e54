"""What every learner offers."""

import copy
import io
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import metaopt
from tests.helpers import (
    ENGINES,
    GENERAL_ENGINES,
    assert_equal,
    assert_same_model,
    gradients_of,
    normalised_mlp,
    nothing_changes,
    random_batch,
    random_tasks,
    small_mlp,
    step_with_closure,
)


class TwoInputs(nn.Linear):
    def forward(self, x, gate):
        return super().forward(x * gate.exp())


@contextmanager
def grad_inside_inference_mode():
    with torch.inference_mode(), torch.enable_grad():
        yield


def fitted(model, x, y, steps, lr=0.1):
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr)
    for _ in range(steps):
        step_with_closure(model, optimizer, x, y)
    return model


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("fused", [False, True])
def test_the_plain_loop_equals_the_closure(engine, fused, device):
    model = small_mlp(device)
    model[0].weight.data = model[0].weight.data.t().contiguous().t()
    twin = copy.deepcopy(model)
    learners = [metaopt.Reptile(m, F.mse_loss, 0.1, 2, 3, engine=engine) for m in (model, twin)]
    optimizers = [torch.optim.Adam(m.parameters(), 0.01, fused=fused) for m in (model, twin)]
    for _ in range(3):
        tasks = random_tasks(device)
        optimizers[0].zero_grad()
        learners[0](tasks).mean().backward()
        optimizers[0].step()
        optimizers[1].step(learners[1].closure(tasks))
    assert_same_model(model, twin)


def test_both_passes_of_previous_draw_the_same_mini_batches_and_advance_once():
    learner = metaopt.Reptile(normalised_mlp(), F.mse_loss, 0.1, 2, inner_batch_size=3)
    twin = copy.deepcopy(learner)
    optimizer, twin_optimizer = (metaopt.optim.STORM(m.parameters(), 0.1) for m in (learner, twin))
    for _ in range(3):
        tasks = random_tasks()
        optimizer.zero_grad()
        with optimizer.previous():
            learner(tasks).mean().backward()
        learner(tasks).mean().backward()
        optimizer.step()
        twin_optimizer.step(twin.closure(tasks))
    assert_same_model(learner, twin)
    assert learner.model[1].num_batches_tracked == 3


def test_state_dict_resumes_the_mini_batches():
    learner, tasks = metaopt.Reptile(small_mlp(), F.mse_loss, 0.1, 2, 2, seed=5), random_tasks()
    first = learner(tasks)
    file = io.BytesIO()
    torch.save(learner.state_dict(), file)
    file.seek(0)
    resumed = metaopt.Reptile(small_mlp(), F.mse_loss, 0.1, 2, 2)
    resumed.load_state_dict(torch.load(file, weights_only=True))
    second = learner(tasks)
    assert_equal(resumed(tasks), second)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "mode", [torch.enable_grad, torch.no_grad, torch.inference_mode, grad_inside_inference_mode]
)
@pytest.mark.parametrize("steps", [0, 4])
def test_predict_and_adapt_fit_each_task(engine, mode, steps, device):
    model, tasks = small_mlp(device), random_tasks(device)
    learner = metaopt.Reptile(model, F.mse_loss, 0.1, 2, engine=engine)
    copies = [fitted(model, *s, steps) for s in zip(tasks.support_x, tasks.support_y, strict=True)]
    with nothing_changes(learner), mode():
        fresh = tasks.map(torch.clone)
        outputs = learner.predict(fresh, inner_steps=steps)
        adapted = learner.adapt(fresh.support_x[1], fresh.support_y[1], inner_steps=steps)
        assert learner.eval()(fresh).isfinite().all()
    assert not outputs.requires_grad
    assert_equal(
        outputs, torch.stack([m(x) for m, x in zip(copies, tasks.query_x, strict=True)]), 1e-12
    )
    assert_same_model(adapted, copies[1], 1e-12)
    with nothing_changes(learner):
        step_with_closure(adapted, torch.optim.SGD(adapted.parameters(), 1), *random_batch(device))


@pytest.mark.parametrize("engine", GENERAL_ENGINES)
def test_tied_parameters_stay_tied(engine, device):
    model = small_mlp(device, widths=(3, 3, 3, 2))
    model[2].weight = model[0].weight
    learner, tasks = metaopt.Reptile(model, F.mse_loss, 0.1, 3, engine=engine), random_tasks(device)
    x, y = tasks.support_x[0], tasks.support_y[0]
    adapted = learner.adapt(x, y)
    assert adapted[2].weight is adapted[0].weight
    assert_equal(learner.predict(tasks)[0], fitted(model, x, y, 3)(tasks.query_x[0]), 1e-12)
    assert model[2].weight is model[0].weight


@pytest.mark.parametrize("engine", GENERAL_ENGINES)
@pytest.mark.parametrize("pack", [lambda a, b: (a, b), lambda a, b: {"gate": b, "x": a}])
def test_tuples_mappings_and_unsupervised_tasks(engine, pack, device):
    model, x = TwoInputs(3, 2).to(device, torch.float64), random_tasks(device).support_x
    learner = metaopt.Reptile(
        model, lambda out, _: out.square().mean(), inner_steps=1, engine=engine
    )
    expected = model(x, x.cos()).square().mean((1, 2))
    assert_equal(learner(metaopt.Tasks(pack(x, x.cos()), None)), expected, 1e-12)


def test_predictions_for_tasks_of_different_sizes_are_a_list():
    learner = metaopt.Reptile(small_mlp(), F.mse_loss, 0.1, 2)
    items = [(*random_batch(rows=3), *random_batch(rows=rows)) for rows in (2, 7, 2, 2)]
    expected = [fitted(learner.model, x, y, 2)(query) for x, y, query, _ in items]
    assert_equal(learner.predict(metaopt.Tasks.from_list(items)), expected, 1e-12)


@pytest.mark.parametrize("engine", GENERAL_ENGINES)
class TestBatchNorm:
    def test_nothing_leaks_between_tasks(self, engine, device):
        learner = metaopt.Reptile(normalised_mlp(device), F.mse_loss, engine=engine)
        tasks = random_tasks(device)
        for training in (True, False):
            with nothing_changes(learner.train(training)):
                assert_equal(learner.predict(tasks)[2], learner.predict(tasks[2])[0], 1e-12)

    def test_eval_mode_uses_the_support_sets_statistics(self, engine, device):
        model, tasks = normalised_mlp(device), random_tasks(device)
        x, y, queries = tasks.support_x[0], tasks.support_y[0], tasks.query_x[0]
        twin = fitted(model, x, y, 3)
        variance, mean = torch.var_mean(twin[0](x), 0, correction=0)
        expected = twin[2:](
            F.batch_norm(twin[0](queries), mean.detach(), variance.detach(), *twin[1].parameters())
        )
        learner = metaopt.Reptile(model, F.mse_loss, 0.1, 3, engine=engine)
        for training in (True, False):
            with nothing_changes(learner.train(training)):
                assert_equal(learner.adapt(x, y).eval()(queries[:1]), expected[:1], 1e-12)
        with nothing_changes(learner):
            assert_equal(learner.predict(tasks)[0], expected, 1e-12)
            learner(tasks)
        assert not model[1].training

    def test_a_parents_eval_freezes_nothing(self, engine, device):
        learner = metaopt.Reptile(normalised_mlp(device), F.mse_loss, engine=engine)
        tasks, parent = random_tasks(device), nn.ModuleList([learner.model, learner])
        expected = copy.deepcopy(learner).eval().predict(tasks)
        parent.eval()
        assert_equal(learner.predict(tasks), expected)

    def test_a_frozen_layer_keeps_its_own_statistics(self, engine, device):
        model, tasks = normalised_mlp(device), random_tasks(device)
        model[1].eval().running_mean.fill_(0.5)
        learner = metaopt.Reptile(model, F.mse_loss, 0.1, 3, engine=engine)
        expected = fitted(model, tasks.support_x[0], tasks.support_y[0], 3)
        with nothing_changes(model):
            learner(tasks)
            metaopt.evaluate(learner, tasks, F.mse_loss, progress=False)
            assert [module.training for module in model] == [True, False, True, True]
            outputs = learner.eval().eval().predict(tasks)
        assert_equal(outputs[0], expected(tasks.query_x[0]), 1e-12)
        assert_same_model(learner.adapt(tasks.support_x[0], tasks.support_y[0]), expected)

    def test_constant_buffers_stay_exactly_as_they_are(self, engine, device):
        model = normalised_mlp(device)
        model[1].momentum = None
        constants = torch.tensor([0.1, -torch.inf], device=device)
        model.register_buffer("constants", constants.clone())
        metaopt.Reptile(model, F.mse_loss, engine=engine)(random_tasks(device, count=7))
        assert_equal(model.constants, constants)
        assert model[1].running_mean.any()


def test_a_users_own_rule_runs_on_a_general_engine():
    class Halved(metaopt.Learner):
        def meta_gradient(self, runs):
            loss, gradient = runs.evaluate(runs.adapt().weights)
            return loss, [g / 2 for g in gradient]

    model, tasks = small_mlp(), random_tasks()
    metaopt.FOMAML(model, F.mse_loss).closure(tasks)()
    expected = {name: g / 2 for name, g in gradients_of(model).items()}
    learner = Halved(model, F.mse_loss)
    learner.closure(tasks)()
    assert_equal(gradients_of(model), expected, 1e-12)
    assert "does not know this learner's rule" in learner.explain(tasks)


def test_a_rule_that_changes_the_model_between_primitives_is_not_fused():
    class Switching(metaopt.Learner):
        def meta_gradient(self, runs):
            self.model[1].negative_slope = 0.5
            adapted = runs.adapt()
            self.model[1].negative_slope = 0.1
            return runs.evaluate(adapted.weights)

    model, tasks = metaopt.models.mlp([3, 5, 2], nn.LeakyReLU).double(), random_tasks()
    losses = [Switching(model, F.mse_loss, 0.1, engine=name)(tasks) for name in ("auto", "loop")]
    assert_equal(*losses, 1e-12)


def test_adapt_copies_a_model_with_the_old_spectral_norm():
    model, (x, y) = small_mlp(), random_batch()
    nn.utils.spectral_norm(model[0])
    adapted = metaopt.Reptile(model, F.mse_loss, 0.1).adapt(x, y)
    assert F.mse_loss(adapted(x), y) < F.mse_loss(model(x), y)


def test_conv4_gives_the_same_on_both_general_engines(device):
    model = metaopt.models.conv4(2, 3, 4, image_size=17).to(device, torch.float64)
    x, y = torch.randn(3, 6, 2, 17, 17, dtype=torch.float64), torch.randint(4, (3, 6))
    tasks, results = metaopt.Tasks(x, y, x, y).to(device), []
    for engine in GENERAL_ENGINES:
        twin = copy.deepcopy(model).to(memory_format=torch.channels_last)
        learner = metaopt.Reptile(twin, F.cross_entropy, 0.05, 2, 4, engine=engine)
        optimizer = metaopt.optim.STORM(learner.parameters(), 0.1)
        for _ in range(2):
            optimizer.step(learner.closure(tasks))
        results.append((learner.state_dict(), learner.eval().predict(tasks)))
    assert_equal(*results, 1e-9)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: metaopt.Reptile(m, F.mse_loss, inner_lr=-1), ValueError, "inner_lr"),
        (lambda m: metaopt.Reptile(m, F.mse_loss, inner_steps=0), ValueError, "inner_steps"),
        (lambda m: metaopt.Reptile(m, F.mse_loss, engine="gpu"), ValueError, "engine"),
        (lambda m: metaopt.Reptile(m, nn.MSELoss), TypeError, "module instance"),
        (lambda m: metaopt.Reptile(m.parameters(), F.mse_loss), TypeError, "nn.Module"),
        (lambda m: metaopt.Reptile(m, F.mse_loss)(random_batch()), TypeError, "metaopt.Tasks"),
        (
            lambda m: metaopt.Reptile(m, F.mse_loss).closure(
                metaopt.Tasks(torch.ones(1, 2, 3).requires_grad_(), torch.ones(1, 2, 2))
            )(),
            ValueError,
            "detach them",
        ),
        (lambda m: metaopt.Reptile(m, torch.sub)(random_tasks()), ValueError, "scalar"),
        (
            lambda m: metaopt.Reptile(m.requires_grad_(False), F.mse_loss)(random_tasks()),
            ValueError,
            "frozen",
        ),
        (
            lambda m: metaopt.Reptile(m, F.mse_loss).predict(metaopt.Tasks(torch.ones(1, 2), None)),
            ValueError,
            "query set",
        ),
        (
            lambda m: metaopt.optim.STORM(small_mlp().parameters(), 0.1).step(
                metaopt.Reptile(m, F.mse_loss).closure(random_tasks())
            ),
            ValueError,
            "none of the parameters",
        ),
    ],
)
def test_bad_input_names_its_cause(call, error, message):
    model = normalised_mlp()
    with nothing_changes(model), pytest.raises(error, match=message):
        call(model)
