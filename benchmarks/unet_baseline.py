"""A plain U-Net on ONNX Runtime, as segmentation tools run it. It is untrained: for timing only."""

import io
import itertools
import warnings
from collections.abc import Callable

import numpy as np
import onnxruntime
import torch
from torch import nn

from maculink_models.arrays import Pixels

_CHANNELS = (64, 128, 256, 512)
_CLASS_COUNT = 4


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.ModuleList(
            _build_block(*pair) for pair in itertools.pairwise((1, *_CHANNELS))
        )
        pairs = list(itertools.pairwise(reversed(_CHANNELS)))
        self.upsampling = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, stride=2) for pair in pairs)
        self.decoder = nn.ModuleList(_build_block(*pair) for pair in pairs)
        self.head = nn.Conv2d(_CHANNELS[0], _CLASS_COUNT, 1)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        skips = [self.encoder[0](images)]
        for block in self.encoder[1:]:
            skips.append(block(nn.functional.max_pool2d(skips[-1], 2)))
        features = skips.pop()
        for upsample, block in zip(self.upsampling, self.decoder, strict=True):
            features = block(torch.cat([upsample(features), skips.pop()], dim=1))
        return self.head(features)


def build_unet_baseline(shape: tuple[int, int]) -> Callable[[Pixels], object]:
    """Return a function that segments B-scans of `shape`, whose sides are multiples of 8."""
    graph = io.BytesIO()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        example = (torch.zeros(1, 1, *shape),)
        torch.onnx.export(UNet().eval(), example, graph, input_names=["images"], dynamo=False)
    session = onnxruntime.InferenceSession(graph.getvalue(), providers=["CPUExecutionProvider"])

    def segment_bscans(bscans: Pixels) -> object:
        inputs = (bscan[None, None].astype(np.float32) for bscan in bscans)
        return [session.run(None, {"images": images})[0].argmax(axis=1) for images in inputs]

    return segment_bscans


def _build_block(input_channels: int, output_channels: int) -> nn.Sequential:
    layers = []
    for channels in (input_channels, output_channels):
        convolution = nn.Conv2d(channels, output_channels, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(output_channels), nn.ReLU()]
    return nn.Sequential(*layers)
