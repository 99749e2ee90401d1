"""Chooses a bundle's thresholds on `val`, with the engine that will run it."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from sklearn.linear_model import LogisticRegression

from maculink_models.arrays import Outputs
from maculink_models.calibration import OperatingPoint
from maculink_models.fundus.config import (
    ABNORMAL,
    AMD,
    CENTRAL_ATROPHY,
    LATE_AMD,
    UNGRADABLE,
    WET_AMD,
    FundusArchitecture,
    FundusThresholds,
    NetworkLayout,
    StepCheck,
)
from maculink_models.fundus.grader import predict_with_flips
from maculink_models.fundus.postprocessing import grade_characteristics
from maculink_models.fundus.preprocessing import crop_field
from maculink_models.fundus.training.labels import get_label, get_step, is_dry_amd, is_normal
from maculink_models.fundus.training.samples import FundusSample
from maculink_models.runtime.engine import Engine
from maculink_models.training.manifest import ManifestRow
from maculink_models.training.metrics import fit_calibration
from maculink_models.types import MIN_AMD_AREDS_STEP

type RowFilter = Callable[[ManifestRow], bool]


def _has_no_amd(row: ManifestRow) -> bool:
    return get_label(row, AMD) == 0


def _has_amd(row: ManifestRow) -> bool:
    return get_label(row, AMD) == 1


def _is_labelled_gradable(row: ManifestRow) -> bool:
    return row.labels["gradable"] == 1


# `val` has too few positives to place a threshold, so each is set by false-positive rates: the
# maximum for each group of the output's negatives.
MAX_FALSE_POSITIVE_RATES: Mapping[str, Mapping[RowFilter, float]] = {
    AMD: {_has_no_amd: 0.15, is_normal: 0.05},
    WET_AMD: {_has_no_amd: 0.01},
    ABNORMAL: {is_normal: 0.125},
    LATE_AMD: {_has_no_amd: 0.03, _has_amd: 0.15},
    CENTRAL_ATROPHY: {_has_no_amd: 0.005, _has_amd: 0.1},
    UNGRADABLE: {_is_labelled_gradable: 0.04, is_normal: 0.03},
}
DEFAULT_FALSE_POSITIVE_RATES: Mapping[RowFilter, float] = {_has_no_amd: 0.03}
_SUFFICIENT_SENSITIVITY = 0.98
_MIN_NORMAL_LOW_STEP_RATE = 0.85
_MIN_DRY_AMD_HIGH_STEP_RATE = 0.5
_MIN_AREDS_GRADED_EYES = 50


def can_assess(output: str, rows: Sequence[ManifestRow]) -> bool:
    """Return whether `rows` has both a positive of `output` and a negative to place it by."""
    return any(get_label(row, output) for row in rows) and any(
        get_label(row, output) == 0 and is_in_group(row)
        for is_in_group in MAX_FALSE_POSITIVE_RATES.get(output, DEFAULT_FALSE_POSITIVE_RATES)
        for row in rows
    )


def choose_thresholds(
    engine: Engine,
    architecture: FundusArchitecture,
    val_samples: Sequence[FundusSample],
    inherited: FundusThresholds | None,
) -> FundusThresholds:
    """Return thresholds for `engine`. An output that `val` cannot assess keeps `inherited`'s."""
    config = architecture.preprocessing
    rows = [sample.row for sample in val_samples]
    outputs = [
        predict_with_flips(engine, crop_field(macula.field, macula.landmarks, config), config)
        for macula in (sample.macula for sample in val_samples)
    ]
    points = inherited.operating_points if inherited else {}
    contrast_weight = inherited.contrast_weight if inherited else 0.0
    if UNGRADABLE in architecture.signs and can_assess(UNGRADABLE, rows):
        contrast_weight = _fit_contrast_weight(val_samples, outputs)
        for sample, image_outputs in zip(val_samples, outputs, strict=True):
            term = contrast_weight * math.log(sample.macula.contrast)
            image_outputs[UNGRADABLE] = image_outputs[UNGRADABLE] + term
    for name in architecture.binary_outputs:
        if can_assess(name, rows):
            logits = [image_outputs[name].item() for image_outputs in outputs]
            points[name] = choose_operating_point(name, rows, logits)
    return FundusThresholds(
        {name: points[name] for name in architecture.findings if name in points},
        _check_step(architecture, rows, outputs),
        signs={name: points[name] for name in architecture.signs if name in points},
        contrast_weight=contrast_weight,
    )


def choose_operating_point(
    output: str, rows: Sequence[ManifestRow], logits: Sequence[float]
) -> OperatingPoint:
    """Return the lowest threshold within the false-positive rates, and a Platt calibration."""
    scores = np.array(logits)
    labels = np.array([get_label(row, output) for row in rows], float)
    negative_score = max(
        np.quantile(negatives, 1 - rate, method="higher")
        for is_in_group, rate in MAX_FALSE_POSITIVE_RATES.get(
            output, DEFAULT_FALSE_POSITIVE_RATES
        ).items()
        if (negatives := scores[(labels == 0) & [is_in_group(row) for row in rows]]).size
    )
    positives = scores[labels == 1]
    next_positive = min(positives[positives > negative_score], default=negative_score + 0.1)
    # If the classes are well separated, a higher threshold costs almost no sensitivity.
    sufficient = np.quantile(positives, 1 - _SUFFICIENT_SENSITIVITY, method="lower") - 1
    threshold = max((negative_score + next_positive) / 2, sufficient)
    is_known = ~np.isnan(labels)
    return OperatingPoint(float(threshold), *fit_calibration(labels[is_known], scores[is_known]))


def _fit_contrast_weight(samples: Sequence[FundusSample], outputs: Sequence[Outputs]) -> float:
    """Return the weight of the log vessel contrast, relative to the `ungradable` logit.

    Contrast augmentation makes the network nearly invariant to the contrast that haze removes, so
    a logistic regression combines the two. The weight is 0 unless both have the expected sign.
    """
    labels = np.array([get_label(sample.row, UNGRADABLE) for sample in samples], float)
    features = np.column_stack(
        [
            [image_outputs[UNGRADABLE].item() for image_outputs in outputs],
            np.log([sample.macula.contrast for sample in samples]),
        ]
    )
    is_known = ~np.isnan(labels)
    regression = LogisticRegression().fit(features[is_known], labels[is_known])
    logit_weight, contrast_weight = regression.coef_[0].tolist()
    return float(contrast_weight / logit_weight) if logit_weight > 0 > contrast_weight else 0.0


def _check_step(
    architecture: FundusArchitecture, rows: Sequence[ManifestRow], outputs: Sequence[Outputs]
) -> StepCheck:
    if sum(get_step(row) is not None for row in rows) >= _MIN_AREDS_GRADED_EYES:
        return StepCheck.READING_CENTRE
    if architecture.layout == NetworkLayout.DIRECT:
        return StepCheck.FAILED
    steps = np.array([grade_characteristics(item, is_estimate=True).step for item in outputs])
    is_high = steps >= MIN_AMD_AREDS_STEP
    normal, dry = (is_high[[is_in(row) for row in rows]] for is_in in (is_normal, is_dry_amd))
    has_passed = (
        normal.size
        and dry.size
        and (~normal).mean() >= _MIN_NORMAL_LOW_STEP_RATE
        and dry.mean() >= _MIN_DRY_AMD_HIGH_STEP_RATE
    )
    return StepCheck.COMPOSITES if has_passed else StepCheck.FAILED
