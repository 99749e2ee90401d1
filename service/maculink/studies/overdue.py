"""Deadlines under the site's settings, and the alerts for studies that have missed them."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, exists, select
from sqlalchemy.orm import Session

from maculink.config.settings import Config
from maculink.db.models.studies import Alert, AlertCause, Study
from maculink.db.study_state import lock_study
from maculink.db.types import get_utc_now
from maculink.domain import deadlines
from maculink.domain.alert_rules import build_overdue_alert
from maculink.domain.results import Urgency
from maculink.domain.worklist import WorklistRank
from maculink.outbox.enqueue import enqueue_alert
from maculink.site import Site
from maculink.studies.alerts import TRIAGE_ALERT_CAUSES
from maculink.studies.review import load_review

_MAX_FUTURE_ALERT = timedelta(minutes=1)
_MAX_FUTURE_WAIT = timedelta(days=1)


def compute_overdue_cutoff(config: Config, timestamp: datetime) -> datetime:
    """Return the time before which a study must have opened to be overdue at `timestamp`."""
    return deadlines.compute_overdue_cutoff(timestamp, config.web.overdue_working_days, config.zone)


def compute_deadline(config: Config, waiting_since: datetime) -> datetime:
    """Return the time at which a study that opened at `waiting_since` becomes overdue."""
    return deadlines.compute_deadline(waiting_since, config.web.overdue_working_days, config.zone)


def list_overdue_study_ids(config: Config, session: Session, timestamp: datetime) -> Sequence[int]:
    """Return the studies for which an overdue alert is due at `timestamp`."""
    return session.scalars(select(Study.id).where(_is_alert_due(config, timestamp))).all()


def send_overdue_alert(site: Site, study_id: int, timestamp: datetime) -> None:
    """Alert an overdue study. The condition is checked under the lock: every host calls this."""
    with site.write() as session:
        study = lock_study(session, study_id)
        is_due = exists().where(Study.id == study_id, _is_alert_due(site.config, timestamp))
        summary = build_overdue_alert(load_review(session, study))
        if summary and session.scalar(select(is_due)):
            enqueue_alert(site, session, study, AlertCause.OVERDUE, summary)


def _is_alert_due(config: Config, timestamp: datetime) -> ColumnElement[bool]:
    """Urgent and raised studies are alerted each period, and suspected disease once.

    Times in the future were stored before the clock was set back, and must not suppress an alert.
    """
    cutoff, now = compute_overdue_cutoff(config, timestamp), max(timestamp, get_utc_now())
    alerts = exists().where(Alert.study_id == Study.id, Alert.cause.in_(TRIAGE_ALERT_CAUSES))
    since_opening = alerts.where(Alert.created_at >= Study.waiting_since)
    is_suspected = (
        (Study.worklist_rank == WorklistRank.SUSPECTED_DISEASE.value)
        & ~Study.is_treated
        & ~since_opening.where(Alert.cause == AlertCause.OVERDUE)
        # Otherwise an upgrade would alert the whole backlog at once.
        & (Study.waiting_since >= compute_overdue_cutoff(config, cutoff - timedelta(days=7)))
    )
    is_raised = since_opening.where(Alert.cause == AlertCause.RAISED)
    return (
        Study.is_open
        & ((Study.urgency == Urgency.URGENT) | is_raised | is_suspected)
        & ~Study.waiting_since.between(cutoff, now + _MAX_FUTURE_WAIT)
        & ~alerts.where(Alert.created_at.between(cutoff, now + _MAX_FUTURE_ALERT))
    )
