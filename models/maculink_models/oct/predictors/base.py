"""The interface between `OctGrader` and a bundle's networks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import numpy as np

from maculink_models.arrays import Floats, Pixels
from maculink_models.calibration import OperatingPoint
from maculink_models.oct.anatomy import CELL_STRIDE
from maculink_models.oct.preprocessing import BandConfig, BScan, Retina
from maculink_models.runtime.bundle import Bundle
from maculink_models.types import BScanProfile, FluidAreas

if TYPE_CHECKING:
    from torch import nn

BSCAN_GRAPH = "bscan"
"""Name of the only graph of a bundle whose network takes a whole band."""
HEATMAP_SHAPE = (64, 64)

_CENTRAL_DISC_RADIUS_MM = 1.0
_HEATMAP_TEMPERATURE = 3.0


@dataclass(frozen=True)
class BScanSegmentation:
    mask: Pixels
    """`FluidLabel` values over the whole B-scan, with the shape of `Retina.image`."""
    areas: FluidAreas
    profile: BScanProfile


@dataclass(frozen=True)
class BScanPrediction:
    """A predictor's output for one B-scan, before calibration."""

    unusable: str | None = None
    logits: Mapping[str, float] = field(default_factory=dict)
    """Uncalibrated, for each finding that was assessed."""
    heatmaps: Mapping[str, Floats] = field(default_factory=dict)
    """`HEATMAP_SHAPE` maps over the whole B-scan, from 0 to 1 at the strongest evidence."""
    central_disc: bool = False
    shows_fovea: bool | None = None
    segmentation: BScanSegmentation | None = None


class Predictor(Protocol):
    band_config: BandConfig

    def __init__(self, bundle: Bundle, device: str, threads: int | None) -> None: ...

    @staticmethod
    def load_network(bundle: Bundle) -> "nn.Module":
        """Return the bundle's trained torch network, with one child for each graph."""

    def predict(self, bscans: Sequence[BScan]) -> list[BScanPrediction]:
        """Predict B-scans of one shape, all of which passed the quality rules."""


def read_operating_points(bundle: Bundle) -> dict[str, OperatingPoint]:
    """Return the findings that the manifest lists under `thresholds`; its scalars are gates."""
    return {
        name: OperatingPoint.from_manifest(entry)
        for name, entry in bundle.thresholds.items()
        if isinstance(entry, Mapping)
    }


def compute_central_logit(cells: Floats, config: BandConfig) -> float:
    """Pool a (rows, columns) map of cell logits over the 2 mm around the scan's centre."""
    offsets = np.arange(cells.shape[1]) - (cells.shape[1] - 1) / 2
    is_central = np.abs(offsets) * CELL_STRIDE * config.lateral_mm <= _CENTRAL_DISC_RADIUS_MM
    return float(np.logaddexp.reduce(cells[:, is_central], axis=None))


def build_heatmaps(retina: Retina, cells: Mapping[str, Floats]) -> dict[str, Floats]:
    """Convert maps of cell logits over the band to heatmaps over the whole B-scan."""
    logits = np.stack(list(cells.values()), axis=-1)
    evidence = np.exp((logits - logits.max(axis=(0, 1))) / _HEATMAP_TEMPERATURE)
    restored = np.atleast_3d(retina.restore_map(evidence, HEATMAP_SHAPE))
    return {name: restored[..., index] for index, name in enumerate(cells)}
