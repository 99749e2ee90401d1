"""An event whose timeout does not depend on the system clock."""

import os
import select
import weakref
from contextlib import suppress


class MonotonicEvent:
    """A replacement for `threading.Event`.

    On a Python built without `sem_clockwait`, such as conda-forge's, the timeouts of `threading`
    are absolute wall-clock times: setting the clock back an hour extends each wait by an hour.
    """

    def __init__(self) -> None:
        self._descriptor = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        weakref.finalize(self, os.close, self._descriptor)

    def set(self) -> None:
        os.eventfd_write(self._descriptor, 1)

    def clear(self) -> None:
        with suppress(BlockingIOError):
            os.eventfd_read(self._descriptor)

    def wait(self, timeout_seconds: float) -> bool:
        """Block until the event is set or the timeout expires. Return whether it is set."""
        poller = select.poll()
        poller.register(self._descriptor, select.POLLIN)
        return bool(poller.poll(timeout_seconds * 1000))
