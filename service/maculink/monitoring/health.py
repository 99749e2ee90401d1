"""The service's health, derived from the disk and from the tables that all processes share."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import Select, exists, func, select
from sqlalchemy.orm import Session

from maculink.data_directory import DiskStatus, require_writable
from maculink.db import heartbeats
from maculink.db.engine import DatabaseUnavailableError
from maculink.db.models.studies import Delivery, DeliveryState, Instance, Report, Study, StudyState
from maculink.db.types import get_utc_now
from maculink.outbox.enqueue import DeliveryPriority
from maculink.site import Site
from maculink.studies.backlog import select_ungraded_instances

STALL_THRESHOLD = timedelta(minutes=5)

MISSING_ROLE_MESSAGES = {
    "listener": "The DICOM listener is not running: devices cannot send scans.",
    "grader": "No grading worker is running: new scans are not being graded.",
    "courier": "No delivery worker is running: reports and alerts are not being sent.",
}


@dataclass(frozen=True)
class HealthIssue:
    text: str
    """Contains no patient data."""
    affects_failed_studies: bool = False
    """Whether the list of failed studies shows the affected studies."""


def get_readiness_errors(site: Site) -> list[str]:
    """Return what prevents receiving, grading or delivering a study. Safe to show anyone."""
    try:
        with site.read() as session:
            return list(_iter_readiness_errors(site, session))
    except DatabaseUnavailableError:
        return ["The database does not answer."]


def list_health_issues(site: Site, session: Session) -> list[HealthIssue]:
    """Return every condition that can make the worklist incomplete or out of date."""
    messages = [*_iter_readiness_errors(site, session), *_iter_warnings(site, session)]
    return [*map(HealthIssue, messages), *_iter_delivery_issues(site, session)]


def describe_disk_problem(disk: DiskStatus) -> str | None:
    """Return a message if the disk is full or nearly full."""
    if disk.is_out_of_space:
        return "The disk is full: new scans are being refused."
    if disk.is_out_of_inodes:
        return "The disk has run out of inodes: new scans are being refused."
    if disk.is_low_on_space:
        return (
            f"The disk is nearly full: scans will be refused after {disk.usable_mb:,.0f} MB more."
        )
    if disk.is_low_on_inodes:
        return f"The disk is nearly out of inodes: {disk.free_inodes:,} are free."
    return None


def _iter_readiness_errors(site: Site, session: Session) -> Iterator[str]:
    try:
        disk = site.get_disk_status()
        if disk.is_full and (message := describe_disk_problem(disk)):
            yield message
        else:
            require_writable(site.data_directory.incoming)  # a quota, or a read-only remount
    except OSError as error:
        yield f"The data directory is not writable ({error.strerror}): new scans are being refused."
    ready_roles = heartbeats.count_ready_processes(session)
    yield from (text for role, text in MISSING_ROLE_MESSAGES.items() if role not in ready_roles)


def _iter_warnings(site: Site, session: Session) -> Iterator[str]:
    with suppress(OSError):  # that is a readiness error
        disk = site.get_disk_status()
        if not disk.is_full and (message := describe_disk_problem(disk)):
            yield message
    for host in heartbeats.list_unresponsive_hosts(session):
        yield f"A worker on {host} has stopped answering."
    late_instances = select_ungraded_instances().where(
        Instance.received_at < get_utc_now() - STALL_THRESHOLD, ~Study.backfilled
    )
    if count := session.scalar(late_instances.with_only_columns(func.count(Instance.id))):
        yield f"Grading is behind: {_format_backlog(count, 'image')}."
    elif count := session.scalar(_select_late_report_count(site)):
        yield f"Reporting is behind: {_format_backlog(count, 'report')}."


def _select_late_report_count(site: Site) -> Select[int]:
    """Re-graded and backfilled studies are excluded, since they have a low priority."""
    cutoff = get_utc_now() - STALL_THRESHOLD - timedelta(seconds=site.config.quiet_seconds)
    is_reported = exists().where(
        Report.study_id == Study.id, Report.created_at > Study.last_arrival_at
    )
    return select(func.count()).where(
        Study.state == StudyState.GRADING,
        Study.last_arrival_at < cutoff,
        ~Study.backfilled,
        ~is_reported,
    )


def _iter_delivery_issues(site: Site, session: Session) -> Iterator[HealthIssue]:
    counts = select(Delivery.destination, func.count()).group_by(Delivery.destination)
    stalled_counts = counts.where(
        Delivery.state == DeliveryState.PENDING,
        Delivery.created_at < get_utc_now() - STALL_THRESHOLD,
        # A re-graded report has a low priority, so it counts only after a failed attempt.
        (Delivery.priority < DeliveryPriority.NIGHTLY) | (Delivery.attempts > 0),
    )
    # In silent mode, earlier deliveries stay pending by design.
    for name, count in () if site.config.mode == "silent" else session.execute(stalled_counts):
        yield HealthIssue(f"Delivery to {name} has stalled: {_format_backlog(count, 'result')}.")
    for name, count in session.execute(counts.where(Delivery.state == DeliveryState.FAILED)):
        text = f"{_format_count(count, 'result')} could not be delivered to {name}."
        yield HealthIssue(text, affects_failed_studies=True)


def _format_backlog(count: int, noun: str) -> str:
    minutes = STALL_THRESHOLD // timedelta(minutes=1)
    return f"{_format_count(count, noun)} waiting for over {minutes} minutes"


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
