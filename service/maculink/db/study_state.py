"""Locking a study, and its processing state: grading, delivering, done or failed."""

from sqlalchemy import exists, select
from sqlalchemy.orm import Session

from maculink.db.models.studies import (
    Delivery,
    DeliveryState,
    Grade,
    Instance,
    Patient,
    Study,
    StudyState,
)
from maculink.domain.results import GradeStatus


def lock_study(session: Session, study_id: int) -> Study:
    """Lock a study for the rest of the transaction, and return its current row.

    Its patient is locked first. Triage updates several studies of one patient, and that single
    lock order prevents deadlocks. SQLite has one writer, and needs neither lock.

    Raises:
        NoResultFound: There is no such study.
    """
    locked_patient_id = None
    while session.get_bind().dialect.name == "postgresql":
        patient_id = session.scalars(select(Study.patient_id).where(Study.id == study_id)).one()
        if patient_id == locked_patient_id:  # else a merge moved the study while this waited
            break
        lock_patients(session, locked_patient_id := patient_id)
    return session.get_one(Study, study_id, with_for_update=True, populate_existing=True)


def lock_patients(session: Session, *patient_ids: int) -> None:
    """Lock patients for the rest of the transaction. New studies can still refer to them."""
    patients = select(Patient.id).where(Patient.id.in_(patient_ids)).order_by(Patient.id)
    session.execute(patients.with_for_update(key_share=True))


def has_ungraded_instances(session: Session, study_id: int) -> bool:
    """Return whether an instance of the study waits to be graded."""
    ungraded = exists().where(Instance.study_id == study_id, Instance.grade_id.is_(None))
    return bool(session.scalar(select(ungraded)))


def update_study_state(session: Session, study: Study) -> None:
    """Recompute `study.state`, after a change to its grades, reports or deliveries."""
    deliveries = set(session.scalars(select(Delivery.state).where(Delivery.study_id == study.id)))
    failed_grade = (
        select(Grade.id)
        .join(Instance, Instance.grade_id == Grade.id)
        .where(Instance.study_id == study.id, Grade.status == GradeStatus.FAILED)
    )
    if study.reported_revision < study.revision or (
        not study.withdrawn_at and has_ungraded_instances(session, study.id)
    ):
        study.state = StudyState.GRADING
    elif study.failure or DeliveryState.FAILED in deliveries:
        study.state = StudyState.FAILED
    elif DeliveryState.PENDING in deliveries:
        study.state = StudyState.DELIVERING
    elif not study.withdrawn_at and session.scalar(select(failed_grade.exists())):
        study.state = StudyState.FAILED
    else:
        study.state = StudyState.DONE
