"""Works with `torch.amp.GradScaler`, which leaves `grad_scale` and `found_inf` on the optimizer."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from metaopt.learners.closure import Gradients


class LossScaling:
    """What the scaler, if there is one, has said about the step inside this block."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._attributes = vars(optimizer)
        self.overflow: Tensor | None = self._attributes.get("found_inf")
        self._scale: Tensor | None = self._attributes.get("grad_scale")

    def __enter__(self) -> "LossScaling":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None:
            # The scaler would not remove these, and would multiply the next scale by this one.
            self._attributes.pop("grad_scale", None)
            self._attributes.pop("found_inf", None)

    def check_closure_can_run(self) -> None:
        if self.overflow is not None and self._scale is None:
            raise RuntimeError(
                "GradScaler.unscale_() ran before the closure, whose gradients would stay scaled"
            )

    def unscale(self, gradients: Gradients) -> Gradients:
        if self._scale is not None and gradients:
            with torch.no_grad():
                torch._foreach_div_(list(gradients.values()), self._scale)
        return gradients
