"""Grades one colour photograph: quality gate, crop, normalisation, network, postprocessing."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from maculink_models.arrays import Heatmaps, Outputs, Pixels
from maculink_models.fundus.config import (
    AMD,
    UNGRADABLE,
    WET_AMD,
    FundusArchitecture,
    FundusThresholds,
)
from maculink_models.fundus.field_of_view import FieldOfView
from maculink_models.fundus.heatmaps import compute_heatmap, project_to_source
from maculink_models.fundus.postprocessing import (
    build_fundus_grade,
    decide_findings,
    is_ungradable,
)
from maculink_models.fundus.preprocessing import (
    FundusCrop,
    PreprocessingConfig,
    crop_field,
    normalise_colour,
)
from maculink_models.fundus.quality import RejectionReason, check_image_quality, classify_defect
from maculink_models.runtime.bundle import Bundle, BundleError
from maculink_models.runtime.engine import Engine, open_engine
from maculink_models.types import FundusGrade, Kind

if TYPE_CHECKING:
    from torch import nn

_FLIP_AXES = ((), (-1,), (-2,), (-1, -2))


@dataclass(frozen=True)
class FundusPrediction:
    """A grade, with the network outputs and the image geometry that it came from."""

    grade: FundusGrade
    outputs: Outputs
    crop: FundusCrop
    field: FieldOfView


class FundusGrader:
    """Grades photographs with one bundle. It is thread-safe, so load it once and share it."""

    def __init__(self, bundle: Bundle, device: str = "cpu", threads: int | None = None) -> None:
        """Raise `BundleError` if `bundle` is of another kind, or has no thresholds."""
        bundle.require_kind(Kind.FUNDUS)
        if not bundle.thresholds:
            raise BundleError(
                f"The bundle {bundle.name} holds no finished grading network. Choose one such as "
                "fundus-default, or repeat the `maculink train` command that was making it."
            )
        self.bundle = bundle
        self.architecture = FundusArchitecture.from_json(bundle.architecture)
        self.preprocessing = PreprocessingConfig(**bundle.preprocessing)
        self.thresholds = FundusThresholds.from_json(bundle.thresholds)
        self.landmark_engine = open_graph(bundle, "survey", device, threads)
        self.grading_engine = open_graph(bundle, "grade", device, threads)

    def grade(self, rgb: Pixels) -> tuple[FundusGrade, Heatmaps]:
        """Grade uint8 RGB of shape (rows, columns, 3).

        There is one heatmap for each assessed finding, all zero unless the finding is present.
        A rejected image has its reason in `unusable`, and no heatmaps.
        """
        prediction = self.predict(rgb)
        if isinstance(prediction, RejectionReason):
            return FundusGrade(unusable=prediction.value), {}
        return prediction.grade, self._build_heatmaps(prediction, rgb.shape)

    def predict(self, rgb: Pixels) -> FundusPrediction | RejectionReason:
        """Return the grade of `rgb` with its intermediate values, or why it cannot be graded."""
        macula = check_image_quality(rgb, self.landmark_engine)
        if isinstance(macula, RejectionReason):
            return macula
        crop = crop_field(macula.field, macula.landmarks, self.preprocessing)
        outputs = predict_with_flips(self.grading_engine, crop, self.preprocessing)
        if UNGRADABLE in outputs:
            outputs[UNGRADABLE] += self.thresholds.contrast_weight * math.log(macula.contrast)
        if is_ungradable(outputs, self.thresholds):
            return classify_defect(macula)
        grade = build_fundus_grade(outputs, crop, self.thresholds)
        return FundusPrediction(grade, outputs, crop, macula.field)

    def _build_heatmaps(self, prediction: FundusPrediction, shape: tuple[int, ...]) -> Heatmaps:
        outputs, heatmaps = prediction.outputs, {}
        evidence = dict(zip(self.architecture.binary_outputs, outputs["evidence"], strict=True))
        for name, decision in decide_findings(outputs, self.thresholds).items():
            cells = None
            if decision.margin >= 0:
                lesions = outputs.get("lesions") if name == AMD else None
                cells = compute_heatmap(evidence[decision.output], lesions)
            heatmaps[name] = project_to_source(cells, prediction.crop, prediction.field, shape)
        if WET_AMD in heatmaps:
            heatmaps[AMD] = np.maximum(heatmaps[AMD], heatmaps[WET_AMD])
        return heatmaps


def predict_with_flips(engine: Engine, crop: FundusCrop, config: PreprocessingConfig) -> Outputs:
    """Return the outputs for `crop` with no batch axis, averaged over `config.mirrors` flips."""
    image = normalise_colour(crop.pixels, crop.mask, config).transpose(2, 0, 1)
    flips = _FLIP_AXES[: config.mirrors]
    outputs = engine.run(np.stack([np.flip(image, axes) for axes in flips]))
    for maps in (values for values in outputs.values() if values.ndim == 4):
        maps[:] = [np.flip(item, axes).copy() for item, axes in zip(maps, flips, strict=True)]
    return {name: values.mean(axis=0) for name, values in outputs.items()}


def open_graph(bundle: Bundle, graph: str, device: str, threads: int | None = None) -> Engine:
    """Open the graph `survey` (the landmark detector) or `grade` of a fundus bundle."""
    return open_engine(bundle, graph, device, threads, _load_networks)


def _load_networks(bundle: Bundle) -> "nn.Module":
    from maculink_models.fundus.networks.factory import load_networks

    return load_networks(bundle)
