"""Findings and thickness on the localizer."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maculink.demo.scan_patterns import build_radial_lines
from maculink.domain.formatting import list_flagged_keys
from maculink.domain.results import Eye, ScanLine
from maculink.reports.key_images import AcquisitionImages, find_localizer, index_instances
from maculink_models.types import FoveaPosition, ScanPattern
from tests.reports.factories import ABSENT, MEASUREMENTS, StudyBuilder
from tests.reports.image_checks import find_colour_centroid, find_coloured_pixels

POINTS = st.tuples(*[st.floats() | st.floats(0, 768)] * 2)


def build_last_map(study, show_thickness=False):
    """The map is half the size of the localizer, on which the raster spans 128 to 640."""
    scan = study.acquisitions[-1]
    images = AcquisitionImages(
        scan, study, find_localizer(scan, index_instances(study.result)), 384
    )
    if show_thickness:
        return images.base_map.draw_thickness(scan)
    return images.build_findings_map(list_flagged_keys(scan))


def test_marks_finding_on_localizer(study):
    study.add_scan(wet=[35, 36, 37])
    scan_map = build_last_map(study)
    assert (scan_map.is_schematic, scan_map.caption) == (False, "On the localizer")
    # Frame 36 is on row 256 of 768, and the fluid is 10.5/32 of the way along it.
    assert find_colour_centroid(scan_map.image) == pytest.approx((256 / 2, 296 / 2), abs=1.5)
    arrow_rows = (scan_map.render_image(36) != scan_map.image).any(axis=(1, 2)).nonzero()[0]
    assert arrow_rows.mean() == pytest.approx(128, abs=1)


def test_marks_segmented_fluid_by_type(study):
    study.add_measured_scan(wet=[36])
    row = build_last_map(study).image[128].astype(int)
    irf, srf, ped = (row[64 + column] for column in (55, 130, 200))
    assert irf[0] > 200 > irf[1]
    assert srf[2] > 200 > srf[0]
    assert ped[1] > 150 > ped[2]


def test_follows_direction_of_radial_line(study):
    study.add_scan(count=6, wet=[3], lines=build_radial_lines(6))
    study.replace_last(pattern=ScanPattern.RADIAL)
    centroid = find_colour_centroid(build_last_map(study).image)
    assert centroid == pytest.approx((296 / 2, 384 / 2), abs=1.5)


def test_unflagged_finding_is_not_marked(study):
    study.add_scan(wet=[24], fluid=ABSENT)
    assert not find_coloured_pixels(build_last_map(study).image).any()
    study.add_scan(wet=[24], fluid=ABSENT, lone_fluid=True)
    assert find_coloured_pixels(build_last_map(study).image).any()


def test_thickness_is_drawn_where_it_was_measured(study):
    thickness_um = np.zeros((49, 32), int)
    thickness_um[35:38, 8:12] = 460
    study.add_measured_scan(thickness_map=thickness_um.tolist())
    image = build_last_map(study, show_thickness=True).image
    assert find_colour_centroid(image) == pytest.approx((128, 64 + 256 * 10 / 32), abs=1.5)
    red, green, blue = image[128, 144].tolist()
    assert red > 190 > 100 > green > blue


def test_etdrs_grid_is_centred_on_fovea_and_to_scale(study):
    measurements = replace(MEASUREMENTS, fovea=FoveaPosition(30, 0.4))
    study.add_measured_scan(measurements=measurements, thickness_map=((0,) * 32,) * 49)
    grid = np.argwhere(build_last_map(study, show_thickness=True).image[..., 0] < 60)
    assert (grid.min(axis=0) + grid.max(axis=0)) / 2 == pytest.approx((160, 166.4), abs=1)
    assert np.ptp(grid, axis=0) == pytest.approx((256, 256), abs=2)


@pytest.mark.parametrize(
    "options",
    [
        {"localizer": False},
        {"lines": ()},
        {"lines": (ScanLine((np.nan, 0), (0, 0)),) * 49},
        {"lines": (ScanLine((5, 5), (5, 5)),) * 49, "localizer": False},
    ],
)
def test_schematic_without_localizer_or_positions(study, options):
    study.add_scan(wet=[24], **options)
    scan_map = build_last_map(study)
    assert scan_map.is_schematic
    assert scan_map.caption.startswith("Schematic")
    assert find_coloured_pixels(scan_map.render_image(24)).any()


@settings(max_examples=40)
@given(st.lists(st.builds(ScanLine, POINTS, POINTS), min_size=1, max_size=3), st.booleans())
def test_any_recorded_positions_give_a_map(lines, localizer):
    study = StudyBuilder()
    study.add_measured_scan(count=len(lines), wet=[0], lines=tuple(lines), localizer=localizer)
    for show_thickness in {False, len(lines) > 1}:
        scan_map = build_last_map(study, show_thickness=show_thickness)
        assert scan_map.render_image(0).shape == (384, 384, 3)


@pytest.mark.parametrize("has_duplicate_uid", [False, True])
def test_ambiguous_localizer_is_not_used(study, has_duplicate_uid):
    scan = study.add_scan(wet=[24])
    localizer = study.acquisitions[0].instances[0]
    of_other_eye = replace(localizer, source=replace(localizer.source, eye=Eye.LEFT))
    duplicate = replace(localizer, key="duplicate")
    instances = (localizer, duplicate) if has_duplicate_uid else (of_other_eye,)
    study.acquisitions = [replace(study.acquisitions[0], instances=instances), scan]
    assert build_last_map(study).is_schematic
