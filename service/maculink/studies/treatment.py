"""Marking an eye as under treatment, and recording its injections. All of it is audited."""

from datetime import date, timedelta

from sqlalchemy import exists, select
from sqlalchemy.orm import Session

from maculink.audit import record_audit_entry
from maculink.db.models.care import InjectionRecord, TreatmentMark
from maculink.db.models.studies import Study
from maculink.db.study_state import lock_study
from maculink.db.types import get_utc_now
from maculink.domain.decisions import DecisionRejectedError, InvalidDecisionError
from maculink.domain.results import Eye, format_eye_name
from maculink.site import Site
from maculink.studies import workflow
from maculink.studies.timeline import PatientTimeline

MAX_DRUG_LENGTH = 100
MIN_INJECTION_DATE = date(2000, 1, 1)


def set_treatment_status(
    site: Site, study_id: int, eye: Eye, is_under_treatment: bool, username: str
) -> None:
    """Start or end the treatment of an eye of the study's patient.

    The status applies to future visits, and to the latest visit while that is open. Visits that
    are closed keep their results.

    Raises:
        DecisionRejectedError: The study is withdrawn, or has no patient ID.
    """
    with site.write() as session:
        study = _lock_identified_study(session, study_id)
        timeline = PatientTimeline(session, study, site.config.zone)
        if (eye in timeline.get_treated_eyes(date.max)) == is_under_treatment:
            return
        effective_on = max(timeline.study_ids)
        if not any(member.is_open for member in timeline.load_studies([effective_on])):
            effective_on += timedelta(days=1)
        session.add(
            TreatmentMark(
                study_id=study.id,
                eye=eye,
                is_under_treatment=is_under_treatment,
                effective_on=effective_on,
                username=username,
            )
        )
        action = "start treatment" if is_under_treatment else "end treatment"
        record_audit_entry(session, username, action, study.id, format_eye_name(eye))
        workflow.update_later_visits(site, session, study, effective_on - timedelta(days=1))


def record_injection(
    site: Site, study_id: int, eye: Eye, injected_on: date, drug: str, username: str
) -> int:
    """Record an injection for the study's patient. It does not change the eye's triage.

    Returns:
        The id of the injection, or that of an identical one that is already on record.

    Raises:
        InvalidDecisionError: `injected_on` is implausible, or `drug` is too long.
        DecisionRejectedError: The study is withdrawn, or has no patient ID.
    """
    drug = " ".join(drug.split())
    today = get_utc_now().astimezone(site.config.zone).date()
    if not MIN_INJECTION_DATE <= injected_on <= today:
        message = f"The injection date {injected_on} is not from {MIN_INJECTION_DATE} to today."
        raise InvalidDecisionError(message, "injected_on", eye)
    if len(drug) > MAX_DRUG_LENGTH:
        message = f"The drug name has {len(drug)} characters; the limit is {MAX_DRUG_LENGTH}."
        raise InvalidDecisionError(message, "drug", eye)
    with site.write() as session:
        study = _lock_identified_study(session, study_id)
        study_ids = PatientTimeline(session, study, site.config.zone).all_study_ids
        values = {"eye": eye, "injected_on": injected_on, "drug": drug}
        identical = select(InjectionRecord).filter_by(**values)
        record = session.scalar(identical.where(InjectionRecord.study_id.in_(study_ids)))
        if record is None:
            session.add(record := InjectionRecord(study_id=study.id, username=username, **values))
            record_audit_entry(
                session, username, "record injection", study.id, _describe_injection(record)
            )
            session.flush()
        return record.id


def delete_injection(site: Site, injection_id: int, username: str) -> None:
    """Delete an injection that was recorded by mistake. An unknown id is ignored."""
    with site.write() as session:
        if record := session.get(InjectionRecord, injection_id, with_for_update=True):
            detail = _describe_injection(record)
            record_audit_entry(session, username, "delete injection", record.study_id, detail)
            session.delete(record)


def _lock_identified_study(session: Session, study_id: int) -> Study:
    study = lock_study(session, study_id)
    if study.withdrawn_at:
        raise DecisionRejectedError("This study has been withdrawn.")
    if not study.identity.patient.is_linkable and not session.scalar(
        select(exists().where(Study.patient_id == study.patient_id, Study.id != study.id))
    ):
        raise DecisionRejectedError(
            "This study has no patient ID, so later visits cannot be linked to it."
        )
    return study


def _describe_injection(record: InjectionRecord) -> str:
    return f"{format_eye_name(record.eye)}: {record.injected_on} {record.drug}".strip()
