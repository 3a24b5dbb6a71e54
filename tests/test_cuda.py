"""What only a GPU can show: streams, graphs, host synchronisation and late faults."""

import copy
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import DeviceType
from torch.nn.utils import parameters_to_vector
from torch.profiler import ProfilerActivity, profile

import metaopt
from metaopt.nn.functional import subspace_weighting
from metaopt.ops import library
from metaopt.optim import VRReptile
from tests.conftest import needs_gpu
from tests.helpers import assert_equal, never_waiting, nothing_changes, random_tasks, small_mlp
from tests.trainers import (
    each_trainer,
    learning,
    prompter,
    regression,
    trained,
    trainer,
    vr_reptile,
)
from tests.users_graph import capturing

pytestmark = [pytest.mark.cuda, needs_gpu]


@pytest.fixture
def repeatable_cudnn(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


def test_the_kernels_are_loaded():
    assert library.HAS_CUDA_KERNELS


@pytest.mark.usefixtures("repeatable_cudnn")
@each_trainer
def test_steps_on_a_side_stream_repeat_bit_for_bit_and_never_wait(name, dtype):
    expected, stream = trained(name, "cuda", dtype, 5), torch.cuda.Stream()
    model, step = trainer(name, "cuda", dtype)
    start = copy.deepcopy(list(model.parameters()))
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
        torch.cuda._sleep(20_000_000)  # a kernel on another stream would now run too early
        with never_waiting():
            for _ in range(4):
                step()
    stream.synchronize()
    assert_equal(list(model.parameters()), expected)
    assert not all(map(torch.equal, model.parameters(), start))


@pytest.mark.usefixtures("repeatable_cudnn")
@each_trainer
def test_steps_in_the_users_own_graph(name, dtype):
    if name == "MetaPrompter":
        pytest.skip("it is refused, as the next test shows")
    expected, stream = trained(name, "cuda", dtype, 5), torch.cuda.Stream()
    model, step = trainer(name, "cuda", dtype)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
        step()
    torch.cuda.current_stream().wait_stream(stream)
    with capturing() as graph:
        step()
    start = parameters_to_vector(model.parameters()).detach().double()
    for _ in range(3):
        graph.replay()
    tolerance = 1e-9 if dtype is torch.float64 else max(2e-3, 2 * torch.finfo(dtype).eps)
    assert_equal(list(model.parameters()), expected, tolerance)
    # That tolerance can exceed a whole step. Some weights may differ: Adam amplifies the noise
    # that is the gradient of a bias before a batch norm.
    moved, due = (
        parameters_to_vector(end).detach() - start for end in (model.parameters(), expected)
    )
    assert ((moved - due).abs() <= 0.1 * due.abs())[due != 0].double().mean() > 0.7


with_dropout = partial(regression, model=lambda to: nn.Sequential(nn.Dropout(), small_mlp(to)))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (partial(vr_reptile, inner_batch_size=2), "same inner mini-batches"),
        (partial(learning, metaopt.MAML, problem=with_dropout), "draws random numbers"),
        (prompter, "tokenized on the host"),
    ],
)
def test_what_a_replay_would_get_wrong_is_refused(build, reason):
    model, step = build("cuda", torch.float64)
    step()
    with nothing_changes(model), pytest.raises(RuntimeError, match=reason), capturing():
        step()


def test_a_bad_label_blocks_its_step_and_is_raised_later():
    model, x = small_mlp("cuda"), random_tasks("cuda").support_x
    optimizer = VRReptile(model.parameters(), 0.1, 0.1, 3, engine="fused")
    task_loss, labels = metaopt.TaskLoss(model, F.cross_entropy), x.new_zeros(4, 6).long()
    optimizer.step(task_loss, metaopt.Tasks(x, labels))
    torch.cuda.synchronize()
    with nothing_changes(model, optimizer):
        optimizer.step(task_loss, metaopt.Tasks(x, labels + 2))
        torch.cuda.synchronize()
        with pytest.raises(IndexError, match="earlier step"):
            optimizer.step(task_loss, metaopt.Tasks(x, labels))
    optimizer.step(task_loss, metaopt.Tasks(x, labels))
    assert optimizer.skipped_steps == 1


@contextmanager
def counting_launches():
    """Gives a list, which afterwards names the block's kernels, copies and fills."""
    names = []
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        yield names
        torch.cuda.synchronize()
    names += [event.name for event in profiler.events() if event.device_type == DeviceType.CUDA]


@pytest.mark.parametrize("shape", [(32, 4), (4096, 16)], ids=str)
def test_the_subspace_weighting_is_one_launch_each_way(shape):
    losses = [torch.rand(shape, device="cuda", requires_grad=True) for _ in range(2)]
    upstream = torch.rand(shape[0], device="cuda")
    with counting_launches() as forward:
        loss = subspace_weighting(*losses, 0.8)
    with counting_launches() as backward:
        torch.autograd.grad(loss, losses, upstream)
    assert (len(forward), len(backward)) == (1, 1), (forward, backward)
