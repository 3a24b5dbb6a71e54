"""What inner loops need of their surroundings and their data, wherever they are called from."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from metaopt._capture import is_captured
from metaopt._trees import Tree, tensors_in
from metaopt.data.tasks import Tasks
from metaopt.engines.job import Chunk, Job
from metaopt.engines.module_watch import is_watched, watches_paused
from metaopt.engines.randomness import refusing_captured_draws
from metaopt.engines.underflow import autocasts_to_float16


def check_tasks(tasks: object) -> None:
    if not isinstance(tasks, Tasks):
        raise TypeError(f"tasks must be a metaopt.Tasks, not {type(tasks).__name__}")
    if tasks.is_text:
        raise TypeError(
            "only MetaPrompter takes tasks of strings: tokenize them for other learners"
        )


def check_no_gradient_is_lost(job: Job, tasks: Tasks) -> None:
    if _has_graph(tasks.support_y) or _has_graph(tasks.query_y):
        raise ValueError("the tasks' targets require gradients, but would get none: detach them")
    if not job.reaches_inputs and (_has_graph(tasks.support_x) or _has_graph(tasks.query_x)):
        raise ValueError(
            "the tasks' inputs require gradients, but none would reach what made them: make that a "
            "part of the model, detach them, or use learner(tasks).mean().backward()"
        )


def _has_graph(tree: Tree) -> bool:
    if isinstance(tree, Tensor):
        return tree.requires_grad
    return tree is not None and any(tensor.requires_grad for tensor in tensors_in(tree))


def environment(job: Job, tasks: Tasks) -> AbstractContextManager[Any]:
    """Checks the job, and switches on what its passes need."""
    check_tasks(tasks)
    if job.rates.count(None) == len(job.rates):
        raise ValueError("no parameter of the model can adapt: all are frozen or not optimized")
    for param in job.survey.params:
        if param.is_complex() and param.requires_grad:
            raise ValueError("complex parameters cannot be meta-learned: store them as real pairs")
        if param.device != tasks.device:
            raise ValueError(
                f"the tasks are on device {tasks.device}, but the model has a parameter on "
                f"{param.device}: move them to one device"
            )
    survey = job.survey
    is_in_graph = is_captured(tasks.device)
    if is_in_graph and job.picks is None and job.batch_rows(tasks) is not None:
        raise RuntimeError(
            "a CUDA graph would repeat the same inner mini-batches at every replay: drop "
            "inner_batch_size, or call the step outside torch.cuda.graph"
        )
    is_recording = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    would_underflow = autocasts_to_float16(tasks.device) and not _has_half_weights(job)
    is_special = is_watched() or survey.is_compiled or survey.is_recurrent or would_underflow
    if is_recording and not (is_special or is_in_graph):
        return nullcontext()
    stack = ExitStack()
    stack.enter_context(torch.inference_mode(False))
    stack.enter_context(torch.enable_grad())
    stack.enter_context(watches_paused())
    if would_underflow:
        # float16 needs a scaled loss, and a GradScaler cannot reach the inner backward passes.
        stack.enter_context(torch.autocast(tasks.device.type, enabled=False))
    stack.enter_context(refusing_captured_draws(tasks.device))
    if survey.is_compiled:
        # A compiled graph can be neither traced, nor batched, nor differentiated twice.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
    if survey.is_recurrent:
        # cuDNN's recurrent layers need their weights in one block, and have no backward in eval
        # mode and no double backward.
        stack.callback(torch._C._set_cudnn_enabled, torch.backends.cudnn.enabled)
        torch._C._set_cudnn_enabled(False)
    return stack


def chunks(job: Job, tasks: Tasks) -> Iterator[Chunk]:
    """Groups of equally sized tasks, in which only the inputs that the job reaches have a graph."""
    for positions, group in tasks.groups():
        inputs = tensors_in((group.support_x, group.query_x))
        data = inputs + tensors_in((group.support_y, group.query_y))
        if any(tensor.requires_grad or tensor.is_inference() for tensor in data):
            reached = set(map(id, inputs)) if job.reaches_inputs else set()
            group = group.map(partial(_usable, reached))
        if any(tensor.dtype is torch.float16 for tensor in inputs) and not _has_half_weights(job):
            group = group.map(_widened)  # float16 autocast made them, and is off here
        yield Chunk(group, positions, len(tasks))


def _has_half_weights(job: Job) -> bool:
    return any(param.dtype in (torch.float16, torch.bfloat16) for param in job.survey.params)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype is torch.float16 else tensor


def _usable(reached: set[int], tensor: Tensor) -> Tensor:
    if tensor.is_inference():
        return tensor.clone()  # autograd cannot save a tensor that was made in inference mode
    return tensor if id(tensor) in reached else tensor.detach()
