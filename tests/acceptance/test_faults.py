import os
from contextlib import contextmanager

import psutil
import psycopg
from sqlalchemy import text, update

from maculink.db.models.operations import HEARTBEAT_TIMEOUT, ProcessHeartbeat
from maculink.db.models.studies import Grade, Report
from maculink.db.types import get_utc_now
from maculink.demo.datasets import create_study
from maculink.domain.identity import PatientIdentity
from maculink.job_types import Job, JobType
from maculink.studies import failures
from tests.acceptance.soak import FAULT_WEIGHTS, run_soak
from tests.support.external_tools import wait_until
from tests.support.factories import load_rows
from tests.support.job_runner import make_synthetic_scan, spool_dataset
from tests.support.service_process import ServiceProcess, StoreScpProcess

FAIL_DELIVERY_COMPLETION_TRIGGER = """
    CREATE TRIGGER disk_full BEFORE UPDATE OF status ON workflow_status
    WHEN NEW.status IN ('SUCCESS', 'ERROR') AND NEW.workflow_uuid LIKE 'deliver%'
    BEGIN SELECT RAISE(ABORT, 'database or disk is full'); END
"""


@contextmanager
def block_connections(url):
    """Terminate the connections to a PostgreSQL database, and reject new ones."""
    server = {"host": url.host, "port": url.port, "user": url.username, "dbname": "postgres"}
    with psycopg.connect(**server, autocommit=True) as admin:
        admin.execute(f"ALTER DATABASE {url.database} ALLOW_CONNECTIONS false")
        drop = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = %s"
        admin.execute(drop, [url.database])
        try:
            yield
        finally:
            admin.execute(f"ALTER DATABASE {url.database} ALLOW_CONNECTIONS true")


def test_soak_preserves_every_acknowledged_study(tmp_path):
    faults, outcomes, _ = run_soak(tmp_path, fault_count=len(FAULT_WEIGHTS), seed=1)
    assert set(faults) == set(FAULT_WEIGHTS)
    assert outcomes["partial: done, review"] == 1
    assert not any("failed" in outcome for outcome in outcomes)


def test_delivery_survives_pacs_outage_and_queue_write_failure(tmp_path):
    pacs, identity = StoreScpProcess(tmp_path / "pacs"), create_study()
    service = ServiceProcess(tmp_path, destinations=[pacs.destination])
    service.initialize_site()
    spool_dataset(service.site, make_synthetic_scan(identity))
    with service.site.write() as session:
        session.execute(text(FAIL_DELIVERY_COMPLETION_TRIGGER))
    with service.run_service("worker"):
        wait_until(lambda: "IntegrityError" in service.read_log())
        assert service.wait_for_studies(identity, states=["delivering"])
        with service.site.write() as session:
            session.execute(text("DROP TRIGGER disk_full"))
        with pacs.run_server():
            service.wait_for_studies(identity, states=["done"])
    service.assert_reports_received(pacs)
    assert len(load_rows(service.site, Grade)) == len(load_rows(service.site, Report)) == 1


def test_database_outage_refuses_senders_then_recovers(tmp_path, postgres_url):
    pacs, identity = StoreScpProcess(tmp_path / "pacs"), create_study()
    service = ServiceProcess(tmp_path, destinations=[pacs.destination], database_url=postgres_url)
    files = service.save_datasets(make_synthetic_scan(identity, "fluid"))
    with pacs.run_server(), service.run_service("listener", "worker"):
        with block_connections(service.site.database.url):
            assert not service.try_send_files(*files)
            wait_until(lambda: "Cannot reach the database" in service.read_log())
        assert service.try_send_files(*files)
        (line,) = service.wait_for_studies(identity, states=["done"])
    assert (line["urgency"], line["instances"]) == ("urgent", 1)
    service.assert_reports_received(pacs)


def test_hanging_file_fails_and_next_study_is_graded(tmp_path):
    service = ServiceProcess(tmp_path, workers={"timeout_seconds": 2})
    service.initialize_site()
    hanging, following = create_study(), create_study()
    file = spool_dataset(service.site, make_synthetic_scan(hanging))
    file.unlink()
    os.mkfifo(file)
    for _ in range(failures.MAX_JOB_FAILURES - 1):
        failures.record_job_failure(service.site, Job(JobType.GRADE, "1"), "an earlier attempt")
    spool_dataset(service.site, make_synthetic_scan(following, "fluid"))
    with service.run_service("worker"):
        first, second = service.wait_for_studies(hanging, following)
    assert (first["state"], first["urgency"], second["urgency"]) == ("failed", "review", "urgent")
    assert "set aside after 3 tries: it hung its worker" in first["reason"]


def test_surviving_host_finishes_shared_backlog(tmp_path, postgres_url):
    pacs = StoreScpProcess(tmp_path / "pacs")
    settings = {"database_url": postgres_url, "workers": {"threads": 1}}
    service = ServiceProcess(tmp_path, destinations=[pacs.destination], **settings)
    identities = [create_study(PatientIdentity(f"P{number}")) for number in range(16)]
    with (
        pacs.run_server(),
        service.run_service("worker") as failing_host,
        service.run_service("listener", "worker"),
    ):
        service.send_datasets(*map(make_synthetic_scan, identities))
        children = psutil.Process(failing_host.pid).children()
        graders = {p.name: p.pid for p in service.list_processes("grader")}

        def suspend_if_both_hosts_are_busy():
            for process in children:
                process.suspend()
            if {
                queued.owner for queued in service.site.queue.list_running_jobs()
            } >= graders.keys():
                return True
            for process in children:
                process.resume()
            return False

        wait_until(suspend_if_both_hosts_are_busy, "both hosts to be running a job")
        for process in (failing_host, *children):
            process.kill()
        failing_host.wait()
        # Skip the wait for the heartbeat timeout.
        expire_heartbeats = update(ProcessHeartbeat).where(
            ProcessHeartbeat.pid.in_([process.pid for process in children])
        )
        with service.site.write() as session:
            session.execute(expire_heartbeats.values(seen_at=get_utc_now() - HEARTBEAT_TIMEOUT))
        service.wait_for_studies(*identities, states=["done"])
    assert sorted(report.study_id for report in load_rows(service.site, Report)) == [*range(1, 17)]
    service.assert_reports_received(pacs)
