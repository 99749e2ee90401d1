"""Conversion of a network's logit to a calibrated finding."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from maculink_models.types import Finding


@dataclass(frozen=True)
class OperatingPoint:
    """A finding's decision threshold and its Platt scaling."""

    logit: float
    """The uncalibrated logit from which the finding is present."""
    slope: float
    offset: float

    @classmethod
    def from_probability(cls, probability: float, slope: float, offset: float) -> Self:
        """Set the threshold as a calibrated `probability` in [0, 1). `slope` must be positive."""
        log_odds = math.log(probability / (1 - probability)) if probability else -math.inf
        return cls((log_odds - offset) / slope, slope, offset)

    @classmethod
    def from_manifest(cls, entry: Mapping[str, float]) -> Self:
        """Read an entry of `thresholds`, which holds either `logit` or `probability`."""
        return cls(**entry) if "logit" in entry else cls.from_probability(**entry)

    @property
    def probability(self) -> float:
        """The threshold as a calibrated probability."""
        return self.compute_probability(self.logit)

    def compute_probability(self, logit: float) -> float:
        """Return the calibrated probability of an uncalibrated `logit`."""
        # The tanh form of the sigmoid cannot overflow.
        return (1 + math.tanh((self.slope * logit + self.offset) / 2)) / 2


def calibrate_logit(logit: float, point: OperatingPoint) -> Finding:
    """Calibrate `logit` and compare it with the threshold of `point`."""
    return Finding(logit >= point.logit, point.compute_probability(logit), point.probability)
