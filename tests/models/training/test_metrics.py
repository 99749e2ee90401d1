import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from maculink_models.training.metrics import (
    BinaryCase,
    compute_binary_metrics,
    find_roc_threshold,
    fit_calibration,
)
from maculink_models.types import Finding


def create_cases(positives, negatives):
    scored = [(True, score) for score in positives] + [(False, score) for score in negatives]
    return [
        BinaryCase(str(index), truth, None if score is None else Finding(score >= 0.5, score))
        for index, (truth, score) in enumerate(scored)
    ]


def test_metrics_match_motozawa_table_3():
    figures = compute_binary_metrics(
        create_cases([0.9] * 185 + [0.1] * 3, [0.9] * 18 + [0.1] * 136)
    )
    values = [
        estimate.value for estimate in (figures.sensitivity, figures.specificity, figures.accuracy)
    ]
    assert values == pytest.approx([0.984, 0.883, 0.939], abs=5e-4)


def test_auroc_with_ties_agrees_with_scikit_learn():
    scores = np.random.default_rng(0).random((2, 40)).round(1)
    cases = create_cases(scores[0] ** 0.5, scores[1])
    expected = roc_auc_score([case.truth for case in cases], [case.score for case in cases])
    assert compute_binary_metrics(cases).auroc.value == pytest.approx(expected)


def test_refused_image_counts_as_wrong():
    figures = compute_binary_metrics(create_cases([0.9, None], [0.1, None]))
    assert (figures.refused, figures.accuracy.value, figures.auroc.value) == (2, 0.5, 0.25)


def test_more_images_of_the_same_patients_do_not_narrow_an_interval():
    once = create_cases([0.9] * 15 + [0.1] * 5, [0.1] * 20)
    assert compute_binary_metrics(once * 10).sensitivity == compute_binary_metrics(once).sensitivity


def test_perfect_sample_has_binomial_lower_bound():
    assert compute_binary_metrics(
        create_cases([0.9] * 10, [0.1] * 10)
    ).sensitivity.low == pytest.approx(0.69, abs=0.01)


def test_calibration_error_is_the_gap_between_probability_and_frequency():
    assert compute_binary_metrics(
        create_cases([0.8] * 8, [0.8] * 2)
    ).calibration_error == pytest.approx(0)
    assert compute_binary_metrics(
        create_cases([0.8] * 5, [0.8] * 5)
    ).calibration_error == pytest.approx(0.3)


def test_calibration_recovers_the_true_curve():
    random = np.random.default_rng(0)
    logits = random.normal(0, 4, 5000)
    truth = random.random(5000) < 1 / (1 + np.exp(1 - 0.5 * logits))
    assert fit_calibration(truth, logits) == pytest.approx((0.5, -1), abs=0.1)


def test_roc_threshold_maximises_youden_index():
    assert find_roc_threshold([0, 1, 0, 0, 1, 1, 1], [1, 2, 3, 4, 5, 6, 7]) == 4.5


def test_calibration_slope_is_never_negative():
    assert fit_calibration([1, 1, 0, 0], [-2, -1, 1, 2])[0] > 0
