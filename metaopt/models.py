"""The standard networks of few-shot learning, as ordinary `nn.Sequential` modules."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from torch import nn

from metaopt._checks import check_count


def mlp(
    widths: Sequence[int], activation: Callable[[], nn.Module] = nn.ReLU, bias: bool = True
) -> nn.Sequential:
    """Linear layers of the given widths, inputs first, with an activation between each two.

    Example:
        >>> len(mlp([1, 40, 40, 1]))
        5
    """
    if len(widths) < 2:
        raise ValueError(f"widths must include the inputs and the outputs, not just {widths}")
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(check_count("each width", width) for width in widths):
        layers += [nn.Linear(inputs, outputs, bias=bias), activation()]
    return nn.Sequential(*layers[:-1])


def conv4(
    in_channels: int = 1, channels: int = 64, outputs: int | None = None, image_size: int = 28
) -> nn.Sequential:
    """Four blocks of 3x3 convolution, batch norm, ReLU and 2x2 max pooling, then a linear head.

    Args:
        in_channels: Channels of the images.
        channels: Channels of every block.
        outputs: Width of the head. With `None`, the network returns the flattened features.
        image_size: Height and width of the images, which set the head's inputs.
    """
    check_count("image_size", image_size, least=16)
    layers: list[nn.Module] = []
    for inputs in (in_channels, channels, channels, channels):
        convolution = nn.Conv2d(inputs, channels, kernel_size=3, padding=1)
        layers += [convolution, nn.BatchNorm2d(channels), nn.ReLU(), nn.MaxPool2d(2)]
    layers.append(nn.Flatten())
    if outputs is not None:
        layers.append(nn.Linear(channels * (image_size // 16) ** 2, outputs))
    return nn.Sequential(*layers)
