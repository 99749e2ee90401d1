"""Selects the next delivery for a destination, and records the outcome of each attempt."""

import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import batched
from pathlib import Path

from sqlalchemy import ColumnElement, and_, case, exists, func, or_, select, update
from sqlalchemy.orm import Session, aliased

from maculink.db.models.studies import Delivery, DeliveryState, Study
from maculink.db.study_state import lock_study, update_study_state
from maculink.db.types import get_utc_now
from maculink.domain.alerts import AlertMessage
from maculink.job_types import Job, JobType
from maculink.outbox.content import list_files_to_send, load_alert_message
from maculink.site import Site

# With the default timeout of 30 s, a destination that has recovered is retried within a minute.
MAX_BACKOFF = timedelta(seconds=20)
MIN_COMMITMENT_WAIT = timedelta(seconds=30)
MAX_COMMITMENT_WAIT = timedelta(minutes=15)
MAX_REJECTIONS = 6
"""A receiver that rejects a message this often, over about 30 s, fails its delivery."""
_MAX_CLOCK_SKEW = timedelta(seconds=10)
"""Between the hosts of one site."""
_STUDIES_PER_TRANSACTION = 100


@dataclass(frozen=True)
class PendingDelivery:
    id: int
    study_id: int
    destination_name: str
    files: tuple[Path, ...] = ()
    alert: AlertMessage | None = None
    commitment_references: tuple[tuple[str, str], ...] | None = None
    """The class and instance UIDs that the PACS has stored and not yet committed."""


def compute_backoff(attempt_count: int) -> timedelta:
    return min(timedelta(seconds=2 ** min(attempt_count - 1, 16)), MAX_BACKOFF)


def list_due_destinations(session: Session) -> set[str]:
    query = select(Delivery.destination).where(_is_pending(), _is_due())
    return set(session.scalars(query.distinct()))


def get_next_delivery(
    site: Site, destination_name: str, *, fewest_attempts_first: bool = False
) -> PendingDelivery | None:
    """Return the first due delivery by priority, then age. Repeated commitment requests go last."""
    query = select(Delivery).where(_is_sendable(site, destination_name), _is_due()).limit(1)
    if fewest_attempts_first:
        query = query.order_by(Delivery.attempts)
    query = query.order_by(Delivery.commitment_uid.is_not(None), Delivery.priority, Delivery.id)
    with site.read() as session:
        row = session.scalar(query)
        if row is None:
            return None
        is_alert = row.alert_id is not None
        return PendingDelivery(
            row.id,
            row.study_id,
            destination_name,
            files=() if is_alert else list_files_to_send(site, session, row),
            alert=load_alert_message(session, row) if is_alert else None,
            commitment_references=row.commitment_references,
        )


def is_still_pending(site: Site, delivery: PendingDelivery) -> bool:
    """Return False if `delivery` has since been cancelled, or its commitment result has arrived."""
    with site.read() as session:
        row = session.get_one(Delivery, delivery.id)
        return (
            row.state is DeliveryState.PENDING
            and row.commitment_references == delivery.commitment_references
        )


def mark_sent(site: Site, delivery: PendingDelivery) -> None:
    """Also applies to a delivery that was cancelled in transit, since the destination has it."""
    with _lock_delivery(site, delivery.study_id, delivery.id) as row:
        row.attempts += 1
        _set_sent(row)


def mark_failed(site: Site, delivery: PendingDelivery, error_message: str) -> None:
    with _lock_delivery(site, delivery.study_id, delivery.id) as row:
        if row.state is DeliveryState.PENDING:
            row.attempts += 1
            row.state, row.last_error = DeliveryState.FAILED, error_message
            row.commitment_uid = row.commitment_references = None


def schedule_retry(site: Site, delivery: PendingDelivery, error_message: str) -> None:
    with _lock_delivery(site, delivery.study_id, delivery.id) as row:
        if row.state is DeliveryState.PENDING:
            row.attempts += 1
            row.next_attempt_at = get_utc_now() + compute_backoff(row.attempts)
            row.last_error = error_message


