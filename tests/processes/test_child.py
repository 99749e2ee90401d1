import signal

from maculink.processes import child as child_module
from maculink.processes.child import PING_TIMEOUT_SECONDS, ChildProcess, KillReason
from maculink.processes.entrypoints import ProcessSpec
from tests.support.external_tools import wait_until


def test_child_that_sends_no_ping_is_unhealthy_then_killed(site, monkeypatch):
    child = ChildProcess(ProcessSpec("courier"), site.config)
    try:
        wait_until(lambda: child.poll_status(0) or child.is_healthy, "the child to be ready")
        # As when a decoder hangs while it holds the GIL: the process runs, but sends nothing.
        monkeypatch.setattr(child_module.ChildProcess, "_receive_messages", lambda _: None)

        child.poll_status(PING_TIMEOUT_SECONDS - 1)
        assert (child.is_healthy, child.kill_reason) == (False, None)
        child.poll_status(2)
        child.process.join()
    finally:
        child.process.kill()

    assert (child.kill_reason, child.process.exitcode) == (KillReason.UNRESPONSIVE, -signal.SIGKILL)
