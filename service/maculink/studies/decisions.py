"""Recording clinicians' decisions. Each is audited, and leads to a new report."""

import hashlib
from collections.abc import Mapping, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from maculink.audit import record_audit_entry
from maculink.db.models.studies import AlertCause, Decision, Study
from maculink.db.study_state import lock_study
from maculink.db.types import get_utc_now
from maculink.domain.decisions import (
    DecisionRejectedError,
    DecisionRequest,
    EyeDecisionRequest,
    build_decision,
)
from maculink.domain.results import EyeDecision, Urgency, format_eye_name
from maculink.domain.review import RETAINED_URGENT_CODE, WAITING_REASON, StudyDecision
from maculink.outbox.enqueue import enqueue_alert
from maculink.site import Site
from maculink.studies import workflow
from maculink.studies.review import get_latest_decision, load_review, review_summary
from maculink.studies.timeline import PatientTimeline


def compute_findings_token(study: Study) -> str:
    """Return a token for what is displayed of `study`: its images, reasons and decisions.

    A decision must bring it back, which shows what the clinician saw.
    """
    summary = study.summary
    parts = [
        (eye.eye, eye.fingerprints, sorted(eye.finding_presence.items()), eye.concerns)
        for eye in (summary.eyes if summary else ())
    ]
    digest = _compute_digest((parts, summary.concerns if summary else ()))
    return f"{digest}-{study.decision_count}"


def record_decision(
    site: Site,
    study_id: int,
    username: str,
    findings_token: str,
    override: Urgency | None = None,
    reason: str = "",
    *,
    eyes: Sequence[EyeDecisionRequest] = (),
) -> None:
    """Record decisions for `eyes`, or else acknowledge or `override` the whole study.

    A repetition of the latest submission, as from a double click, is ignored.

    Raises:
        InvalidDecisionError: A value is invalid, or an override lacks a reason.
        DecisionRejectedError: The study is withdrawn or ungraded, or `findings_token` is stale.
    """
    request = DecisionRequest(username, get_utc_now(), eyes, override, reason.strip())
    with site.write() as session:
        _record_decision(site, session, lock_study(session, study_id), findings_token, request)


def acknowledge_studies(site: Site, findings_tokens: Mapping[int, str], username: str) -> list[int]:
    """Acknowledge unflagged studies, given the token of each by study id.

    Returns:
        The ids that were refused: unknown, flagged, or changed since their token was made.
    """
    with site.read() as session:
        known_ids = set(session.scalars(select(Study.id).where(Study.id.in_(findings_tokens))))
    refused_ids = []
    for study_id, findings_token in findings_tokens.items():
        try:
            with site.write() as session:
                study = lock_study(session, study_id) if study_id in known_ids else None
                if study is None or study.urgency is not Urgency.NONE:
                    raise DecisionRejectedError("Only unflagged studies are acknowledged together.")
                request = DecisionRequest(username, get_utc_now())
                _record_decision(site, session, study, findings_token, request)
        except DecisionRejectedError:
            refused_ids.append(study_id)
    return refused_ids


def _record_decision(
    site: Site, session: Session, study: Study, findings_token: str, request: DecisionRequest
) -> None:
    request_digest = _compute_digest(
        (request.clinician, findings_token, tuple(request.eyes), request.override, request.reason)
    )
    latest = get_latest_decision(session, study)
    if latest and latest.request_digest == request_digest:
        return
    if study.withdrawn_at:
        raise DecisionRejectedError("This study has been withdrawn.")
    summary = study.summary.remove_reason(WAITING_REASON.code) if study.summary else None
    if summary is None or not summary.all_reasons:
        raise DecisionRejectedError("Nothing in this study has been graded yet.")
    details = build_decision(summary, review_summary(session, study, summary), request)
    if findings_token != compute_findings_token(study):
        raise DecisionRejectedError(_explain_stale_token(study, findings_token, latest))

    decision = Decision(
        study_id=study.id,
        decided_at=request.decided_at,
        username=request.clinician,
        urgency=study.urgency,
        override_reason=request.reason if request.override else _join_override_reasons(details),
        reviewed_summary=summary,
        stored_details=details,
        request_digest=request_digest,
    )
    session.add(decision)
    study.decision_count += 1
    if details.is_complete and study.summary:
        study.retained_urgent_reason = None
        study.summary = study.summary.remove_reason(RETAINED_URGENT_CODE)
        summary = summary.remove_reason(RETAINED_URGENT_CODE)
    decision.urgency = review_summary(session, study, summary).effective.urgency
    _audit_decision(session, decision, details, has_eye_requests=bool(request.eyes))
    _apply_decision(site, session, study, details)


def _apply_decision(site: Site, session: Session, study: Study, details: StudyDecision) -> None:
    timeline = PatientTimeline(session, study, site.config.zone)
    visit_date = timeline.get_visit_date(study.visited_at)
    dependent_studies = [
        other
        for other in timeline.load_studies([visit_date])
        if other is not study
        and other.summary
        and any(reason.from_other_study for reason in other.summary.all_reasons)
    ]
    is_escalation = details.is_escalation or any(eye.is_escalation for eye in details.eyes)
    for member in (study, *dependent_studies):
        review = load_review(session, member)
        workflow.update_worklist_entry(member, review)
        workflow.set_open(member, member.is_open and review.is_required)
        if member is study and is_escalation:
            study.is_open, study.waiting_since = True, get_utc_now()
            enqueue_alert(site, session, study, AlertCause.URGENT, review.effective)
        workflow.request_report(site, session, member)
    workflow.update_later_visits(site, session, study, visit_date)


def _explain_stale_token(study: Study, findings_token: str, latest: Decision | None) -> str:
    if latest and not findings_token.endswith(f"-{study.decision_count}"):
        return f"{latest.username} has recorded a decision since you opened this study. Look again."
    return "The findings have changed since you opened them. Look again."


def _join_override_reasons(details: StudyDecision) -> str | None:
    texts = [
        eye.override_reason or eye.reasons[0].text.removeprefix(f"set by {eye.clinician}: ")
        for eye in details.eyes
        if eye.is_override
    ]
    return "; ".join(dict.fromkeys(texts)) or None


def _audit_decision(
    session: Session, decision: Decision, details: StudyDecision, has_eye_requests: bool
) -> None:
    detail = f"{decision.urgency}: {decision.override_reason or ''}".removesuffix(": ")
    if has_eye_requests:
        detail += f" ({'; '.join(map(_describe_eye_decision, details.eyes))})"
    action = "override" if decision.override_reason else "acknowledge"
    record_audit_entry(session, decision.username, action, decision.study_id, detail)


def _describe_eye_decision(decision: EyeDecision) -> str:
    corrections = [
        f"{key}={present}".lower() for key, present in decision.corrected_findings.items()
    ]
    values = filter(None, (decision.urgency, decision.outcome, *corrections))
    return f"{format_eye_name(decision.eye)}: {', '.join(values)}"


def _compute_digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
