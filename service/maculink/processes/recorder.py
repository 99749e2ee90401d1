"""The supervisor's database work: heartbeats, job timeouts and the jobs of exited processes.

It has a thread of its own. A stopped child that holds SQLite's write lock blocks this thread, and
the supervisor must still be able to kill that child.
"""

import logging
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from maculink.db import heartbeats
from maculink.logging_config import describe_error
from maculink.monotonic_event import MonotonicEvent
from maculink.processes.child import ChildProcess, KillReason
from maculink.processes.signals import is_process_running
from maculink.site import Site
from maculink.studies import failures

log = logging.getLogger(__name__)

_HEARTBEAT_INTERVAL_SECONDS = 2
_REQUEUE_SPACING_SECONDS = 10


class StatusRecorder:
    def __init__(self, site: Site, list_children: Callable[[], Sequence[ChildProcess]]) -> None:
        self.healthy_names: frozenset[str] = frozenset()
        """The processes that the database shows as ready."""
        self._site, self._list_children, self._host = site, list_children, socket.gethostname()
        self._crashed_children: deque[ChildProcess] = deque()
        self._recorded_names: set[str] = set()
        self._job_start_times: dict[str, float] = {}
        self._wake_event, self._is_stopping = MonotonicEvent(), False

    @contextmanager
    def run_thread(self) -> Iterator[None]:
        """Record in the background. On exit, record the final state."""
        # After a crash, this releases the old processes' jobs before their heartbeats time out.
        with self._site.write() as session:
            heartbeats.delete_dead_local_heartbeats(session, self._host, is_process_running)
        thread = threading.Thread(target=self._record_until_stopped, daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._is_stopping = True
            self.request_update()
            thread.join()

    def request_update(self) -> None:
        self._wake_event.set()

    def report_crash(self, child: ChildProcess) -> None:
        """Have the jobs of `child`, which exited unexpectedly, queued again."""
        self._crashed_children.append(child)
        self.request_update()

    def _record_until_stopped(self) -> None:
        is_last_update = False
        while not is_last_update:
            self._wake_event.wait(_HEARTBEAT_INTERVAL_SECONDS)
            self._wake_event.clear()
            is_last_update = self._is_stopping
            # A crashed child is reported before it leaves this list, so its jobs are counted
            # before its heartbeat is deleted and recovery can remove them.
            children = self._list_children()
            try:
                while self._crashed_children:
                    self._requeue_jobs(self._crashed_children.popleft())
                self._write_heartbeats(children)
                self._enforce_job_timeout(children)
            except Exception as error:
                log.warning("Cannot reach the database", extra={"error": describe_error(error)})

    def _requeue_jobs(self, child: ChildProcess) -> None:
        site = self._site
        is_caused_by_job = child.exit_code != 0 and child.kill_reason is not KillReason.STOPPED
        cause = "it hung its worker" if child.kill_reason else "its worker crashed"
        owned = [queued for queued in site.queue.list_running_jobs() if queued.owner == child.name]
        for index, queued in enumerate(owned):
            if is_caused_by_job:
                failures.record_job_failure(site, queued.job, cause)
            # Jobs that shared a GPU are spaced out, so that the next crash increments
            # failure_count only for the job that causes it.
            delay_seconds = _REQUEUE_SPACING_SECONDS * index if child.spec.role == "grader" else 0
            with site.write() as session:
                site.enqueue(session, replace(queued.job, delay_seconds=delay_seconds))
        site.queue.remove_jobs(owned)

    def _write_heartbeats(self, children: Sequence[ChildProcess]) -> None:
        statuses = [
            heartbeats.ProcessStatus(c.name, c.spec.role, self._host, c.pid, c.is_healthy)
            for c in children
        ]
        names = {status.name for status in statuses}
        self._recorded_names |= names  # a commit can take effect and still raise
        with self._site.write() as session:
            heartbeats.write_heartbeats(session, statuses, self._recorded_names - names)
        self._recorded_names = names
        self.healthy_names = frozenset(status.name for status in statuses if status.ready)

    def _enforce_job_timeout(self, children: Sequence[ChildProcess]) -> None:
        """A hung decoder cannot be interrupted, so its process is killed."""
        graders = {child.name: child for child in children if child.spec.role == "grader"}
        running_jobs = self._site.queue.list_running_jobs() if graders else []
        # The queue's own timestamps would change with the system clock.
        current_time, previous_times = time.monotonic(), self._job_start_times
        self._job_start_times = {
            queued.id: previous_times.get(queued.id, current_time) for queued in running_jobs
        }
        for queued in running_jobs:
            running_seconds = current_time - self._job_start_times[queued.id]
            is_overdue = running_seconds > self._site.config.workers.timeout_seconds
            if is_overdue and queued.owner in graders:
                graders[queued.owner].kill_reason = KillReason.JOB_TIMEOUT
