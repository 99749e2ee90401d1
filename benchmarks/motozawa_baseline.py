"""The paper's two networks on every crop of a volume: the baseline for speed."""

from collections.abc import Callable

import numpy as np
import torch

from maculink_models.arrays import Floats, Pixels
from maculink_models.oct.motozawa_crops import TRACING_BAND, extract_crops
from maculink_models.oct.predictors.factory import load_network
from maculink_models.oct.preprocessing import preprocess_bscan
from maculink_models.runtime.bundle import find_bundle
from maculink_models.types import PixelSpacing

Baseline = Callable[[Pixels], list[Floats]]
_BUNDLE, _BATCH_SIZE = "oct-motozawa", 32


def extract_volume_crops(bscans: Pixels, spacing: PixelSpacing) -> Pixels:
    """Return (3 x B-scans, 1, 224, 224)."""
    scans = (preprocess_bscan(pixels, spacing, TRACING_BAND) for pixels in bscans)
    return np.concatenate([extract_crops(scan).pixels for scan in scans])[:, None]


def build_eager_baseline(device: str = "cpu") -> Baseline:
    """Return plain float32 PyTorch, in the paper's batches of 32."""
    networks = list(load_network(find_bundle(_BUNDLE)).to(device).children())

    @torch.inference_mode()
    def classify_crops(crops: Pixels) -> list[Floats]:
        batches = torch.from_numpy(crops).to(device).float().split(_BATCH_SIZE)
        return [
            torch.cat([network(batch)[0] for batch in batches]).cpu().numpy()
            for network in networks
        ]

    return classify_crops
