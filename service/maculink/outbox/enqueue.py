"""Queues reports and alerts for their destinations, in the caller's transaction.

Every outgoing message passes through this module, so it alone enforces silent mode. Callers hold
the study's lock.
"""

import uuid
from collections.abc import Iterable
from enum import IntEnum

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from maculink.config.settings import AlertChannel, PeerSettings
from maculink.db.models.studies import (
    Alert,
    AlertCause,
    Delivery,
    DeliveryState,
    Instance,
    Report,
    Study,
)
from maculink.domain.results import Urgency
from maculink.domain.summary import StudySummary
from maculink.job_types import Job, JobType
from maculink.site import Site

_FOLLOW_UP_CAUSES = (AlertCause.CORRECTED, AlertCause.WITHDRAWN)
"""These also go to every channel that has had a message about the study, whatever its filters."""


class DeliveryPriority(IntEnum):
    """Lower values are sent first. Alerts are URGENT."""

    URGENT = 0
    LIVE = 1
    NIGHTLY = 2


def is_withheld(session: Session, study: Study) -> bool:
    """Return whether nothing may be sent about `study` until an administrator releases it.

    This applies to studies that arrived in silent mode or by backfill. A study that has already
    been sent somewhere is exempt, since its corrections must follow.
    """
    if study.released_at or not (study.is_silent or study.backfilled):
        return False
    return not session.scalar(select(select(Delivery).filter_by(study_id=study.id).exists()))


def enqueue_report(
    site: Site, session: Session, study: Study, report: Report, is_live: bool
) -> None:
    """Queue `report` for every destination, and its result for the channels that ask for it.

    Cancels the study's earlier reports that are still unsent.
    """
    if is_withheld(session, study):
        return
    cancel_unsent_deliveries(session, study, include_alerts=False)
    priority = DeliveryPriority.LIVE if is_live else DeliveryPriority.NIGHTLY
    if report.summary.urgency is Urgency.URGENT and (is_live or study.is_open):
        priority = DeliveryPriority.URGENT
    _add_deliveries(site, session, site.config.destinations, study, priority, report_id=report.id)
    if not report.retraction:
        cause = AlertCause.DECISION if report.summary.is_verified else AlertCause.RESULT
        if channels := _select_channels(site, session, study, cause):
            _add_alert(site, session, study, cause, report.summary, channels, priority)


def enqueue_alert(
    site: Site, session: Session, study: Study, cause: AlertCause, summary: StudySummary
) -> bool:
    """Record an alert, and queue it for the channels whose filters match.

    Returns False, and records nothing, if the study is withheld.
    """
    if is_withheld(session, study):
        return False
    channels = _select_channels(site, session, study, cause)
    _add_alert(site, session, study, cause, summary, channels, DeliveryPriority.URGENT)
    return True


def cancel_unsent_deliveries(session: Session, study: Study, *, include_alerts: bool) -> None:
    statement = update(Delivery).where(
        Delivery.study_id == study.id,
        Delivery.state.in_([DeliveryState.PENDING, DeliveryState.FAILED]),
    )
    if not include_alerts:
        statement = statement.where(Delivery.report_id.is_not(None))
    session.execute(statement.values(state=DeliveryState.CANCELLED))


def _select_channels(
    site: Site, session: Session, study: Study, cause: AlertCause
) -> list[AlertChannel]:
    channels = site.config.alerts
    matching_causes = {cause, AlertCause.RESULT} if cause is AlertCause.DECISION else {cause}
    senders: set[str] = set()
    if any(channel.senders for channel in channels):
        senders.update(session.scalars(select(Instance.sender).filter_by(study_id=study.id)))
    notified_names: set[str] = set()
    if cause in _FOLLOW_UP_CAUSES:
        query = select(Delivery.destination).filter_by(study_id=study.id)
        notified_names.update(session.scalars(query))
    return [
        channel
        for channel in channels
        if channel.name in notified_names
        or (
            matching_causes.intersection(channel.causes)
            and (channel.senders is None or senders.intersection(channel.senders))
        )
    ]


def _add_alert(
    site: Site,
    session: Session,
    study: Study,
    cause: AlertCause,
    summary: StudySummary,
    channels: list[AlertChannel],
    priority: DeliveryPriority,
) -> None:
    if cause in (AlertCause.CORRECTED, AlertCause.DECISION, AlertCause.RESULT):
        # `maculink retry` would otherwise send an outdated message after this one.
        session.execute(
            update(Delivery)
            .where(
                Delivery.study_id == study.id,
                Delivery.state == DeliveryState.FAILED,
                Delivery.destination.in_([channel.name for channel in channels]),
            )
            .values(state=DeliveryState.CANCELLED)
        )
    alert = Alert(study_id=study.id, uuid=uuid.uuid4().hex, cause=cause, summary=summary)
    session.add(alert)
    session.flush()
    _add_deliveries(site, session, channels, study, priority, alert_id=alert.id)


def _add_deliveries(
    site: Site,
    session: Session,
    peers: Iterable[PeerSettings],
    study: Study,
    priority: DeliveryPriority,
    **content_id: int,
) -> None:
    for peer in peers:
        # The earlier deliveries of this Study Instance UID go first, so they inherit the priority.
        predecessor_ids = select(Delivery.id).where(
            Delivery.study_id.in_(
                select(Study.id).filter_by(study_instance_uid=study.study_instance_uid)
            ),
            Delivery.state == DeliveryState.PENDING,
            Delivery.destination == peer.name,
            Delivery.priority > priority,
        )
        session.execute(
            update(Delivery)
            .where(Delivery.id.in_(predecessor_ids.with_for_update(skip_locked=True)))
            .values(priority=priority)
            .execution_options(synchronize_session=False)
        )
        session.add(
            Delivery(study_id=study.id, destination=peer.name, priority=priority, **content_id)
        )
        site.enqueue(session, Job(JobType.DELIVER, peer.name))
