import math
from dataclasses import asdict, astuple, replace

import numpy as np
import pytest

from maculink_models.oct.aggregation import SCALE_ASSUMED, aggregate_bscan_grades
from maculink_models.oct.measurement import NEIGHBOURS_DISAGREE, TOO_FEW_USABLE
from maculink_models.types import BScanGrade, BScanProfile, Finding, FluidAreas, ScanPattern

BIN_FRACTIONS = (np.arange(64) + 0.5) / 64
DOME_RADIUS_MM, DOME_HEIGHT_UM = 1.2, 150
DOME_VOLUME_NL = math.pi * DOME_RADIUS_MM**2 * DOME_HEIGHT_UM / 2


def build_lines(count=49, height_mm=6.0):
    return [
        ((-3.0, y), (3.0, y)) for y in np.linspace(-height_mm / 2, height_mm / 2, count).tolist()
    ]


def build_bscans(lines, dome_height_um=0, fovea=(0.0, 0.0)):
    """Sample a retina that thickens by 10 µm per mm rightwards and by 20 µm per mm downwards."""
    bscans = []
    for start, end in lines:
        x, y = (np.add(start, np.outer(BIN_FRACTIONS, np.subtract(end, start))) - fovea).T
        radius = np.hypot(x, y)
        srf = dome_height_um * (1 - (radius / DOME_RADIUS_MM) ** 2).clip(0)
        thickness = 300 + 10 * x + 20 * y - 100 * np.exp(-((radius / 0.35) ** 2)) + srf
        shows_fovea = bool(radius.min() < 0.3)
        profile = BScanProfile(
            tuple(np.rint(thickness).astype(int).tolist()),
            srf_um=tuple(np.rint(srf).astype(int).tolist()) if srf.any() else (),
            fovea_logit=4.0 if shows_fovea else -6.0,
            fovea_fraction=float(BIN_FRACTIONS[radius.argmin()]),
        )
        fluid = Finding(bool(srf.any()), 0.8 * bool(srf.any()))
        areas = FluidAreas(0.0, float(srf.mean()) / 1000 * math.dist(start, end), 0.0)
        bscans.append(
            BScanGrade(fluid=fluid, shows_fovea=shows_fovea, areas=areas, profile=profile)
        )
    return bscans


def aggregate_raster(bscans, lines, eye="R", **options):
    positions = [math.dist(lines[0][0], line[0]) for line in lines]
    return aggregate_bscan_grades(
        bscans, ScanPattern.RASTER, positions, lines_mm=lines, eye=eye, **options
    )


def add_doubt(bscan):
    return replace(bscan, profile=replace(bscan.profile, doubt="a reason"))


@pytest.mark.parametrize("count", [25, 49, 128])
def test_volumes_match_paraboloid(count):
    lines = build_lines(count)
    measurements = aggregate_raster(build_bscans(lines, DOME_HEIGHT_UM), lines).measurements
    central_nl = math.pi * 0.25 * DOME_HEIGHT_UM * (1 - 0.25 / DOME_RADIUS_MM**2 / 2)
    assert measurements.srf_nl == pytest.approx(DOME_VOLUME_NL, rel=0.02)
    assert measurements.within_3mm.srf_nl == pytest.approx(DOME_VOLUME_NL, rel=0.02)
    assert measurements.within_1mm.srf_nl == pytest.approx(central_nl, rel=0.06)
    assert measurements.srf_mm2 == pytest.approx(4 / 3 * DOME_RADIUS_MM * 0.15, rel=0.02)
    assert measurements.irf_nl == measurements.ped_nl == 0


@pytest.mark.parametrize(
    ("eye", "right_side", "left_side"), [("R", "nasal", "temporal"), ("L", "temporal", "nasal")]
)
def test_subfields_follow_laterality(eye, right_side, left_side):
    lines = build_lines()
    thickness = asdict(aggregate_raster(build_bscans(lines), lines, eye).measurements.thickness_um)
    # The centroid of a quadrant of the outer ring is 2.1 mm from the centre.
    expected = {right_side: 321, left_side: 279, "superior": 258, "inferior": 342}
    assert {side: thickness[f"outer_{side}"] for side in expected} == pytest.approx(expected, abs=1)


