"""Models as users write them, which no kernel was tuned on."""

from itertools import pairwise

import torch.nn.functional as F
from torch import nn


class ResidualBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        layers = []
        for channels in (inputs, outputs, outputs):
            convolution = nn.Conv2d(channels, outputs, 3, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(outputs), nn.LeakyReLU(0.1)]
        self.path = nn.Sequential(*layers[:-1])
        self.skip = nn.Sequential(
            nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs)
        )

    def forward(self, x):
        return F.max_pool2d(F.leaky_relu(self.path(x) + self.skip(x), 0.1), 2)


def resnet12(ways):
    blocks = [ResidualBlock(*sizes) for sizes in pairwise((3, 64, 128, 256, 512))]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, ways))


class Recurrent(nn.Module):
    def __init__(self, inputs, width, ways):
        super().__init__()
        self.body, self.head = nn.LSTM(inputs, width, batch_first=True), nn.Linear(width, ways)

    def forward(self, x):
        return self.head(self.body(x)[0][:, -1])


def transformer(width, tokens, ways):
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True)
    return nn.Sequential(
        nn.TransformerEncoder(layer, 2), nn.Flatten(), nn.Linear(width * tokens, ways)
    )
