"""Clinical display text."""

from datetime import date

import pytest

from maculink.domain import formatting
from maculink.domain.trend import EyeTrend, FluidTrend


def make_trend(**fields):
    return EyeTrend(1, date(2025, 12, 3), "", 40, **fields)


def test_small_measurement_is_not_rounded_to_zero():
    volumes = map(formatting.format_volume, (0, 0.02, 0.4, 9.96, 1234.4))
    assert list(volumes) == ["0 nL", "<0.1 nL", "0.4 nL", "10 nL", "1234 nL"]
    areas = map(formatting.format_area, (0, 0.0002, 0.004, 0.31))
    assert list(areas) == ["0 mm²", "<0.001 mm²", "0.004 mm²", "0.31 mm²"]


def test_interval_uses_days_weeks_or_years():
    intervals = map(formatting.format_interval, (1, 13, 14, 729, 1000))
    assert list(intervals) == ["1 day", "13 days", "2 weeks", "104 weeks", "2.7 years"]


@pytest.mark.parametrize(
    ("fluid", "has_fluid", "expected"),
    [
        (FluidTrend.RESOLVED, False, "Fluid resolved since"),
        (None, True, "Fluid, as on"),
        (None, False, "No fluid found, as on"),
    ],
)
def test_trend_headline_states_change_and_interval(fluid, has_fluid, expected):
    headline = formatting.format_trend_headline(make_trend(fluid=fluid), has_fluid)
    assert headline == f"{expected} 3 Dec 2025 (6 weeks)"


def test_trend_details_omit_unknown_values():
    assert formatting.format_trend_details(make_trend()) == ""
    trend = make_trend(srf=FluidTrend.NEW, central_thickness_change_um=-12)
    assert formatting.format_trend_details(trend) == "SRF new, central thickness \u221212 µm."


@pytest.mark.parametrize(
    ("text", "expected"),
    [("19450302", "2 Mar 1945"), ("1945.03.02", "2 Mar 1945"), ("00000000", ""), ("", "")],
)
def test_dicom_date_is_formatted_or_empty(text, expected):
    assert formatting.format_dicom_date(text) == expected
