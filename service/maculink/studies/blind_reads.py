"""A clinician's read of a silent study, recorded before the machine's result is shown."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from maculink.audit import record_audit_entry
from maculink.db.models.care import BlindRead
from maculink.db.models.studies import Study
from maculink.db.study_state import lock_study
from maculink.domain.decisions import (
    DecisionRejectedError,
    EyeDecisionRequest,
    InvalidDecisionError,
    validate_eye_requests,
)
from maculink.domain.results import format_eye_name
from maculink.site import Site
from maculink.studies.timeline import PatientTimeline


def record_blind_read(
    site: Site, study_id: int, username: str, eyes: Sequence[EyeDecisionRequest]
) -> None:
    """Record a read of each eye, and reveal the results of the visit.

    A read changes no urgency. A repetition of the same submission is ignored.

    Raises:
        InvalidDecisionError: An eye lacks an urgency, or the visit has no image of it.
        DecisionRejectedError: The result has been revealed, or the study is withdrawn.
    """
    validate_eye_requests(eyes)
    if not eyes:
        raise InvalidDecisionError("Give an urgency for at least one eye.", "urgency")
    with site.write() as session:
        study = lock_study(session, study_id)
        if study.withdrawn_at:
            raise DecisionRejectedError("This study has been withdrawn.")
        visit = _load_visit(site, session, study)
        reads = [_build_read(visit, username, request) for request in eyes]
        if not study.is_awaiting_read:
            stored = [read for member in visit for read in list_blind_reads(session, member.id)]
            if all(_get_values(read) in map(_get_values, stored) for read in reads):
                return
            raise DecisionRejectedError("The result has been shown, so a read is no longer blind.")
        session.add_all(reads)
        detail = "; ".join(f"{format_eye_name(read.eye)}: {read.urgency}" for read in reads)
        record_audit_entry(session, username, "blind read", study.id, detail)
        for member in visit:
            member.is_awaiting_read = False


def reveal_result(site: Site, study_id: int, username: str) -> None:
    """Reveal the results of a visit without a read, and audit that."""
    with site.write() as session:
        study = lock_study(session, study_id)
        if study.is_awaiting_read:
            record_audit_entry(session, username, "reveal result", study.id)
            for member in _load_visit(site, session, study):
                member.is_awaiting_read = False


def list_blind_reads(session: Session, study_id: int) -> Sequence[BlindRead]:
    """Return the study's reads, at most one for each eye."""
    reads = select(BlindRead).where(BlindRead.study_id == study_id)
    return session.scalars(reads.order_by(BlindRead.id)).all()


def _load_visit(site: Site, session: Session, study: Study) -> list[Study]:
    timeline = PatientTimeline(session, study, site.config.zone)
    members = timeline.load_studies([timeline.get_visit_date(study.visited_at)])
    return [study, *(member for member in members if member is not study)]


def _build_read(visit: Sequence[Study], username: str, request: EyeDecisionRequest) -> BlindRead:
    """The read belongs to the first concealed study of `visit` that has an image of the eye."""
    name = format_eye_name(request.eye)
    if request.urgency is None:
        raise InvalidDecisionError(f"{name}: give an urgency.", "urgency", request.eye)
    imaged = [
        study
        for study in visit
        if study.summary
        and study.summary.get_eye(request.eye)
        and study.is_awaiting_read == visit[0].is_awaiting_read
    ]
    if not imaged:
        raise InvalidDecisionError(f"{name}: this study has no image of it.", "eye", request.eye)
    return BlindRead(
        study_id=imaged[0].id,
        eye=request.eye,
        urgency=request.urgency,
        findings=request.findings,
        outcome=request.outcome,
        username=username,
    )


def _get_values(read: BlindRead) -> tuple[object, ...]:
    return read.username, read.eye, read.urgency, read.findings, read.outcome
