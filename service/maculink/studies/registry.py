"""Finding or creating the study that an instance belongs to, and correcting its identity."""

from collections.abc import Collection

from sqlalchemy import select
from sqlalchemy.orm import Session

from maculink.db.engine import acquire_advisory_locks
from maculink.db.models.studies import Study
from maculink.db.study_ids import claim_reserved_study_id
from maculink.db.study_state import lock_study
from maculink.db.types import get_utc_now
from maculink.domain.identity import (
    InstanceHeader,
    StudyIdentity,
    compute_visit_time,
    merge_identity,
)
from maculink.site import Site
from maculink.studies import workflow
from maculink.studies.conflicts import SHARED_STUDY_UID, flag_conflict
from maculink.studies.patients import (
    assign_patient,
    compute_identity_digest,
    list_distinguishing_values,
)
from maculink.studies.timeline import PatientTimeline


def lock_identifiers(session: Session, header: InstanceHeader) -> None:
    """Serialise concurrent arrivals that could create the same patient or study, or conflict."""
    identity = header.study
    patient_name = identity.patient.id.strip() or compute_identity_digest(identity.key)
    acquire_advisory_locks(
        session, patient_name, identity.study_instance_uid, header.sop_instance_uid
    )


def find_study(
    session: Session, identity: StudyIdentity, resent_study_ids: Collection[int] = ()
) -> Study | None:
    """Lock and return the study that `identity` names, unless it is withdrawn or does not exist.

    An identity that contradicts a study's names another patient, unless the instance is a resend:
    `resent_study_ids` lists the studies that already hold its SOP Instance UID.
    """
    key, specific_key = _compute_keys(identity)
    rows = session.execute(
        select(Study.id, Study.key, Study.identity).where(Study.key.in_((key, specific_key)))
    )
    for row in sorted(rows, key=lambda row: row.key != specific_key):
        is_resend = row.id in resent_study_ids or row.key == specific_key
        if is_resend or not row.identity.patient.contradicts(identity.patient):
            study = lock_study(session, row.id)
            return None if study.withdrawn_at else study
    return None


def create_study(site: Site, session: Session, identity: StudyIdentity, retrieved: bool) -> Study:
    """Create and return a study. It is flagged if another patient's study has the same UID."""
    same_uid = session.execute(
        select(Study.id, Study.key).where(Study.study_instance_uid == identity.study_instance_uid)
    ).all()
    key, specific_key = _compute_keys(identity)
    is_silent = site.config.mode == "silent"
    study = Study(
        id=claim_reserved_study_id(session),
        key=specific_key if any(row.key == key for row in same_uid) else key,
        study_instance_uid=identity.study_instance_uid,
        identity=identity,
        visited_at=compute_visit_time(identity, site.config.zone, get_utc_now()),
        backfilled=retrieved,
        is_open=not retrieved,
        is_silent=is_silent,
        is_awaiting_read=is_silent,
    )
    assign_patient(session, study)
    session.add(study)
    session.flush()
    flag_conflict(site, session, study, [row.id for row in same_uid], SHARED_STUDY_UID)
    return study


def correct_identity(
    site: Site, session: Session, study: Study, received: StudyIdentity, is_resend: bool
) -> None:
    """Apply the corrections in `received`, which can move the study to another patient or visit.

    The grade of the instance that brought them triggers the study's own triage and report.
    """
    previous, identity = study.identity, merge_identity(study.identity, received, is_resend)
    if identity == previous:
        return
    timeline = PatientTimeline(session, study, site.config.zone)
    previous_date, previous_patient_id = timeline.get_visit_date(study.visited_at), study.patient_id
    study.identity = identity
    if identity.date != previous.date:
        study.visited_at = compute_visit_time(identity, site.config.zone, study.received_at)
    if identity.patient.contradicts(previous.patient):
        assign_patient(session, study)
    if identity.date != previous.date or study.patient_id != previous_patient_id:
        affected = timeline.load_studies(day for day in timeline.study_ids if day >= previous_date)
        others = [other for other in affected if other is not study and other.summary]
        if others:  # triaging the earliest also updates the visits after it
            workflow.update_triage_in_context(site, session, others[-1])


def _compute_keys(identity: StudyIdentity) -> tuple[str, str]:
    """The usual `Study.key`, and that of a second person with the same UID and patient ID."""
    specific = (*identity.key, *list_distinguishing_values(identity.patient))
    return compute_identity_digest(identity.key), compute_identity_digest(specific)
