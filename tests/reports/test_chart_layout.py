"""The geometry of the history chart."""

from dataclasses import replace
from datetime import date

import pytest

from maculink.domain.history import EyeHistory, HistoryPoint, Injection
from maculink.domain.results import Eye
from maculink.reports.chart_layout import build_history_chart
from maculink_models.types import Measurements
from tests.reports.factories import MEASUREMENTS


def make_history(measurements_by_day, injection_dates=()):
    points = tuple(
        HistoryPoint(day, date(2026, 1, day), True, measurements)
        for day, measurements in measurements_by_day.items()
    )
    injections = tuple(Injection(1, day, "", "dr.lee") for day in injection_dates)
    return EyeHistory(Eye.RIGHT, points, injections)


def test_points_are_placed_by_date_and_value():
    volumes_nl = {1: 180.0, 6: 50.0, 21: 0.0}
    history = make_history({d: replace(MEASUREMENTS, irf_nl=v) for d, v in volumes_nl.items()})
    irf, _, _, thickness = build_history_chart(history).panels
    assert (irf.unit, irf.minimum, irf.maximum) == ("nL", 0, 200)
    expected = [(0, 0.9, "180 nL"), (0.25, 0.25, "50 nL"), (1, 0, "0 nL")]
    assert [(point.x, point.y, point.label) for point in irf.points] == expected
    assert (thickness.minimum, thickness.maximum) == (300, 400)
    assert thickness.points[0].y == pytest.approx(0.19)


def test_unmeasured_visit_is_omitted_not_zero():
    assert build_history_chart(make_history({1: None, 6: MEASUREMENTS})) is None
    chart = build_history_chart(make_history({1: MEASUREMENTS, 6: None, 21: MEASUREMENTS}))
    assert [len(panel.points) for panel in chart.panels] == [2] * 4


def test_axis_reaches_unmeasured_latest_visit():
    chart = build_history_chart(make_history({1: MEASUREMENTS, 11: MEASUREMENTS, 21: None}))
    assert chart.panels[0].points[-1].x == 0.5
    assert chart.date_labels[-1] == (1, "21 Jan 2026")


def test_areas_are_plotted_if_latest_scan_has_no_volume():
    chart = build_history_chart(make_history({1: MEASUREMENTS, 6: Measurements(irf_mm2=0.07)}))
    assert (chart.panels[0].unit, chart.panels[0].maximum) == ("mm²", 0.07)
    assert [point.label for point in chart.panels[0].points] == ["0.04 mm²", "0.07 mm²"]


def test_axis_includes_recent_injections_only():
    injection_dates = [date(2019, 1, 1), date(2026, 1, 1), date(2026, 1, 21)]
    chart = build_history_chart(make_history({6: MEASUREMENTS, 16: MEASUREMENTS}, injection_dates))
    assert [x for x, _ in chart.injections] == [0, 1]
    assert chart.date_labels == ((0.25, "6 Jan 2026"), (0.75, "16 Jan 2026"))
