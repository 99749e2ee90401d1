"""The default method: findings, ordered surfaces and fluid from one network."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from maculink_models.arrays import Pixels
from maculink_models.oct.postprocessing import (
    BandOutputs,
    build_segmentation,
    is_ambiguous,
    lacks_layers,
)
from maculink_models.oct.predictors.base import (
    BSCAN_GRAPH,
    BScanPrediction,
    build_heatmaps,
    compute_central_logit,
    read_operating_points,
)
from maculink_models.oct.preprocessing import BandConfig, BScan
from maculink_models.oct.quality import UNREADABLE
from maculink_models.runtime.bundle import Bundle
from maculink_models.runtime.engine import open_engine

if TYPE_CHECKING:
    from torch import nn

OUTPUT_NAMES = ("cells", "surfaces", "uncertainty", "fluid")


class SegmentationPredictor:
    def __init__(self, bundle: Bundle, device: str, threads: int | None) -> None:
        self.band_config = BandConfig(**bundle.preprocessing)
        self._engine = open_engine(bundle, BSCAN_GRAPH, device, threads, self.load_network)
        self._channels: list[str] = bundle.architecture["channels"]
        self._thresholds = bundle.thresholds
        self._operating_points = read_operating_points(bundle)

    @staticmethod
    def load_network(bundle: Bundle) -> "nn.Module":
        from torch import nn

        from maculink_models.oct.networks.segmentation import SegmentationNetwork
        from maculink_models.runtime.weights import load_weights

        architecture = bundle.architecture
        network = SegmentationNetwork(architecture["backbone"], architecture["channels"])
        return load_weights(nn.ModuleDict({BSCAN_GRAPH: network}), bundle)

    def predict(self, bscans: Sequence[BScan]) -> list[BScanPrediction]:
        bands = np.stack([bscan.band for bscan in bscans])
        outputs = self._run_network(bands)
        # Only an ambiguous segmentation gets a second pass, on the mirror image. The choice
        # depends on the B-scan alone, so a volume gives one result however it was divided.
        indices = [
            index
            for index, output in enumerate(outputs)
            if is_ambiguous(output, self._list_findings(output))
        ]
        mirrored = self._run_network(bands[indices, :, ::-1], flip_outputs=True) if indices else []
        mirrored_by_index = dict(zip(indices, mirrored, strict=True))
        return [
            self._build_prediction(bscan, outputs[index], mirrored_by_index.get(index))
            for index, bscan in enumerate(bscans)
        ]

    def _run_network(self, bands: Pixels, *, flip_outputs: bool = False) -> list[BandOutputs]:
        outputs = self._engine.run(bands[:, None])
        cells, *arrays = (outputs[name][..., :: -1 if flip_outputs else 1] for name in OUTPUT_NAMES)
        peaks = cells.max(axis=(2, 3), keepdims=True)
        logits = peaks[:, :, 0, 0] + np.log(np.exp(cells - peaks).sum(axis=(2, 3)))
        return [
            BandOutputs(
                dict(zip(self._channels, logits[index].tolist(), strict=True)),
                dict(zip(self._channels, cells[index], strict=True)),
                *(array[index] for array in arrays),
            )
            for index in range(len(bands))
        ]

    def _list_findings(self, output: BandOutputs) -> list[str]:
        points = self._operating_points.items()
        return [name for name, point in points if output.logits[name] >= point.logit]

    def _build_prediction(
        self, bscan: BScan, output: BandOutputs, mirrored: BandOutputs | None
    ) -> BScanPrediction:
        is_finite = np.isfinite(list(output.logits.values())).all()
        is_rejected = output.logits["no_retina"] > self._thresholds["no_retina_logit"]
        if not is_finite or is_rejected or lacks_layers(output):
            return BScanPrediction(UNREADABLE)
        disc_logit = compute_central_logit(output.cells["disc"], self.band_config)
        names = self._operating_points
        return BScanPrediction(
            logits={name: output.logits[name] for name in names},
            heatmaps=build_heatmaps(bscan.retina, {name: output.cells[name] for name in names}),
            central_disc=disc_logit > self._thresholds["disc_logit"],
            shows_fovea=output.logits["fovea"] > self._thresholds["fovea_logit"],
            segmentation=build_segmentation(bscan, output, mirrored, self._list_findings(output)),
        )
