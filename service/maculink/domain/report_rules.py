"""When a study is reported, and when its report is replaced."""

from datetime import datetime

from maculink.domain.results import Urgency
from maculink.domain.summary import EyeSummary, StudySummary

MAX_URGENT_WAIT_SECONDS = 30
"""From an arrival to the report of an urgent eye, if the study never becomes quiet."""
MAX_WAIT_SECONDS = 300
"""The same for any other study."""
MAX_CLOCK_SKEW_SECONDS = 5
"""A stored time further in the future than this means that the clock was set back."""


def compute_remaining_seconds(start: datetime, duration_seconds: float, now: datetime) -> float:
    """Return the rest of a period, or 0 if it has elapsed or the clock was set back during it."""
    elapsed_seconds = (now - start).total_seconds()
    if elapsed_seconds < -MAX_CLOCK_SKEW_SECONDS:
        return 0
    return max(duration_seconds - max(elapsed_seconds, 0), 0)


def has_unreported_urgent_eye(effective: StudySummary, reported: StudySummary | None) -> bool:
    """Return whether an eye is urgent, and is not so in the current report."""
    reported_urgencies = {eye.eye: eye.urgency for eye in reported.eyes} if reported else {}
    return any(
        eye.urgency is Urgency.URGENT and reported_urgencies.get(eye.eye) is not Urgency.URGENT
        for eye in effective.eyes
    )


def is_report_outdated(reported: StudySummary, effective: StudySummary) -> bool:
    """Return whether a report of the same instances must be replaced.

    Other probabilities alone are no reason. Nor does a machine result replace a verified report
    whose urgencies still hold.
    """
    if reported.is_verified and not effective.is_verified:
        return _list_urgencies(reported) != _list_urgencies(effective)
    if reported.change_key != effective.change_key or effective.verifier != reported.verifier:
        return True
    for old, new in zip(reported.eyes, effective.eyes, strict=True):
        if old.decision != new.decision:
            return True
        # A report of release 0.1 has no trend. An upgrade must not replace every one of them.
        if old.fingerprints is not None and _get_follow_up_key(old) != _get_follow_up_key(new):
            return True
    return False


def _get_follow_up_key(eye: EyeSummary) -> tuple[object, ...]:
    trend = eye.trend and (
        eye.trend.previous_study_id,
        eye.trend.fluid,
        eye.trend.irf,
        eye.trend.srf,
    )
    return trend, eye.review_kind, eye.is_under_treatment, eye.measurements is None


def _list_urgencies(summary: StudySummary) -> list[object]:
    return [summary.urgency, *((eye.eye, eye.urgency) for eye in summary.eyes)]
