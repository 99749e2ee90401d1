import shutil
from dataclasses import astuple, replace

import numpy as np
import pytest

from maculink_models.arrays import SEGMENTATION_KEY, resize_mask
from maculink_models.oct import postprocessing
from maculink_models.oct.aggregation import NO_FOVEA, aggregate_bscan_grades
from maculink_models.oct.anatomy import Surface
from maculink_models.oct.bruch_membrane import interpolate_bruch_membrane
from maculink_models.oct.grader import OctGrader
from maculink_models.oct.postprocessing import BandOutputs, build_segmentation
from maculink_models.oct.preprocessing import preprocess_bscan
from maculink_models.oct.training.dataset import BAND_CONFIG
from maculink_models.runtime.bundle import Bundle, BundleError, amend_bundle
from maculink_models.types import FluidLabel, ScanPattern, get_findings
from tests.golden.released_site import BUNDLES
from tests.models.oct.perturbations import (
    PERTURBATIONS,
    build_spacing,
    insert_pocket,
    trace_rpe_rows,
)


def segment_bscan(grader, pixels):
    (grade,), maps = grader.grade(pixels[None], build_spacing(pixels))
    return grade, resize_mask(maps[SEGMENTATION_KEY][0], pixels.shape)


@pytest.mark.parametrize(
    ("label", "rpe_offset", "grey"),
    [
        (FluidLabel.SRF, -4, 25),
        (FluidLabel.PED, 5, 95),
    ],
)
def test_mask_and_area_match_inserted_lesion(grader, synthetic_bscan, label, rpe_offset, grey):
    normal = synthetic_bscan("normal")
    spacing = build_spacing(normal)
    floor = trace_rpe_rows(normal, spacing) + rpe_offset
    rows, columns = np.indices(normal.shape)
    expected = (rows < floor) & (rows >= floor - 45 * (1 - ((columns - 330) / 70) ** 2).clip(0))

    grade, mask = segment_bscan(grader, insert_pocket(normal, 330, floor, 45, 70, grey))

    actual = mask == label
    assert 2 * (expected & actual).sum() / (expected.sum() + actual.sum()) > 0.8
    area_mm2 = actual.sum() * spacing.axial_mm * spacing.lateral_mm
    assert astuple(grade.areas)[label - 1] == pytest.approx(area_mm2, rel=0.02)


def test_normal_scan_has_empty_mask_and_central_fovea(grader, synthetic_bscan):
    grade, mask = segment_bscan(grader, synthetic_bscan("normal"))
    assert not mask.any()
    assert grade.shows_fovea
    assert grade.profile.fovea_fraction == pytest.approx(0.5, abs=0.03)
    assert 200 < grade.profile.thickness_um[32] < 270 < grade.profile.thickness_um[20] < 370


@pytest.mark.parametrize("name", ["mirrored", "gain 0.6", "added noise"])
def test_fluid_area_is_repeatable(grader, synthetic_bscan, name):
    pixels = synthetic_bscan("fluid")
    expected, actual = (
        segment_bscan(grader, image)[0].areas for image in (pixels, PERTURBATIONS[name](pixels))
    )
    assert actual.irf_mm2 + actual.srf_mm2 == pytest.approx(
        expected.irf_mm2 + expected.srf_mm2, rel=0.2
    )


def test_line_scan_without_fovea_is_off_macula(grader, synthetic_bscan):
    periphery = synthetic_bscan("normal")[:, :128]
    grade, _ = segment_bscan(grader, np.hstack([periphery, periphery[:, ::-1]] * 2))
    assert aggregate_bscan_grades([grade], ScanPattern.LINE, None).off_macula == NO_FOVEA


def test_bruch_membrane_is_interpolated_under_missed_ped():
    x = np.linspace(-1, 1, 144, dtype=np.float32)
    expected = 130 - 25 * x**2 + 10 * x
    surfaces = (
        expected
        - np.array([50, 4, 4, 0, 0], np.float32)[:, None]
        - 50 * (1 - (x / 0.4) ** 2).clip(0)
    )
    corrected = interpolate_bruch_membrane(
        surfaces, np.ones_like(surfaces), np.zeros(288, np.float32), np.zeros(144, bool)
    )
    np.testing.assert_allclose(corrected[Surface.BRUCH_MEMBRANE], expected, atol=4)
    np.testing.assert_array_equal(corrected[:-1], surfaces[:-1])


@pytest.fixture
def flat_outputs(synthetic_bscan):
    pixels = synthetic_bscan("normal")
    surfaces = np.tile(np.array([[80], [125], [125], [130], [130]], np.float32), 144)
    cells = dict.fromkeys(("disc", "fovea"), np.full((12, 18), -9, np.float32))
    outputs = BandOutputs(
        {"fovea": -4.0}, cells, surfaces, 0 * surfaces, np.zeros((2, 96, 144), np.float32)
    )
    return preprocess_bscan(pixels, build_spacing(pixels), BAND_CONFIG), outputs


def test_fluid_is_confined_to_its_layer(flat_outputs):
    bscan, outputs = flat_outputs
    areas = build_segmentation(
        bscan, replace(outputs, fluid=outputs.fluid + 1), None, ["fluid"]
    ).areas
    assert astuple(areas) == pytest.approx((45 * 0.0064 * 5.9, 0, 0), rel=0.02)


def test_doubt_names_failed_check(flat_outputs):
    bscan, outputs = flat_outputs
    lower, clipped = (replace(outputs, surfaces=outputs.surfaces + rows) for rows in (10, -80))
    doubts = {
        None: (outputs, outputs, []),
        postprocessing.MIRROR_DISAGREES: (outputs, lower, []),
        postprocessing.LEAVES_BAND: (clipped, None, []),
        postprocessing.FLUID_NOT_OUTLINED: (outputs, None, ["fluid"]),
    }
    assert [
        build_segmentation(bscan, *arguments).profile.doubt for arguments in doubts.values()
    ] == list(doubts)


def test_released_bundle_grades_without_measurements(synthetic_bscan):
    pixels = synthetic_bscan("fluid")
    grades, maps = OctGrader(Bundle.open(BUNDLES / "oct-default")).grade(
        pixels[None], build_spacing(pixels)
    )
    grade = aggregate_bscan_grades(grades, ScanPattern.LINE, None)
    assert {key: finding.present for key, finding in get_findings(grade).items()} == {
        "amd": True,
        "fluid": True,
    }
    assert set(maps) == {"amd", "fluid"}
    assert grade.measurements is grade.measurement_withheld_reason is None


def test_findings_and_preprocessing_come_from_manifest(grader, synthetic_bscan, tmp_path):
    bundle = Bundle.open(shutil.copytree(grader.bundle.path, tmp_path / "edited"))
    thresholds = {key: value for key, value in bundle.thresholds.items() if key != "wet_amd"}
    bundle = amend_bundle(
        bundle, thresholds=thresholds, preprocessing={**bundle.preprocessing, "lateral_mm": 0.023}
    )
    pixels = synthetic_bscan("fluid")
    (grade,), maps = OctGrader(bundle).grade(pixels[None], build_spacing(pixels))
    assert set(get_findings(grade)) == {"amd", "fluid", "other_disease"}
    assert maps[SEGMENTATION_KEY].shape[2] == 256

    with pytest.raises(BundleError, match="method='unknown'"):
        OctGrader(amend_bundle(bundle, architecture={"method": "unknown"}))
