"""When a study is alerted, and what the alert states."""

from collections.abc import Sequence
from dataclasses import replace

from maculink.domain.results import Urgency, compute_study_urgency
from maculink.domain.review import Review, find_unreviewed_urgent_eyes, list_raised_eyes
from maculink.domain.summary import EyeSummary, StudySummary
from maculink.domain.trend import FluidTrend


def build_urgent_alert(
    review: Review, last_alert: StudySummary | None, is_settled: bool
) -> StudySummary | None:
    """Return the content of an alert for unreviewed urgent eyes, or None if none is due.

    An eye is alerted once until a clinician decides on it, by the study whose images make it
    urgent. A treated eye waits until `is_settled`, unless its fluid is already new or increased:
    the first B-scans of a volume cannot be compared with the previous visit.
    """
    urgent_eyes = find_unreviewed_urgent_eyes(review)
    is_due = any(
        not _is_alerted(eye, last_alert)
        and (is_settled or not eye.is_under_treatment or _is_worse(eye))
        for eye in review.effective.eyes
        if eye.eye in urgent_eyes
    )
    return replace(review.effective, reason=review.unreviewed.reason) if is_due else None


def build_correction_alert(review: Review, last_alert: StudySummary | None) -> StudySummary | None:
    """Return the content of an alert for an eye that was alerted and is no longer urgent.

    Returns None if there is no such eye, if a clinician lowered it, or if a re-grade did.
    """
    if any(reason.urgency is Urgency.URGENT for reason in review.unreviewed.concerns):
        return None
    lowered = [
        eye
        for eye in review.effective.eyes
        if eye.urgency is not Urgency.URGENT and _is_alerted(eye, last_alert)
    ]
    return _name_eyes(review.effective, review.effective, lowered) if lowered else None


def build_raised_alert(before: Review, after: Review) -> StudySummary | None:
    """Return the content of an alert for the eyes that a re-grade raised, or None.

    It states the urgency of what is unreviewed, not that of an eye that has been dealt with.
    """
    raised = [
        eye
        for eye in list_raised_eyes(before, after)
        if not eye.concerns[0].from_other_study
        and (eye.urgency is Urgency.URGENT or not eye.is_under_treatment)
    ]
    return _name_eyes(after.effective, after.unreviewed, raised) if raised else None


def build_overdue_alert(review: Review) -> StudySummary | None:
    """Return the content of a reminder: what is unreviewed, or else what a clinician escalated.

    Returns None if the reasons come from another study of the visit, which sends its own.
    """
    is_escalated = any(e.decision and e.decision.is_escalation for e in review.effective.eyes)
    reasons = review.unreviewed.all_reasons
    if is_escalated or not reasons:
        return review.effective
    if all(r.from_other_study for r in reasons if r.urgency is review.unreviewed.urgency):
        return None
    return _name_eyes(review.effective, review.unreviewed, ())


def _name_eyes(
    content: StudySummary, headline: StudySummary, eyes: Sequence[EyeSummary]
) -> StudySummary:
    """Give `content` the urgency and the reason of `headline`, followed by those of `eyes`."""
    sentences = [headline.reason] + [
        compute_study_urgency({eye.eye: eye.concerns}, ())[1]
        for eye in eyes
        if eye.urgency is not headline.urgency
    ]
    return replace(content, urgency=headline.urgency, reason=" ".join(sentences))


def _is_alerted(eye: EyeSummary, last_alert: StudySummary | None) -> bool:
    """Whether the last alert showed `eye` as urgent, with no decision on it since."""
    alerted = last_alert.get_eye(eye.eye) if last_alert else None
    return bool(alerted and alerted.urgency is Urgency.URGENT and alerted.decision == eye.decision)


def _is_worse(eye: EyeSummary) -> bool:
    return bool(eye.trend and eye.trend.fluid in (FluidTrend.NEW, FluidTrend.INCREASED))
