"""The change in an eye's fluid since its last comparable visit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from enum import StrEnum

from maculink_models.types import Measurements, ScanPattern

MAX_BASELINE_AGE_DAYS = 180
"""How long fluid stays known, and a visit stays a baseline for the triage of a treated eye.

The longest usual interval between injections is 16 to 20 weeks.
"""
MIN_RELATIVE_CHANGE = 0.2
MIN_VOLUME_CHANGE_NL = 10.0
MIN_AREA_CHANGE_MM2 = 0.02
MIN_FLUID_AREA_MM2 = 0.005
"""A compartment is present from this area in one B-scan."""

_MAX_WIDTH_DIFFERENCE = 0.15
_MAX_ANGLE_DIFFERENCE_DEGREES = 10


class FluidTrend(StrEnum):
    """In order of precedence: an eye takes the first that either compartment has."""

    NEW = "new"
    INCREASED = "increased"
    RESOLVED = "resolved"
    DECREASED = "decreased"
    STABLE = "stable"


@dataclass(frozen=True)
class ScanProtocol:
    """What must agree for two OCT scans to be compared by their measurements."""

    device: str
    bundle: str
    pattern: ScanPattern | None
    bscan_count: int
    width_mm: float
    angle_degrees: float | None
    """Direction of the first B-scan on the localizer, from 0 to 180. None: not stated."""


@dataclass(frozen=True)
class ScanSummary:
    """What a comparison between visits needs of one OCT acquisition."""

    fingerprint: str
    has_fluid: bool
    is_conclusive: bool
    """Whether it is whole, covers the macula, and comes from a checked device."""
    protocol: ScanProtocol | None = None
    """None in results of release 0.1."""
    measurements: Measurements | None = None

    @property
    def is_informative(self) -> bool:
        """A dry scan that is not conclusive says nothing about fluid in the eye."""
        return self.has_fluid or self.is_conclusive


@dataclass(frozen=True)
class EarlierScan:
    """The primary OCT scan of an eye at an earlier visit, as corrected by a clinician."""

    study_id: int
    visit_date: date
    scan: ScanSummary
    is_fluid_confirmed: bool = False
    """A clinician saw fluid in this eye at that visit, and did not reject it."""


@dataclass(frozen=True)
class EyeTrend:
    """An eye against an earlier visit.

    A fluid trend is None if both scans are dry, or if both show fluid and `presence_only` is set.
    """

    previous_study_id: int
    previous_visit_date: date
    previous_fingerprint: str
    interval_days: int
    fluid: FluidTrend | None = None
    irf: FluidTrend | None = None
    srf: FluidTrend | None = None
    central_thickness_change_um: int | None = None
    presence_only: bool = False
    presence_only_reason: str | None = None
    """Completes "compared by presence only, because ..."."""


def select_primary_scan(scans: Iterable[ScanSummary]) -> ScanSummary | None:
    """Return the scan that stands for an eye at one visit, whatever the order of `scans`."""

    def get_priority(scan: ScanSummary) -> tuple[object, ...]:
        measured = scan.measurements
        return (
            scan.has_fluid,
            scan.is_conclusive,
            measured is not None,
            measured is not None and measured.irf_nl is not None,
            (measured.irf_nl or 0) + (measured.srf_nl or 0) if measured else 0,
            measured.irf_mm2 + measured.srf_mm2 if measured else 0,
            scan.fingerprint,
        )

    return max(scans, key=get_priority, default=None)


def compute_trend(
    scan: ScanSummary | None, visit_date: date, earlier: Sequence[EarlierScan]
) -> EyeTrend | None:
    """Compare `scan` with the last comparable one of `earlier`, which is newest first.

    Returns None if there is no earlier scan, or if `scan` says nothing about fluid.
    """
    if not (scan and scan.is_informative and earlier):
        return None
    baseline = _select_baseline(scan, visit_date, earlier)
    trend = EyeTrend(
        baseline.study_id,
        baseline.visit_date,
        baseline.scan.fingerprint,
        (visit_date - baseline.visit_date).days,
        fluid=_compare_presence(baseline.scan.has_fluid, scan.has_fluid),
    )
    if reason := explain_incomparable(baseline.scan, scan):
        return replace(trend, presence_only=True, presence_only_reason=reason)
    irf, srf = (_compare_compartment(baseline.scan, scan, name) for name in ("irf", "srf"))
    return replace(
        trend,
        fluid=trend.fluid or _combine_compartments(irf, srf),
        irf=irf,
        srf=srf,
        central_thickness_change_um=_compute_thickness_change(baseline.scan, scan),
    )


def is_fluid_known(visit_date: date, earlier: Sequence[EarlierScan]) -> bool:
    """Return whether a clinician recently confirmed fluid that no later scan has shown to be gone.

    `earlier` is newest first.
    """
    for previous in earlier:
        if not previous.scan.has_fluid or _is_too_old(previous, visit_date):
            return False
        if previous.is_fluid_confirmed:
            return True
    return False


def explain_incomparable(before: ScanSummary, after: ScanSummary) -> str | None:
    """Return why the measurements of two scans cannot be compared, or None if they can."""
    if not (before.is_conclusive and after.is_conclusive):
        return "one of the scans is partial, off the macula or from an unchecked device"
    if not (before.protocol and after.protocol):
        return "one of the scans has no measurements"
    if before.protocol.device != after.protocol.device:
        return "the devices differ"
    if not _is_same_pattern(before.protocol, after.protocol):
        return "the scan patterns differ"
    if not (before.measurements and after.measurements):
        return "one of the scans has no measurements"
    if before.protocol.bundle != after.protocol.bundle:
        return "different models measured the scans"
    return None


def _select_baseline(
    scan: ScanSummary, visit_date: date, earlier: Sequence[EarlierScan]
) -> EarlierScan:
    """Skip incomparable scans only while they agree with the latest on the presence of fluid."""
    latest = earlier[0]
    for previous in earlier:
        if previous.scan.has_fluid != latest.scan.has_fluid or _is_too_old(previous, visit_date):
            break
        if not explain_incomparable(previous.scan, scan):
            return previous
    return latest


def _is_too_old(previous: EarlierScan, visit_date: date) -> bool:
    return (visit_date - previous.visit_date).days > MAX_BASELINE_AGE_DAYS


def _is_same_pattern(first: ScanProtocol, second: ScanProtocol) -> bool:
    if (first.pattern, first.bscan_count) != (second.pattern, second.bscan_count):
        return False
    if abs(first.width_mm - second.width_mm) > _MAX_WIDTH_DIFFERENCE * first.width_mm:
        return False
    if first.angle_degrees is None or second.angle_degrees is None:
        return True
    difference = abs(first.angle_degrees - second.angle_degrees)
    return min(difference, 180 - difference) <= _MAX_ANGLE_DIFFERENCE_DEGREES


def _compare_presence(was_present: bool, is_present: bool) -> FluidTrend | None:
    if was_present == is_present:
        return None
    return FluidTrend.NEW if is_present else FluidTrend.RESOLVED


def _compare_compartment(before: ScanSummary, after: ScanSummary, name: str) -> FluidTrend | None:
    """Compare `name` ("irf" or "srf") by volume if both scans have one, and else by area."""
    areas = [getattr(scan.measurements, f"{name}_mm2") for scan in (before, after)]
    was_present, is_present = (
        scan.has_fluid and area >= MIN_FLUID_AREA_MM2
        for scan, area in zip((before, after), areas, strict=True)
    )
    if not (was_present and is_present):
        return _compare_presence(was_present, is_present)
    volumes = [getattr(scan.measurements, f"{name}_nl") for scan in (before, after)]
    (old, new), min_change = (
        (areas, MIN_AREA_CHANGE_MM2) if None in volumes else (volumes, MIN_VOLUME_CHANGE_NL)
    )
    if abs(new - old) <= max(min_change, MIN_RELATIVE_CHANGE * old):
        return FluidTrend.STABLE
    return FluidTrend.INCREASED if new > old else FluidTrend.DECREASED


def _combine_compartments(irf: FluidTrend | None, srf: FluidTrend | None) -> FluidTrend | None:
    """Combine the compartments of an eye whose fluid is neither new nor resolved as a whole."""
    trend = next((trend for trend in FluidTrend if trend in (irf, srf)), None)
    return FluidTrend.DECREASED if trend is FluidTrend.RESOLVED else trend


def _compute_thickness_change(before: ScanSummary, after: ScanSummary) -> int | None:
    old, new = (
        s.measurements.thickness_um.central if s.measurements else None for s in (before, after)
    )
    return new - old if old and new else None