def record_rejection(site: Site, delivery: PendingDelivery, error_message: str) -> None:
    """Schedule a retry after a rejection that may be temporary, up to `MAX_REJECTIONS`."""
    with _lock_delivery(site, delivery.study_id, delivery.id) as row:
        if row.state is DeliveryState.PENDING:
            # Count consecutive rejections only, and not the attempts of an earlier outage.
            row.attempts = row.attempts + 1 if row.last_error == error_message else 1
            row.next_attempt_at = get_utc_now() + compute_backoff(row.attempts)
            row.last_error = error_message
            if row.attempts >= MAX_REJECTIONS:
                row.state = DeliveryState.FAILED


def defer_destination(site: Site, failed_delivery: PendingDelivery, error_message: str) -> None:
    """Reschedule every due delivery to the same destination for one shared retry time.

    Increments `attempts` on `failed_delivery` only. Sets `last_error` to `error_message`.
    """
    destination_name = failed_delivery.destination_name
    with _lock_delivery(site, failed_delivery.study_id, failed_delivery.id) as row:
        row.attempts += 1
    with site.write() as session:
        now = get_utc_now()
        scheduled_retry_time = session.scalar(
            select(func.max(Delivery.next_attempt_at)).where(
                _is_pending(destination_name),
                Delivery.next_attempt_at.between(now, now + MAX_BACKOFF),
            )
        )
        # No study lock is held here, so waiting for a locked row could deadlock with its holder.
        due_ids = select(Delivery.id).where(_is_pending(destination_name), _is_due())
        session.execute(
            update(Delivery)
            .where(Delivery.id.in_(due_ids.with_for_update(skip_locked=True)))
            .values(
                next_attempt_at=scheduled_retry_time or now + compute_backoff(row.attempts),
                last_error=error_message,
            )
            .execution_options(synchronize_session=False)
        )


def schedule_next_job(site: Site, destination_name: str) -> None:
    """Queue a job if a delivery is due within `MAX_BACKOFF`. Recovery queues later ones."""
    query = select(func.min(Delivery.next_attempt_at)).where(_is_sendable(site, destination_name))
    with site.read() as session:
        next_attempt_at = session.scalar(query)
    if next_attempt_at is not None and (delay := next_attempt_at - get_utc_now()) <= MAX_BACKOFF:
        job = Job(JobType.DELIVER, destination_name, delay_seconds=delay.total_seconds())
        with site.write() as session:
            site.enqueue(session, job)


def begin_commitment(
    site: Site, delivery: PendingDelivery, references: tuple[tuple[str, str], ...]
) -> str:
    """Return the Transaction UID for a request. Call it first: the result can arrive at once.

    Each request has its own UID under one root per delivery, so that a late result for an earlier
    request still counts.
    """
    with _lock_delivery(site, delivery.study_id, delivery.id) as row:
        row.attempts += 1
        uid_root = row.commitment_uid or f"2.25.{uuid.uuid4().int}"
        if row.state is not DeliveryState.SENT:
            row.last_error = row.commitment_uid and (
                "No Storage Commitment result yet. Check that the PACS can reach the listener."
            )
            row.commitment_uid, row.commitment_references = uid_root, references
            wait = max(get_utc_now() - row.created_at, MIN_COMMITMENT_WAIT)
            row.next_attempt_at = get_utc_now() + min(wait, MAX_COMMITMENT_WAIT)
        return f"{uid_root}.{row.attempts}"


def is_awaiting_commitment(site: Site, delivery: PendingDelivery) -> bool:
    with site.read() as session:
        return session.get_one(Delivery, delivery.id).commitment_uid is not None


def record_commitment(site: Site, transaction_uid: str, failed_uids: Collection[str]) -> bool:
    """Record a PACS's Storage Commitment result. Return whether a delivery was awaiting it."""
    uid_root = transaction_uid.rpartition(".")[0]
    with site.read() as session:
        delivery = session.scalar(select(Delivery).where(Delivery.commitment_uid == uid_root))
    if delivery is None:
        return False
    with _lock_delivery(site, delivery.study_id, delivery.id) as row:
        if row.commitment_uid != uid_root:
            return False
        if not failed_uids:
            _set_sent(row)
        else:
            row.commitment_uid = row.commitment_references = None
            row.next_attempt_at = get_utc_now() + compute_backoff(row.attempts)
            row.last_error = f"The PACS did not commit {len(failed_uids)} of the report's objects."
    return True


