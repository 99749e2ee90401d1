"""Counting refused instances and interrupted transfers against their study.

While such a failure is on record, the study is at least `review`, and no partial volume or
photograph clears an eye of that visit. Every function here is idempotent.
"""

from collections.abc import Collection

from sqlalchemy import delete, exists, select
from sqlalchemy.orm import Session

from maculink.db.models.studies import Instance, Study
from maculink.db.models.transfers import TransferFailure
from maculink.db.study_state import lock_study
from maculink.db.types import get_utc_now
from maculink.domain.identity import InstanceHeader
from maculink.site import Site
from maculink.studies import registry, workflow

_INTERRUPTED = "A transfer was interrupted, so images may be missing: send the study again"


def record_refused_instance(
    site: Site, header: InstanceHeader, reason: str, *, retrieved: bool = False
) -> None:
    """Record an instance that was refused or cut off, until its SOP Instance UID arrives.

    The study is created if necessary. `reason` is displayed, so it must hold no patient data.
    """
    study_uid = header.study.study_instance_uid
    with site.write() as session:
        registry.lock_identifiers(session, header)
        is_stored = exists().where(
            Instance.sop_instance_uid == header.sop_instance_uid,
            Instance.study_id == Study.id,
            Study.study_instance_uid == study_uid,
        )
        if session.scalar(select(is_stored)):
            return
        study = registry.find_study(session, header.study) or registry.create_study(
            site, session, header.study, retrieved
        )
        study.backfilled = study.backfilled and retrieved
        text = f"An image was not received ({reason.rstrip('.')}): send the study again"
        _add_failure(
            site, session, study, header.series_instance_uid, header.sop_instance_uid, text
        )


def record_interrupted_transfer(
    site: Site, study_instance_uid: str, series_instance_uid: str
) -> None:
    """Record that the transfer of a series ended abnormally. An unknown study is ignored."""
    studies = select(Study.id).filter_by(study_instance_uid=study_instance_uid, withdrawn_at=None)
    with site.write() as session:
        for study_id in session.scalars(studies.order_by(Study.id)).all():
            study = lock_study(session, study_id)
            _add_failure(site, session, study, series_instance_uid, None, _INTERRUPTED)


def record_completed_transfer(
    site: Site, study_instance_uid: str, series_instance_uids: Collection[str]
) -> None:
    """Clear the interruptions of these series. If there are none, this is one indexed read."""
    is_cleared = TransferFailure.sop_instance_uid.is_(None) & (
        TransferFailure.series_instance_uid.in_([*series_instance_uids, ""])
    )
    studies = (
        select(Study.id)
        .filter_by(study_instance_uid=study_instance_uid, withdrawn_at=None)
        .where(exists().where(TransferFailure.study_id == Study.id, is_cleared))
    )
    with site.read() as session:
        study_ids = session.scalars(studies).all()
    for study_id in study_ids:
        with site.write() as session:
            study = lock_study(session, study_id)
            session.execute(delete(TransferFailure).filter_by(study_id=study_id).where(is_cleared))
            _update_study(site, session, study)


def _add_failure(
    site: Site,
    session: Session,
    study: Study,
    series_instance_uid: str,
    sop_instance_uid: str | None,
    reason: str,
) -> None:
    identifiers = {
        "study_id": study.id,
        "series_instance_uid": series_instance_uid,
        "sop_instance_uid": sop_instance_uid,
    }
    if not session.scalar(select(TransferFailure.id).filter_by(**identifiers).limit(1)):
        session.add(TransferFailure(**identifiers, reason=reason))
        # A sender often retries at once. The quiet period then spares a superseded report.
        study.last_arrival_at = get_utc_now()
        _update_study(site, session, study)


def _update_study(site: Site, session: Session, study: Study) -> None:
    workflow.update_study_triage(site, session, study)
    workflow.request_report(site, session, study)
