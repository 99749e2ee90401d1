"""The faults that the soak test injects. Each returns once the fault has been applied."""

import socket
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, suppress

import psutil
from pynetdicom import AE

from maculink.db.engine import DatabaseUnavailableError
from tests.support.external_tools import wait_until

CHILD_ROLES = ("listener", "grader", "courier", "web")
MAX_REPLACEMENT_SECONDS = 60


class FaultInjector:
    """Runs the service and the PACS. Faults on different targets may overlap."""

    def __init__(self, service, pacs):
        self.replacement_seconds = []
        """How long each stopped process remained before the supervisor killed it."""
        self._service, self._pacs = service, pacs
        self._pacs_context = ExitStack()
        self._locks = defaultdict(threading.Lock)

    def __enter__(self):
        self._pacs_context.enter_context(self._pacs.run_server())
        self._supervisor = self._service.start()
        return self

    def __exit__(self, *_):
        self._supervisor.terminate()
        self._supervisor.wait()
        self._pacs_context.close()

    def kill_process(self, role, rng):
        with self._locks[role]:
            process = self._wait_for_process(role, rng)
            process.kill()
            wait_until(lambda: not process.is_running(), f"the {role} to be reaped")

    def stop_process(self, role, rng):
        """Send SIGSTOP, and never SIGCONT."""
        with self._locks[role]:
            process = self._wait_for_process(role, rng)
            process.suspend()
            start_time = time.monotonic()
            wait_until(lambda: not process.is_running(), f"the {role} to be replaced")
            self.replacement_seconds.append(time.monotonic() - start_time)

    def pause_process(self, role, rng):
        with self._locks[role]:
            process = self._wait_for_process(role, rng)
            process.suspend()
            time.sleep(rng.uniform(0.05, 0.8))
            with suppress(psutil.NoSuchProcess):
                process.resume()

    def kill_supervisor(self, rng):
        with self._locks["supervisor"]:
            self._wait_for_process("grader", rng)
            children = psutil.Process(self._supervisor.pid).children()
            self._supervisor.kill()
            self._supervisor.wait()
            wait_until(lambda: not any(map(_is_alive, children)), "the children to exit")
            self._supervisor = self._service.start()

    def stop_supervisor(self, rng):
        """Send SIGSTOP. A child must resume it, so no fault may disable the web process."""
        with self._locks["supervisor"], self._locks["web"]:
            self._wait_for_process("web", rng)
            supervisor = psutil.Process(self._supervisor.pid)
            supervisor.suspend()
            time.sleep(0.1)
            wait_until(lambda: supervisor.status() != psutil.STATUS_STOPPED, "it to be resumed")

    def interrupt_pacs(self, rng):
        with self._locks["pacs"]:
            time.sleep(rng.uniform(0, 1.5))
            self._pacs_context.close()
            time.sleep(rng.uniform(0.05, 0.5))
            self._pacs_context.enter_context(self._pacs.run_server())

    def abort_transfer(self, datasets, rng):
        """Send `datasets`, then abort the association or drop the connection.

        This repeats until the first instance has been acknowledged.
        """
        entity = AE("DEVICE")
        entity.add_requested_context(
            datasets[0].SOPClassUID, datasets[0].file_meta.TransferSyntaxUID
        )

        def try_transfer():
            association = entity.associate("127.0.0.1", self._service.port, ae_title="MACULINK")
            acknowledged_count = 0
            with suppress(RuntimeError):  # the association has ended
                for dataset in datasets:
                    if association.send_c_store(dataset).get("Status") != 0:
                        break
                    acknowledged_count += 1
            if association.is_established and rng.random() < 0.5:
                with suppress(OSError, AttributeError):
                    association.dul.socket.socket.shutdown(socket.SHUT_RDWR)
            association.abort()
            return acknowledged_count or time.sleep(0.5)

        wait_until(try_transfer, "an acknowledgement", timeout=600)

    def _wait_for_process(self, role, rng):
        """Return the ready process of `role`, after a random delay."""

        def find_process():
            with suppress(psutil.NoSuchProcess, DatabaseUnavailableError):
                for row in self._service.list_processes(role):
                    if row.ready and psutil.pid_exists(row.pid):
                        process = psutil.Process(row.pid)
                        time.sleep(rng.uniform(0, 0.6))
                        if process.ppid() == self._supervisor.pid and _is_alive(process):
                            return process
            time.sleep(0.2)
            return None

        return wait_until(find_process, f"a ready {role}", timeout=600)


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
