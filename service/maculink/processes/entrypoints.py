"""The code that runs inside each child process."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from enum import Enum, auto
from multiprocessing.connection import Connection
from typing import Literal

from maculink.config.settings import Config
from maculink.job_types import JobType
from maculink.logging_config import configure_logging, describe_error
from maculink.processes.signals import is_process_stopped, kill_on_parent_exit
from maculink.site import Site
from maculink_models.errors import MaculinkError

log = logging.getLogger(__name__)

DRAIN_SECONDS = 20
_PING_INTERVAL_SECONDS = 1
# One job decodes or reports while the B-scans of the others share a batch on the GPU.
_GPU_JOB_CONCURRENCY = 6


class StatusMessage(Enum):
    READY = auto()
    PING = auto()


@dataclass(frozen=True)
class ProcessSpec:
    """One process that the supervisor keeps running. "courier" is the delivery worker."""

    role: Literal["listener", "grader", "courier", "web"]
    device: str = "cpu"
    threads: int | None = None


def run_child_process(
    spec: ProcessSpec, name: str, config: Config, log_level: int, supervisor: Connection
) -> None:
    """Run one role until SIGTERM, then exit the process.

    `supervisor` receives each `StatusMessage`, and a string if the role fails.
    """
    stop_event = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop_event.set())
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the supervisor handles Ctrl-C
    # An orphan would keep its port or a database lock, with no process to detect that it hangs.
    kill_on_parent_exit()
    threading.Thread(target=_run_watchdog, args=(supervisor,), daemon=True).start()
    configure_logging(spec.role, config.log_format, log_level)
    try:
        with _start_role(spec, name, Site(config), stop_event.set):
            supervisor.send(StatusMessage.READY)
            stop_event.wait()
    except MaculinkError as error:
        supervisor.send(str(error))
    except Exception as error:
        log.exception("The process failed")
        supervisor.send(f"The {spec.role} failed: {describe_error(error)}.")
    # Threads that outlast the drain would block a normal exit.
    os._exit(0)


def _start_role(
    spec: ProcessSpec, name: str, site: Site, request_restart: Callable[[], None]
) -> AbstractContextManager[object]:
    # Imported here, so that each process loads only its own libraries.
    match spec.role:
        case "listener":
            from maculink.intake.server import run_listener

            return run_listener(site)
        case "web":
            from maculink.web.server import run_web_server

            return run_web_server(site)
        case "grader":
            from maculink.jobs.worker import GradingWorker
            from maculink.reports.builder import preload_report_resources

            preload_report_resources()
            worker = GradingWorker(site, spec.device, spec.threads, request_restart)
            worker.get_graders()
            concurrency = 1 if spec.device == "cpu" else _GPU_JOB_CONCURRENCY
            return site.queue.run_consumer(
                "grading", name, concurrency, worker.run_job, DRAIN_SECONDS
            )
        case "courier":
            from maculink.jobs.deliver import run_delivery_job

            def deliver_results(_: JobType, destination: str) -> None:
                try:
                    run_delivery_job(site, destination)
                except Exception as error:  # recovery queues the job again
                    log.warning("Deliveries are deferred", extra={"error": describe_error(error)})

            concurrency = len(site.config.destinations) + len(site.config.alerts) + 1
            return site.queue.run_consumer(
                "delivery", name, concurrency, deliver_results, DRAIN_SECONDS
            )


def _run_watchdog(supervisor: Connection) -> None:
    """Ping the supervisor, resume it if it is stopped, and exit if it no longer exists."""
    supervisor_pid = os.getppid()
    with suppress(BrokenPipeError):
        while True:
            supervisor.send(StatusMessage.PING)
            # No process can replace the supervisor, and it may be holding SQLite's write lock.
            if is_process_stopped(supervisor_pid):
                os.kill(supervisor_pid, signal.SIGCONT)
            time.sleep(_PING_INTERVAL_SECONDS)
    os._exit(1)
