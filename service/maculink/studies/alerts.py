"""Queuing the alerts that `domain.alert_rules` calls for. Callers hold the study's lock."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from maculink.db.models.studies import Alert, AlertCause, Study
from maculink.domain.alert_rules import build_correction_alert, build_urgent_alert
from maculink.domain.results import Urgency
from maculink.domain.review import Review
from maculink.domain.summary import StudySummary
from maculink.outbox.enqueue import enqueue_alert
from maculink.site import Site
from maculink.studies.review import load_review

TRIAGE_ALERT_CAUSES = (
    AlertCause.URGENT,
    AlertCause.RAISED,
    AlertCause.OVERDUE,
    AlertCause.CORRECTED,
)
"""The causes that call for a clinician or retract that call, unlike the messages of results."""


def send_urgent_alert(
    site: Site, session: Session, study: Study, review: Review, *, is_settled: bool = False
) -> None:
    """Alert the unreviewed urgent eyes of an open study, if that is due."""
    if not study.is_open or review.unreviewed.urgency is not Urgency.URGENT:
        return
    if summary := build_urgent_alert(review, _load_last_alert(session, study), is_settled):
        enqueue_alert(site, session, study, AlertCause.URGENT, summary)


def send_settled_alerts(site: Site, session: Session, study: Study) -> None:
    """Send the alerts that wait for a study to be reported: treated eyes, and corrections."""
    review = load_review(session, study)
    is_arriving = any(reason.code == "waiting" for reason in review.unreviewed.concerns)
    correction = build_correction_alert(review, _load_last_alert(session, study))
    send_urgent_alert(site, session, study, review, is_settled=True)
    if correction and not is_arriving:
        enqueue_alert(site, session, study, AlertCause.CORRECTED, correction)


def _load_last_alert(session: Session, study: Study) -> StudySummary | None:
    alerts = select(Alert.summary).where(
        Alert.study_id == study.id, Alert.cause.in_(TRIAGE_ALERT_CAUSES)
    )
    return session.scalar(alerts.order_by(Alert.id.desc()).limit(1))
