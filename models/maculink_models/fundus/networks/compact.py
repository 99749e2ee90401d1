"""The default network: the paper's heads on a compact backbone that also segments lesions.

Module attribute names are the tensor names of stored bundles.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from maculink_models.fundus import areds
from maculink_models.fundus.config import FundusArchitecture
from maculink_models.fundus.networks.blocks import (
    Backbone,
    Predictions,
    build_convolution,
    build_head,
    build_shared_layers,
)
from maculink_models.fundus.preprocessing import (
    MACULA_PREPROCESSING,
    Landmarks,
    compute_fovea_distance_um,
)

LESION_STRIDE = 8
_CHANNELS = 128
_FINE_CHANNELS = 48
_AREA_THRESHOLD_COUNT = 24
_EVIDENCE_TENSORS = (
    "local_evidence.weight",
    "local_evidence.bias",
    "pooled_evidence.1.weight",
    "pooled_evidence.1.bias",
)


class CompactNetwork(nn.Module):
    """Its input is centred on the fovea at a fixed scale, so the AREDS grid is a constant."""

    radius: Tensor
    grid: Tensor
    rungs: Tensor

    def __init__(self, architecture: FundusArchitecture, *, pretrained: bool) -> None:
        super().__init__()
        self.architecture = architecture
        self.trunk = Backbone(
            architecture.trunk, (8, 16, 32), pretrained=pretrained, drop_path_rate=0.2
        )
        fine, middle, coarse = self.trunk.channels
        self.from_coarse = build_convolution(coarse, _CHANNELS)
        self.from_middle = build_convolution(middle, _CHANNELS)
        self.from_fine = build_convolution(fine, _FINE_CHANNELS)
        self.merge = build_convolution(_CHANNELS + 1, _CHANNELS, 3)
        self.narrow = build_convolution(_CHANNELS, _FINE_CHANNELS)
        self.refine = build_convolution(_FINE_CHANNELS, _FINE_CHANNELS, 3)
        self.lesions = nn.Conv2d(_FINE_CHANNELS, len(areds.CHARACTERISTICS), 1)

        self.evidence_names = (*architecture.binary_outputs, *architecture.terms)
        self.local_evidence = nn.Conv2d(_CHANNELS, len(self.evidence_names), 1)
        self.pooled_evidence = nn.Sequential(
            nn.Dropout(0.3), nn.Linear(2 * _CHANNELS, len(self.evidence_names))
        )
        self.shared = build_shared_layers(_AREA_THRESHOLD_COUNT * len(areds.CHARACTERISTICS))
        self.heads = nn.ModuleDict(
            {name: build_head(grade_count) for name, grade_count in architecture.scales.items()}
        )
        for layer, prior_logit in ((self.lesions, -7.0), (self.local_evidence, -2.0)):
            assert layer.bias is not None
            nn.init.constant_(layer.bias, prior_logit)

        assert MACULA_PREPROCESSING.um_per_px is not None
        cell_count = MACULA_PREPROCESSING.size_px // LESION_STRIDE
        um_per_cell = MACULA_PREPROCESSING.um_per_px * LESION_STRIDE
        centre = Landmarks(((cell_count - 1) / 2,) * 2, um_per_cell)
        distance_um = torch.from_numpy(compute_fovea_distance_um(centre, cell_count))
        radius = distance_um[None, None] / areds.GRID_RADIUS_UM
        self.register_buffer("radius", functional.avg_pool2d(radius, 2), persistent=False)
        self.register_buffer("grid", (radius <= 1).float(), persistent=False)
        log_area_thresholds = torch.linspace(-2.5, 5, _AREA_THRESHOLD_COUNT)
        self.register_buffer("rungs", log_area_thresholds, persistent=False)

    def copy_weights_from(self, parent: "CompactNetwork") -> None:
        """Copy the weights of `parent`. Outputs that it lacks keep their initial weights."""
        weights, parent_weights = self.state_dict(), parent.state_dict()
        for tensor_name in _EVIDENCE_TENSORS:
            for name, row in zip(parent.evidence_names, parent_weights[tensor_name], strict=True):
                if name in self.evidence_names:
                    weights[tensor_name][self.evidence_names.index(name)] = row
        self.load_state_dict(parent_weights | {name: weights[name] for name in _EVIDENCE_TENSORS})

    def compute_log_areas(self, coverage: Tensor) -> Tensor:
        """Return the log of each lesion's area in the grid, in cells, from (N, 4, 48, 48)."""
        return ((coverage * self.grid).sum((2, 3)) + 0.05).log()

    def predict(self, images: Tensor) -> Predictions:
        """Return every output by name, `terms` included, for (N, 3, 384, 384) from 0 to 255."""
        fine, middle, coarse = self.trunk(images)
        coarse = self.from_coarse(coarse)
        merged = self.from_middle(middle) + _upsample_features(coarse)
        radius = torch.ones_like(merged[:, :1]) * self.radius.to(merged.dtype)
        merged = self.merge(torch.cat([merged, radius], 1))
        fine = self.from_fine(fine) + _upsample_features(self.narrow(merged))
        lesions = self.lesions(self.refine(fine))

        fovea_weights = (-2 * self.radius.square()).exp()
        central = (merged * fovea_weights).mean((2, 3)) / fovea_weights.mean()
        pooled = torch.cat([coarse.mean((2, 3)), central], 1)
        evidence = self.local_evidence(merged) + self.pooled_evidence(pooled)[..., None, None]
        # The image's odds are the mean of its cells' odds, so the map determines the decision.
        logits = evidence.flatten(2).logsumexp(2) - math.log(self.radius.numel())

        # The ordinal heads get only the areas, so a grade always rests on segmented lesions.
        # A thermometer encoding of each area converges much faster than the scalar.
        log_areas = self.compute_log_areas(lesions.sigmoid())
        shared = self.shared((4 * (log_areas[..., None] - self.rungs)).tanh().flatten(1))
        names = self.architecture.binary_outputs
        return {
            **{name: logits[:, index : index + 1] for index, name in enumerate(names)},
            **{name: head(shared) for name, head in self.heads.items()},
            "terms": logits[:, len(names) :],
            "evidence": evidence[:, : len(names)],
            "lesions": lesions,
        }

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        predictions = self.predict(images)
        return tuple(predictions[name] for name in self.architecture.outputs)


def _upsample_features(features: Tensor) -> Tensor:
    return functional.interpolate(features, scale_factor=2.0)
