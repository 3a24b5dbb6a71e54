"""The readout that mixes a soft verbalizer with the hard one."""

import math

import torch
from torch import Tensor, nn

from metaopt.engines.task_loss import Readout
from metaopt.nn.rep_verbalizer import RepVerbalizer
from metaopt.prompting.reader import Reading


class Verbalizers(nn.Module):
    """Gives `log((1 - hard_weight) * softmax(soft's logits) + hard_weight * softmax(scores))`."""

    def __init__(self, soft: Readout) -> None:
        super().__init__()
        if not callable(soft) or isinstance(soft, type):
            raise TypeError(f"readout must be a function or a module instance, not {soft!r}")
        self.soft, self.hard_weight = soft, 0.0

    def forward(self, support: Reading, labels: Tensor, reading: Reading) -> Tensor:
        weight, scores = self.hard_weight, reading.scores
        if scores is not None and weight == 1:
            return scores.log_softmax(1)
        if scores is not None and isinstance(self.soft, RepVerbalizer):
            # Counting the classes in the labels would wait for a GPU.
            logits = self.soft(support.states, labels, reading.states, scores.shape[1])
        else:
            logits = self.soft(support.states, labels, reading.states)
        if scores is None or weight == 0:
            return torch.log_softmax(logits, 1)
        soft = logits.log_softmax(1) + math.log1p(-weight)
        hard = scores.log_softmax(1) + math.log(weight)
        # logaddexp's second derivative is NaN for a class that has no support text.
        return torch.stack([soft, hard]).logsumexp(0)

    def extra_repr(self) -> str:
        return f"hard_weight={self.hard_weight}"
