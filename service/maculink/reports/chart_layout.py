"""The geometry of an eye's history chart, shared by the summary, the PDF and the study page.

Coordinates are fractions: `x` from 0 (earliest) to 1 (latest), `y` from 0 (bottom) to 1 (top).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date, timedelta

from maculink.domain.findings import FLUID_DEFINITIONS, Colour
from maculink.domain.formatting import format_area, format_date, format_volume
from maculink.domain.history import EyeHistory, HistoryPoint, Injection

_THICKNESS_COLOUR = (160, 170, 185)
_THICKNESS_STEP_UM = 50
_MIN_THICKNESS_RANGE_UM = 100
# Lower bounds on an axis's maximum, so that measurement noise does not fill a panel.
_MIN_AXIS_VOLUME_NL = 20
_MIN_AXIS_AREA_MM2 = 0.05
_INJECTION_LOOKBACK = timedelta(weeks=16)


@dataclass(frozen=True)
class ChartPoint:
    x: float
    y: float
    label: str
    """The value with its unit."""
    visit: HistoryPoint
    """Join only the points whose `visit.is_comparable` is true, and draw the others hollow."""


@dataclass(frozen=True)
class ChartPanel:
    """One quantity, on its own linear axis from `minimum` to `maximum`."""

    key: str
    """"irf", "srf", "ped" or "thickness"."""
    title: str
    unit: str
    colour: Colour
    minimum: float
    maximum: float
    points: tuple[ChartPoint, ...]


@dataclass(frozen=True)
class HistoryChart:
    panels: tuple[ChartPanel, ...]
    injections: tuple[tuple[float, Injection], ...]
    """Each with its `x`."""
    date_labels: tuple[tuple[float, str], ...]
    """The `x` and the text of the first and the last visit, and of those between that fit."""


def build_history_chart(
    history: EyeHistory, max_visits: int | None = None, min_label_spacing: float = 0.3
) -> HistoryChart | None:
    """Lay out IRF, SRF, PED and central thickness over the last `max_visits` measured visits.

    Fluid is plotted as volume, or as area if the latest visit has no volume. `min_label_spacing`
    is the least distance in `x` between two date labels.

    Returns:
        None if fewer than two visits have measurements.
    """
    visits = [point for point in history.points if point.measurements][-(max_visits or 0) :]
    if len(visits) < 2:
        return None
    earliest = visits[0].visit_date - _INJECTION_LOOKBACK
    injections = [i for i in history.injections if i.injected_on >= earliest]
    # The axis reaches the latest visit even if it is unmeasured, so no older point passes for it.
    labelled = visits if history.points[-1].measurements else [*visits, history.points[-1]]
    dates = [visit.visit_date for visit in labelled] + [i.injected_on for i in injections]
    first_date, day_count = min(dates), max((max(dates) - min(dates)).days, 1)

    def get_x(day: date) -> float:
        return (day - first_date).days / day_count

    positions = [(get_x(visit.visit_date), visit) for visit in visits]
    panels = [*_build_fluid_panels(positions), _build_thickness_panel(positions)]
    return HistoryChart(
        tuple(panel for panel in panels if panel.points),
        tuple((get_x(injection.injected_on), injection) for injection in injections),
        _select_date_labels([(get_x(v.visit_date), v) for v in labelled], min_label_spacing),
    )


type _Positions = Sequence[tuple[float, HistoryPoint]]
type _Samples = Sequence[tuple[float, float, HistoryPoint]]


def _build_fluid_panels(positions: _Positions) -> list[ChartPanel]:
    latest = positions[-1][1].measurements
    suffix, unit, min_axis, format_value = (
        ("nl", "nL", _MIN_AXIS_VOLUME_NL, format_volume)
        if latest and latest.irf_nl is not None
        else ("mm2", "mm²", _MIN_AXIS_AREA_MM2, format_area)
    )
    panels = []
    for fluid in FLUID_DEFINITIONS:
        samples = [
            (x, value, visit)
            for x, visit in positions
            if (value := getattr(visit.measurements, f"{fluid.key}_{suffix}")) is not None
        ]
        maximum = _round_axis_maximum(max([min_axis, *(value for _, value, _ in samples)]))
        points = _scale_points(samples, 0, maximum, format_value)
        panels.append(
            ChartPanel(fluid.key, fluid.abbreviation, unit, fluid.colour, 0, maximum, points)
        )
    return panels


def _build_thickness_panel(positions: _Positions) -> ChartPanel:
    samples = [
        (x, value, visit)
        for x, visit in positions
        if visit.measurements and (value := visit.measurements.thickness_um.central)
    ]
    steps = [value / _THICKNESS_STEP_UM for _, value, _ in samples] or [0]
    minimum = math.floor(min(steps)) * _THICKNESS_STEP_UM
    maximum = max(math.ceil(max(steps)) * _THICKNESS_STEP_UM, minimum + _MIN_THICKNESS_RANGE_UM)
    points = _scale_points(samples, minimum, maximum, "{} µm".format)
    title = "Central thickness"
    return ChartPanel("thickness", title, "µm", _THICKNESS_COLOUR, minimum, maximum, points)


def _scale_points(
    samples: _Samples, minimum: float, maximum: float, format_value: Callable[[float], str]
) -> tuple[ChartPoint, ...]:
    return tuple(
        ChartPoint(x, (value - minimum) / (maximum - minimum), format_value(value), visit)
        for x, value, visit in samples
    )


def _round_axis_maximum(value: float) -> float:
    """Round up to one significant digit."""
    exponent = math.floor(math.log10(value))
    return round(math.ceil(round(value / 10.0**exponent, 9)) * 10.0**exponent, -exponent)


def _select_date_labels(positions: _Positions, min_spacing: float) -> tuple[tuple[float, str], ...]:
    """The latest visit has precedence, then the others from the earliest."""
    labels: dict[float, str] = {}
    for x, visit in (positions[-1], *positions[:-1]):
        if all(abs(x - other_x) >= min_spacing for other_x in labels):
            labels[x] = format_date(visit.visit_date)
    return tuple(sorted(labels.items()))
