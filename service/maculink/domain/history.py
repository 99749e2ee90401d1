"""An eye over time: its measurements at each visit, and its treatment."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta

from maculink.domain.results import Acquisition, Eye, EyeDecision
from maculink.domain.review import list_unreviewed_reasons
from maculink.domain.summary import EyeSummary
from maculink.domain.trend import (
    EarlierScan,
    ScanSummary,
    compute_trend,
    explain_incomparable,
    is_fluid_known,
    select_primary_scan,
)
from maculink_models.types import Measurements

CURRENT_VISIT_MAX_AGE = timedelta(days=30)
"""A patient's latest visit is reopened by a re-grade or a backfill only up to this age."""


@dataclass(frozen=True)
class HistoryPoint:
    """The primary OCT scan of an eye at one visit."""

    study_id: int
    visit_date: date
    has_fluid: bool
    measurements: Measurements | None
    is_comparable: bool = True
    """Whether its measurements can be compared with those of the latest point."""


@dataclass(frozen=True)
class Injection:
    id: int
    injected_on: date
    drug: str
    """Free text; may be empty."""
    recorded_by: str


@dataclass(frozen=True)
class PreviousAcquisition:
    """The OCT acquisition that an eye's trend refers to. It belongs to another study."""

    study_id: int
    visit_date: date
    acquisition: Acquisition


@dataclass(frozen=True)
class EyeHistory:
    """An eye up to and including one visit."""

    eye: Eye
    points: tuple[HistoryPoint, ...] = ()
    """One for each visit with a usable OCT scan, oldest first."""
    injections: tuple[Injection, ...] = ()
    """Oldest first, up to the eye's next visit."""
    is_under_treatment: bool = False
    """The eye's status today. `EyeResult.is_under_treatment` is its status at the visit."""
    previous: PreviousAcquisition | None = None


def get_primary_scan(eye: EyeSummary) -> ScanSummary | None:
    """Return `eye.scan`, or its equivalent for a summary of release 0.1."""
    if eye.fingerprints is not None or "fluid" not in eye.findings:
        return eye.scan
    is_doubtful = any(reason.code in ("no_usable_oct", "lone_fluid") for reason in eye.concerns)
    return ScanSummary("", eye.has_finding("fluid"), is_conclusive=not is_doubtful)


def build_earlier_scan(
    study_id: int, visit_date: date, eye: EyeSummary, decision: EyeDecision | None
) -> EarlierScan | None:
    """Return what one study says about fluid in `eye`, as a clinician's `decision` left it."""
    scan = get_primary_scan(eye)
    if scan is None:
        return None
    fluid_reasons = [r for r in eye.concerns if r.code == "fluid" and not r.from_other_study]
    is_confirmed = False
    if decision and not list_unreviewed_reasons(fluid_reasons, decision.reviewed_reasons):
        is_confirmed = decision.findings.get("fluid", False)
        if is_confirmed != scan.has_fluid:
            # The segmentation was wrong, so its measurements are no baseline.
            scan = replace(scan, has_fluid=is_confirmed, measurements=None)
    return EarlierScan(study_id, visit_date, scan, is_confirmed) if scan.is_informative else None


def select_visit_scan(scans: Sequence[EarlierScan]) -> EarlierScan | None:
    """Return the primary one of the scans that the studies of one visit have of an eye."""
    primary = select_primary_scan(earlier.scan for earlier in scans)
    selected = next((earlier for earlier in scans if earlier.scan is primary), None)
    is_confirmed = any(earlier.is_fluid_confirmed for earlier in scans)
    return replace(selected, is_fluid_confirmed=is_confirmed) if selected else None


def is_follow_up_outdated(
    eyes: Sequence[EyeSummary],
    visit_date: date,
    earlier: Sequence[EarlierScan],
    is_under_treatment: bool,
) -> bool:
    """Return whether a visit was triaged against another history than `earlier`.

    `eyes` holds one eye's summary from each study of the visit.
    """
    scan = select_primary_scan(filter(None, map(get_primary_scan, eyes)))
    trend = compute_trend(scan, visit_date, earlier)
    is_known = bool(scan and scan.has_fluid) and is_fluid_known(visit_date, earlier)
    return any(
        (eye.is_under_treatment, eye.is_fluid_known) != (is_under_treatment, is_known)
        or (get_primary_scan(eye) is not None and eye.trend != trend)
        for eye in eyes
    )


def build_history_points(scans: Sequence[EarlierScan]) -> tuple[HistoryPoint, ...]:
    """Return a point for each of `scans`, which is newest first, in chronological order."""
    return tuple(
        HistoryPoint(
            earlier.study_id,
            earlier.visit_date,
            earlier.scan.has_fluid,
            earlier.scan.measurements,
            earlier is scans[0] or not explain_incomparable(earlier.scan, scans[0].scan),
        )
        for earlier in reversed(scans)
    )
