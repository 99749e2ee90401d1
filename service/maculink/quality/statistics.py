"""Confidence intervals and the two-sample test that the quality figures use."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

_Z_95 = 1.959964


@dataclass(frozen=True)
class Proportion:
    """`count` of `total`, with a 95% confidence interval. `total` is at least 1."""

    count: int
    total: int
    low: float
    high: float

    @property
    def value(self) -> float:
        return self.count / self.total


def estimate_proportion(outcomes: Iterable[tuple[Hashable, bool]]) -> Proportion | None:
    """Estimate the share of true outcomes from (patient, outcome) pairs; None if there are none.

    One patient's outcomes are correlated, so the interval uses the effective sample size given
    by the variance between patients, which lies between the patient and outcome counts.
    """
    totals: Counter[Hashable] = Counter()
    counts: Counter[Hashable] = Counter()
    for patient, outcome in outcomes:
        totals[patient] += 1
        counts[patient] += outcome
    if not (total := totals.total()):
        return None
    share = counts.total() / total
    variance = sum((counts[p] - share * totals[p]) ** 2 for p in totals) / total**2
    effective_size = share * (1 - share) / variance if variance else len(totals)
    return compute_wilson_interval(
        counts.total(), total, min(max(effective_size, len(totals)), total)
    )


def compute_wilson_interval(
    count: int, total: int, effective_size: float | None = None
) -> Proportion:
    """Return `count` of `total` with its Wilson interval. `effective_size` defaults to `total`."""
    share, size = count / total, effective_size or total
    shrinkage = _Z_95**2 / size
    centre = (share + shrinkage / 2) / (1 + shrinkage)
    margin = _Z_95 * math.sqrt((share * (1 - share) + shrinkage / 4) / size) / (1 + shrinkage)
    return Proportion(count, total, max(centre - margin, 0.0), min(centre + margin, 1.0))


def compute_ks_distance(first: Sequence[float], second: Sequence[float]) -> float:
    """Return the largest gap between two samples' cumulative distributions, from 0 to 1."""
    first, second = sorted(first), sorted(second)
    return max(
        abs(bisect_right(first, value) / len(first) - bisect_right(second, value) / len(second))
        for value in (*first, *second)
    )


def compute_ks_critical_distance(first_size: int, second_size: int, significance: float) -> float:
    """Return the Kolmogorov-Smirnov distance that chance exceeds at the rate `significance`."""
    return math.sqrt(-math.log(significance / 2) / 2 * (1 / first_size + 1 / second_size))


def compute_quantile(values: Sequence[float], quantile: float) -> float:
    """Return the nearest-rank `quantile` of the non-empty `values`."""
    return sorted(values)[math.ceil(quantile * len(values)) - 1]
