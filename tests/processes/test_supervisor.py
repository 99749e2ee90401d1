import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from types import SimpleNamespace

import httpx
import psutil
import pytest
from sqlalchemy import text

from maculink.demo.datasets import create_study
from maculink.processes.entrypoints import ProcessSpec
from maculink.processes.supervisor import Supervisor
from tests.support.external_tools import wait_until
from tests.support.job_runner import make_synthetic_scan
from tests.support.service_process import ServiceProcess, StoreScpProcess

# The listener stays inside its write transaction until it is killed.
ENDLESS_INSERT_TRIGGER = """
    CREATE TRIGGER endless BEFORE INSERT ON instances BEGIN
        SELECT (WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x FROM c) SELECT count(*) FROM c);
    END
"""


def is_write_locked(database_file):
    with closing(sqlite3.connect(database_file, timeout=2)) as connection:
        try:
            connection.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            return True
    return False


def test_stopped_processes_are_replaced_even_inside_a_write(tmp_path):
    pacs, identity = StoreScpProcess(tmp_path / "pacs"), create_study()
    service = ServiceProcess(tmp_path, destinations=[pacs.destination])
    files = service.save_datasets(make_synthetic_scan(identity, "fluid"))

    def is_healthy():
        with suppress(httpx.TransportError):
            return service.is_healthy()

    with pacs.run_server(), ThreadPoolExecutor(1) as device, service.run_service():
        processes = [psutil.Process(row.pid) for row in service.list_processes()]
        with service.site.write() as session:
            session.execute(text(ENDLESS_INSERT_TRIGGER))
        first_attempt = device.submit(service.try_send_files, *files)
        wait_until(lambda: is_write_locked(service.site.database.file), "the listener's write")

        for process in processes:
            process.suspend()

        wait_until(lambda: not any(p.is_running() for p in processes), "their exit")
        assert not first_attempt.result()
        with service.site.write() as session:
            session.execute(text("DROP TRIGGER endless"))
        wait_until(is_healthy, "their replacements")
        assert service.try_send_files(*files)
        (line,) = service.wait_for_studies(identity)

    assert (line["state"], line["urgency"]) == ("done", "urgent")
    assert service.read_log().count("it was stopped by a signal") == len(processes) == 4


def test_stopped_child_exits_with_killed_supervisor(tmp_path):
    service = ServiceProcess(tmp_path)
    with service.run_service("listener") as supervisor:
        (listener,) = (psutil.Process(row.pid) for row in service.list_processes())
        listener.suspend()
        supervisor.kill()

        def has_exited():
            with suppress(psutil.NoSuchProcess):
                return listener.status() == psutil.STATUS_ZOMBIE
            return True

        wait_until(has_exited, "the orphan to exit")


@pytest.mark.parametrize(("jump_seconds", "expected_roles"), [(-3600, ["courier"]), (3600, [])])
def test_setting_the_clock_back_restarts_workers(site, monkeypatch, jump_seconds, expected_roles):
    supervisor, real_time, terminated_roles = Supervisor(site, roles=()), time.time, []
    for role in ("courier", "web"):
        process = SimpleNamespace(terminate=partial(terminated_roles.append, role))
        supervisor._children.append(SimpleNamespace(spec=ProcessSpec(role), process=process))
    monkeypatch.setattr(time, "time", lambda: real_time() + jump_seconds)

    for _ in range(2):
        supervisor._restart_if_clock_was_set_back()

    assert terminated_roles == expected_roles
