"""Matching today's B-scans with those of an earlier scan."""

from dataclasses import replace

from maculink.demo.scan_patterns import build_radial_lines, build_raster_lines
from maculink.domain.results import ScanLine
from maculink.reports.bscan_matching import match_bscans
from maculink_models.types import FoveaPosition
from tests.reports.factories import MEASUREMENTS


def test_rasters_of_different_density_match_by_position(study):
    matches = match_bscans(study.add_scan(count=25), study.add_scan(count=49))
    assert matches == list(range(0, 49, 2))


def test_rasters_are_aligned_on_fovea(study):
    shifted = replace(MEASUREMENTS, fovea=FoveaPosition(29, 0.5))
    matches = match_bscans(study.add_measured_scan(), study.add_measured_scan(measurements=shifted))
    assert matches[:44] == list(range(5, 49))
    assert matches[-1] is None


def test_direction_of_scanning_does_not_matter(study):
    reversed_lines = tuple(ScanLine(line.end, line.start) for line in build_raster_lines(25))
    previous = study.add_scan(count=25, lines=reversed_lines)
    assert match_bscans(study.add_scan(count=25), previous) == list(range(25))


def test_radial_scan_matches_raster_only_on_shared_line(study):
    radial = study.add_scan(count=6, lines=build_radial_lines(6))
    assert match_bscans(radial, study.add_scan()) == [24, None, None, None, None, None]


def test_scans_without_positions_match_only_if_alike(study):
    scan = study.add_scan(count=3, lines=())
    assert match_bscans(scan, study.add_scan(count=3)) == [0, 1, 2]
    assert match_bscans(scan, study.add_scan(count=5)) == [None] * 3
