import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maculink_models.oct.aggregation import NO_FOVEA, aggregate_bscan_grades
from maculink_models.types import BScanGrade, Finding, ScanPattern

ABSENT, MARGINAL, CONFIDENT = Finding(False, 0.01), Finding(True, 0.6), Finding(True, 0.99)
CLEAR = BScanGrade(amd=ABSENT, fluid=ABSENT)
WET, MARGINAL_FLUID = (
    BScanGrade(amd=CONFIDENT, fluid=CONFIDENT),
    BScanGrade(amd=ABSENT, fluid=MARGINAL),
)
DARK = BScanGrade(unusable="the image is blank")
DISC = BScanGrade(amd=ABSENT, fluid=ABSENT, central_disc=True)


def aggregate_raster(overrides, count=49, height_mm=6.0):
    bscans = [overrides.get(index, CLEAR) for index in range(count)]
    return aggregate_bscan_grades(
        bscans, ScanPattern.RASTER, list(np.linspace(1.5, 1.5 + height_mm, count))
    )


def test_clear_volume_has_middle_key_bscan():
    grade = aggregate_raster({})
    assert (grade.amd, grade.fluid, grade.lone_fluid, grade.key_bscans) == (
        ABSENT,
        ABSENT,
        False,
        (24,),
    )
    assert grade.unusable is grade.off_macula is None


def test_fluid_on_neighbouring_slices_is_present_at_the_weaker_probability():
    grade = aggregate_raster({10: MARGINAL_FLUID, 11: WET})
    assert (grade.fluid, grade.lone_fluid, grade.key_bscans) == (MARGINAL, False, (11,))


def test_isolated_fluid_is_lone_fluid_only_if_confident():
    confident, marginal = aggregate_raster({10: WET}), aggregate_raster({10: MARGINAL_FLUID})
    assert (confident.fluid.present, confident.lone_fluid, confident.key_bscans) == (
        False,
        True,
        (10,),
    )
    assert (marginal.fluid.present, marginal.lone_fluid) == (False, False)


@pytest.mark.parametrize(("count", "present"), [(97, True), (49, False)])
def test_neighbour_distance_is_in_millimetres(count, present):
    assert aggregate_raster({10: WET, 14: WET}, count).fluid.present is present


def test_bscan_without_neighbours_needs_no_confirmation():
    assert aggregate_raster({2: MARGINAL_FLUID}, count=7).fluid.present
    assert aggregate_raster({3: DARK, 4: DARK, 5: WET, 6: DARK, 7: DARK}).fluid.present
    assert aggregate_bscan_grades([MARGINAL_FLUID], ScanPattern.LINE, None).fluid.present
    assert aggregate_bscan_grades(
        [CLEAR] * 23 + [MARGINAL_FLUID], ScanPattern.RADIAL, None
    ).fluid.present


def test_raster_without_positions_spans_six_millimetres():
    bscans = [CLEAR] * 20 + [WET] + [CLEAR] * 4
    assert aggregate_bscan_grades(bscans, ScanPattern.RASTER, None).lone_fluid
    assert aggregate_bscan_grades(bscans[-13:], ScanPattern.RASTER, None).fluid.present


def test_isolated_amd_is_present_only_if_confident():
    assert aggregate_raster({30: BScanGrade(amd=CONFIDENT, fluid=ABSENT)}).amd == CONFIDENT
    assert not aggregate_raster({30: BScanGrade(amd=MARGINAL, fluid=ABSENT)}).amd.present


def test_volume_requires_only_central_bscans():
    assert aggregate_raster(dict.fromkeys(range(10), DARK)).unusable is None
    grade = aggregate_raster(dict.fromkeys(range(22, 27), DARK))
    assert grade.unusable == "4 of 9 central B-scans are usable: the image is blank"
    assert grade.fluid is None


def test_fluid_is_reported_in_mostly_unusable_volume():
    grade = aggregate_raster({**dict.fromkeys(range(10, 49), DARK), 4: WET, 5: WET})
    assert (grade.unusable, grade.fluid.present) == (None, True)


def test_partly_assessed_fluid_is_not_reported_absent():
    assert aggregate_raster({24: BScanGrade(amd=ABSENT)}).fluid is None
    assert aggregate_raster({24: BScanGrade(amd=ABSENT), 5: WET, 6: WET}).fluid.present


def test_disc_in_central_bscans_is_off_macula():
    assert "optic disc" in aggregate_raster(dict.fromkeys(range(19, 30), DISC)).off_macula
    assert aggregate_bscan_grades([DISC], ScanPattern.LINE, None).off_macula
    assert aggregate_raster({24: DISC}).off_macula is None


def test_key_bscans_are_spaced():
    assert aggregate_raster(dict.fromkeys(range(18, 31), WET)).key_bscans == (24, 21, 27)


def test_first_key_bscan_is_in_largest_lesion():
    isolated = BScanGrade(amd=CONFIDENT, fluid=Finding(True, 0.9999))
    assert aggregate_raster({**dict.fromkeys(range(10, 15), WET), 40: isolated}).key_bscans[0] == 12


@given(
    st.lists(st.sampled_from([CLEAR, WET, MARGINAL_FLUID, DARK, DISC]), max_size=30),
    st.sampled_from(ScanPattern),
)
def test_confident_fluid_is_never_cleared_in_either_direction(bscans, pattern):
    grade, reversed_ = (
        aggregate_bscan_grades(bscans, pattern, None),
        aggregate_bscan_grades(bscans[::-1], pattern, None),
    )
    assert (grade.fluid, grade.lone_fluid) == (reversed_.fluid, reversed_.lone_fluid)
    assert all(not bscans[key].unusable for key in grade.key_bscans)
    if WET in bscans or all(bscan.unusable for bscan in bscans):
        assert grade.unusable or grade.lone_fluid or grade.fluid.present


def test_aggregation_imports_no_inference_library():
    code = (
        "import sys, maculink_models.oct.aggregation, maculink_models.runtime.bundle\n"
        "import maculink_models.runtime.devices, maculink.cli.training\n"
        "print(*{'torch', 'cv2', 'onnxruntime'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


@pytest.mark.parametrize("pattern", ScanPattern)
def test_scan_without_fovea_is_off_macula(pattern):
    eccentric, foveal = replace(CLEAR, shows_fovea=False), replace(CLEAR, shows_fovea=True)
    assert aggregate_bscan_grades([eccentric] * 3, pattern, None).off_macula == NO_FOVEA
    assert aggregate_bscan_grades([eccentric, foveal, eccentric], pattern, None).off_macula is None


def test_diseased_scan_needs_no_fovea():
    bscan = replace(WET, shows_fovea=False)
    assert aggregate_bscan_grades([bscan], ScanPattern.LINE, None).off_macula is None


@pytest.mark.parametrize("key", ["wet_amd", "other_disease"])
def test_every_finding_needs_adjacent_bscan(key):
    negative, positive = (replace(CLEAR, **{key: finding}) for finding in (ABSENT, CONFIDENT))
    background = dict.fromkeys(range(49), negative)
    assert not getattr(aggregate_raster(background | {10: positive}), key).present
    grade = aggregate_raster(background | {10: positive, 11: positive})
    assert getattr(grade, key).present
    assert grade.key_bscans == (11,)


def test_wet_amd_implies_amd():
    bscan = replace(CLEAR, wet_amd=CONFIDENT)
    assert aggregate_bscan_grades([bscan], ScanPattern.LINE, None).amd.present