def count_failed_deliveries(site: Site) -> int:
    with site.read() as session:
        query = select(func.count()).where(Delivery.state == DeliveryState.FAILED)
        return session.execute(query).scalar_one()


def retry_failed_deliveries(site: Site, study_id: int | None = None) -> int:
    """Requeue the failed deliveries of one study, or of all. Return their count."""
    condition: ColumnElement[bool] = Delivery.state == DeliveryState.FAILED
    if study_id is not None:
        condition &= Delivery.study_id == study_id
    return _set_delivery_states(site, condition, DeliveryState.PENDING, None)


def fail_pending_deliveries(site: Site, destination_name: str, error_message: str) -> int:
    """Mark every pending delivery to `destination_name` as failed. Return their count."""
    condition = _is_pending(destination_name)
    return _set_delivery_states(site, condition, DeliveryState.FAILED, error_message)


def _set_delivery_states(
    site: Site, condition: ColumnElement[bool], state: DeliveryState, error_message: str | None
) -> int:
    with site.read() as session:
        study_ids = sorted(set(session.scalars(select(Delivery.study_id).where(condition))))
    changed_count = 0
    for batch in batched(study_ids, _STUDIES_PER_TRANSACTION, strict=False):
        with site.write() as session:
            destination_names = set()
            for study_id in batch:
                study = lock_study(session, study_id)
                query = select(Delivery).where(Delivery.study_id == study_id, condition)
                for row in session.scalars(query):
                    row.state, row.last_error = state, error_message
                    row.next_attempt_at = get_utc_now()
                    destination_names.add(row.destination)
                    changed_count += 1
                update_study_state(session, study)
            if state is DeliveryState.PENDING:
                for destination_name in destination_names:
                    site.enqueue(session, Job(JobType.DELIVER, destination_name))
    return changed_count


@contextmanager
def _lock_delivery(site: Site, study_id: int, delivery_id: int) -> Iterator[Delivery]:
    """Yield the row under its study's lock, then update the study's state and commit."""
    with site.write() as session:
        study = lock_study(session, study_id)
        yield session.get_one(Delivery, delivery_id)
        update_study_state(session, study)


def _set_sent(row: Delivery) -> None:
    row.state, row.sent_at = DeliveryState.SENT, get_utc_now()
    row.last_error = row.commitment_uid = row.commitment_references = None


def _is_pending(destination_name: str | None = None) -> ColumnElement[bool]:
    is_pending = Delivery.state == DeliveryState.PENDING
    if destination_name is None:
        return is_pending
    return and_(is_pending, Delivery.destination == destination_name)


def _is_sendable(site: Site, destination_name: str) -> ColumnElement[bool]:
    """Match the pending deliveries that wait for nothing but their `next_attempt_at`.

    The deliveries of one Study Instance UID go in order, so that a corrected report cannot
    overtake a retraction, nor a correction its alert. In silent mode, only released studies go.
    """
    earlier, earlier_study = aliased(Delivery), aliased(Study)
    is_unsent = and_(
        earlier.destination == destination_name,
        earlier.state == DeliveryState.PENDING,
        earlier.commitment_uid.is_(None),
    )
    has_unsent_predecessor = exists().where(
        Study.id == Delivery.study_id,
        earlier_study.study_instance_uid == Study.study_instance_uid,
        earlier.study_id == earlier_study.id,
        earlier.id < Delivery.id,
        # Inside CASE it cannot use the index on state, which would scan a backlog for each row.
        case((is_unsent, True), else_=False),
    )
    condition = _is_pending(destination_name) & ~has_unsent_predecessor
    if site.config.mode == "silent":
        condition &= exists().where(Study.id == Delivery.study_id, Study.released_at.is_not(None))
    return condition


def _is_due() -> ColumnElement[bool]:
    """A time further ahead than the longest wait was set before the clock was turned back."""
    now = get_utc_now()
    return or_(
        Delivery.next_attempt_at <= now,
        Delivery.next_attempt_at > now + MAX_COMMITMENT_WAIT + _MAX_CLOCK_SKEW,
        and_(
            Delivery.commitment_uid.is_(None),
            Delivery.next_attempt_at > now + MAX_BACKOFF + _MAX_CLOCK_SKEW,
        ),
    )
