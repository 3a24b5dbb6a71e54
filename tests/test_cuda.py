"""What only a GPU can show: streams, graphs, host synchronisation and late faults."""

import copy

import pytest
import torch
import torch.nn.functional as F

import metaopt
from metaopt.ops import library
from metaopt.ops.multi_tensor import any_nonfinite
from metaopt.optim import VRReptile
from tests.helpers import assert_same_model, nothing_changes, random_tasks, small_mlp

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


def trainer(model, tasks):
    optimizer = VRReptile(model.parameters(), 0.1, 0.1, 3, engine="fused")
    task_loss = metaopt.TaskLoss(model, F.mse_loss)
    return lambda: optimizer.step(task_loss, tasks)


def test_the_kernels_are_loaded():
    assert library.HAS_CUDA_KERNELS


def test_steps_on_a_side_stream_and_in_a_graph_never_wait_for_the_host():
    model, tasks = small_mlp("cuda"), random_tasks("cuda", count=700)
    twin = copy.deepcopy(model)
    step, twin_step = trainer(model, tasks), trainer(twin, tasks)
    for _ in range(6):
        twin_step()

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        step()
    for _ in range(3):
        graph.replay()
    assert_same_model(model, twin, 0)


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


def test_a_tensor_of_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 5 << 30:
        pytest.skip("needs 5 GiB of free GPU memory")
    tensor = torch.zeros(2**31 + 5, dtype=torch.bfloat16, device="cuda")
    assert not any_nonfinite([tensor])
    tensor[-1] = torch.inf
    assert any_nonfinite([tensor])
