"""The default network: one pass over a band gives findings, ordered surfaces and fluid maps."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from maculink_models.oct.anatomy import (
    CHANNELS,
    FLUID_CHANNELS,
    OUTPUT_STRIDE,
    Layer,
    Surface,
)
from maculink_models.runtime.backbones import create_backbone

_DECODER_WIDTHS = (32, 48, 64, 64)
"""Channels at strides 4, 8, 16 and 32."""
_HEAD_WIDTH = 96
_REFINEMENT_ROWS, _UNCERTAINTY_ROWS = 3, 12
"""Half-heights of the windows around a surface, in rows of the layer maps."""


class SegmentationNetwork(nn.Module):
    """A pretrained encoder, a feature-pyramid decoder and a classification head.

    A B-scan's odds of a finding are the sum of its cells' odds. One small lesion is therefore
    sufficient at any scan width, and the cell map is the heatmap.
    """

    def __init__(
        self, backbone: str, channels: Sequence[str] = CHANNELS, *, pretrained: bool = False
    ) -> None:
        """`channels` names the cell maps. The last, `fluid`, is derived from `irf` and `srf`."""
        super().__init__()
        self._fluid_indices = [channels.index(name) for name in FLUID_CHANNELS]
        self.encoder = create_backbone(
            backbone, pretrained=pretrained, strides=(4, 8, 16, 32), in_chans=1
        )
        encoder_widths = self.encoder.feature_info.channels()
        fine, middle, coarse, context = _DECODER_WIDTHS
        self.laterals = nn.ModuleList(
            _build_block(in_width, width, 1)
            for in_width, width in zip(encoder_widths, _DECODER_WIDTHS, strict=True)
        )
        self.decoder = nn.ModuleList(
            [
                _build_block(fine, fine, 3),
                _build_block(middle, fine, 3),
                _build_block(coarse, middle, 3),
                _build_block(context, coarse, 3),
            ]
        )
        upscale = 4 // OUTPUT_STRIDE
        map_count = len(Layer) + len(FLUID_CHANNELS)
        self.pixel_head = nn.Sequential(
            nn.Conv2d(fine, map_count * upscale**2, 1), nn.PixelShuffle(upscale)
        )
        classifier = nn.Conv2d(_HEAD_WIDTH, len(channels) - 1, 1)
        assert classifier.bias is not None
        nn.init.constant_(classifier.bias, -6.0)
        self.cell_head = nn.Sequential(
            _build_block(fine + coarse + encoder_widths[2], _HEAD_WIDTH, 1),
            _build_block(_HEAD_WIDTH, _HEAD_WIDTH, 1),
            classifier,
        )

    def forward(self, bands: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Run inference on (n, 1, rows, columns) bands with values from 0 to 255.

        Returns:
            cells: (n, CHANNELS, rows / 16, columns / 16) logits.
            surfaces: (n, Surface, columns / 2) band rows, non-decreasing along axis 1.
            uncertainty: the same shape; the expected number of nearby band rows on the wrong side.
            fluid: (n, 2, rows / 2, columns / 2) probabilities of IRF and SRF.
        """
        cells, maps = self.compute_logits(bands)
        # ONNX Runtime's Softmax is several times slower than this on any axis but the last.
        logits = maps[:, : len(Layer)].float()
        odds = (logits - logits.amax(dim=1, keepdim=True)).exp()
        layers = odds / odds.sum(dim=1, keepdim=True)
        fluid = layers[:, Layer.RETINA : Layer.RPE] * maps[:, len(Layer) :].sigmoid()
        return cells, *decode_surfaces(layers), fluid

    def compute_logits(self, bands: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cell logits, and the layer logits followed by the two fluid logits.

        The fluid logits are conditional on the layer: IRF on retina, SRF on subretinal space.
        """
        features = self.encoder((bands - 80) / 64)
        merged = [self.laterals[-1](features[-1])]
        for level in (2, 1, 0):
            upsampled = functional.interpolate(
                self.decoder[level + 1](merged[-1]), scale_factor=2.0, mode="bilinear"
            )
            merged.append(upsampled + self.laterals[level](features[level]))
        decoded = self.decoder[0](merged[-1])
        pooled = functional.max_pool2d(decoded, 4)
        cells = self.cell_head(torch.cat([pooled, merged[1], features[2]], dim=1)).float()
        irf, srf = (cells[:, index, None] for index in self._fluid_indices)
        fluid = torch.maximum(irf, srf) + functional.softplus(-(irf - srf).abs())
        return torch.cat([cells, fluid], dim=1), self.pixel_head(decoded)


def decode_surfaces(layers: Tensor) -> tuple[Tensor, Tensor]:
    """Convert (n, Layer, rows, columns) probabilities to ordered surfaces and their uncertainty.

    In each column, a surface takes the row that minimises the expected number of pixels on its
    wrong side. A misclassified region in the vitreous or the choroid therefore does not move it.
    """
    above = [layers[:, 0]]
    for surface in range(1, len(Surface)):
        above.append(above[-1] + layers[:, surface])
    totals = functional.pad(torch.stack(above, dim=1).cumsum(dim=2), (0, 0, 1, 0))
    rows = torch.arange(totals.shape[2], device=totals.device)[:, None]
    best = (totals - rows / 2).argmax(dim=2, keepdim=True)

    def get_totals(offset: int) -> tuple[Tensor, Tensor]:
        indices = (best + offset).clamp(0, layers.shape[2])
        return indices[:, :, 0], totals.gather(2, indices)[:, :, 0]

    # The probability mass within a few rows gives the sub-pixel position.
    (start, start_total), (_, stop_total) = (
        get_totals(-_REFINEMENT_ROWS),
        get_totals(_REFINEMENT_ROWS),
    )
    positions = start + stop_total - start_total
    (first, first_total), (middle, middle_total), (_, last_total) = map(
        get_totals, (-_UNCERTAINTY_ROWS, 0, _UNCERTAINTY_ROWS)
    )
    uncertainty = (middle - first - middle_total + first_total) + (last_total - middle_total)
    ordered = [positions[:, 0]]
    for surface in range(1, len(Surface)):
        ordered.append(torch.maximum(ordered[-1], positions[:, surface]))
    return torch.stack(ordered, dim=1) * OUTPUT_STRIDE - 0.5, uncertainty * OUTPUT_STRIDE


def _build_block(in_channels: int, out_channels: int, kernel_size: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )
