import errno
import threading
from datetime import timedelta

from maculink.data_directory import DataDirectory
from maculink.db.models.studies import Grade, Report, Study
from maculink.db.types import get_utc_now
from maculink.demo.datasets import create_study, split_into_instances
from maculink.grading.stored_instances import grade_stored_instance
from maculink.job_types import Job, JobType
from maculink.jobs import report as report_job
from maculink.jobs.worker import GradingWorker
from maculink.monitoring import health
from maculink.studies import failures
from maculink_models.oct.grader import OctGrader
from tests.studies.helpers import run_report_jobs
from tests.support.factories import (
    load_rows,
    load_study,
)
from tests.support.job_runner import (
    create_worker,
    make_synthetic_scan,
    run_queued_jobs,
    spool_dataset,
)


def test_grade_and_report_jobs_are_idempotent(any_site):
    spool_dataset(any_site, make_synthetic_scan(create_study(), "fluid"))
    worker = create_worker(any_site)
    for task in (JobType.GRADE, JobType.GRADE, JobType.REPORT, JobType.REPORT):
        worker.run_job(task, "1")
    (grade,), (report,) = load_rows(any_site, Grade), load_rows(any_site, Report)
    assert (grade.bundle, report.summary.urgency) == ("oct-default", "urgent")
    assert load_study(any_site, 1).state == "done"


def test_model_failure_ends_worker_without_failing_study(site, monkeypatch):
    def raise_cuda_error(*_):
        raise RuntimeError("CUDA error: unspecified launch failure")

    ended = threading.Event()
    worker = GradingWorker(site, threads=1, request_restart=ended.set)
    worker.get_graders()
    spool_dataset(site, make_synthetic_scan(create_study(), "fluid"))
    with monkeypatch.context() as patch:
        patch.setattr(OctGrader, "grade", raise_cuda_error)
        for _ in range(4):
            worker.run_job(JobType.GRADE, "1")
    assert (ended.is_set(), load_rows(site, Grade)) == (True, [])
    run_queued_jobs(site)
    assert load_study(site, 1).urgency == "urgent"


def test_unavailable_spool_defers_grading_but_lost_file_fails(site):
    spool_dataset(site, make_synthetic_scan(create_study(), "fluid"))
    spool_dataset(site, make_synthetic_scan(create_study())).unlink()
    moved = site.data_directory.get_path("spool").rename(site.data_directory.get_path("away"))
    create_worker(site).run_job(JobType.GRADE, "1")
    moved.rename(site.data_directory.get_path("spool"))
    run_queued_jobs(site)
    assert [(s.urgency, s.state) for s in load_rows(site, Study)] == [
        ("urgent", "done"),
        ("review", "failed"),
    ]


def test_third_job_failure_fails_instance_and_study_is_reported(site):
    spool_dataset(site, make_synthetic_scan(create_study()))
    for failure_count in range(3):
        assert len(load_rows(site, Grade)) == 0, failure_count
        failures.record_job_failure(site, Job(JobType.GRADE, "1"), "its worker crashed")
    run_queued_jobs(site)
    failed = load_study(site, 1)
    assert (failed.urgency, failed.state, len(load_rows(site, Report))) == ("review", "failed", 1)
    assert "set aside after 3 tries: its worker crashed" in failed.reason


def test_report_failure_is_visible_until_retried(site, monkeypatch):
    def raise_value_error(*_, **__):
        raise ValueError("Secret^Name")

    spool_dataset(site, make_synthetic_scan(create_study()))
    with monkeypatch.context() as patch:
        patch.setattr(report_job, "build_report", raise_value_error)
        run_queued_jobs(site)
    failed = load_study(site, 1)
    assert (failed.state, failed.urgency) == ("failed", "review")
    assert failed.reason == "No report could be made in 3 tries: ValueError."
    assert failures.retry_failed_reports(site, None) == 1
    run_queued_jobs(site)
    assert (load_study(site, 1).state, load_study(site, 1).urgency) == ("done", "none")


def test_full_disk_during_report_leaves_no_files_and_raises_banner(site, monkeypatch):
    spool_dataset(site, make_synthetic_scan(create_study()))
    write_file, worker = DataDirectory.write_file, create_worker(site)

    def write_one_file(directory, subdirectory, content):
        if any(directory.root.glob("reports/*/*")):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_file(directory, subdirectory, content)

    monkeypatch.setattr(DataDirectory, "write_file", write_one_file)
    for task in (JobType.GRADE, JobType.REPORT):
        worker.run_job(task, "1")
    assert list(site.data_directory.root.glob("reports/*/*")) == []
    monkeypatch.setattr(health, "get_utc_now", lambda: get_utc_now() + timedelta(minutes=6))
    with site.read() as session:
        assert "Reporting is behind: 1 report" in health.list_health_issues(site, session)[-1].text


def spool_single_bscans(site):
    scan = make_synthetic_scan(create_study())
    for _ in range(2):
        for instance in split_into_instances(scan):
            spool_dataset(site, instance)


def list_grade_jobs(site):
    return [q.job.subject for q in site.queue.list_unfinished_jobs() if q.job.task is JobType.GRADE]


def test_single_bscans_share_jobs_without_sweep(any_site, monkeypatch):
    monkeypatch.setattr("maculink.jobs.grade._BATCH_STEP_SIZE", 2)
    monkeypatch.setattr("maculink.jobs.grade._MAX_BATCH_SECONDS", 0)
    spool_single_bscans(any_site)
    assert list_grade_jobs(any_site) == ["1"]
    create_worker(any_site).run_job(JobType.GRADE, "1")
    assert (len(load_rows(any_site, Grade)), list_grade_jobs(any_site)) == (3, ["1", "4"])


def test_bscan_that_breaks_batch_is_the_only_one_to_fail(site, monkeypatch):
    def grade_or_raise(site, graders, instance):
        if instance.id == 3:
            raise ValueError
        return grade_stored_instance(site, graders, instance)

    monkeypatch.setattr("maculink.jobs.grade.grade_stored_instance", grade_or_raise)
    monkeypatch.setattr(
        "maculink.jobs.report.run_report_job", lambda site, _: run_report_jobs(site)
    )
    spool_single_bscans(site)
    run_queued_jobs(site)
    failed_ids = [grade.instance_id for grade in load_rows(site, Grade) if grade.status == "failed"]
    assert (len(load_rows(site, Grade)), failed_ids) == (4, [3])
