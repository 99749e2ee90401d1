from datetime import timedelta

import pytest

from maculink.db.models.studies import Instance, ReportFile
from maculink.db.types import get_utc_now
from maculink.demo.datasets import create_study
from maculink.job_types import JobType
from maculink.jobs import retention
from maculink.jobs.recovery import requeue_unfinished_jobs
from tests.studies.helpers import DESTINATION, deliver_next_report
from tests.support.factories import decide_study, load_rows, make_study_identity, receive_instance
from tests.support.job_runner import (
    create_worker,
    make_synthetic_scan,
    run_queued_jobs,
    spool_dataset,
)


def test_lost_jobs_are_requeued_once(any_site):
    spool_dataset(any_site, make_synthetic_scan(create_study()))
    any_site.queue.remove_jobs(any_site.queue.list_unfinished_jobs())
    for _ in range(2):
        requeue_unfinished_jobs(any_site)
    assert [queued.job.task for queued in any_site.queue.list_unfinished_jobs()] == [JobType.GRADE]


@pytest.mark.parametrize(
    ("settings", "reviewed", "elapsed_days", "removed"),
    [
        ({"storage": {"retention_days": 30}}, True, 31, True),
        ({"storage": {"retention_days": 30}}, True, 29, False),
        ({"storage": {"retention_days": 30}}, False, 31, False),
        ({"storage": {"retention_days": 30}, **DESTINATION}, True, 31, False),
        ({}, True, 9999, False),
    ],
    ids=["old", "young", "unreviewed", "undelivered", "by default"],
)
def test_retention_deletes_only_old_reviewed_delivered_images(
    make_site, settings, reviewed, elapsed_days, removed
):
    site = make_site(**settings)
    file = spool_dataset(site, make_synthetic_scan(create_study()))
    run_queued_jobs(site)
    if reviewed:
        decide_study(site, 1)
        run_queued_jobs(site)
    retention.delete_expired_images(site, get_utc_now() + timedelta(days=elapsed_days))
    assert file.exists() is not removed
    assert (load_rows(site, Instance)[0].file is None) is removed
    assert all(
        site.data_directory.get_path(kept.file).exists() for kept in load_rows(site, ReportFile)
    )


def test_retention_deletes_delivered_images_and_keeps_sr(make_site):
    site = make_site(storage={"retention_days": 30}, **DESTINATION)
    spool_dataset(site, make_synthetic_scan(create_study()))
    create_worker(site).run_job(JobType.GRADE, "1")
    decide_study(site, 1)
    run_queued_jobs(site)
    deliver_next_report(site)
    retention.delete_expired_images(site, get_utc_now() + timedelta(days=31))
    (sr,) = (file for file in load_rows(site, ReportFile) if file.file)
    assert (sr.role, [*site.data_directory.root.glob("*/??/*.dcm")]) == (
        "sr",
        [site.data_directory.get_path(sr.file)],
    )


def test_abandoned_upload_is_deleted_and_orphaned_scan_is_moved(site, monkeypatch):
    named = spool_dataset(site, make_synthetic_scan(create_study()))
    site.data_directory.write_file("spool", b"a scan")
    (site.data_directory.incoming / "half").write_bytes(b"half")
    assert retention.move_orphaned_files(site) == 0, "it may be about to be committed"
    monkeypatch.setattr(retention, "_ABANDONED_AFTER_SECONDS", -1)
    retention.delete_abandoned_uploads(site)
    retention.move_orphaned_files(site)
    assert [file.read_bytes() for file in site.data_directory.root.glob("unclaimed/*")] == [
        b"a scan"
    ]
    assert list(site.data_directory.incoming.iterdir()) == []
    assert named.exists()


def test_long_backlog_neither_hides_nor_duplicates_jobs(any_site, monkeypatch):
    monkeypatch.setattr("maculink.studies.backlog._SCAN_LIMIT", 3)
    monkeypatch.setattr("maculink.job_queue._PAGE_SIZE", 2)
    for retrieved in (True,) * 5 + (False,) * 2:
        receive_instance(any_site, make_study_identity(), retrieved=retrieved)
    any_site.queue.remove_jobs(
        [t for t in any_site.queue.list_unfinished_jobs() if t.job.subject == "7"]
    )
    for _ in range(2):
        requeue_unfinished_jobs(any_site)
    assert sorted(queued.job.subject for queued in any_site.queue.list_unfinished_jobs()) == list(
        "1234567"
    )
