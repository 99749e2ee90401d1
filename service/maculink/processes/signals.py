"""Linux process state and signals."""

import ctypes
import signal
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def is_process_running(pid: int) -> bool:
    """Return whether `pid` exists and is not a zombie. A stopped process counts as running."""
    return _read_process_state(pid) not in (None, "Z")


def is_process_stopped(pid: int) -> bool:
    """Return whether a signal such as SIGSTOP has suspended `pid`."""
    return _read_process_state(pid) == "T"


def kill_on_parent_exit() -> None:
    """Have the kernel kill this process, even while it is stopped, when its parent exits."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _read_process_state(pid: int) -> str | None:
    try:
        stat = Path(f"/proc/{pid}/stat").read_bytes()
    except OSError:
        return None
    return stat.rpartition(b")")[2].split()[0].decode()  # the command name can contain spaces
