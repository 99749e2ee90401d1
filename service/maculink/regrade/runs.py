"""Starting, advancing and finishing re-grade runs."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta

from sqlalchemy import Select, delete, func, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from maculink.config.schedule import compute_next_run_time
from maculink.config.settings import Config
from maculink.db.models.operations import BundleActivation, RegradeItem, RegradeRun
from maculink.db.models.studies import Study
from maculink.db.types import get_utc_now
from maculink.grading.model_registry import get_active_versions
from maculink.job_types import Job, JobPriority, JobType
from maculink.regrade.outcomes import classify_item
from maculink.regrade.queries import get_run_counts
from maculink.regrade.staleness import (
    GradingConfiguration,
    count_stale_studies,
    select_stale_studies,
)
from maculink.site import Site

log = logging.getLogger(__name__)

BATCH_SIZE = 500
"""The number of studies queued at a time, which bounds memory for an archive of any size."""

_MAX_CLOCK_SKEW = timedelta(minutes=1)


def load_active_configuration(site: Site, session: Session) -> GradingConfiguration:
    """Return the configuration that the site's workers grade with."""
    return GradingConfiguration.from_config(site.config, get_active_versions(session))


def start_run_if_due(site: Site, timestamp: datetime | None = None) -> int | None:
    """Start tonight's run, or a missed one, if it is due. Return its id."""
    timestamp = timestamp or get_utc_now()
    with site.read() as session:
        if session.scalar(_select_active_runs().where(RegradeRun.deadline.is_(None))):
            return None  # a manual run continues to its end
        newest_run_id = session.scalar(select(func.max(RegradeRun.id)))
        previous_time = _get_previous_run_time(session, timestamp)
    due = compute_next_run_time(site.config, previous_time)
    if due is None or due > timestamp:
        return None
    window = _get_next_window_end(site.config, due) - due
    deadline = min(_get_next_window_end(site.config, timestamp), timestamp + window)
    # The id keeps the slot unique if `due` was already used while the clock was wrong.
    slot = f"nightly {due.astimezone(site.config.zone).isoformat()} after {newest_run_id or 0}"
    with suppress(IntegrityError):  # another host has started it
        return start_run(site, slot, timestamp, deadline)
    return None


def _get_previous_run_time(session: Session, timestamp: datetime) -> datetime:
    """Return the latest run's start or the site's first start, ignoring times in the future."""
    limit = timestamp + _MAX_CLOCK_SKEW
    start_times = select(RegradeRun.started_at).where(RegradeRun.started_at <= limit)
    if started_at := session.scalar(start_times.order_by(RegradeRun.id.desc()).limit(1)):
        return started_at
    activated_at = session.scalar(select(func.min(BundleActivation.activated_at))) or timestamp
    return activated_at if activated_at <= limit else timestamp - timedelta(days=1)


def start_run(site: Site, slot: str, timestamp: datetime, deadline: datetime | None = None) -> int:
    """Start a run, finish any active one, and return the new run's id.

    Raises:
        IntegrityError: Another host has already started a run for `slot`.
    """
    with site.write() as session:
        newest_id = session.scalar(select(func.max(Study.id))) or 0
        run = RegradeRun(slot=slot, started_at=timestamp, deadline=deadline, cursor=newest_id + 1)
        session.add(run)
    # After the insert, so that a host that loses the race for `slot` ends no run.
    _finish_runs(site, _select_active_runs().where(RegradeRun.id < run.id))
    advance_run(site, timestamp)
    return run.id


def advance_run(site: Site, timestamp: datetime | None = None) -> None:
    """Queue the active run's next batch, or finish it if it is complete or past its deadline."""
    with site.read() as session:
        run = session.scalar(_select_active_runs())
        if run is None:
            return
        is_pending = RegradeItem.run_id == run.id, RegradeItem.outcome.is_(None)
        pending_count = session.scalars(select(func.count()).where(*is_pending)).one()
        # This query can be slow, so it runs before the write lock is taken.
        stale = select_stale_studies(load_active_configuration(site, session))
        stale = stale.where(Study.id < run.cursor).limit(BATCH_SIZE)
        has_capacity = pending_count < BATCH_SIZE
        batch = session.scalars(stale).all() if has_capacity else []
    unchanged_run = _select_active_runs().filter_by(id=run.id, cursor=run.cursor)
    is_past_deadline = run.deadline and run.deadline <= (timestamp or get_utc_now())
    if is_past_deadline or not (pending_count or batch):
        _finish_runs(site, unchanged_run)
        return
    with site.write() as session:
        current = session.scalar(unchanged_run.with_for_update())
        if current and has_capacity:
            enqueue_items(site, session, run.id, batch)
            current.cursor = batch[-1] if batch else 0


def enqueue_items(
    site: Site, session: Session, run_id: int, study_ids: Sequence[int]
) -> list[RegradeItem]:
    """Add an item and its job for each study that the run does not have yet, and return them."""
    existing = select(RegradeItem.study_id).filter_by(run_id=run_id)
    existing_ids = set(session.scalars(existing.where(RegradeItem.study_id.in_(study_ids))))
    items = [
        RegradeItem(run_id=run_id, study_id=study_id)
        for study_id in study_ids
        if study_id not in existing_ids
    ]
    session.add_all(items)
    session.flush()
    for item in items:
        site.enqueue(session, Job(JobType.REGRADE, str(item.id), JobPriority.NIGHTLY))
    return items


def _select_active_runs() -> Select[RegradeRun]:
    return select(RegradeRun).where(RegradeRun.finished_at.is_(None))


def _finish_runs(site: Site, runs: Select[RegradeRun]) -> None:
    """Studies that a run did not reach stay out of date, so the next run takes them."""
    with site.read() as session:
        if session.scalar(runs) is None:
            return
        # This reads the whole archive, so it runs before the write lock is taken.
        remaining = count_stale_studies(session, load_active_configuration(site, session))
    with site.write() as session:
        for run in session.scalars(runs.with_for_update()):
            # A pending study may already have changed through another study of its patient.
            pending = select(RegradeItem).filter_by(run_id=run.id, outcome=None)
            for item in session.scalars(pending.where(RegradeItem.change.is_not(None))):
                item.outcome = classify_item(item).value
            session.execute(delete(RegradeItem).filter_by(run_id=run.id, outcome=None))
            run.counts = counts = get_run_counts(session, run)
            run.finished_at, run.remaining = get_utc_now(), remaining
            study_count = sum(counts.outcomes.values())
            log.info("Ended a re-grade", extra={"studies": study_count, "remaining": remaining})


def _get_next_window_end(config: Config, timestamp: datetime) -> datetime:
    local_time = timestamp.astimezone(config.zone)
    end = datetime.combine(local_time.date(), config.regrade.until, config.zone)
    return end if end > local_time else end + timedelta(days=1)
