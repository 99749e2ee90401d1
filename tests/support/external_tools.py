"""External programs that the tests run, and helpers to wait for them."""

import os
import shutil
import socket
import sys
import time
from pathlib import Path

import pytest


def find_program(name):
    """Return the system's `name`, not the storescu or storescp that pynetdicom installs."""
    directories = [
        path for path in os.get_exec_path() if not (Path(path).parent / "pyvenv.cfg").exists()
    ]
    directories = [path for path in directories if Path(path) != Path(sys.executable).parent]
    directories += ["/usr/sbin", *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin")))]
    if not (executable := shutil.which(name, path=os.pathsep.join(directories))):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{name} is not installed")
    return executable


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition, description="the condition", timeout=120):
    """Poll `condition` and return its first true value. `timeout` only ends a hang."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.05)
    return value
