from dataclasses import replace
from datetime import date, timedelta

import pytest

from maculink.domain.results import Eye, ScanLine
from maculink.domain.scans import summarize_scans
from maculink.domain.trend import EarlierScan, is_fluid_known
from maculink.domain.triage import VisitContext, triage_study
from maculink_models.types import ScanPattern
from tests.support.factories import make_measured_volume

TODAY = date(2026, 6, 1)
WET, DRY = make_measured_volume(100), make_measured_volume()
RADIAL = replace(WET, pattern=ScanPattern.RADIAL)
INCOMPARABLE = {
    "pattern": RADIAL,
    "device": make_measured_volume(100, model="Other"),
    "B-scan count": replace(WET, bscans=WET.bscans * 2),
    "withheld": replace(WET, oct=replace(WET.oct, measurements=None)),
    "incomplete": replace(WET, incomplete_reason="10 of 25"),
}


def make_earlier_scan(acquisition, age_days=28, is_confirmed=False):
    (scan,) = summarize_scans([acquisition])
    return EarlierScan(age_days, TODAY - timedelta(days=age_days), scan, is_confirmed)


def triage_eye(acquisition, *earlier, is_treated=False):
    treated_eyes = frozenset([Eye.RIGHT] if is_treated else [])
    visit = VisitContext(TODAY, (), dict.fromkeys(Eye, earlier), treated_eyes)
    return triage_study([acquisition], visit=visit).eyes[0]


@pytest.mark.parametrize(
    ("before", "after", "expected", "treated_urgency"),
    [
        ((0, 0), (50, 0), ("new", "new", None), "urgent"),
        ((100, 0), (100, 30), ("new", "stable", "new"), "urgent"),
        ((100, 200), (200, 20), ("increased", "increased", "decreased"), "urgent"),
        ((100, 200), (105, 190), ("stable", "stable", "stable"), "review"),
        ((8, 0), (12, 0), ("stable", "stable", None), "review"),
        ((100, 200), (100, 50), ("decreased", "stable", "decreased"), "review"),
        ((100, 200), (100, 0), ("decreased", "stable", "resolved"), "review"),
        ((100, 200), (0, 0), ("resolved", "resolved", "resolved"), "routine"),
        ((0, 0), (0, 0), (None, None, None), "routine"),
    ],
)
def test_trend_and_treated_urgency(before, after, expected, treated_urgency):
    scan, earlier = make_measured_volume(*after), make_earlier_scan(make_measured_volume(*before))
    eye = triage_eye(scan, earlier, is_treated=True)
    assert (eye.trend.fluid, eye.trend.irf, eye.trend.srf) == expected
    assert eye.urgency == treated_urgency
    assert triage_eye(scan, earlier).urgency == ("urgent" if any(after) else "review")


def test_trend_gives_interval_and_thickness_change():
    trend = triage_eye(make_measured_volume(100, central_um=260), make_earlier_scan(WET, 35)).trend
    assert (trend.interval_days, trend.central_thickness_change_um) == (35, -40)


@pytest.mark.parametrize("other", INCOMPARABLE.values(), ids=INCOMPARABLE)
def test_incomparable_scans_compare_by_presence_only(other):
    for scan, earlier in ((other, WET), (WET, other)):
        eye = triage_eye(scan, make_earlier_scan(earlier), is_treated=True)
        assert (eye.trend.presence_only, eye.trend.fluid, eye.urgency) == (True, None, "urgent")
        assert eye.trend.presence_only_reason in eye.reason
    assert triage_eye(other, make_earlier_scan(DRY)).trend.fluid == "new"
    assert triage_eye(DRY, make_earlier_scan(other)).trend.fluid == "resolved"


def test_horizontal_and_vertical_scans_compare_by_presence_only():
    lines = ScanLine((50, 0), (50, 99)), ScanLine((0, 50), (99, 50))
    horizontal, vertical = (make_measured_volume(100, lines=(line,)) for line in lines)
    assert triage_eye(horizontal, make_earlier_scan(vertical)).trend.presence_only


def test_baseline_skips_incomparable_wet_visit_but_no_dry_visit():
    comparable = make_earlier_scan(WET, 56)
    trend = triage_eye(WET, make_earlier_scan(RADIAL), comparable).trend
    assert (trend.fluid, trend.interval_days) == ("stable", 56)
    dry_radial = replace(DRY, pattern=ScanPattern.RADIAL)
    assert triage_eye(WET, make_earlier_scan(dry_radial), comparable).trend.fluid == "new"


def test_partial_dry_scan_resolves_nothing():
    eye = triage_eye(
        replace(DRY, incomplete_reason="10 of 25"), make_earlier_scan(WET), is_treated=True
    )
    assert (eye.trend, eye.urgency) == (None, "review")


@pytest.mark.parametrize("earlier", [(), (make_earlier_scan(WET, 181),)], ids=["absent", "old"])
def test_treated_eye_without_recent_baseline_is_urgent(earlier):
    assert triage_eye(WET, *earlier, is_treated=True).urgency == "urgent"


def test_fellow_eye_of_treated_eye_is_urgent():
    left = make_measured_volume(100, eye=Eye.LEFT)
    assert triage_eye(left, make_earlier_scan(left), is_treated=True).urgency == "urgent"


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([(WET, 180, True)], True),
        ([(WET, 181, True)], False),
        ([(WET, 28, False)], False),
        ([(WET, 28, False), (WET, 56, True)], True),
        ([(DRY, 28, False), (WET, 56, True)], False),
    ],
)
def test_fluid_is_known_only_if_recently_confirmed(history, expected):
    assert is_fluid_known(TODAY, [make_earlier_scan(*entry) for entry in history]) is expected
