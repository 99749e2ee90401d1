"""Periodic tasks. Every host runs them, so each must be idempotent.

Intervals use the monotonic clock, so they do not change when the system clock is set.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps

from maculink.config.schedule import compute_next_run_time
from maculink.db.types import get_utc_now
from maculink.jobs import overdue_alerts, recovery, retention
from maculink.logging_config import describe_error
from maculink.monotonic_event import MonotonicEvent
from maculink.regrade import runs
from maculink.site import Site

log = logging.getLogger(__name__)

TaskFunction = Callable[[Site], object]

_CRON_POLL_SECONDS = 10


@dataclass(frozen=True)
class PeriodicTask:
    function: TaskFunction
    interval_seconds: float
    """From the end of one run to the start of the next."""
    initial_delay_seconds: float = 0


@contextmanager
def run_scheduler(site: Site) -> Iterator[None]:
    """Run each task in a thread of its own. On exit, wait for those that are running."""
    stop_event = MonotonicEvent()
    threads = [
        threading.Thread(target=_repeat_task, args=(task, site, stop_event), daemon=True)
        for task in _list_tasks(site)
    ]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop_event.set()
        for thread in threads:
            thread.join()


def restrict_to_cron(function: TaskFunction) -> TaskFunction:
    """Wrap `function` to run only if `regrade.cron` has fired since the previous call."""
    previous_time = get_utc_now()

    @wraps(function)
    def run_if_due(site: Site) -> None:
        nonlocal previous_time
        run_time = compute_next_run_time(site.config, previous_time)
        previous_time = get_utc_now()
        if run_time and run_time <= previous_time:
            function(site)

    return run_if_due


def _list_tasks(site: Site) -> list[PeriodicTask]:
    tasks = [
        PeriodicTask(recovery.requeue_unfinished_jobs, 5),
        PeriodicTask(runs.advance_run, 2),
        PeriodicTask(overdue_alerts.send_overdue_alerts, 60),
        PeriodicTask(retention.delete_abandoned_uploads, 600),
        PeriodicTask(recovery.delete_expired_heartbeats, 600),
        # Hourly, since a clinic's machine may be off at night. The delay lets NTP set the clock.
        PeriodicTask(retention.delete_expired_images, 3600, initial_delay_seconds=3600),
        PeriodicTask(restrict_to_cron(retention.move_orphaned_files), _CRON_POLL_SECONDS),
    ]
    if site.config.regrade.enabled:
        tasks.append(PeriodicTask(runs.start_run_if_due, _CRON_POLL_SECONDS))
    return tasks


def _repeat_task(task: PeriodicTask, site: Site, stop_event: MonotonicEvent) -> None:
    delay_seconds = task.initial_delay_seconds
    while not stop_event.wait(delay_seconds):
        try:
            task.function(site)
        except Exception as error:
            log_fields = {"chore": task.function.__name__, "error": describe_error(error)}
            log.warning("A periodic task failed", extra=log_fields)
        delay_seconds = task.interval_seconds
