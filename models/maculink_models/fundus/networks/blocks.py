"""Layers that several networks share. Buffer and attribute names are stored tensor names."""

from typing import Any

import torch
from torch import Tensor, nn

from maculink_models.runtime.backbones import create_backbone

type Predictions = dict[str, Tensor]

SHARED_FEATURES = 1024
_DROPOUT = 0.5


class Backbone(nn.Module):
    """Returns a timm network's feature maps at `strides`, for pixel values from 0 to 255."""

    mean: Tensor
    spread: Tensor

    def __init__(
        self, name: str, strides: tuple[int, ...], *, pretrained: bool, **options: Any
    ) -> None:
        super().__init__()
        self.body = create_backbone(name, pretrained=pretrained, strides=strides, **options)
        self.channels: list[int] = self.body.feature_info.channels()
        for buffer, key in (("mean", "mean"), ("spread", "std")):
            self.register_buffer(buffer, 255 * torch.tensor(self.body.pretrained_cfg[key]))

    def forward(self, images: Tensor) -> list[Tensor]:
        return list(self.body((images - self.mean[:, None, None]) / self.spread[:, None, None]))


def build_shared_layers(feature_count: int) -> nn.Sequential:
    """Return the layers that follow the pooling in the paper's Component 2."""
    return nn.Sequential(nn.Linear(feature_count, SHARED_FEATURES), nn.ReLU(), nn.Dropout(_DROPOUT))


def build_head(class_count: int) -> nn.Sequential:
    """Return the paper's Component 3, without its softmax."""
    return nn.Sequential(
        *(nn.Linear(SHARED_FEATURES, 256), nn.ReLU(), nn.Dropout(_DROPOUT)),
        *(nn.Linear(256, 128), nn.ReLU()),
        nn.Linear(128, class_count),
    )


def build_convolution(
    in_channels: int, out_channels: int, kernel_size: int = 1, dilation: int = 1
) -> nn.Sequential:
    """Return a size-preserving convolution with batch normalisation and ReLU."""
    padding = dilation * (kernel_size // 2)
    return nn.Sequential(
        nn.Conv2d(
            in_channels, out_channels, kernel_size, padding=padding, dilation=dilation, bias=False
        ),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(),
    )
