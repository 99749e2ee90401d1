"""The landmark detector (graph `survey`): subject, fovea, disc and scale from a thumbnail."""

import math

import torch
from torch import Tensor, nn

from maculink_models.fundus.landmarks import THUMBNAIL_PX, Subject
from maculink_models.fundus.networks.blocks import Backbone, build_convolution

_BACKBONE = "mobilenetv3_large_100.ra_in1k"
_STRIDE = 16
_CHANNELS = 64
_TYPICAL_DISTANCE = 0.35


class LandmarkDetector(nn.Module):
    """Every grid cell votes for each landmark's position, so an occluded one is found too.

    Attribute names and `OUTPUTS` are stored in bundles. `log_reach` is the log of the distance
    from disc to fovea, as a fraction of the field's side.
    """

    OUTPUTS = ("subject", "fovea", "disc", "log_reach")
    cells: Tensor

    def __init__(self, *, pretrained: bool) -> None:
        super().__init__()
        self.trunk = Backbone(_BACKBONE, (_STRIDE,), pretrained=pretrained)
        # timm keeps the stages that come after the last one asked for.
        del self.trunk.body.blocks[5:]
        self.narrow = build_convolution(self.trunk.channels[0], _CHANNELS)
        self.context = nn.ModuleList(
            build_convolution(_CHANNELS, _CHANNELS, 3, dilation) for dilation in (1, 2, 3)
        )
        self.ballots = nn.Conv2d(_CHANNELS, 6, 1)
        self.whole = nn.Linear(2 * _CHANNELS, len(Subject) + 1)
        coordinates = (torch.arange(THUMBNAIL_PX // _STRIDE) + 0.5) * _STRIDE / THUMBNAIL_PX
        cells = torch.stack(torch.meshgrid(coordinates, coordinates, indexing="xy")).flatten(1)
        self.register_buffer("cells", cells, persistent=False)

    def predict_votes(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the subject's logits, the log distance, and the votes' logits and positions."""
        features = self.narrow(self.trunk(images)[0])
        for layer in self.context:
            features = features + layer(features)
        pooled = self.whole(torch.cat([features.mean((2, 3)), features.amax((2, 3))], 1))
        votes = self.ballots(features).flatten(2).unflatten(1, (2, 3))
        positions = self.cells + 0.05 * votes[:, :, 1:]
        return (
            pooled[:, 1:],
            0.2 * pooled[:, :1] + math.log(_TYPICAL_DISTANCE),
            votes[:, :, :1],
            positions,
        )

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        subject, log_distance, logits, positions = self.predict_votes(images)
        # A low temperature keeps two competing modes from averaging to a point between them.
        landmarks = ((3 * logits).softmax(3) * positions).sum(3)
        return subject, landmarks[:, 0], landmarks[:, 1], log_distance
