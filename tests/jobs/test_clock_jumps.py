"""The system clock is set back or forward. It is simulated: only this process's view changes."""

import threading
import time
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from maculink.audit import record_view
from maculink.auth import sessions
from maculink.config.schedule import compute_next_run_time
from maculink.config.settings import Config
from maculink.db import clock, heartbeats, types
from maculink.db.models.operations import RegradeRun
from maculink.db.models.studies import AuditEntry, Report
from maculink.grading.model_registry import load_active_bundles
from maculink.job_types import Job, JobType
from maculink.jobs import retention, scheduler
from maculink.jobs.recovery import requeue_unfinished_jobs
from maculink.regrade import runs
from maculink.studies import decisions
from tests.support import factories
from tests.support.job_runner import run_queued_jobs
from tests.web.helpers import register_processes

HOUR, DAY, YEAR = timedelta(hours=1), timedelta(days=1), timedelta(days=365)


class SimulatedClock:
    def __init__(self):
        self.offset, self.uptime_seconds, self.boot_id = timedelta(), 0.0, "boot 0"
        self._start_time = time.monotonic()

    def jump_by(self, duration):
        self.offset += duration

    def advance_by(self, duration):
        """Let real time pass: both the clock and the uptime advance."""
        self.offset += duration
        self.uptime_seconds += duration.total_seconds()

    def reboot_after(self, clock_difference):
        self.offset += clock_difference
        self.uptime_seconds, self.boot_id = 0.0, f"{self.boot_id}+"

    def read_uptime(self):
        return self.boot_id, self.uptime_seconds + time.monotonic() - self._start_time


@pytest.fixture
def system_clock(monkeypatch):
    simulated, real_time = SimulatedClock(), time.time
    shifted_datetime = SimpleNamespace(now=lambda zone: datetime.now(zone) + simulated.offset)
    monkeypatch.setattr(types, "datetime", shifted_datetime)
    monkeypatch.setattr(time, "time", lambda: real_time() + simulated.offset.total_seconds())
    monkeypatch.setattr(clock, "read_uptime", simulated.read_uptime)
    return simulated


def create_acknowledged_study(site):
    identity = factories.make_study_identity()
    study_id = factories.create_graded_study(site, identity, factories.make_line_scan())
    run_queued_jobs(site)
    token = decisions.compute_findings_token(factories.load_study(site, study_id))
    decisions.record_decision(site, study_id, "dr.lee", token)
    run_queued_jobs(site)


def count_runnable_reports(site):
    queued_jobs = site.queue.list_unfinished_jobs()
    return sum(q.job.task is JobType.REPORT and not q.delayed_until for q in queued_jobs)


def test_delayed_report_runs_after_clock_is_set_back(make_site, any_database, system_clock):
    site = make_site(quiet_seconds=600, **any_database)
    factories.create_graded_study(site, factories.make_study_identity(), factories.make_line_scan())
    requeue_unfinished_jobs(site)
    assert count_runnable_reports(site) == 0
    system_clock.jump_by(-HOUR)

    requeue_unfinished_jobs(site)

    assert count_runnable_reports(site) == 1
    run_queued_jobs(site)
    assert len(factories.load_rows(site, Report)) == 1


def test_briefly_delayed_job_counts_as_queued(site):
    job = Job(JobType.GRADE, "1", delay_seconds=50)
    with site.write() as session:
        site.enqueue(session, job)
    assert site.queue.find_missing_jobs([job]) == []


def test_periodic_task_repeats_after_clock_is_set_back_and_after_errors(
    site, system_clock, monkeypatch
):
    calls = threading.Semaphore(0)

    def set_clock_back(_):
        system_clock.jump_by(-HOUR)
        calls.release()
        raise RuntimeError

    tasks = [scheduler.PeriodicTask(set_clock_back, 0.01)]
    monkeypatch.setattr(scheduler, "_list_tasks", lambda _: tasks)
    with scheduler.run_scheduler(site):
        assert all(calls.acquire(timeout=120) for _ in range(3))


def test_dead_host_does_not_look_alive_after_clock_is_set_back(site, system_clock):
    register_processes(site)
    system_clock.jump_by(-HOUR)
    with site.read() as session:
        assert heartbeats.count_ready_processes(session) == {}
        assert len(heartbeats.list_unresponsive_hosts(session)) == 1


