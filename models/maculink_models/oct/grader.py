"""Grading of B-scans: a grade, heatmaps and a segmentation mask for each."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import compress

import numpy as np

from maculink_models.arrays import SEGMENTATION_KEY, Heatmaps, Pixels
from maculink_models.calibration import calibrate_logit
from maculink_models.oct.predictors.base import (
    HEATMAP_SHAPE,
    BScanPrediction,
    read_operating_points,
)
from maculink_models.oct.predictors.factory import get_predictor_class
from maculink_models.oct.preprocessing import BScan, preprocess_bscan
from maculink_models.oct.quality import check_geometry, check_pixels
from maculink_models.runtime.bundle import Bundle
from maculink_models.runtime.engine import count_usable_cores
from maculink_models.types import BScanGrade, Kind, PixelSpacing

_CPU_CHUNK_SIZE, _GPU_CHUNK_SIZE = 4, 32


class OctGrader:
    """Thread-safe. `threads` limits the CPU cores that it uses; the default is all of them."""

    def __init__(self, bundle: Bundle, device: str = "cpu", threads: int | None = None) -> None:
        bundle.require_kind(Kind.OCT)
        self.bundle = bundle
        self._device = device
        self._operating_points = read_operating_points(bundle)
        # One B-scan per core scales better than one B-scan over all cores, and overlaps one
        # thread's resampling with another's inference.
        self._predictor = get_predictor_class(bundle)(bundle, device, 1)
        self._pool = ThreadPoolExecutor(threads or count_usable_cores(), thread_name_prefix="oct")

    def grade(
        self, bscans: Pixels, spacing: PixelSpacing
    ) -> tuple[tuple[BScanGrade, ...], Heatmaps]:
        """Grade a uint8 array of (B-scans, rows, columns).

        A heatmap peaks at its finding's probability, and at 0.5 or more if the finding is present.
        The masks are under `SEGMENTATION_KEY` if the bundle segments and some B-scan is usable.
        """
        heatmaps = {
            name: np.zeros((len(bscans), *HEATMAP_SHAPE), np.uint8)
            for name in self._operating_points
        }
        grades = []
        for index, prediction in enumerate(self.predict(bscans, spacing)):
            findings = {
                name: calibrate_logit(logit, self._operating_points[name])
                for name, logit in prediction.logits.items()
            }
            for name, finding in findings.items():
                peak = max(finding.probability, 0.5) if finding.present else finding.probability
                heatmaps[name][index] = prediction.heatmaps[name] * (255 * peak)
            if segmentation := prediction.segmentation:
                if SEGMENTATION_KEY not in heatmaps:
                    heatmaps[SEGMENTATION_KEY] = np.zeros(
                        (len(bscans), *segmentation.mask.shape), np.uint8
                    )
                heatmaps[SEGMENTATION_KEY][index] = segmentation.mask
            grades.append(
                BScanGrade(
                    unusable=prediction.unusable,
                    central_disc=prediction.central_disc,
                    shows_fovea=prediction.shows_fovea,
                    areas=segmentation.areas if segmentation else None,
                    profile=segmentation.profile if segmentation else None,
                    **findings,
                )
            )
        return tuple(grades), heatmaps

    def predict(self, bscans: Pixels, spacing: PixelSpacing) -> Iterator[BScanPrediction]:
        """Yield each B-scan's uncalibrated prediction. Raises `ValueError` unless 3-D uint8."""
        if bscans.ndim != 3 or bscans.dtype != np.uint8:
            raise ValueError(f"B-scans must be uint8 (n, h, w), not {bscans.dtype} {bscans.shape}")
        if reason := check_geometry(bscans.shape, spacing):
            return iter([BScanPrediction(reason)] * len(bscans))
        size = _CPU_CHUNK_SIZE if self._device == "cpu" else _GPU_CHUNK_SIZE
        chunks = (bscans[start : start + size] for start in range(0, len(bscans), size))
        results = self._pool.map(partial(self._predict_chunk, spacing=spacing), chunks)
        return (prediction for predictions in results for prediction in predictions)

    def _predict_chunk(self, chunk: Pixels, spacing: PixelSpacing) -> list[BScanPrediction]:
        bscans = self._preprocess_chunk(chunk, spacing)
        reasons = [check_pixels(bscan.retina) for bscan in bscans]
        usable = list(compress(bscans, (reason is None for reason in reasons)))
        predictions = iter(self._predictor.predict(usable) if usable else [])
        return [BScanPrediction(reason) if reason else next(predictions) for reason in reasons]

    def _preprocess_chunk(self, chunk: Pixels, spacing: PixelSpacing) -> list[BScan]:
        config = self._predictor.band_config
        if self._device == "cpu":
            return [preprocess_bscan(pixels, spacing, config) for pixels in chunk]

        from maculink_models.oct.batch_preprocessing import preprocess_batch

        return preprocess_batch(chunk, spacing, config, self._device)
