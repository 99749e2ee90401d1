import pytest
from pydicom.uid import ImplicitVRLittleEndian

from maculink.db.models.studies import Delivery, Grade, Instance, Report, Study
from maculink.demo.datasets import create_study
from maculink.domain.results import Eye
from maculink.job_types import JobType
from maculink.studies.withdrawal import withdraw_study
from maculink.worklist import listing, lookup
from tests.studies.helpers import DESTINATION, list_predecessor_uids, load_structured_reports
from tests.support.factories import list_alert_causes, load_rows, load_study
from tests.support.job_runner import (
    create_worker,
    make_synthetic_scan,
    run_queued_jobs,
    spool_dataset,
)


@pytest.mark.parametrize("is_transcoded", [False, True])
def test_uncorrected_resend_does_not_undo_withdrawal(site, is_transcoded):
    scan = make_synthetic_scan(create_study(), "fluid")
    spool_dataset(site, scan)
    run_queued_jobs(site)
    withdraw_study(site, 1, "clerk", "wrong patient")
    if is_transcoded:
        scan.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    spool_dataset(site, scan)
    run_queued_jobs(site)
    assert len(load_rows(site, Instance)) == 1 + is_transcoded
    assert {(bool(s.withdrawn_at), s.is_open, s.state) for s in load_rows(site, Study)} == {
        (True, False, "done")
    }
    assert [report.retraction for report in load_rows(site, Report)] == [False, True]
    assert list_alert_causes(site) == ["urgent", "withdrawn"]


def test_withdrawn_study_is_retracted_and_accepts_corrected_scan(make_site, any_database):
    site, identity = make_site(**any_database, **DESTINATION), create_study()
    scan = make_synthetic_scan(identity, "fluid")
    spool_dataset(site, scan)
    run_queued_jobs(site)
    withdraw_study(site, lookup.find_study_id(site, identity.study_instance_uid), "me", "wrong eye")
    assert list(listing.list_studies(site)) == []
    run_queued_jobs(site)
    report, retraction = load_structured_reports(site)
    assert list_predecessor_uids(retraction)[0] == report.SOPInstanceUID
    assert [delivery.state for delivery in load_rows(site, Delivery)] == ["cancelled", "pending"]
    to_remove = lookup.list_study_uids(site, 1)
    assert {("image", scan.SOPInstanceUID), ("result", report.SOPInstanceUID)} <= set(to_remove)

    spool_dataset(site, make_synthetic_scan(identity, "fluid", Eye.LEFT))
    run_queued_jobs(site)
    (corrected,) = listing.list_studies(site)
    assert corrected["id"] == 2
    assert corrected["reason"].startswith("Left eye: fluid on OCT")
    assert list_predecessor_uids(load_structured_reports(site)[-1])[0] == retraction.SOPInstanceUID
    assert [report.version for report in load_rows(site, Report)] == [1, 2, 3]


def test_study_withdrawn_before_grading_is_not_reported(site):
    spool_dataset(site, make_synthetic_scan(create_study()))
    withdraw_study(site, 1, "me", "wrong patient")
    run_queued_jobs(site)
    assert (load_rows(site, Grade), load_rows(site, Report), load_study(site, 1).state) == (
        [],
        [],
        "done",
    )


def test_corrected_scan_is_reported_after_retraction(site):
    identity, worker = create_study(), create_worker(site)
    spool_dataset(site, make_synthetic_scan(identity))
    run_queued_jobs(site, worker)
    withdraw_study(site, 1, "me", "wrong eye")
    spool_dataset(site, make_synthetic_scan(identity, eye=Eye.LEFT))
    for task in (JobType.GRADE, JobType.REPORT):
        worker.run_job(task, "2")
    run_queued_jobs(site, worker)
    assert [(r.version, r.retraction) for r in load_rows(site, Report)] == [(1, 0), (2, 1), (3, 0)]
