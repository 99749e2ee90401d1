"""Merging two patient records, and undoing that. Each study keeps the identity it arrived with."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import date

from sqlalchemy import select
from sqlalchemy.orm import Session

from maculink.audit import record_audit_entry
from maculink.db.engine import acquire_advisory_locks
from maculink.db.models.care import PatientMerge
from maculink.db.models.studies import Patient, Study
from maculink.db.study_state import lock_patients
from maculink.db.types import get_utc_now
from maculink.domain.decisions import DecisionRejectedError, InvalidDecisionError
from maculink.site import Site
from maculink.studies import workflow
from maculink.studies.patients import resolve_merges

_LOCK_NAME = "patient merges"


def merge_patients(site: Site, source_patient_id: int, target_patient_id: int, actor: str) -> int:
    """Give the source patient's studies, including future ones, to the target patient.

    Visits, trends and treatment are then triaged over both records.

    Returns:
        The id of the merge, for `undo_merge`.

    Raises:
        InvalidDecisionError: A patient does not exist, or the two are already one.
    """
    with site.write() as session:
        acquire_advisory_locks(session, _LOCK_NAME)
        for patient_id in (source_patient_id, target_patient_id):
            if session.get(Patient, patient_id) is None:
                raise InvalidDecisionError(f"There is no patient {patient_id}.", "patient")
        source_id = resolve_merges(session, source_patient_id)
        target_id = resolve_merges(session, target_patient_id)
        if source_id == target_id:
            raise InvalidDecisionError("These records are already one patient.", "patient")
        lock_patients(session, source_id, target_id)
        merge = PatientMerge(source_patient_id=source_id, target_patient_id=target_id, actor=actor)
        session.add(merge)
        _reassign_studies(site, session, merge, actor, "merge patients", (source_id, target_id))
        return merge.id


def undo_merge(site: Site, merge_id: int, actor: str) -> None:
    """Return the studies, marks and injections of a merge's source patient to that patient.

    Raises:
        DecisionRejectedError: There is no such active merge.
    """
    with site.write() as session:
        acquire_advisory_locks(session, _LOCK_NAME)
        merge = session.get(PatientMerge, merge_id)
        if merge is None or merge.undone_at:
            raise DecisionRejectedError(f"There is no active merge {merge_id}.")
        patient_ids = merge.source_patient_id, resolve_merges(session, merge.target_patient_id)
        lock_patients(session, *patient_ids)
        merge.undone_at = get_utc_now()
        _reassign_studies(site, session, merge, actor, "undo merge", patient_ids)


def list_active_merges(session: Session, patient_id: int) -> list[PatientMerge]:
    """Return the active merges that have brought studies to this patient, oldest first."""
    active = select(PatientMerge).where(PatientMerge.undone_at.is_(None))
    merges: list[PatientMerge] = []
    target_ids = [patient_id]
    while found := session.scalars(
        active.where(PatientMerge.target_patient_id.in_(target_ids))
    ).all():
        merges += found
        target_ids = [merge.source_patient_id for merge in found]
    return sorted(merges, key=lambda merge: merge.id)


def _reassign_studies(
    site: Site,
    session: Session,
    merge: PatientMerge,
    actor: str,
    action: str,
    patient_ids: Sequence[int],
) -> None:
    """Move the studies of `patient_ids` as the active merges now require, and triage them."""
    studies = session.scalars(
        select(Study).where(Study.patient_id.in_(patient_ids)).order_by(Study.visited_at)
    ).all()
    detail = f"patient {merge.source_patient_id} into patient {merge.target_patient_id}"
    moved = []
    for study in studies:
        matched_id = study.matched_patient_id or study.patient_id
        patient_id = resolve_merges(session, matched_id)
        if patient_id != study.patient_id:
            moved.append(study)
            record_audit_entry(session, actor, action, study.id, detail)
        study.patient_id = patient_id
        study.matched_patient_id = matched_id if matched_id != patient_id else None
    if not moved:
        record_audit_entry(session, actor, action, None, detail)

    visits: dict[date, list[Study]] = defaultdict(list)
    for study in studies:
        if not study.withdrawn_at:
            visits[study.visited_at.astimezone(site.config.zone).date()].append(study)
    for visit in visits.values():
        if len(visit) > 1 and any(study in moved for study in visit):
            for study in {study.patient_id: study for study in visit if study.summary}.values():
                workflow.update_triage_in_context(site, session, study)
    for study in {study.patient_id: study for visit in visits.values() for study in visit}.values():
        workflow.update_later_visits(site, session, study, date.min)
