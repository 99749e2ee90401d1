"""The supervisor's handle on one child process."""

import logging
import multiprocessing
import uuid
from contextlib import suppress
from enum import Enum

from maculink.config.settings import Config
from maculink.db.models.operations import HEARTBEAT_TIMEOUT
from maculink.processes.entrypoints import ProcessSpec, StatusMessage, run_child_process
from maculink.processes.signals import is_process_stopped

STOPPED_TIMEOUT_SECONDS = 2
"""Short, because a stopped process may hold SQLite's write lock, which blocks all the others."""
PING_TIMEOUT_SECONDS = 45

_SPAWN = multiprocessing.get_context("spawn")


class KillReason(Enum):
    STOPPED = "it was stopped by a signal"
    UNRESPONSIVE = "it stopped responding"
    JOB_TIMEOUT = "a job exceeded workers.timeout_seconds"


class ChildProcess:
    """The constructor starts the process. Only the supervisor's thread may call the methods."""

    def __init__(self, spec: ProcessSpec, config: Config, startup_failure_count: int = 0) -> None:
        self.spec, self.startup_failure_count = spec, startup_failure_count
        self.name = f"{spec.role}-{uuid.uuid4().hex[:12]}"
        self.is_ready = False
        self.exit_code: int | None = None
        self.error_message: str | None = None
        self.kill_reason: KillReason | None = None
        """Any thread may set this. The next `poll_status` kills the process."""
        self._stopped_seconds = self._silent_seconds = 0.0
        self._receiver, sender = _SPAWN.Pipe(duplex=False)
        log_level = logging.getLogger("maculink").getEffectiveLevel()
        self.process = _SPAWN.Process(
            target=run_child_process, args=(spec, self.name, config, log_level, sender)
        )
        self.process.start()
        sender.close()
        assert self.process.pid
        self.pid = self.process.pid

    @property
    def is_healthy(self) -> bool:
        """Whether the process is ready, not stopped, and has pinged recently."""
        is_responsive = self._silent_seconds < HEARTBEAT_TIMEOUT.total_seconds()
        return self.is_ready and is_responsive and not (self._stopped_seconds or self.error_message)

    def poll_status(self, elapsed_seconds: float) -> None:
        """Read the process's messages and exit code, and kill it if it is stopped or hangs.

        `elapsed_seconds` is the time since the previous call.
        """
        exit_code = self.process.exitcode  # first, so that its last message is read below
        # Loading a library can hold the GIL for a long time, so start-up has no ping timeout.
        self._silent_seconds += elapsed_seconds if self.is_ready else 0
        self._receive_messages()
        if exit_code is not None:
            self.exit_code = exit_code
            return
        is_stopped = is_process_stopped(self.pid)
        self._stopped_seconds = self._stopped_seconds + elapsed_seconds if is_stopped else 0
        if self._stopped_seconds > STOPPED_TIMEOUT_SECONDS:
            self.kill_reason = KillReason.STOPPED
        elif self._silent_seconds > PING_TIMEOUT_SECONDS:
            self.kill_reason = KillReason.UNRESPONSIVE
        if self.kill_reason:
            self.process.kill()

    def _receive_messages(self) -> None:
        with suppress(EOFError):
            while self._receiver.poll():
                message = self._receiver.recv()
                self._silent_seconds = 0
                if message is StatusMessage.READY:
                    self.is_ready = True
                elif isinstance(message, str):
                    self.error_message = message
