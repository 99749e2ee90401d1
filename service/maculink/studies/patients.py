"""Matching a study to a patient record."""

import hashlib
import json
from collections.abc import Iterable

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from maculink.db.models.care import PatientMerge
from maculink.db.models.studies import Patient, Study
from maculink.db.study_state import lock_patients
from maculink.domain.identity import PatientIdentity


def compute_identity_digest(parts: Iterable[str]) -> str:
    """Return the digest that is stored in `Patient.identity_digest` and in `Study.key`."""
    return hashlib.sha256(json.dumps(list(parts)).encode()).hexdigest()


def list_distinguishing_values(identity: PatientIdentity) -> list[str]:
    """Return the values that tell apart two people with the same `match_key`."""
    return [identity.sex.strip(), *sorted(identity.name_words)]


def assign_patient(session: Session, study: Study) -> None:
    """Set the patient of `study` from its identity, and lock that patient."""
    matched_id = _find_or_create_patient(session, study.identity.patient, study.id).id
    lock_patients(session, matched_id)
    patient_id = resolve_merges(session, matched_id)
    if patient_id != matched_id:
        lock_patients(session, patient_id)
    study.patient_id = patient_id
    study.matched_patient_id = matched_id if matched_id != patient_id else None


def resolve_merges(session: Session, patient_id: int) -> int:
    """Return the patient that holds the studies of `patient_id`, following active merges."""
    targets = select(PatientMerge.target_patient_id).where(PatientMerge.undone_at.is_(None))
    while target_id := session.scalar(targets.where(PatientMerge.source_patient_id == patient_id)):
        patient_id = target_id
    return patient_id


def _find_or_create_patient(
    session: Session, identity: PatientIdentity, study_id: int | None
) -> Patient:
    digest = None
    if identity.match_key and identity.is_linkable:
        # The first person with a match key gets its digest. Anyone who contradicts that person
        # gets a digest that includes the name and the sex.
        digest = compute_identity_digest(identity.match_key)
        specific = compute_identity_digest(
            (*identity.match_key, *list_distinguishing_values(identity))
        )
        candidates = select(Patient).where(Patient.identity_digest.in_((digest, specific)))
        patients = {patient.identity_digest: patient for patient in session.scalars(candidates)}
        if specific in patients:
            return patients[specific]
        if first := patients.get(digest):
            if not _contradicts_patient(session, identity, first, study_id):
                return first
            digest = specific
    session.add(patient := Patient(identity_digest=digest))
    session.flush()
    return patient


def _contradicts_patient(
    session: Session, identity: PatientIdentity, patient: Patient, study_id: int | None
) -> bool:
    matched_id = func.coalesce(Study.matched_patient_id, Study.patient_id)
    latest = session.scalar(
        select(Study.identity)
        .where(Study.patient_id == resolve_merges(session, patient.id), Study.id != study_id)
        .where(matched_id == patient.id, Study.withdrawn_at.is_(None))
        .order_by(Study.id.desc())
        .limit(1)
    )
    return latest is not None and latest.patient.contradicts(identity)
