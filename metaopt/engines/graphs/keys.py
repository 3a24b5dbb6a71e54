"""What a graph takes for granted, other than the model's calls."""

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode

from metaopt._capture import is_captured
from metaopt._trees import signature, tensors_in
from metaopt.engines.goals import Aim
from metaopt.engines.inner_optimizers import InnerAdam, InnerMomentum
from metaopt.engines.job import Chunk, Job, Unsupported
from metaopt.engines.step_rule import multiply_modes, scale_elements

_is_enabled = True


def use_cuda_graphs(is_enabled: bool) -> None:
    """Sets whether, on a GPU, a step that keeps coming back is replayed as a CUDA graph.

    That is on by default. A graph holds its step's memory for as long as its learner lives.

    Example:
        >>> use_cuda_graphs(False)
        >>> use_cuda_graphs(True)
    """
    global _is_enabled
    _is_enabled = is_enabled


def key_of(job: Job, aim: Aim, chunk: Chunk) -> object:
    """Equal for jobs that one graph can do, as long as the model makes the same calls.

    Raises:
        Unsupported: If no graph can do the job.
    """
    tasks, survey = chunk.tasks, job.survey
    data = tasks.support_x, tasks.support_y, tasks.query_x, tasks.query_y
    rule, subspaces = job.rule, job.subspaces
    if not _is_enabled:
        raise Unsupported("they are switched off")
    if type(rule.optimizer) not in (type(None), InnerMomentum, InnerAdam) or (
        rule.preconditioner and rule.preconditioner.apply not in (scale_elements, multiply_modes)
    ):
        raise Unsupported("the step rule is not one of metaopt's")
    if obstacle := survey.find_obstacle():
        raise Unsupported(obstacle)
    if any(tensor.requires_grad for tree in data for tensor in tensors_in(tree)):
        raise Unsupported("the inputs need gradients")
    if is_captured(tasks.device) or _is_observed():
        raise Unsupported("the caller is capturing or watching these operators")
    buffers = [own for m in survey.modules for own in m._buffers.values() if own is not None]
    try:
        addresses = [
            (t.data_ptr(), t.nbytes, t.stride()) for point in (*job.points, buffers) for t in point
        ]
    except RuntimeError:
        raise Unsupported("a parameter or buffer is not a plain tensor") from None
    return (
        [(t.shape, t.dtype) if isinstance(t, Tensor) else t and signature(t) for t in data],
        (aim, chunk.batch_tasks, job.steps, job.batch_size, job.per_task, job.rates),
        (job.graph_bytes, job.safeguard, id(job.head), list(map(id, job.support_norms))),
        (rule[:3], rule.drift and (rule.drift.mix, list(rule.drift.vectors))),
        subspaces and (subspaces[:5], subspaces.is_first_order, id(subspaces.usage)),
        (survey.identity(), list(map(id, buffers)), addresses),
        _kernel_choices(),
    )


def _is_observed() -> bool:
    return bool(
        _get_current_dispatch_mode() is not None
        or torch._C._are_functorch_transforms_active()
        or torch.is_anomaly_enabled()
    )


def _kernel_choices() -> object:
    """torch's global settings that decide which kernels run."""
    settings = torch._C
    return (
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        settings._get_fp32_precision_getter("cuda", "matmul"),
        settings._get_fp32_precision_getter("cuda", "conv"),
        settings._get_deterministic_algorithms(),
        settings._get_cudnn_enabled(),
        settings._get_cudnn_deterministic(),
        settings._get_cudnn_benchmark(),
        settings._get_flash_sdp_enabled(),
        settings._get_mem_efficient_sdp_enabled(),
        settings._get_cudnn_sdp_enabled(),
    )
