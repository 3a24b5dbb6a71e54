"""The optimizer inside a learned weighting."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from metaopt.ops.multi_tensor import OuterOperands, outer_step_


class Adam(nn.Module):
    """Adam with torch's default constants, whose step a flag on the device can cancel.

    Its state lives in buffers, so it moves, saves and loads with the module that owns it.
    """

    def __init__(self, params: Sequence[Tensor]) -> None:
        super().__init__()
        if not params:
            raise ValueError("the network has no parameters to learn")
        if any(isinstance(param, nn.UninitializedParameter) for param in params):
            raise ValueError("the network has lazy layers: call it once first")
        for index, param in enumerate(params):
            self.register_buffer(f"exp_avg_{index}", torch.zeros_like(param))
            self.register_buffer(f"exp_avg_sq_{index}", torch.zeros_like(param))
            self.register_buffer(f"step_{index}", param.new_zeros((), dtype=torch.int64))

    def step(
        self, params: Sequence[Tensor], gradients: Mapping[int, Tensor], lr: float, skip: Tensor
    ) -> None:
        """Steps the parameters at the places that `gradients` has, unless `skip` is set."""

        def state(name: str) -> list[Tensor]:
            return [getattr(self, f"{name}_{index}") for index in gradients]

        weights = [params[index] for index in gradients]
        # With gamma = 1, STORM's estimate and previous weights are scratch space.
        operands = OuterOperands(
            weights,
            list(gradients.values()),
            previous_gradients=[],
            estimates=[torch.zeros_like(weight) for weight in weights],
            anchors=[torch.empty_like(weight) for weight in weights],
            exp_avgs=state("exp_avg"),
            exp_avg_sqs=state("exp_avg_sq"),
            steps=state("step"),
            lookahead_gammas=[],
        )
        outer_step_(
            operands,
            skip,
            lr=lr,
            gamma=1.0,
            weight_decay=0.0,
            betas=(0.9, 0.999),
            eps=1e-8,
            maximize=False,
        )
