import numpy as np
import pytest

from maculink_models.fundus.training.thresholds import (
    MAX_FALSE_POSITIVE_RATES,
    choose_operating_point,
)
from tests.models.fundus.factories import build_row

LOGITS = np.concatenate([np.linspace(-5, 5, 200), np.linspace(0, 8, 20)])


def test_threshold_keeps_false_positive_rate():
    rows = [build_row(amd=0)] * 200 + [build_row(amd=1)] * 20
    point = choose_operating_point("amd", rows, LOGITS)
    assert 0.13 < (LOGITS[:200] >= point.logit).mean() <= 0.15


def test_strictest_group_of_negatives_sets_threshold():
    rows = [build_row(amd=0, other_disease=0)] * 200 + [build_row(amd=1)] * 20
    point = choose_operating_point("amd", rows, LOGITS)
    strictest_rate = min(MAX_FALSE_POSITIVE_RATES["amd"].values())
    assert strictest_rate - 0.02 < (LOGITS[:200] >= point.logit).mean() <= strictest_rate


def test_outlier_negative_does_not_raise_threshold_above_all_positives():
    rows = [build_row(amd=0, wet_amd=0)] * 270 + [build_row(amd=1, wet_amd=1)] * 3
    logits = [*np.linspace(-9, -3, 269), 6, 0, 1, 3]
    assert choose_operating_point("wet_amd", rows, logits).logit == pytest.approx(-1)
