from itertools import product

import numpy as np
import pytest

from maculink_models.calibration import OperatingPoint
from maculink_models.fundus.areds import CHARACTERISTICS
from maculink_models.fundus.config import FINDINGS, SIGNS, FundusThresholds, StepCheck
from maculink_models.fundus.postprocessing import (
    StepWithheldReason,
    build_fundus_grade,
    is_ungradable,
)
from maculink_models.fundus.preprocessing import FundusCrop, Landmarks
from maculink_models.types import get_findings

CROP = FundusCrop(None, np.zeros((384, 384)), Landmarks((191.5, 191.5), 27), None)
POINTS = {
    name: OperatingPoint(logit=0, slope=1, offset=offset)
    for offset, name in enumerate((*FINDINGS, *SIGNS), -3)
}
LARGE_DRUSEN = (0, 0, 0, 0, 0, 1)


def build_outputs(drusen_area=(1, 0, 0, 0, 0, 0), atrophy_cell=None, **logits):
    outputs = {name: np.array([logits.get(name, -5.0)]) for name in POINTS}
    outputs |= {name: 10 * np.eye(grade_count)[0] for name, grade_count in CHARACTERISTICS.items()}
    outputs["drusen_area"] = 10.0 * np.array(drusen_area)
    outputs["lesions"] = np.full((4, 48, 48), -9.0)
    if atrophy_cell:
        outputs["geographic_atrophy"] = np.array([0, 10.0])
        outputs["lesions"][1][atrophy_cell] = 5
    return outputs


def build_thresholds(step_check=StepCheck.COMPOSITES, findings=FINDINGS):
    signs = {name: POINTS[name] for name in SIGNS}
    return FundusThresholds({name: POINTS[name] for name in findings}, step_check, signs=signs)


def grade_outputs(thresholds=None, **options):
    return build_fundus_grade(build_outputs(**options), CROP, thresholds or build_thresholds())


def test_wet_amd_implies_amd_without_step():
    grade = grade_outputs(wet_amd=2)
    assert grade.amd.present
    assert grade.amd.probability == grade.wet_amd.probability
    assert (grade.areds, grade.no_step) == (None, "wet AMD is suspected")
    assert grade.suspects_late_amd


def test_late_amd_below_wet_threshold_withholds_step():
    grade = grade_outputs(late_amd=1, drusen_area=LARGE_DRUSEN)
    assert (grade.amd.present, grade.wet_amd.present, grade.suspects_late_amd) == (
        True,
        False,
        True,
    )
    assert (grade.areds, grade.no_step) == (None, StepWithheldReason.LATE_AMD)


def test_other_disease_withholds_step():
    grade = grade_outputs(other_disease=2)
    assert (grade.areds, grade.no_step) == (None, "another disease is suspected")


def test_abnormal_image_without_amd_is_other_disease():
    assert grade_outputs(abnormal=1).other_disease.present
    assert not grade_outputs(abnormal=1, amd=1).other_disease.present


def test_atrophy_away_from_fovea_is_step_9():
    assert grade_outputs(atrophy_cell=(30, 24)).areds.step == 9


@pytest.mark.parametrize("options", [{"atrophy_cell": (24, 24)}, {"central_atrophy": 1}])
def test_central_atrophy_is_amd_without_step(options):
    grade = grade_outputs(**options)
    assert (grade.amd.present, grade.suspects_central_atrophy) == (True, True)
    assert (grade.areds, grade.no_step) == (None, "atrophy is suspected at the fovea")


def test_central_atrophy_is_named_beside_wet_amd():
    assert "atrophy at the fovea" in grade_outputs(wet_amd=1, central_atrophy=1).no_step


def test_low_step_is_withheld_when_amd_is_present():
    grade = grade_outputs(amd=1)
    assert (grade.areds, grade.no_step) == (None, StepWithheldReason.CONTRADICTS_AMD)


def test_high_step_alone_implies_amd():
    grade = grade_outputs(drusen_area=LARGE_DRUSEN)
    assert (grade.amd.present, grade.areds.step) == (True, 6)


def test_step_range_spans_at_most_three_steps():
    assert grade_outputs(amd=1, drusen_area=(0, 0, 0, 1, 1, 1)).areds.step_range == (4, 6)
    grade = grade_outputs(amd=0.1, drusen_area=(0, 0, 1, 1, 1, 1.01))
    assert (grade.areds, grade.no_step) == (None, StepWithheldReason.UNCERTAIN)


def test_confident_amd_finding_narrows_range_of_estimate_only():
    options = {"amd": 3, "drusen_area": (0, 0, 1, 1, 1, 1.01)}
    assert grade_outputs(**options).areds.step_range == (4, 6)
    assert grade_outputs(build_thresholds(StepCheck.READING_CENTRE), **options).areds is None


def test_results_are_consistent_for_every_combination_of_outputs():
    for logits in product((-0.1, 2.0), repeat=len(POINTS) - 1):
        for drusen_area in np.eye(6)[[0, 5]]:
            grade = grade_outputs(
                drusen_area=drusen_area, **dict(zip(POINTS, logits, strict=False))
            )
            findings = get_findings(grade).values()
            assert all(item.present == (item.probability >= item.threshold) for item in findings)
            assert any(item.present for item in findings) == (max(logits) > 0 or drusen_area[5])
            assert (grade.areds is None) != (grade.no_step is None)
            assert grade.areds is None or (grade.areds.step >= 4) == grade.amd.present


def test_wet_amd_overrides_learnt_quality_gate():
    assert is_ungradable(build_outputs(ungradable=1, amd=1), build_thresholds())
    assert not is_ungradable(build_outputs(ungradable=1, wet_amd=1), build_thresholds())
    assert not is_ungradable(build_outputs(), build_thresholds())


@pytest.mark.parametrize(
    ("step_check", "expected"), [(StepCheck.COMPOSITES, True), (StepCheck.READING_CENTRE, False)]
)
def test_step_is_estimate_without_reading_centre_grades(step_check, expected):
    assert grade_outputs(build_thresholds(step_check)).areds.estimate is expected


def test_failed_step_check_issues_no_step():
    assert grade_outputs(build_thresholds(StepCheck.FAILED)).areds is None


def test_finding_without_operating_point_is_not_assessed():
    grade = grade_outputs(build_thresholds(findings=["amd"]), wet_amd=9)
    assert (grade.wet_amd, grade.other_disease, grade.amd.present) == (None, None, False)
