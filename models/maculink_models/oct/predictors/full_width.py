"""The classifier of release 0.1, which sites may still have active. It does not segment."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from maculink_models.arrays import Floats
from maculink_models.oct.predictors.base import (
    BSCAN_GRAPH,
    BScanPrediction,
    build_heatmaps,
    compute_central_logit,
    read_operating_points,
)
from maculink_models.oct.preprocessing import BandConfig, BScan, Retina
from maculink_models.oct.quality import UNREADABLE
from maculink_models.runtime.bundle import Bundle
from maculink_models.runtime.engine import open_engine

if TYPE_CHECKING:
    from torch import nn

_CHANNELS = ("amd", "fluid", "disc", "no_retina")


class FullWidthPredictor:
    def __init__(self, bundle: Bundle, device: str, threads: int | None) -> None:
        self.band_config = BandConfig(**bundle.preprocessing)
        self._engine = open_engine(bundle, BSCAN_GRAPH, device, threads, self.load_network)
        self._thresholds = bundle.thresholds
        self._channel_indices = {
            name: _CHANNELS.index(name) for name in read_operating_points(bundle)
        }

    @staticmethod
    def load_network(bundle: Bundle) -> "nn.Module":
        from torch import nn

        from maculink_models.oct.networks.full_width import FullWidthNetwork
        from maculink_models.runtime.weights import load_weights

        network = FullWidthNetwork(bundle.architecture["backbone"], len(_CHANNELS))
        return load_weights(nn.ModuleDict({BSCAN_GRAPH: network}), bundle)

    def predict(self, bscans: Sequence[BScan]) -> list[BScanPrediction]:
        outputs = self._engine.run(np.stack([bscan.band for bscan in bscans])[:, None])
        return [
            self._build_prediction(bscan.retina, logits, cells)
            for bscan, logits, cells in zip(
                bscans, outputs["logits"], outputs["cells"], strict=True
            )
        ]

    def _build_prediction(self, retina: Retina, logits: Floats, cells: Floats) -> BScanPrediction:
        no_retina = logits[_CHANNELS.index("no_retina")] > self._thresholds["no_retina_logit"]
        if no_retina or not np.isfinite(cells).all():
            return BScanPrediction(UNREADABLE)
        disc_logit = compute_central_logit(cells[_CHANNELS.index("disc")], self.band_config)
        indices = self._channel_indices.items()
        return BScanPrediction(
            logits={name: float(logits[index]) for name, index in indices},
            heatmaps=build_heatmaps(retina, {name: cells[index] for name, index in indices}),
            central_disc=disc_logit > self._thresholds["disc_logit"],
        )
