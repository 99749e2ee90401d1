"""Releasing a study that arrived in silent mode or by backfill, so that its results are sent."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from maculink.audit import record_audit_entry
from maculink.db.models.studies import AlertCause, Study
from maculink.db.study_state import lock_study, update_study_state
from maculink.db.types import get_utc_now
from maculink.domain.decisions import DecisionRejectedError
from maculink.domain.results import Urgency
from maculink.outbox import enqueue
from maculink.site import Site
from maculink.studies.review import load_review


def release_study(site: Site, study_id: int, actor: str) -> None:
    """Send the study's current report, and an alert if it is urgent and still open.

    From then on it is treated as a live study, also while the site is silent. Raises
    DecisionRejectedError if it is withdrawn or not withheld.
    """
    with site.write() as session:
        study = lock_study(session, study_id)
        if study.withdrawn_at:
            raise DecisionRejectedError("This study has been withdrawn.")
        if not enqueue.is_withheld(session, study):
            raise DecisionRejectedError("This study's results are not withheld.")
        release_locked_study(site, session, study, actor)


def release_backfilled_studies(site: Site, study_instance_uid: str, actor: str) -> None:
    """Release the withheld studies with this UID, except those that arrived in silent mode."""
    query = select(Study.id).filter_by(study_instance_uid=study_instance_uid, withdrawn_at=None)
    with site.write() as session:
        for study_id in session.scalars(query.order_by(Study.id)).all():
            study = lock_study(session, study_id)
            if not study.is_silent and enqueue.is_withheld(session, study):
                release_locked_study(site, session, study, actor)


def release_locked_study(site: Site, session: Session, study: Study, actor: str) -> None:
    """Release a withheld study in the caller's transaction."""
    study.released_at = get_utc_now()
    record_audit_entry(session, actor, "release", study.id)
    if study.is_open and study.urgency is Urgency.URGENT:
        summary = load_review(session, study).effective
        enqueue.enqueue_alert(site, session, study, AlertCause.URGENT, summary)
    if study.reports:
        enqueue.enqueue_report(site, session, study, study.reports[-1], not study.backfilled)
    update_study_state(session, study)
