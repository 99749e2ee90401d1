"""Metrics of a binary task, with intervals by patient, and the choice of a threshold."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.stats import beta
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score, roc_curve

from maculink_models.types import Finding

_RESAMPLES = 1000
type _Array = NDArray[Any]


@dataclass(frozen=True)
class BinaryCase:
    patient: str
    truth: bool
    finding: Finding | None
    """None where the image was refused, which counts as the worst possible prediction."""

    @property
    def predicted(self) -> bool:
        return self.finding.present if self.finding else not self.truth

    @property
    def score(self) -> float:
        return self.finding.probability if self.finding else (-1.0 if self.truth else 2.0)


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class BinaryMetrics:
    images: int
    patients: int
    refused: int
    true_positives: int
    false_positives: int
    false_negatives: int
    true_negatives: int
    sensitivity: Estimate
    specificity: Estimate
    accuracy: Estimate
    auroc: Estimate
    calibration_error: float


def has_both_classes(cases: Sequence[BinaryCase]) -> bool:
    """Return whether `cases` has both a positive and a negative label."""
    return len({case.truth for case in cases}) == 2


def compute_binary_metrics(cases: Sequence[BinaryCase]) -> BinaryMetrics:
    """Compute the metrics, with intervals bootstrapped by patient, whose errors are correlated."""
    truth = np.array([case.truth for case in cases], bool)
    predicted = np.array([case.predicted for case in cases], bool)
    scores = np.array([case.score for case in cases])
    names, patient = np.unique([case.patient for case in cases], return_inverse=True)
    draws = np.random.default_rng(0).multinomial(
        len(names), np.full(len(names), 1 / len(names)), _RESAMPLES
    )
    # The first row of weights is the sample itself.
    weights = np.vstack([np.ones(len(names)), draws])[:, patient]
    weights = weights[weights[:, truth].any(axis=1) & weights[:, ~truth].any(axis=1)]
    is_correct = truth == predicted
    return BinaryMetrics(
        images=len(cases),
        patients=len(names),
        refused=sum(case.finding is None for case in cases),
        true_positives=int((truth & predicted).sum()),
        false_positives=int((~truth & predicted).sum()),
        false_negatives=int((truth & ~predicted).sum()),
        true_negatives=int((~truth & ~predicted).sum()),
        sensitivity=_estimate_proportion(is_correct[truth], weights[:, truth], patient[truth]),
        specificity=_estimate_proportion(is_correct[~truth], weights[:, ~truth], patient[~truth]),
        accuracy=_estimate_proportion(is_correct, weights, patient),
        auroc=_estimate_interval(_compute_weighted_aurocs(truth, scores, weights)),
        calibration_error=compute_calibration_error(cases),
    )


def compute_calibration_error(cases: Sequence[BinaryCase], bins: int = 10) -> float:
    """Return the expected calibration error over equal bins of probability, for graded images."""
    graded = [case for case in cases if case.finding]
    scores = np.array([case.score for case in graded])
    gaps = scores - [case.truth for case in graded]
    summed = np.bincount(np.minimum(scores * bins, bins - 1).astype(int), gaps)
    return float(np.abs(summed).sum() / max(len(graded), 1))


def compute_auroc(truth: ArrayLike, scores: ArrayLike) -> float:
    """Return the area under the ROC curve. `truth` must hold both classes."""
    return float(roc_auc_score(truth, scores))


def fit_calibration(truth: ArrayLike, logits: ArrayLike) -> tuple[float, float]:
    """Fit Platt scaling, and return the slope and offset that calibrate `logits`.

    Platt's softened targets keep the slope finite on a set that the model separates perfectly.
    """
    known, values = np.asarray(truth, bool), np.asarray(logits, float)
    target = np.where(known, 1 - 1 / (known.sum() + 2), 1 / ((~known).sum() + 2))
    model = LogisticRegression().fit(
        np.tile(values, 2)[:, None],
        np.repeat([1, 0], len(values)),
        # Heavy weights make the default penalty negligible.
        sample_weight=1e4 * np.concatenate([target, 1 - target]),
    )
    # A negative slope would invert the predictions of an uninformative model.
    return max(float(model.coef_[0, 0]), 1e-3), float(model.intercept_[0])


def find_roc_threshold(truth: ArrayLike, scores: ArrayLike) -> float:
    """Return the threshold that maximises Youden's index, midway between two scores."""
    false_positive_rates, sensitivities, thresholds = roc_curve(
        truth, scores, drop_intermediate=False
    )
    best = 1 + int(np.argmin((1 - sensitivities + false_positive_rates)[1:]))
    return float(thresholds[best : best + 2].mean())


def _estimate_proportion(is_correct: _Array, weights: _Array, patient: _Array) -> Estimate:
    estimate = _estimate_interval(weights @ is_correct / weights.sum(axis=1))
    if 0 < estimate.value < 1:
        return estimate
    # The bootstrap interval of 0% or 100% has zero width, so use the exact binomial bound.
    bound = float(beta.ppf(0.025, len(set(patient)), 1))
    return Estimate(1.0, bound, 1.0) if estimate.value else Estimate(0.0, 0.0, 1 - bound)


def _compute_weighted_aurocs(truth: _Array, scores: _Array, weights: _Array) -> _Array:
    order = np.argsort(scores[~truth])
    negatives = scores[~truth][order]
    below = np.pad(weights[:, ~truth][:, order].cumsum(axis=1), ((0, 0), (1, 0)))
    lower_negatives = sum(
        below[:, np.searchsorted(negatives, scores[truth], side)] / 2 for side in ("left", "right")
    )
    positives = weights[:, truth]
    return np.asarray(
        (positives * lower_negatives).sum(axis=1) / positives.sum(axis=1) / below[:, -1]
    )


def _estimate_interval(values: _Array) -> Estimate:
    low, high = np.percentile(values[1:], [2.5, 97.5])
    return Estimate(float(values[0]), float(low), float(high))
