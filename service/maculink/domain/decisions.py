"""From what a clinician submits to the decision that is stored."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from maculink.domain.findings import FINDING_LABELS
from maculink.domain.results import (
    OVERRIDE_CODE,
    STUDY_OVERRIDE_CODE,
    Eye,
    EyeDecision,
    Outcome,
    TriageReason,
    Urgency,
    format_eye_name,
    get_highest_urgency,
)
from maculink.domain.review import (
    RETAINED_URGENT_CODE,
    Review,
    StudyDecision,
    is_eye_verified,
)
from maculink.domain.summary import EyeSummary, StudySummary
from maculink_models.errors import MaculinkError

_ADDED_FINDING_URGENCIES = {
    "fluid": Urgency.URGENT,
    "wet_amd": Urgency.URGENT,
    "amd": Urgency.ROUTINE,
}
"""The default urgency of a finding that a clinician adds. Any other finding gives `review`."""
_IMPLIED_FINDINGS = {"lone_fluid": "fluid", "areds_step": "amd"}
"""Reason codes that are rejected together with a finding."""


class DecisionRejectedError(MaculinkError):
    """The state of the study does not allow the request."""


class InvalidDecisionError(DecisionRejectedError):
    """A submitted value is invalid. `field_name` and `eye` locate it in a form."""

    def __init__(self, message: str, field_name: str, eye: Eye | None = None) -> None:
        super().__init__(message)
        self.field_name, self.eye = field_name, eye


@dataclass(frozen=True)
class EyeDecisionRequest:
    """What a clinician submits for one eye. With the defaults it is an acknowledgement."""

    eye: Eye | None
    urgency: Urgency | None = None
    """None keeps the urgency, or derives it from corrected `findings`."""
    findings: dict[str, bool] = field(default_factory=dict)
    """The presence of findings, by key. Those that differ from the result are corrections."""
    outcome: Outcome | None = None
    reason: str = ""


@dataclass(frozen=True)
class DecisionRequest:
    """One submission. With neither `eyes` nor `override`, it acknowledges the whole study."""

    clinician: str
    decided_at: datetime
    eyes: Sequence[EyeDecisionRequest] = ()
    override: Urgency | None = None
    """An urgency for the whole study."""
    reason: str = ""


def validate_eye_requests(requests: Sequence[EyeDecisionRequest]) -> None:
    """Raise `InvalidDecisionError` for a repeated eye or an unknown finding key."""
    eyes = [request.eye for request in requests]
    for request in requests:
        if eyes.count(request.eye) > 1:
            name = format_eye_name(request.eye)
            raise InvalidDecisionError(f"{name} is given more than once.", "eye", request.eye)
        if unknown := sorted(request.findings.keys() - FINDING_LABELS.keys()):
            message = f"Unknown finding {unknown[0]!r}. Use one of: {', '.join(FINDING_LABELS)}."
            raise InvalidDecisionError(message, "findings", request.eye)


def build_decision(
    summary: StudySummary, review: Review, request: DecisionRequest
) -> StudyDecision:
    """Return the decision that `request` makes.

    Args:
        summary: The machine's result, without a waiting reason.
        review: `summary` with the earlier decisions applied.
        request: The submission.

    Raises:
        InvalidDecisionError: `request` is inconsistent, or lacks a reason for an override.
    """
    _validate_request(summary, request)
    override = _build_study_override(request.clinician, request.override, request.reason)
    is_raise = bool(override and override.urgency.rank > review.effective.urgency.rank)
    eye_requests = {eye_request.eye: eye_request for eye_request in request.eyes}
    eyes, is_complete = [], True
    for machine, effective, unreviewed in zip(
        summary.eyes, review.effective.eyes, review.unreviewed.eyes, strict=True
    ):
        base = _acknowledge_eye(machine, effective, unreviewed, request)
        is_current = is_eye_verified(effective) and not unreviewed.concerns
        if machine.eye in eye_requests:
            eyes.append(_apply_eye_request(base, eye_requests[machine.eye]))
        elif eye_requests:
            is_complete = is_complete and effective.decision is not None
        elif override and _is_overridden(base.reasons, override, is_raise):
            eyes.append(_override_eye(base, override, request.reason))
        elif not is_current or (effective.decision and effective.decision.is_escalation):
            eyes.append(base)

    reasons = review.effective.concerns
    if override and _is_overridden(reasons, override, is_raise and not summary.eyes):
        reasons = (override,)
    elif not is_complete or any(eye.is_override for eye in eyes):
        reasons = _exclude_retained(reasons)
    return StudyDecision(
        tuple(eyes),
        reasons,
        # A later re-grade may retain an urgency again, for other images.
        _exclude_retained(summary.concerns),
        is_escalation=is_raise and not summary.eyes and request.override is Urgency.URGENT,
        is_complete=is_complete,
        verifier=request.clinician,
        verified_at=request.decided_at,
    )


def convert_released_decision(
    reviewed: StudySummary,
    clinician: str,
    decided_at: datetime,
    urgency: Urgency,
    override_reason: str | None,
) -> StudyDecision:
    """Express a decision of release 0.1, which set one `urgency` for a study, eye by eye.

    The study keeps that urgency. As in that release, the decision verifies no report, and a raise
    to urgent does not keep the study open.
    """
    override = _build_study_override(clinician, urgency, override_reason or "")
    is_raise = urgency.rank > reviewed.urgency.rank

    def convert_eye(eye: EyeSummary) -> EyeDecision:
        decision = EyeDecision(
            eye.eye,
            eye.urgency,
            clinician,
            decided_at,
            findings=eye.finding_presence,
            reasons=eye.concerns,
            reviewed_reasons=eye.concerns,
            reviewed_findings=eye.finding_presence,
        )
        if override and _is_overridden(eye.concerns, override, is_raise):
            return replace(_override_eye(decision, override, override_reason), is_escalation=False)
        if eye.urgency.rank <= urgency.rank:
            return decision
        lowered = TriageReason(urgency, OVERRIDE_CODE, "lowered by an earlier decision")
        reasons = tuple(r for r in eye.concerns if r.urgency is urgency) or (lowered,)
        return replace(
            _override_eye(decision, reasons[0], None), reasons=reasons, is_override=False
        )

    eyes = tuple(map(convert_eye, reviewed.eyes))
    reasons = tuple(reason for reason in reviewed.concerns if reason.urgency.rank <= urgency.rank)
    if override and _is_overridden(reviewed.concerns, override, is_raise and not eyes):
        reasons = (override,)
    reached = get_highest_urgency([*reasons, *(r for eye in eyes for r in eye.reasons)])
    # An acknowledged urgency that no reviewed reason explains was retained from an earlier model.
    if reached.rank < urgency.rank:
        reasons += (override or TriageReason(urgency, RETAINED_URGENT_CODE, reviewed.reason),)
    return StudyDecision(eyes, reasons, reviewed.concerns)


def _validate_request(summary: StudySummary, request: DecisionRequest) -> None:
    if request.override and not request.reason:
        raise InvalidDecisionError("An override needs a reason.", "reason")
    if request.override and request.eyes:
        raise InvalidDecisionError("Give an urgency for the study or for its eyes.", "urgency")
    validate_eye_requests(request.eyes)
    for eye in (eye_request.eye for eye_request in request.eyes):
        if not summary.get_eye(eye):
            message = f"{format_eye_name(eye)}: this study has no image of it."
            raise InvalidDecisionError(message, "eye", eye)


def _acknowledge_eye(
    machine: EyeSummary, effective: EyeSummary, unreviewed: EyeSummary, request: DecisionRequest
) -> EyeDecision:
    """Accept the effective result. An earlier override stays in force under its author's name."""
    findings, previous = machine.finding_presence, effective.decision
    if previous:
        new_codes = {reason.code for reason in unreviewed.concerns}
        findings = {
            key: present
            for key, present in findings.items()
            if key in new_codes or key not in previous.reviewed_findings
        } | {key: present for key, present in previous.findings.items() if key not in new_codes}
    return EyeDecision(
        machine.eye,
        effective.urgency,
        request.clinician,
        request.decided_at,
        outcome=previous.outcome if previous and not unreviewed.concerns else None,
        findings=findings,
        reasons=effective.concerns,
        reviewed_reasons=machine.concerns,
        reviewed_findings=machine.finding_presence,
        reviewed_fingerprints=machine.fingerprints or (),
    )