def test_future_timestamps_neither_lock_out_users_nor_hide_views(site, system_clock):
    system_clock.jump_by(YEAR)
    record_view(site, "dr.lee", "view worklist")
    for _ in range(sessions.MAX_ATTEMPTS_PER_USER_AND_ADDRESS):
        with pytest.raises(sessions.InvalidCredentialsError):
            sessions.log_in(site, "dr.lee", "wrong", "::1")
    system_clock.jump_by(-YEAR)

    record_view(site, "dr.lee", "view worklist")
    with pytest.raises(sessions.InvalidCredentialsError):
        sessions.log_in(site, "dr.lee", "wrong", "::1")
    actions = [entry.action for entry in factories.load_rows(site, AuditEntry)]
    assert actions.count("view worklist") == 2


@pytest.mark.parametrize("was_created_during_jump", [False, True])
def test_nightly_run_continues_after_jump_forward_and_back(
    site, system_clock, was_created_during_jump
):
    if not was_created_during_jump:
        load_active_bundles(site)
    system_clock.jump_by(YEAR)
    load_active_bundles(site)
    runs.start_run_if_due(site)
    system_clock.jump_by(-YEAR)

    for _ in range(3):
        system_clock.advance_by(DAY)
        assert runs.start_run_if_due(site)
        assert runs.start_run_if_due(site) is None


def test_nightly_run_starts_once_when_summer_time_ends(make_site):
    site = make_site(timezone="Europe/London")
    evening = datetime(2026, 10, 24, 20, tzinfo=UTC)
    runs.start_run(site, "by hand", evening)

    for minutes in range(0, 600, 15):
        runs.start_run_if_due(site, evening + timedelta(minutes=minutes))

    start_times = [run.started_at for run in factories.load_rows(site, RegradeRun)]
    assert start_times == [evening, datetime(2026, 10, 25, 0, tzinfo=UTC)]


@pytest.mark.parametrize(
    ("zone", "cron", "after", "expected"),
    [
        ("Europe/London", "0 1 * * *", "2026-10-25T00:00Z", "2026-10-26T01:00Z"),
        ("Europe/London", "30 1 * * *", "2026-10-25T01:10Z", "2026-10-26T01:30Z"),
        ("Europe/London", "30 1 * * *", "2026-03-28T12:00Z", "2026-03-29T01:30Z"),
        ("America/New_York", "0 1 * * *", "2026-11-01T05:00:05Z", "2026-11-02T06:00Z"),
        ("Asia/Tokyo", "0 1 * * mon", "2026-01-06T00:00Z", "2026-01-11T16:00Z"),
    ],
)
def test_cron_fires_once_per_local_time(zone, cron, after, expected):
    config = Config.model_validate({"timezone": zone, "regrade": {"cron": cron}})
    run_time = compute_next_run_time(config, datetime.fromisoformat(after))
    assert run_time == datetime.fromisoformat(expected)


def test_cron_task_runs_once_a_night_after_jump_forward_and_back(site, system_clock):
    calls = []
    run_if_due = scheduler.restrict_to_cron(calls.append)
    for jump in (YEAR, -YEAR):
        system_clock.jump_by(jump)
        run_if_due(site)
    calls.clear()

    for _ in range(48):
        system_clock.advance_by(HOUR)
        run_if_due(site)

    assert len(calls) == 2


@pytest.mark.parametrize("change_clock", [SimulatedClock.jump_by, SimulatedClock.reboot_after])
@pytest.mark.parametrize("initial_error", [timedelta(), -YEAR], ids=["set wrong", "corrected"])
def test_retention_counts_only_real_time(make_site, system_clock, change_clock, initial_error):
    system_clock.jump_by(initial_error)
    site = make_site(storage={"retention_days": 30})
    create_acknowledged_study(site)
    assert retention.delete_expired_images(site) == 0

    change_clock(system_clock, YEAR)
    assert retention.delete_expired_images(site) == 0
    system_clock.advance_by(29 * DAY)
    assert retention.delete_expired_images(site) == 0
    system_clock.advance_by(2 * DAY)
    assert retention.delete_expired_images(site) == 1


def test_retention_counts_nights_and_weekends_without_power(make_site, any_database, system_clock):
    site = make_site(storage={"retention_days": 5}, **any_database)
    create_acknowledged_study(site)
    deleted_counts = []
    for _ in range(3):
        deleted_counts.append(retention.delete_expired_images(site))
        system_clock.reboot_after(3 * DAY)
    assert deleted_counts == [0, 0, 1]


def test_jump_forward_does_not_discard_files_in_transfer(site, system_clock):
    retention.delete_abandoned_uploads(site)
    (upload := site.data_directory.incoming / "upload").write_bytes(b"partial")
    site.data_directory.write_file("spool", b"not yet committed")
    system_clock.jump_by(DAY)

    retention.delete_abandoned_uploads(site)

    assert upload.exists()
    assert retention.move_orphaned_files(site) == 0
