from concurrent.futures import ThreadPoolExecutor

import pytest

from maculink.db import engine
from maculink.db.engine import DatabaseUnavailableError
from maculink.db.models.studies import Instance, Study
from maculink.db.study_state import lock_study
from maculink.demo.datasets import create_study
from maculink.domain.identity import PatientIdentity
from maculink.job_types import JobPriority, JobType
from tests.studies.helpers import list_report_summaries, list_spool_files, load_structured_reports
from tests.support.factories import (
    list_alert_causes,
    load_rows,
    load_study,
    make_study_identity,
    receive_instance,
)
from tests.support.job_runner import make_synthetic_scan, run_queued_jobs, spool_dataset


def test_row_and_job_are_committed_together(any_site):
    instance = receive_instance(any_site, make_study_identity())
    (queued,) = any_site.queue.list_unfinished_jobs()
    assert (queued.job.task, queued.job.subject) == (JobType.GRADE, str(instance.id))
    waiting = load_study(any_site, instance.study_id)
    assert (waiting.state, waiting.urgency) == ("grading", "review")


def test_failed_enqueue_rolls_back_row(site, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("no space")

    monkeypatch.setattr(site, "enqueue", raise_disk_full)
    with pytest.raises(OSError, match="no space"):
        receive_instance(site, make_study_identity())
    assert load_rows(site, Study) == load_rows(site, Instance) == []


def test_deleted_database_file_raises(site):
    receive_instance(site, make_study_identity())
    site.data_directory.database.unlink()
    with pytest.raises(DatabaseUnavailableError):
        receive_instance(site, make_study_identity())


def test_identical_resend_adds_nothing(site):
    identity = make_study_identity()
    for _ in range(2):
        receive_instance(site, identity, "1.2.3", digest="same")
    assert (
        len(load_rows(site, Instance))
        == len(list_spool_files(site))
        == len(site.queue.list_unfinished_jobs())
        == 1
    )


def test_new_content_under_known_uid_is_kept(site):
    identity = make_study_identity()
    receive_instance(site, identity, "1.2.3", digest="first")
    receive_instance(site, identity, "1.2.3", digest="second")
    assert len(load_rows(site, Instance)) == len(list_spool_files(site)) == 2


def test_unusual_identity_text_is_preserved(any_site):
    identity = make_study_identity(
        PatientIdentity("a\0b", "'; --", "山田^太郎=\\%_", "1945-01-01"), date="00000000"
    )
    assert load_study(any_site, receive_instance(any_site, identity).study_id).identity == identity


def test_concurrent_instances_create_one_study(any_site):
    identity = make_study_identity()
    with ThreadPoolExecutor(8) as devices:
        list(devices.map(lambda _: receive_instance(any_site, identity), range(16)))
    assert (len(load_rows(any_site, Study)), len(load_rows(any_site, Instance))) == (1, 16)


def test_idle_transaction_loses_study_lock(make_site, postgres_url, monkeypatch):
    site, identity = make_site(database_url=postgres_url), make_study_identity()
    study_id = receive_instance(site, identity).study_id
    monkeypatch.setattr(
        engine, "_IDLE_TRANSACTION_TIMEOUT", "idle_in_transaction_session_timeout = 300"
    )

    def idle_while_another_host_writes():
        with site.write() as session:
            lock_study(session, study_id)
            monkeypatch.undo()
            receive_instance(site, identity)

    with pytest.raises(DatabaseUnavailableError):
        idle_while_another_host_writes()
    assert len(load_rows(site, Instance)) == 2


def test_retrieved_instance_has_nightly_priority(site):
    receive_instance(site, make_study_identity(), retrieved=True)
    assert [queued.job.priority for queued in site.queue.list_unfinished_jobs()] == [
        JobPriority.NIGHTLY
    ]


def test_database_outage_leaves_no_spool_files(site):
    site.close()
    site.data_directory.database.unlink()
    with pytest.raises(DatabaseUnavailableError):
        receive_instance(site, make_study_identity())
    assert list_spool_files(site) == []


def test_resend_with_corrected_identity_reaches_report(site):
    scan = make_synthetic_scan(create_study())
    for name, accession_number in (("Mistyped^Anna", "A1"), ("Correct^Anne", "A2")):
        scan.PatientName, scan.AccessionNumber = name, accession_number
        spool_dataset(site, scan)
        run_queued_jobs(site)
    report, (study,) = load_structured_reports(site)[-1], load_rows(site, Study)
    assert (report.PatientName, report.AccessionNumber) == ("Correct^Anne", "A2")
    assert "correct" in study.search_text


@pytest.mark.parametrize("is_graded_first", [False, True])
def test_resend_repairs_damaged_file_and_study(site, is_graded_first):
    scan = make_synthetic_scan(create_study(), "fluid")
    path = spool_dataset(site, scan)
    content = path.read_bytes()
    if is_graded_first:
        run_queued_jobs(site)
    path.write_bytes(content[:-1000] + b"\x01" * 1000)
    run_queued_jobs(site)
    assert load_study(site, 1).state == ("done" if is_graded_first else "failed")
    spool_dataset(site, scan)
    run_queued_jobs(site)
    assert [file.read_bytes() for file in list_spool_files(site)] == [content]
    assert (load_study(site, 1).state, load_study(site, 1).urgency) == ("done", "urgent")
    assert (len(list_report_summaries(site, 1)), list_alert_causes(site)) == (
        2 - is_graded_first,
        ["urgent"],
    )
