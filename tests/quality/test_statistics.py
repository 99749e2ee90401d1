import numpy as np
import pytest
from scipy import stats

from maculink.quality.statistics import (
    compute_ks_distance,
    compute_wilson_interval,
    estimate_proportion,
)


@pytest.mark.parametrize(("count", "total"), [(0, 5), (9, 10), (40, 40), (81, 263)])
def test_wilson_interval_matches_scipy(count, total):
    interval = compute_wilson_interval(count, total)
    expected = stats.binomtest(count, total).proportion_ci(method="wilson")
    assert (interval.low, interval.high) == pytest.approx(tuple(expected), abs=1e-6)


def test_repeated_visits_do_not_narrow_interval():
    outcomes = [(patient, patient < 15) for patient in range(20)]
    once, repeated = estimate_proportion(outcomes), estimate_proportion(outcomes * 10)
    assert (repeated.low, repeated.high) == pytest.approx((once.low, once.high))
    assert (repeated.count, repeated.total) == (150, 200)


def test_ks_distance_matches_scipy_with_ties():
    first, second = np.random.default_rng(0).random((2, 50)).round(1) ** [[1], [2]]
    expected = stats.ks_2samp(first, second, method="asymp").statistic
    assert compute_ks_distance(first, second) == pytest.approx(expected)
