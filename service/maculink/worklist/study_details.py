"""Queries for the rows that are shown beside a study."""

from collections.abc import Collection, Sequence
from zoneinfo import ZoneInfo

from sqlalchemy import func, select
from sqlalchemy.orm import Session, joinedload

from maculink.db.models.care import InjectionRecord
from maculink.db.models.studies import (
    Alert,
    Decision,
    Delivery,
    DeliveryState,
    Instance,
    Report,
    ReportFile,
    Study,
)
from maculink.domain.history import Injection
from maculink.domain.identity import PatientIdentity
from maculink.worklist.filters import build_visit_date_conditions


def find_study(session: Session, study_id: int) -> Study | None:
    return session.get(Study, study_id)


def get_patient_identities(
    session: Session, study_ids: Collection[int]
) -> dict[int, PatientIdentity]:
    query = select(Study.id, Study.identity).where(Study.id.in_(study_ids))
    return {study_id: identity.patient for study_id, identity in session.execute(query)}


def find_graded_instance(session: Session, study_id: int, instance_id: int) -> Instance | None:
    """Return the instance with its `grade` loaded; None if ungraded or in another study."""
    instance = session.get(Instance, instance_id, options=[joinedload(Instance.grade)])
    return instance if instance and instance.study_id == study_id and instance.grade else None


def find_deleted_instance_keys(session: Session, study_id: int) -> set[str]:
    """Return the `InstanceResult.key` of each instance whose file retention has deleted."""
    query = select(Instance.id).where(Instance.study_id == study_id, Instance.file.is_(None))
    return set(map(str, session.scalars(query)))


def find_undelivered_study_ids(session: Session, studies: Sequence[Study]) -> set[int]:
    """Return the ids of those of `studies` that have a failed delivery."""
    # The state is filtered here, so that the planner always uses the index on study_id.
    query = select(Delivery.study_id, Delivery.state).where(
        Delivery.study_id.in_([study.id for study in studies])
    )
    return {study_id for study_id, state in session.execute(query) if state is DeliveryState.FAILED}


def list_decisions(session: Session, studies: Sequence[Study]) -> dict[int, list[Decision]]:
    """Return the decisions of each of `studies`, oldest first, keyed by study id."""
    decisions: dict[int, list[Decision]] = {study.id: [] for study in studies}
    query = select(Decision).where(Decision.study_id.in_(decisions)).order_by(Decision.id)
    for decision in session.scalars(query):
        decisions[decision.study_id].append(decision)
    return decisions


def find_pdf_file(session: Session, study_id: int) -> str | None:
    """Return the current report's Encapsulated PDF, relative to the data directory."""
    current_report_id = select(func.max(Report.id)).where(Report.study_id == study_id)
    query = select(ReportFile.file).where(
        ReportFile.report_id == current_report_id.scalar_subquery(), ReportFile.role == "pdf"
    )
    return session.scalar(query)


def get_injection(session: Session, injection_id: int) -> Injection:
    record = session.get_one(InjectionRecord, injection_id)
    return Injection(record.id, record.injected_on, record.drug, record.username)


def list_same_day_studies(session: Session, study: Study, zone: ZoneInfo) -> Sequence[Study]:
    """Return the patient's other studies of the same date in `zone`, except withdrawn ones."""
    visit_date = study.visited_at.astimezone(zone).date()
    query = select(Study).where(
        Study.patient_id == study.patient_id,
        Study.id != study.id,
        Study.withdrawn_at.is_(None),
        *build_visit_date_conditions(visit_date, visit_date, zone),
    )
    return session.scalars(query.order_by(Study.id)).all()


def list_alert_deliveries(session: Session, study: Study) -> list[tuple[Alert, Delivery]]:
    """Return each delivery of the study's alerts, newest first."""
    query = select(Alert, Delivery).join(Delivery, Delivery.alert_id == Alert.id)
    query = query.where(Delivery.study_id == study.id).order_by(Delivery.id.desc())
    return [(alert, delivery) for alert, delivery in session.execute(query)]
