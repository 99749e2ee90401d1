"""Starts the service's processes, and replaces any that exits, hangs or is stopped.

The monitoring loop never uses the database; `StatusRecorder` does that in another thread.
"""

import logging
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import wait

from maculink.config.settings import WorkerSettings
from maculink.grading.model_registry import load_active_bundles
from maculink.jobs.scheduler import run_scheduler
from maculink.processes.child import ChildProcess
from maculink.processes.entrypoints import DRAIN_SECONDS, ProcessSpec
from maculink.processes.recorder import StatusRecorder
from maculink.site import Site
from maculink_models.errors import MaculinkError
from maculink_models.runtime.devices import UNUSED_GPU_MESSAGE, is_gpu_unused, resolve_device
from maculink_models.runtime.engine import count_usable_cores

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_MAX_POLL_GAP_SECONDS = 1
"""A longer gap means that the supervisor was suspended too, which is not the children's fault."""
_MIN_RESTART_DELAY_SECONDS = 0.2
_MAX_RESTART_DELAY_SECONDS = 15
_SHUTDOWN_TIMEOUT_SECONDS = DRAIN_SECONDS + 5
_MIN_CLOCK_JUMP_SECONDS = 5


@dataclass(frozen=True)
class _PendingStart:
    spec: ProcessSpec
    start_time: float = 0
    """By the monotonic clock."""
    startup_failure_count: int = 0


class Supervisor:
    def __init__(self, site: Site, roles: Collection[str] = ("listener", "worker", "web")) -> None:
        specs = [ProcessSpec(role) for role in ("listener", "web") if role in roles]
        if "worker" in roles:
            specs += [*_build_grader_specs(site.config.workers), ProcessSpec("courier")]
        self._site = site
        self._pending_starts = [_PendingStart(spec) for spec in specs]
        self._children: list[ChildProcess] = []
        self._recorder = StatusRecorder(site, lambda: list(self._children))
        self._last_poll_time = time.monotonic()
        self._clock_offset = time.time() - time.monotonic()

    @contextmanager
    def run_processes(
        self, should_stop: Callable[[], bool] = lambda: False
    ) -> Iterator[Supervisor]:
        """Start the processes and the scheduler. The caller must then call `monitor_processes`.

        Enters once every process is ready or `should_stop` returns true. Raises `MaculinkError`
        if a process cannot start.
        """
        self._site.migrate()
        load_active_bundles(self._site)
        # The scheduler starts first: recovery must run even if one process never becomes ready.
        with self._recorder.run_thread(), run_scheduler(self._site):
            try:
                self._monitor_processes(lambda: should_stop() or self._is_ready(), is_starting=True)
                yield self
            finally:
                self._stop_processes()

    def monitor_processes(self, until: Callable[[], bool]) -> None:
        """Keep every process running until `until` returns true."""
        self._monitor_processes(until, is_starting=False)

    def _monitor_processes(self, until: Callable[[], bool], is_starting: bool) -> None:
        while not until():
            self._restart_if_clock_was_set_back()
            self._start_due_processes()
            for child in self._poll_children():
                if is_starting and child.error_message:
                    raise MaculinkError(child.error_message)
                self._handle_child_exit(child)

    def _is_ready(self) -> bool:
        names = {child.name for child in self._children}
        return not self._pending_starts and names <= self._recorder.healthy_names

    def _restart_if_clock_was_set_back(self) -> None:
        """Libraries wait in `threading`, which may extend a timeout by the jump's length.

        See `MonotonicEvent`. DBOS polls the queue that way. The web server uses asyncio's timers.
        """
        previous_offset, self._clock_offset = self._clock_offset, time.time() - time.monotonic()
        if (jump_seconds := previous_offset - self._clock_offset) > _MIN_CLOCK_JUMP_SECONDS:
            log.warning("The clock was set back", extra={"seconds": round(jump_seconds)})
            for child in self._children:
                if child.spec.role != "web":
                    child.process.terminate()

    def _start_due_processes(self) -> None:
        for pending in [p for p in self._pending_starts if p.start_time <= time.monotonic()]:
            child = ChildProcess(pending.spec, self._site.config, pending.startup_failure_count)
            self._pending_starts.remove(pending)
            self._children.append(child)
            self._recorder.request_update()

    def _poll_children(self) -> list[ChildProcess]:
        """Wait for up to `_POLL_SECONDS`, and return the children that have exited."""
        wait([child.process.sentinel for child in self._children], _POLL_SECONDS)
        previous_time, self._last_poll_time = self._last_poll_time, time.monotonic()
        elapsed_seconds = min(self._last_poll_time - previous_time, _MAX_POLL_GAP_SECONDS)
        for child in self._children:
            was_healthy = child.is_healthy
            child.poll_status(elapsed_seconds)
            if child.is_healthy != was_healthy:
                self._recorder.request_update()
        return [child for child in self._children if child.exit_code is not None]

    def _handle_child_exit(self, child: ChildProcess) -> None:
        cause = child.kill_reason.value if child.kill_reason else child.error_message
        log_fields = {"role_ended": child.spec.role, "exit_code": child.exit_code, "cause": cause}
        log.error("A process ended, and will be started again", extra=log_fields)
        self._recorder.report_crash(child)
        self._children.remove(child)
        self._recorder.request_update()
        failure_count = 0 if child.is_ready else child.startup_failure_count + 1
        # A killed process restarts at once, unless it dies at every start.
        exponent = min(failure_count if child.exit_code == 0 else failure_count - 3, 8)
        delay = min(max(2**exponent - 1, _MIN_RESTART_DELAY_SECONDS), _MAX_RESTART_DELAY_SECONDS)
        start_time = time.monotonic() + delay
        self._pending_starts.append(_PendingStart(child.spec, start_time, failure_count))

    def _stop_processes(self) -> None:
        for child in self._children:
            child.process.terminate()
        deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_SECONDS
        while self._children:
            for child in self._children:
                if not child.is_ready or time.monotonic() > deadline:
                    child.process.kill()
            for child in self._poll_children():
                self._children.remove(child)


def _build_grader_specs(workers: WorkerSettings) -> list[ProcessSpec]:
    if workers.count and is_gpu_unused(workers.device):
        log.warning(UNUSED_GPU_MESSAGE)
    devices = [resolve_device(device) for device in workers.devices] if workers.count else []
    if devices != ["cpu"]:
        return [ProcessSpec("grader", device, workers.threads) for device in devices]
    thread_count = max(1, count_usable_cores() // workers.count) if workers.count > 1 else None
    return [ProcessSpec("grader", "cpu", workers.threads or thread_count)] * workers.count
