"""Bootstrapped meta-gradients."""

from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from metaopt._checks import check_count
from metaopt.data.tasks import Tasks
from metaopt.engines.forward import Forward
from metaopt.engines.goals import Aim, known
from metaopt.engines.job import Job, Weights
from metaopt.engines.runs import Method, Runs
from metaopt.engines.task_loss import LossFunction
from metaopt.learners.base import Learner, Options
from metaopt.learners.rates import InnerRates
from metaopt.ops.mlp import Goal

if TYPE_CHECKING:
    from typing_extensions import Unpack


class BMG(Learner):
    """Moves the adapted weights towards where further steps take them (Flennerhag et al., 2022).

    After the inner steps reach u, `target_steps` more on the queries give a constant target t. The
    meta-gradient is that of one of these, through the inner steps::

        "kl": the mean over the queries of KL(softmax of t's outputs || softmax of u's)
        "l2": |u - t|^2 / 2

    The first leaves out queries whose label is the cross-entropy's `ignore_index`. With one target
    step, the second is `inner_lr` times MAML's. A task's loss is its query loss at u. Under `STORM`
    it is VR-BMG.

    Args:
        target_steps: The steps from u to t.
        matching: By default, "kl" if the targets are class labels and "l2" otherwise.

    Example:
        >>> import torch, metaopt
        >>> model = metaopt.models.mlp([1, 40, 40, 1])
        >>> learner = BMG(model, torch.nn.functional.mse_loss, target_steps=3)
        >>> optimizer = torch.optim.Adam(learner.parameters())
        >>> for tasks in metaopt.data.Sinusoids(batches=3):
        ...     loss = optimizer.step(learner.closure(tasks))
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction,
        inner_lr: InnerRates = 0.01,
        inner_steps: int = 5,
        inner_batch_size: int | None = None,
        *,
        target_steps: int = 5,
        matching: Literal["kl", "l2"] | None = None,
        **options: "Unpack[Options]",
    ) -> None:
        super().__init__(model, loss_fn, inner_lr, inner_steps, inner_batch_size, **options)
        self.target_steps, self.matching = target_steps, matching
        self._job()

    def meta_gradient(self, runs: Runs) -> tuple[Tensor, Weights]:
        return bootstrapped_gradient(runs, self.target_steps, self._matches_outputs(runs.tasks))

    def _job(self) -> Job:
        check_count("target_steps", self.target_steps)
        if self.matching not in ("kl", "l2", None):
            raise ValueError(f'matching must be "kl", "l2" or None, not {self.matching!r}')
        return super()._job()

    def _method(self, tasks: Tasks) -> Method:
        goal = Goal.MATCH_OUTPUTS if self._matches_outputs(tasks) else Goal.MATCH_WEIGHTS
        return known(self.meta_gradient, BMG.meta_gradient, Aim(goal, self.target_steps))

    def _matches_outputs(self, tasks: Tasks) -> bool:
        if self.matching is not None:
            return self.matching == "kl"
        y = tasks.query_y[0] if tasks.is_ragged and tasks.query_y else tasks.query_y
        return isinstance(y, Tensor) and y.dtype is torch.int64


def bootstrapped_gradient(
    runs: Runs, target_steps: int, matches_outputs: bool
) -> tuple[Tensor, Weights]:
    adapted = runs.adapt(keep_path=True, average=False)
    target = runs.adapt_to_queries(adapted.weights, target_steps)
    if matches_outputs:
        _, gradient = runs.compare(
            adapted.weights, target.weights, partial(_divergence, Forward(runs.job))
        )
    else:
        gradient = list(torch._foreach_sub(adapted.weights, target.weights))
    return target.first_loss, runs.pull_back(adapted, gradient)


def _divergence(forward: Forward, outputs: Any, wanted: Any, y: Any) -> Tensor:
    logits, wanted = getattr(outputs, "logits", outputs), getattr(wanted, "logits", wanted)
    classes = _class_dimension(logits, y)
    probabilities: Tensor = wanted.softmax(classes)
    # The target's entropy is left out: it has no gradient. An impossible class adds nothing.
    log_found = torch.where(probabilities > 0, logits.log_softmax(classes), 0)
    by_query: Tensor = -(probabilities * log_found).sum(classes)
    with _IgnoredLabel(by_query.numel()) as ignored, torch.no_grad():
        forward.loss(outputs, y)
    if ignored.label is None or not (isinstance(y, Tensor) and y.shape == by_query.shape):
        return by_query.mean()
    is_counted: Tensor = y != ignored.label
    return by_query.where(is_counted, 0).sum() / is_counted.sum().clamp(min=1)


class _IgnoredLabel(TorchFunctionMode):
    """Finds the `ignore_index` of a loss that has a label for each of `queries`."""

    def __init__(self, queries: int) -> None:
        super().__init__()
        self._queries = queries
        self.label: int | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.cross_entropy, F.nll_loss) and args[1].numel() == self._queries:
            self.label = kwargs["ignore_index"]
        return func(*args, **(kwargs or {}))


def _class_dimension(logits: Any, y: Any) -> int:
    """The last, as in a language model, unless only `[rows, classes, ...]` fits the labels."""
    if isinstance(logits, Tensor) and logits.dim() > 1:
        shape = logits.shape
        is_second = isinstance(y, Tensor) and shape[:-1] != y.shape == shape[:1] + shape[2:]
        if shape[dimension := 1 if is_second else -1] > 1:
            return dimension
    found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else type(logits).__name__
    raise ValueError(f'matching="kl" needs logits of two classes or more, not {found}: use "l2"')
