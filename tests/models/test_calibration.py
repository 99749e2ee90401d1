import pytest

from maculink_models.calibration import OperatingPoint, calibrate_logit


def test_both_manifest_layouts_give_same_operating_point():
    point = OperatingPoint.from_manifest({"logit": -1.0, "slope": 2.0, "offset": 0.5})
    entry = {"probability": point.probability, "slope": 2.0, "offset": 0.5}
    assert OperatingPoint.from_manifest(entry).logit == pytest.approx(-1.0)


@pytest.mark.parametrize("logit", [-1e4, -3.0, -0.9, 0.0, 1e4])
def test_finding_is_present_from_its_threshold(logit):
    finding = calibrate_logit(logit, OperatingPoint.from_probability(0.1, 2.0, 0.5))
    assert finding.threshold == pytest.approx(0.1)
    assert finding.present is (finding.probability >= 0.1)
