"""The cascade of Motozawa et al., 2019: normal against AMD, and only then fluid against none."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from maculink_models.oct.motozawa_crops import (
    CASCADE_STAGES,
    TRACING_BAND,
    CropConfig,
    extract_crops,
)
from maculink_models.oct.predictors.base import (
    HEATMAP_SHAPE,
    BScanPrediction,
    read_operating_points,
)
from maculink_models.oct.preprocessing import BScan
from maculink_models.runtime.bundle import Bundle
from maculink_models.runtime.engine import open_engine

if TYPE_CHECKING:
    from torch import nn


class MotozawaPredictor:
    def __init__(self, bundle: Bundle, device: str, threads: int | None) -> None:
        self.band_config = TRACING_BAND
        self._crop_config = CropConfig(**bundle.preprocessing)
        self._operating_points = read_operating_points(bundle)
        self._engines = {
            name: open_engine(bundle, name, device, threads, self.load_network)
            for name in CASCADE_STAGES
        }

    @staticmethod
    def load_network(bundle: Bundle) -> "nn.Module":
        from maculink_models.oct.networks.motozawa import build_cascade
        from maculink_models.runtime.weights import load_weights

        return load_weights(build_cascade(), bundle)

    def predict(self, bscans: Sequence[BScan]) -> list[BScanPrediction]:
        return [self._run_cascade(bscan) for bscan in bscans]

    def _run_cascade(self, bscan: BScan) -> BScanPrediction:
        crops = extract_crops(bscan, self._crop_config)
        logits, heatmaps = {}, {}
        for name, engine in self._engines.items():
            outputs = engine.run(crops.pixels[:, None])
            # Any crop of three is positive exactly when the maximum logit is.
            logits[name] = float(outputs["logits"].max())
            activation = outputs["maps"].clip(0)
            heatmaps[name] = crops.restore_maps(
                activation / (activation.max() + 1e-6), HEATMAP_SHAPE
            )
            if logits[name] < self._operating_points[name].logit:
                break
        return BScanPrediction(logits=logits, heatmaps=heatmaps)
