"""What clinicians' decisions cover, and the effective result that follows.

A decision covers the reasons that the clinician saw, on the images that showed them, up to the
urgency that they had. Any other reason is unreviewed and keeps the machine's urgency.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from maculink.domain.results import (
    TECHNICAL_CODES,
    Eye,
    EyeDecision,
    TriageReason,
    Urgency,
    get_highest_urgency,
    get_leading_reason,
)
from maculink.domain.summary import EyeSummary, StudySummary

WAITING_REASON = TriageReason(Urgency.REVIEW, "waiting", "Waiting to be graded")
ARRIVING_REASON = TriageReason(Urgency.REVIEW, "waiting", "Images are still arriving")
RETAINED_URGENT_CODE = "held"


@dataclass(frozen=True)
class StudyDecision:
    """One submission: decisions for some eyes, and for the reasons that belong to no eye."""

    eyes: tuple[EyeDecision, ...]
    reasons: tuple[TriageReason, ...] = ()
    """The study-level reasons that replace `reviewed_reasons`."""
    reviewed_reasons: tuple[TriageReason, ...] = ()
    is_escalation: bool = False
    """The clinician raised a study that has no eyes to urgent."""
    is_complete: bool = True
    """Whether every eye of the study had a decision after this submission."""
    verifier: str | None = None
    """The clinician. None in decisions of release 0.1, which verified no report."""
    verified_at: datetime | None = None


@dataclass(frozen=True)
class Review:
    """A study's result, split by what clinicians have decided."""

    effective: StudySummary
    """The decided reasons and the unreviewed ones."""
    unreviewed: StudySummary
    """Only the unreviewed reasons above `none`."""
    is_required: bool
    """Whether the study still needs a clinician."""


@dataclass(frozen=True)
class _EyeReview:
    effective: EyeSummary
    unreviewed: EyeSummary
    is_decided_elsewhere: bool
    """A decision on another study of the visit covers some of its reasons."""


def apply_decisions(
    summary: StudySummary,
    decisions: Sequence[StudyDecision],
    other_decisions: Sequence[EyeDecision] = (),
) -> Review:
    """Apply decisions to the machine's `summary`.

    Args:
        summary: The machine's result.
        decisions: The study's own decisions, oldest first.
        other_decisions: The latest decision for each eye of the visit's other studies. Each
            covers only the reasons that come from its own study's images.
    """
    by_eye = get_latest_eye_decisions(decisions)
    eyes = [_review_eye(eye, by_eye.get(eye.eye), other_decisions) for eye in summary.eyes]
    latest = decisions[-1] if decisions else StudyDecision((), is_complete=False)
    unreviewed_reasons = list_unreviewed_reasons(summary.concerns, latest.reviewed_reasons)
    decided_reasons = _drop_resolved_problems(latest.reasons, summary.concerns)
    # A re-grade can give a laterality to an image that failed. Its decision must not vanish.
    for decision in latest.eyes:
        if not summary.get_eye(decision.eye):
            decided_reasons += _drop_resolved_problems(decision.reasons, ())
    effective = summary.replace_parts(
        [eye.effective for eye in eyes], (*unreviewed_reasons, *decided_reasons)
    )
    unreviewed = summary.replace_parts([eye.unreviewed for eye in eyes], unreviewed_reasons)
    if not unreviewed.all_reasons and all(is_eye_verified(eye.effective) for eye in eyes):
        effective = replace(effective, verifier=latest.verifier, verified_at=latest.verified_at)
    is_required = (
        bool(unreviewed_reasons)
        or latest.is_escalation
        or any(_is_eye_review_required(eye, latest.is_complete) for eye in eyes)
    )
    return Review(effective, unreviewed, is_required)


def get_latest_eye_decisions(decisions: Iterable[StudyDecision]) -> dict[Eye | None, EyeDecision]:
    """Return the decision in force for each eye, from `decisions` in chronological order."""
    latest: dict[Eye | None, EyeDecision] = {}
    for decision in (eye for submission in decisions for eye in submission.eyes):
        previous = latest.get(decision.eye)
        # In release 0.1, acknowledging a study for one eye left the other eye's override in force.
        is_repetition = (
            previous is not None
            and decision.reviewed_fingerprints is None
            and not decision.is_override
            and not list_unreviewed_reasons(decision.reviewed_reasons, previous.reviewed_reasons)
        )
        if not is_repetition:
            latest[decision.eye] = decision
    return latest


def list_unreviewed_reasons(
    reasons: Iterable[TriageReason], reviewed: Iterable[TriageReason]
) -> list[TriageReason]:
    """Return those `reasons` above `none` that `reviewed` lacks, or has at a lower urgency."""
    ranks = {(reason.code, reason.seen_in): reason.urgency.rank for reason in reviewed}
    return [r for r in reasons if r.urgency.rank > ranks.get((r.code, r.seen_in), 0)]


def is_eye_verified(eye: EyeSummary) -> bool:
    """Return whether the effective `eye` has a decision made on these images and findings."""
    return (
        eye.decision is not None
        and eye.decision.reviewed_fingerprints == (eye.fingerprints or ())
        and eye.decision.reviewed_findings == eye.finding_presence
    )


