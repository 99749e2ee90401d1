"""Withdrawing a study of the wrong patient or eye, and keeping it withdrawn."""

import logging
from collections.abc import Mapping

from sqlalchemy import exists, select
from sqlalchemy.orm import Session

from maculink.audit import record_audit_entry
from maculink.db.models.studies import Alert, AlertCause, Grade, Instance, Study
from maculink.db.study_state import lock_study
from maculink.db.types import get_utc_now
from maculink.domain.decisions import DecisionRejectedError
from maculink.domain.results import InstanceResult, Urgency
from maculink.domain.summary import StudySummary
from maculink.outbox import enqueue
from maculink.site import Site
from maculink.studies import workflow
from maculink.studies.conflicts import clear_conflicts

log = logging.getLogger(__name__)


def withdraw_study(site: Site, study_id: int, actor: str, reason: str) -> None:
    """Take a study out of use, retract its report and its alerts, and audit that.

    Raises:
        DecisionRejectedError: The study is already withdrawn.
    """
    with site.write() as session:
        study = lock_study(session, study_id)
        if study.withdrawn_at:
            raise DecisionRejectedError("This study has been withdrawn already.")
        record_audit_entry(session, actor, "withdraw", study.id, reason)
        _mark_withdrawn(site, session, study, reason)


def discard_withdrawn_duplicates(
    site: Site, session: Session, study: Study, results: Mapping[Instance, InstanceResult]
) -> bool:
    """Move each instance that is an uncorrected copy of a withdrawn one to that one's study.

    Intake recognises a resend of the same bytes. One in another transfer syntax shows only in its
    decoded pixels and metadata. A `study` that is left with no instances is withdrawn too.

    Returns:
        Whether any instance was moved.
    """
    originals = session.execute(
        select(Study.id, Study.identity, Grade.result)
        .join(Instance, Instance.study_id == Study.id)
        .join(Grade, Grade.id == Instance.grade_id)
        .where(Instance.sop_instance_uid.in_([instance.sop_instance_uid for instance in results]))
        .where(Study.withdrawn_at.is_not(None))
    )
    original_ids = {
        original.source: study_id
        for study_id, identity, original in originals
        if identity == study.identity and original.source.pixel_digest
    }
    has_moved = False
    for instance, result in results.items():
        if original_id := original_ids.get(result.source):
            instance.study_id, has_moved = original_id, True
            log_ignored_resend(original_id)
    if has_moved and not session.scalar(select(exists().where(Instance.study_id == study.id))):
        _mark_withdrawn(site, session, study, "an uncorrected resend of a withdrawn study")
    return has_moved


def log_ignored_resend(study_id: int) -> None:
    """Log that an instance of the withdrawn study `study_id` arrived again without a correction."""
    log.warning("Ignored an uncorrected resend of a withdrawn study", extra={"study": study_id})


def _mark_withdrawn(site: Site, session: Session, study: Study, reason: str) -> None:
    study.withdrawn_at, study.withdrawal_reason = get_utc_now(), reason
    study.key, study.is_open = None, False
    enqueue.cancel_unsent_deliveries(session, study, include_alerts=True)
    if session.scalar(select(exists().where(Alert.study_id == study.id))):
        summary = StudySummary(Urgency.REVIEW, f"Withdrawn: {reason}")
        enqueue.enqueue_alert(site, session, study, AlertCause.WITHDRAWN, summary)
    workflow.request_report(site, session, study)
    workflow.update_study_triage(site, session, study, workflow.TriageTrigger.CONTEXT)
    clear_conflicts(site, session, study)
