"""Weightings on every learner and engine, and under STORM."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import parameters_to_vector

import metaopt
from metaopt.optim import STORM
from metaopt.weighting import MGDA, SIMOL, CAGrad, PCGrad, backward
from tests.helpers import (
    ENGINES,
    assert_equal,
    assert_same_model,
    from_torchjd,
    never_waiting,
    normalised_mlp,
    nothing_changes,
    random_tasks,
    small_mlp,
)


def uneven_simol():
    """One whose weights already differ between tasks."""
    simol = SIMOL(lr=0.01).double()
    torch.nn.init.normal_(simol.network.output.weight)
    return simol


def class_tasks(device="cpu"):
    tasks, labels = random_tasks(device), torch.arange(6, device=device).repeat(4, 1) % 2
    return metaopt.Tasks(tasks.support_x, labels, tasks.query_x, labels[:, :4])


WEIGHTINGS = {"MGDA": MGDA, "PCGrad": PCGrad, "CAGrad": CAGrad, "SIMOL": uneven_simol}
EVERY_WEIGHTING = pytest.mark.parametrize("make", WEIGHTINGS.values(), ids=WEIGHTINGS)
WITH_STATE = {"SIMOL": uneven_simol, "GradVac": partial(from_torchjd, "GradVacWeighting")}
LEARNERS = [
    name
    for name in metaopt.__all__
    if isinstance(kind := getattr(metaopt, name), type)
    and issubclass(kind, metaopt.Learner)
    and name not in ("Learner", "MetaPrompter")
]


def build(name, device="cpu", engine="auto"):
    model, kind = small_mlp(device), getattr(metaopt, name)
    if name == "ProtoNet":
        return kind(model, engine=engine)
    extra = {"head": model[-1]} if name == "ANIL" else {}
    return kind(model, F.cross_entropy, inner_lr=0.1, inner_steps=2, engine=engine, **extra)


def flat_gradient(learner):
    return torch.cat([p.grad.flatten() for p in learner.parameters() if p.grad is not None])


def task_gradients(learner, tasks):
    """The mean loss and the Jacobian, through autograd on a copy of the learner."""
    twin, rows = copy.deepcopy(learner), []
    losses = twin(tasks)
    for loss in losses:
        twin.zero_grad()
        loss.backward(retain_graph=True)
        rows.append(flat_gradient(twin))
    return losses.mean().detach(), torch.stack(rows)


def weights_for(weighting, tasks, jacobian):
    torch.manual_seed(1)
    if isinstance(weighting, SIMOL):
        return weighting(tasks) / len(tasks)
    return copy.deepcopy(weighting)(jacobian @ jacobian.T)


def assert_weighs(learner, tasks, weighting):
    loss, jacobian = task_gradients(learner, tasks)
    weights = weights_for(weighting, tasks, jacobian)
    torch.manual_seed(1)
    assert_equal(learner.closure(tasks, weighting=weighting)(), loss, 1e-12)
    assert_equal(flat_gradient(learner), weights @ jacobian, 1e-9)
    return weights


@pytest.mark.parametrize("engine", ["auto", "batched", "loop"])
@pytest.mark.parametrize("name", LEARNERS)
def test_every_learner_takes_every_weighting(name, engine, device):
    for make in WEIGHTINGS.values():
        assert_weighs(build(name, device, engine), class_tasks(device), make())


@EVERY_WEIGHTING
def test_tasks_of_different_sizes(make, device):
    sizes = [random_tasks(device, count=1, rows=rows) for rows in (3, 5, 3, 4)]
    fields = [(t.support_x[0], t.support_y[0], t.query_x[0], t.query_y[0]) for t in sizes]
    fields[1][3].add_(3)  # in conflict with the next
    fields[2][3].sub_(3)
    learner = metaopt.MAML(small_mlp(device), F.mse_loss)
    assert assert_weighs(learner, metaopt.Tasks.from_list(fields), make()).std() > 0


@pytest.mark.parametrize("name", ["MGDA", "PCGrad", "IMTLG", "AlignedMTL", "Random", "GradVac"])
def test_torchjd_weightings_plug_in(name):
    assert_weighs(build("MAML"), class_tasks(), from_torchjd(f"{name}Weighting"))


def test_a_function_receives_the_gram_matrix_in_the_gradients_dtype():
    learner, tasks = build("MAML").float(), class_tasks().to(torch.float32)
    jacobian = task_gradients(learner, tasks)[1]
    learner.closure(tasks, lambda gram: gram @ torch.ones(4))()
    assert_equal(flat_gradient(learner), jacobian.sum(0) @ jacobian.T @ jacobian, 1e-5)


@EVERY_WEIGHTING
@pytest.mark.parametrize("engine", ENGINES)
def test_storm_follows_its_definition(make, engine, device):
    learner, weighting = build("MAML", device, engine), make()
    optimizer, before, estimate = STORM(learner.parameters(), lr=0.3, gamma=0.4), None, 0
    for _ in range(3):
        tasks, now = class_tasks(device), copy.deepcopy(learner)
        directions = []
        for point in filter(None, (now, before)):
            jacobian = task_gradients(point, tasks)[1]
            directions.append(weights_for(weighting, tasks, jacobian) @ jacobian)
        estimate = directions[0] + (0.6 * (estimate - directions[1]) if before else 0)
        torch.manual_seed(1)
        optimizer.step(learner.closure(tasks, weighting))
        expected = parameters_to_vector(now.parameters()) - 0.3 * estimate
        assert_equal(parameters_to_vector(learner.parameters()), expected, 1e-9)
        before = now
        torch.manual_seed(int(expected.abs().sum() * 1e6))


def in_one_pass(learner, optimizer, tasks, weighting):
    optimizer.step(learner.closure(tasks, weighting))


def in_a_plain_closure(learner, optimizer, tasks, weighting):
    optimizer.step(lambda: learner.closure(tasks, weighting)())


def through_backward(learner, optimizer, tasks, weighting):
    optimizer.zero_grad()
    with optimizer.previous():
        backward(learner(tasks), learner.parameters(), weighting, tasks=tasks)
    backward(learner(tasks), learner.parameters(), weighting, tasks=tasks)
    optimizer.step()


FORMS = [in_one_pass, in_a_plain_closure, through_backward]


@pytest.mark.parametrize("name", WEIGHTINGS | WITH_STATE)
def test_the_forms_of_step_agree(name):
    results = []
    for step in FORMS:
        torch.manual_seed(0)
        learner, weighting = build("MAML"), (WEIGHTINGS | WITH_STATE)[name]()
        optimizer = STORM(learner.parameters(), lr=0.3)
        for _ in range(4):
            step(learner, optimizer, class_tasks(), weighting)
        results.append((learner.state_dict(), weighting.state_dict()))
    assert_equal(results[1:], [results[0]] * 2, 1e-8)
    assert name != "SIMOL" or weighting.steps == 4


def state_of(weighting):
    tensors = {key: value for key, value in vars(weighting).items() if torch.is_tensor(value)}
    return copy.deepcopy(weighting.state_dict() | tensors)


@pytest.mark.parametrize("step", FORMS)
@pytest.mark.parametrize("name", WEIGHTINGS | WITH_STATE)
def test_a_skipped_step_advances_nothing(name, step, device):
    learner, weighting = build("MAML", device), (WEIGHTINGS | WITH_STATE)[name]()
    optimizer = STORM(learner.parameters(), lr=0.1)
    step(learner, optimizer, class_tasks(device), weighting)
    spoilt, state = class_tasks(device), state_of(weighting)
    spoilt.query_x[1, 0, 0] = torch.nan
    with nothing_changes(learner.model, optimizer):
        step(learner, optimizer, spoilt, weighting)
    assert optimizer.skipped_steps == 1
    assert_equal(state_of(weighting), state)


@pytest.mark.parametrize("step", FORMS)
def test_simol_rests_if_only_the_previous_point_fails(step, device):
    learner, simol = build("MAML", device), uneven_simol()
    optimizer = STORM(learner.parameters(), lr=0.1)
    step(learner, optimizer, class_tasks(device), simol)
    previous = optimizer.state[learner.model[0].bias]["previous"].fill_(torch.nan)
    with nothing_changes(simol):
        step(learner, optimizer, class_tasks(device), simol)
    previous.zero_()
    step(learner, optimizer, class_tasks(device), simol)
    assert (optimizer.skipped_steps, simol.steps) == (1, 2)


@pytest.mark.parametrize("name", WITH_STATE)
def test_a_learner_in_eval_mode_teaches_nothing(name):
    learner, weighting = build("MAML"), WITH_STATE[name]()
    learner.closure(class_tasks(), weighting)()
    state = state_of(weighting)
    learner.eval().closure(class_tasks(), weighting)()
    assert_equal(state_of(weighting), state)


def test_a_failed_call_advances_nothing():
    learner, simol = metaopt.MAML(normalised_mlp(), F.mse_loss), uneven_simol()
    strangers = STORM(small_mlp().parameters(), lr=0.1)
    with nothing_changes(learner), nothing_changes(simol):
        with pytest.raises(ValueError, match="holds none"):
            strangers.step(learner.closure(random_tasks(), simol))
        with pytest.raises(ValueError, match="no query set"):
            learner.closure(metaopt.Tasks(*torch.ones(2, 4, 6, 3).double()), simol)()
        with pytest.raises(ValueError, match="one weight for each of 4 tasks"):
            learner.closure(random_tasks(), lambda gram: gram)()
        with pytest.raises(ValueError, match="ids"):
            learner.closure(random_tasks(), SIMOL(table=4))()


def test_equal_weights_are_the_plain_step_with_its_statistics(device):
    learners = [metaopt.MAML(normalised_mlp(device), F.mse_loss)]
    learners.append(copy.deepcopy(learners[0]))
    tasks = random_tasks(device)
    for learner, weighting in zip(learners, (None, CAGrad(c=0)), strict=True):
        torch.optim.SGD(learner.parameters(), lr=0.1).step(learner.closure(tasks, weighting))
    assert_same_model(*learners)


@EVERY_WEIGHTING
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lower_precisions_and_autocast(make, dtype, device):
    model, tasks, weighting = small_mlp(device), random_tasks(device), make()
    jacobian = task_gradients(metaopt.MAML(model, F.mse_loss), tasks)[1]
    expected = weights_for(weighting, tasks, jacobian) @ jacobian
    learner = metaopt.MAML(model.to(dtype), F.mse_loss)
    with torch.autocast(device.type, torch.bfloat16, enabled=dtype is torch.float32):
        learner.closure(tasks.to(dtype), weighting)()
    assert (flat_gradient(learner) - expected).norm() < 0.2 * expected.norm()


def test_what_is_no_weighting_is_named():
    for weighting, advice in (
        (MGDA, r"MGDA\(\)"),
        ("mgda", "Gram matrix"),
        (from_torchjd("MGDA"), "MGDAWeighting"),
        (from_torchjd("ExcessMTLWeighting"), "does not work from a Gram"),
    ):
        with pytest.raises(TypeError, match=advice):
            build("MAML").closure(class_tasks(), weighting)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@EVERY_WEIGHTING
def test_a_step_never_waits_for_the_host(make):
    learner, weighting, tasks = build("MAML", "cuda"), make(), class_tasks("cuda")
    optimizer = STORM(learner.parameters(), lr=0.1)
    optimizer.step(learner.closure(tasks, weighting))
    with never_waiting():
        optimizer.step(learner.closure(tasks, weighting))
    assert optimizer.skipped_steps == 0