def _apply_eye_request(base: EyeDecision, request: EyeDecisionRequest) -> EyeDecision:
    displayed = base.reviewed_findings | base.findings
    corrections = {k: v for k, v in request.findings.items() if v != displayed.get(k, False)}
    derived_urgency = _derive_urgency(base.reasons, corrections)
    urgency, reason = request.urgency or derived_urgency, request.reason.strip()
    if urgency is not derived_urgency and not reason:
        raise InvalidDecisionError("An override needs a reason.", "reason", request.eye)
    decision = replace(
        base, outcome=request.outcome or base.outcome, override_reason=reason or None
    )
    if corrections or urgency is not base.urgency:
        text = reason or ", ".join(
            f"{FINDING_LABELS[key]} {'found' if present else 'not found'}"
            for key, present in corrections.items()
        )
        override = TriageReason(urgency, OVERRIDE_CODE, f"set by {base.clinician}: {text}")
        decision = _override_eye(decision, override, reason or None)
    # Corrections that account for the new urgency cast no doubt on the other findings.
    findings = base.findings if urgency is derived_urgency else decision.findings
    return replace(decision, corrected_findings=corrections, findings=findings | request.findings)


def _derive_urgency(reasons: Sequence[TriageReason], corrections: dict[str, bool]) -> Urgency:
    remaining = [
        reason
        for reason in reasons
        if reason.from_other_study
        or corrections.get(_IMPLIED_FINDINGS.get(reason.code, reason.code), True)
    ]
    added = [
        _ADDED_FINDING_URGENCIES.get(key, Urgency.REVIEW)
        for key, present in corrections.items()
        if present
    ]
    return max([get_highest_urgency(remaining), *added], key=lambda urgency: urgency.rank)


