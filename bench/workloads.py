"""The models and tasks that the learners are timed on."""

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
    is_normalised: bool = False
    tolerance = 0.02

    def build(self, device):
        model = metaopt.models.mlp(self.widths, self.activation)
        if self.is_normalised:
            model.insert(1, nn.LayerNorm(self.widths[1]))
        model.to(device)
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
    "wide, normalised": Workload((768, 512, 512, 5), nn.ReLU, F.cross_entropy, 16, 5, True),
}


class ImageWorkload(NamedTuple):
    """Conv4 on 5-way 5-shot tasks."""

    colours: int
    channels: int
    size: int
    tasks: int
    rows = 25
    loss_fn = staticmethod(F.cross_entropy)
    tolerance = 0.1  # in float32, rounding changes which values win their pooling windows

    def build(self, device):
        model = metaopt.models.conv4(self.colours, self.channels, 5, self.size).to(device)
        x = torch.randn(self.tasks, self.rows, self.colours, self.size, self.size, device=device)
        return model, x, torch.randint(5, x.shape[:2], device=device)

    def flops(self, products, first_layer_products):
        """Of direct convolutions, which Winograd's can beat."""
        first = first_layer_products * self.colours * self.size**2
        rest = products * self.channels * sum((self.size >> level) ** 2 for level in (1, 2, 3))
        return 2 * 9 * self.channels * (first + rest) * self.rows * self.tasks


IMAGE_WORKLOADS = {"omniglot": ImageWorkload(1, 64, 28, 8), "mini": ImageWorkload(3, 32, 84, 4)}


def channels_last(model, *data):
    def convert(tensor):
        images = tensor.flatten(0, 1).to(memory_format=torch.channels_last)
        return images.unflatten(0, tensor.shape[:2])

    converted = [convert(tensor) if tensor.dim() == 5 else tensor for tensor in data]
    return model.to(memory_format=torch.channels_last), *converted


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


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
