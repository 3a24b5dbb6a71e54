"""A classifier made of the class means of a support set."""

from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from metaopt._checks import check_count, check_positive
from metaopt.ops import prototypes
from metaopt.ops.precision import working_dtype

Metric = Literal["euclidean", "cosine"]
_DEFAULT_SCALES = {"euclidean": 1.0, "cosine": 10.0}


def prototype_logits(
    support: Tensor,
    labels: Tensor,
    features: Tensor,
    metric: Metric = "euclidean",
    scale: float | Tensor | None = None,
    ways: int | None = None,
) -> Tensor:
    """The function behind `PrototypeHead`."""
    _check_metric(metric)
    if not (isinstance(support, Tensor) and isinstance(features, Tensor) and support.dim() > 1):
        raise TypeError("prototypes need a model that returns a tensor of [rows, features...]")
    if (
        not isinstance(labels, Tensor)
        or labels.is_floating_point()
        or labels.shape != support.shape[:1]
    ):
        raise ValueError(
            f"prototypes need an integer label for each of the {len(support)} support rows"
        )
    if support.shape[1:] != features.shape[1:]:
        raise ValueError(
            f"the support features have shape {tuple(support.shape)}, "
            f"but the queries' have {tuple(features.shape)}"
        )
    if ways is None:
        ways = int(_ClassCount.apply(labels))  # type: ignore[no-untyped-call]
    return _logits(
        support.flatten(1), labels, features.flatten(1), metric, scale, ways
    ).contiguous()


def _logits(
    support: Tensor,
    labels: Tensor,
    features: Tensor,
    metric: Metric,
    scale: float | Tensor | None,
    ways: int,
) -> Tensor:
    """From `[..., rows, features]`, whose leading dimensions are independent."""
    dtype = working_dtype(support, features)
    scale = _DEFAULT_SCALES[metric] if scale is None else scale
    # Indexing, unlike a comparison, refuses a label past the last class.
    classes = torch.arange(ways, device=labels.device)
    try:
        known = torch.where(labels < 0, -1, classes[labels.long().clamp(min=0)])
    except IndexError as error:
        raise IndexError(f"a support label is out of bounds for ways={ways}") from error
    support, features = support.to(dtype), features.to(dtype)
    return prototypes.logits(support, known, features, int(ways), metric == "cosine", scale)


class _ClassCount(torch.autograd.Function):
    """One more than the largest label, as one number even under vmap."""

    @staticmethod
    def forward(labels: Tensor) -> Tensor:
        counts = labels.amax(-1).flatten().clamp(min=0) + 1
        if len(counts) > 1 and (counts != counts[0]).any():
            raise ValueError("the tasks differ in their number of classes")
        return counts[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int], labels: Tensor) -> tuple[Tensor, None]:
        return _ClassCount.apply(labels.movedim(in_dims[0], 0)), None  # type: ignore[no-untyped-call]


def _check_metric(metric: str) -> None:
    if metric not in get_args(Metric):
        raise ValueError(f"metric must be one of {get_args(Metric)}, not {metric!r}")


class PrototypeHead(nn.Module):
    """A readout whose logits compare each row with the class means of the support features.

    The logits are `-scale * |x - mean|^2` or `scale * cos(x, mean)`, in float32 or float64. A class
    with no support row gets minus infinity, and a row with a negative label joins no class.

    Args:
        metric: "euclidean" or "cosine".
        scale: By default, 1 for the first and 10 for the second.
        learn_scale: Whether the scale is meta-learned.
        ways: The number of classes. By default it is read from the labels, which waits for a GPU.

    Example:
        >>> support, labels = torch.tensor([[0.0], [2.0], [5.0]]), torch.tensor([0, 0, 1])
        >>> PrototypeHead()(support, labels, torch.tensor([[2.0]])).round()
        tensor([[-1., -9.]])
    """

    def __init__(
        self,
        metric: Metric = "euclidean",
        scale: float | None = None,
        *,
        learn_scale: bool = False,
        ways: int | None = None,
    ) -> None:
        super().__init__()
        _check_metric(metric)
        scale = _DEFAULT_SCALES[metric] if scale is None else check_positive("scale", scale)
        self.metric: Metric = metric
        self.scale = nn.Parameter(torch.tensor(scale)) if learn_scale else scale
        self.ways = None if ways is None else check_count("ways", ways)

    def forward(self, support: Tensor, labels: Tensor, features: Tensor) -> Tensor:
        return prototype_logits(support, labels, features, self.metric, self.scale, self.ways)

    def for_tasks(self, support: Tensor, labels: Tensor, features: Tensor) -> Tensor:
        """`forward` on `[tasks, rows, features]`, for tasks with equally many classes."""
        _check_metric(self.metric)
        if labels.is_floating_point() or labels.shape != support.shape[:2]:
            raise ValueError("prototypes need an integer label for each support row")
        ways = self.ways or int(_ClassCount.forward(labels))
        return _logits(support, labels, features, self.metric, self.scale, ways)

    def extra_repr(self) -> str:
        return f"metric={self.metric!r}"