@pytest.mark.parametrize(
    "transform",
    [
        lambda lines: [line[::-1] for line in lines],
        lambda lines: lines[::-1],
        lambda lines: [tuple(point[::-1] for point in line) for line in lines],
    ],
    ids=["right to left", "bottom to top", "vertical"],
)
def test_grid_is_independent_of_scan_direction(transform):
    expected, actual = (
        astuple(aggregate_raster(build_bscans(lines), lines).measurements.thickness_um)
        for lines in (build_lines(), transform(build_lines()))
    )
    assert actual == pytest.approx(expected, abs=2)


def test_grid_is_centred_on_eccentric_fovea():
    lines = build_lines()
    centred, shifted = (
        aggregate_raster(build_bscans(lines, fovea=fovea), lines).measurements
        for fovea in ((0.0, 0.0), (0.9, -0.5))
    )
    assert shifted.fovea.bscan_index == 20
    assert shifted.fovea.column_fraction == pytest.approx(0.65, abs=0.01)
    assert shifted.thickness_um.central == pytest.approx(centred.thickness_um.central, abs=2)
    assert shifted.thickness_um.outer_nasal is None


def test_uncovered_or_unnamed_subfields_are_none():
    lines = build_lines(13, height_mm=1.5)
    measurements = aggregate_raster(build_bscans(lines), lines, eye=None).measurements
    assert [name for name, value in asdict(measurements.thickness_um).items() if value] == [
        "central"
    ]
    assert (bool(measurements.within_1mm), measurements.within_3mm) == (True, None)


@pytest.mark.parametrize(("count", "options"), [(49, {"is_complete": False}), (7, {})])
def test_incomplete_or_sparse_raster_has_areas_only(count, options):
    lines = build_lines(count)
    measurements = aggregate_raster(
        build_bscans(lines, DOME_HEIGHT_UM), lines, **options
    ).measurements
    assert measurements.srf_mm2 > 0
    assert measurements.srf_nl is measurements.thickness_um.central is None


def test_assumed_scale_withholds_measurements_but_not_findings():
    lines = build_lines()
    grade = aggregate_raster(build_bscans(lines, DOME_HEIGHT_UM), lines, is_scale_assumed=True)
    assert (grade.measurements, grade.measurement_withheld_reason) == (None, SCALE_ASSUMED)
    assert grade.fluid.present


@pytest.mark.parametrize(
    ("doubtful", "reason"), [(range(5), None), ([24], None), (range(20, 29), "a reason")]
)
def test_doubt_withholds_measurements_if_it_affects_much_fluid(doubtful, reason):
    lines = build_lines()
    bscans = build_bscans(lines, DOME_HEIGHT_UM)
    bscans = [
        add_doubt(bscan) if index in doubtful else bscan for index, bscan in enumerate(bscans)
    ]
    grade = aggregate_raster(bscans, lines)
    assert (grade.measurement_withheld_reason, grade.measurements is None) == (reason, bool(reason))


def test_doubtful_line_scan_is_not_measured():
    bscan = add_doubt(build_bscans(build_lines())[24])
    assert aggregate_bscan_grades([bscan], ScanPattern.LINE, None).measurements is None


def test_bscan_that_contradicts_its_neighbours_withholds_measurements():
    lines = build_lines()
    bscans = build_bscans(lines)
    profile = replace(bscans[24].profile, thickness_um=(600,) * 64, ped_um=(300,) * 64)
    bscans[24] = replace(bscans[24], profile=profile, areas=FluidAreas(0.0, 0.0, 1.8))
    assert aggregate_raster(bscans, lines).measurement_withheld_reason == NEIGHBOURS_DISAGREE


def test_mostly_unusable_volume_is_not_measured():
    lines = build_lines()
    bscans = build_bscans(lines, DOME_HEIGHT_UM)[:24] + [BScanGrade("the image is blank")] * 25
    assert aggregate_raster(bscans, lines).measurement_withheld_reason == TOO_FEW_USABLE


def test_unusable_outer_bscans_leave_total_volume_unknown():
    lines = build_lines()
    bscans = build_bscans(lines, DOME_HEIGHT_UM)[:39] + [BScanGrade("the image is blank")] * 10
    measurements = aggregate_raster(bscans, lines).measurements
    assert measurements.srf_nl is None
    assert measurements.thickness_um.central


def test_overruled_fluid_is_not_measured():
    lines = build_lines()
    bscans = build_bscans(lines)
    bscans[24] = build_bscans(lines, 30)[24]
    grade = aggregate_raster(bscans, lines)
    assert not grade.fluid.present
    assert grade.measurements.srf_nl == grade.measurements.srf_mm2 == 0
