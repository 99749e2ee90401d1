"""Loads what a delivery sends: a report's files, or an alert's message."""

from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from maculink.config.settings import REPORT_OBJECTS
from maculink.db.models.studies import (
    Alert,
    AlertCause,
    Delivery,
    DeliveryState,
    Report,
    ReportFile,
    Study,
)
from maculink.domain.alerts import AlertMessage
from maculink.site import Site


def load_alert_message(session: Session, delivery: Delivery) -> AlertMessage:
    alert = session.get_one(Alert, delivery.alert_id)
    earlier_decisions = select(Alert).where(
        Alert.study_id == alert.study_id, Alert.id < alert.id, Alert.cause == AlertCause.DECISION
    )
    return AlertMessage(
        alert.uuid,
        alert.cause,
        alert.created_at,
        alert.study_id,
        session.get_one(Study, alert.study_id).identity,
        alert.summary,
        follows_decision=bool(session.scalar(select(earlier_decisions.exists()))),
    )


def list_files_to_send(site: Site, session: Session, delivery: Delivery) -> tuple[Path, ...]:
    """Return the report's files that the destination's `objects` select, the SR first.

    Leaves out the unchanged images that an earlier report delivered to the same destination.
    """
    report = session.get_one(Report, delivery.report_id)
    roles = next(
        (peer.objects for peer in site.config.destinations if peer.name == delivery.destination),
        REPORT_OBJECTS,
    )
    files = [file for file in report.files if file.role in roles]
    if report.retraction and not files:  # a destination that takes only images must still learn
        files = report.files
    delivered_uids = set(
        session.scalars(
            select(ReportFile.sop_instance_uid)
            .join(Delivery, Delivery.report_id == ReportFile.report_id)
            .where(
                Delivery.study_id == delivery.study_id,
                Delivery.destination == delivery.destination,
                Delivery.state == DeliveryState.SENT,
            )
        )
    )
    return tuple(
        site.data_directory.get_path(file.file)
        for file in sorted(files, key=lambda file: REPORT_OBJECTS.index(file.role))
        if file.file and file.sop_instance_uid not in delivered_uids
    )