def _override_eye(base: EyeDecision, override: TriageReason, words: str | None) -> EyeDecision:
    """Lowering an eye casts doubt on its present findings, and raising it on its absent ones."""
    is_raised = override.urgency.rank > base.urgency.rank
    findings = base.findings
    # Lowering stable fluid in a treated eye from `review` to `routine` does not dispute the fluid.
    is_routine_follow_up = override.urgency is Urgency.ROUTINE and any(
        reason.code == "fluid" and reason.urgency is Urgency.REVIEW for reason in base.reasons
    )
    if override.urgency is not base.urgency and not is_routine_follow_up:
        findings = {key: present for key, present in findings.items() if present == is_raised}
    return replace(
        base,
        urgency=override.urgency,
        override_reason=words,
        findings=findings,
        reasons=(override,),
        is_override=True,
        is_escalation=is_raised and override.urgency is Urgency.URGENT,
    )


def _build_study_override(
    clinician: str, urgency: Urgency | None, reason: str
) -> TriageReason | None:
    if not (urgency and reason):
        return None
    return TriageReason(urgency, STUDY_OVERRIDE_CODE, f"Set by {clinician}: {reason}")


def _is_overridden(reasons: Sequence[TriageReason], override: TriageReason, is_raise: bool) -> bool:
    """A lowered study caps each eye. A raised study raises every eye, since it names none."""
    return is_raise or any(reason.urgency.rank >= override.urgency.rank for reason in reasons)


def _exclude_retained(reasons: Sequence[TriageReason]) -> tuple[TriageReason, ...]:
    return tuple(reason for reason in reasons if reason.code != RETAINED_URGENT_CODE)
