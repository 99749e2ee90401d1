import pytest

from maculink_models.fundus.field_of_view import find_field_of_view
from maculink_models.fundus.training.pseudo_labels import detect_landmarks_by_rule


def test_rule_detects_disc_and_fovea(retina):
    landmarks = detect_landmarks_by_rule(find_field_of_view(retina))
    assert landmarks.disc == pytest.approx((80, 234), abs=12)
    assert landmarks.fovea == pytest.approx((256, 253), abs=12)
