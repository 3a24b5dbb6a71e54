"""The MLPs and tasks that the learners are timed on."""

from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import metaopt


class Workload(NamedTuple):
    widths: tuple
    activation: type
    loss_fn: object
    tasks: int
    rows: int

    def build(self, device):
        model = metaopt.models.mlp(self.widths, self.activation).to(device)
        x = torch.randn(self.tasks, self.rows, self.widths[0], device=device)
        if self.loss_fn is F.cross_entropy:
            return model, x, torch.randint(self.widths[-1], x.shape[:2], device=device)
        return model, x, torch.rand(*x.shape[:2], self.widths[-1], device=device)

    def flops(self, products, first_layer_products):
        """For so many matrix products a layer, over all tasks."""
        first, *rest = (inputs * outputs for inputs, outputs in pairwise(self.widths))
        return 2 * (first_layer_products * first + products * sum(rest)) * self.rows * self.tasks


WORKLOADS = {
    "sine": Workload((1, 40, 40, 1), nn.ReLU, F.mse_loss, 25, 10),
    "head": Workload((640, 5), nn.ReLU, F.cross_entropy, 32, 25),
    "deep": Workload((8, 24, 24, 24, 24, 3), nn.Tanh, F.mse_loss, 16, 20),
    "classifier": Workload((50, 100, 10), nn.GELU, F.cross_entropy, 12, 30),
    "binary": Workload((13, 64, 32, 1), nn.SiLU, F.binary_cross_entropy_with_logits, 64, 8),
    "wide": Workload((768, 512, 512, 5), nn.ReLU, F.cross_entropy, 16, 5),
}


class OwnModule(nn.Module):
    """The same network as a user's own class, which has to be traced."""

    def __init__(self, sequential):
        super().__init__()
        self.layers = nn.ModuleList(sequential[::2])
        self.activation = sequential[1] if len(sequential) > 1 else None

    def forward(self, x):
        *hidden, head = self.layers
        for layer in hidden:
            x = self.activation(layer(x))
        return head(x)
