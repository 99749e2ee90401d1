"""Finding patient records, for an administrator to merge."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session

from maculink.db.models.studies import Study
from maculink.domain.identity import PatientIdentity
from maculink.worklist.search import build_exact_condition, build_words_condition

MAX_RECORD_COUNT = 50


@dataclass(frozen=True)
class PatientRecord:
    patient_id: int
    identity: PatientIdentity
    """As in the latest study."""
    latest_study_id: int
    study_count: int


def get_record(session: Session, patient_id: int, matched_patient_id: int) -> PatientRecord | None:
    """Return the part of a patient that arrived as `matched_patient_id`, before any merge."""
    original_id = func.coalesce(Study.matched_patient_id, Study.patient_id)
    condition = (Study.patient_id == patient_id) & (original_id == matched_patient_id)
    return next(iter(_list_records(session, condition)), None)


def search_records(session: Session, text: str, excluded_id: int) -> list[PatientRecord]:
    """Return at most `MAX_RECORD_COUNT` patients with a study that matches `text`, exact first."""
    if not text.strip():
        return []
    records: dict[int, PatientRecord] = {}
    for condition in (build_exact_condition(text), build_words_condition(text)):
        query = select(Study.patient_id).where(condition, Study.patient_id != excluded_id)
        patient_ids = session.scalars(query.distinct().limit(MAX_RECORD_COUNT)).all()
        for record in _list_records(session, Study.patient_id.in_(patient_ids)):
            records.setdefault(record.patient_id, record)
    return list(records.values())[:MAX_RECORD_COUNT]


def _list_records(session: Session, condition: ColumnElement[bool]) -> Sequence[PatientRecord]:
    totals = select(func.max(Study.id).label("latest_id"), func.count().label("study_count"))
    by_patient = totals.where(condition).group_by(Study.patient_id).subquery()
    query = select(Study.patient_id, Study.identity, Study.id, by_patient.c.study_count)
    query = query.join(by_patient, by_patient.c.latest_id == Study.id).order_by(Study.id.desc())
    return [
        PatientRecord(patient_id, identity.patient, study_id, study_count)
        for patient_id, identity, study_id, study_count in session.execute(query)
    ]
