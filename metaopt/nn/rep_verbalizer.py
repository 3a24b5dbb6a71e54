"""A verbalizer that needs no label words."""

from torch import Tensor

from metaopt.nn.prototypes import PrototypeHead, prototype_logits


def rep_verbalizer(
    support: Tensor,
    labels: Tensor,
    states: Tensor,
    scale: float | Tensor = 10.0,
    ways: int | None = None,
) -> Tensor:
    """The function behind `RepVerbalizer`."""
    return prototype_logits(support, labels, states, "cosine", scale, ways)


class RepVerbalizer(PrototypeHead):
    """A readout that represents a class by its support texts' mean state (Jiang et al., 2023).

    With h a text's hidden state at the mask, the logits are::

        logit(c) = scale * cos(h, mean of h over the support texts of class c)

    That is a `PrototypeHead` with the cosine metric, and it takes the same options.

    Example:
        >>> import torch
        >>> support, labels = torch.tensor([[1.0, 0], [3, 0], [0, 1]]), torch.tensor([0, 0, 1])
        >>> RepVerbalizer()(support, labels, torch.tensor([[3.0, 4]]))
        tensor([[6., 8.]])
    """

    def __init__(
        self, scale: float = 10.0, *, learn_scale: bool = False, ways: int | None = None
    ) -> None:
        super().__init__("cosine", scale, learn_scale=learn_scale, ways=ways)

    def forward(
        self, support: Tensor, labels: Tensor, features: Tensor, ways: int | None = None
    ) -> Tensor:
        return rep_verbalizer(support, labels, features, self.scale, ways or self.ways)

    def extra_repr(self) -> str:
        return "" if isinstance(self.scale, Tensor) else f"scale={self.scale}"
