"""The network of release 0.1: a backbone, and a logit for each channel in each cell of a band."""

from torch import Tensor, nn
from torch.nn import functional

from maculink_models.runtime.backbones import create_backbone

_HEAD_WIDTH = 96


class FullWidthNetwork(nn.Module):
    """The attribute names are the tensor names of stored bundles."""

    def __init__(self, backbone: str, channel_count: int) -> None:
        super().__init__()
        self.trunk = create_backbone(backbone, pretrained=False, in_chans=1)
        self.fine, self.coarse = map(_build_projection, self.trunk.feature_info.channels()[-2:])
        classifier = nn.Conv2d(_HEAD_WIDTH, channel_count, 1)
        self.head = nn.Sequential(nn.ReLU(), _build_projection(_HEAD_WIDTH), nn.ReLU(), classifier)

    def forward(self, bands: Tensor) -> tuple[Tensor, Tensor]:
        """Return (n, channels) logits and the (n, channels, rows / 16, columns / 16) cells."""
        *_, fine, coarse = self.trunk((bands - 80) / 64)
        context = functional.interpolate(self.coarse(coarse), scale_factor=2.0, mode="bilinear")
        cells = self.head(self.fine(fine) + context)
        return cells.flatten(2).logsumexp(dim=2), cells


def _build_projection(channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(channels, _HEAD_WIDTH, 1, bias=False), nn.BatchNorm2d(_HEAD_WIDTH)
    )