def find_unreviewed_urgent_eyes(review: Review) -> set[Eye | None]:
    """Return the eyes that have an unreviewed urgent reason in the study's own images."""
    return {
        eye.eye
        for eye in review.unreviewed.eyes
        if any(r.urgency is Urgency.URGENT and not r.from_other_study for r in eye.concerns)
    }


def compute_retained_reason(before: Review, after: Review, retained: str | None) -> str | None:
    """Return why a study stays urgent after a re-grade, or None if it need not.

    A re-grade never lowers an urgent study that nobody has reviewed. `retained` is the value from
    an earlier re-grade, and `after` is computed without it.
    """
    if after.unreviewed.urgency is Urgency.URGENT:
        return None
    was_urgent = any(
        reason.urgency is Urgency.URGENT and not reason.from_other_study
        for reason in before.unreviewed.all_reasons
    )
    return (retained or before.unreviewed.reason) if was_urgent else None


def build_retained_reason(earlier_reason: str) -> TriageReason:
    """Return the study-level reason for the result of `compute_retained_reason`."""
    text = f"Stays urgent until someone has seen it. An earlier model found: {earlier_reason}"
    return TriageReason(Urgency.URGENT, RETAINED_URGENT_CODE, text)


def list_raised_eyes(before: Review, after: Review) -> list[EyeSummary]:
    """Return the unreviewed part of each eye that is now above its effective urgency `before`."""
    return [
        eye
        for eye in after.unreviewed.eyes
        if _get_priority(eye)[0] > _get_previous_priority(before, eye)[0]
    ]


def is_review_raised(before: Review, after: Review) -> bool:
    """Return whether a change calls for a clinician again.

    That is a raised eye, a technical review that has become one for suspected disease, or a new
    urgent finding in an eye that was urgent for another reason.
    """
    return bool(find_unreviewed_urgent_eyes(after) - find_unreviewed_urgent_eyes(before)) or any(
        _get_priority(eye) > _get_previous_priority(before, eye) for eye in after.unreviewed.eyes
    )


def _get_priority(eye: EyeSummary | None) -> tuple[int, bool]:
    leading = get_leading_reason(eye.concerns) if eye else None
    return leading.priority if leading else (Urgency.NONE.rank, False)


def _get_previous_priority(before: Review, eye: EyeSummary) -> tuple[int, bool]:
    # An image that failed may have had no laterality until it was graded again.
    return _get_priority(before.effective.get_eye(eye.eye) or before.effective.get_eye(None))


def _review_eye(
    eye: EyeSummary, decision: EyeDecision | None, other_decisions: Sequence[EyeDecision]
) -> _EyeReview:
    unreviewed = list_unreviewed_reasons(
        eye.concerns, decision.reviewed_reasons if decision else ()
    )
    decided = _drop_resolved_problems(decision.reasons, eye.concerns) if decision else []
    if decision and get_highest_urgency(decided) is not decision.urgency:
        decision = None
    is_decided_elsewhere = False
    for other in (other for other in other_decisions if other.eye is eye.eye):
        reviewed = [reason for reason in other.reviewed_reasons if not reason.from_other_study]
        remaining = [
            reason
            for reason in unreviewed
            if not reason.from_other_study or list_unreviewed_reasons([reason], reviewed)
        ]
        if len(remaining) < len(unreviewed):
            covered = [reason for reason in unreviewed if reason not in remaining]
            overrides = [r for r in other.reasons if r not in other.reviewed_reasons]
            decided += [replace(reason, from_other_study=True) for reason in overrides] or covered
            unreviewed, is_decided_elsewhere = remaining, True
    effective = eye.replace_reasons([*unreviewed, *decided] or eye.concerns)
    if decision:
        effective = _apply_corrections(effective, decision, unreviewed)
    return _EyeReview(effective, eye.replace_reasons(unreviewed), is_decided_elsewhere)


def _apply_corrections(
    eye: EyeSummary, decision: EyeDecision, unreviewed: Sequence[TriageReason]
) -> EyeSummary:
    """Remove the trend and the AREDS step where they contradict the clinician's findings."""
    new_codes = {reason.code for reason in unreviewed}
    corrected = {
        key: present
        for key, present in decision.findings.items()
        if present != eye.has_finding(key) and key not in new_codes
    }
    is_step_contradicted = "amd" in corrected or any(corrected.values())
    return replace(
        eye,
        decision=decision,
        trend=None if "fluid" in corrected else eye.trend,
        areds_step=None if is_step_contradicted else eye.areds_step,
    )


def _is_eye_review_required(eye: _EyeReview, was_study_decided: bool) -> bool:
    unreviewed_rank = eye.unreviewed.urgency.rank
    if decision := eye.effective.decision:
        is_new = unreviewed_rank >= Urgency.REVIEW.rank or unreviewed_rank > decision.urgency.rank
        return is_new or decision.is_escalation
    return unreviewed_rank > 0 or not (was_study_decided or eye.is_decided_elsewhere)


def _drop_resolved_problems(
    decided: Iterable[TriageReason], current: Iterable[TriageReason]
) -> list[TriageReason]:
    """An acknowledged technical problem ends when its cause does, as after a resend."""
    current_codes = {reason.code for reason in current}
    return [r for r in decided if r.code not in TECHNICAL_CODES or r.code in current_codes]
