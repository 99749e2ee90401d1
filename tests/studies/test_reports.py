from maculink.db.models.studies import Delivery, Report, ReportFile
from maculink.demo.datasets import create_study
from maculink.domain.results import Eye
from maculink.studies import reports
from tests.studies.helpers import (
    DESTINATION,
    deliver_next_report,
    list_predecessor_uids,
    load_structured_reports,
)
from tests.support.factories import load_rows, load_study
from tests.support.job_runner import make_synthetic_scan, run_queued_jobs, spool_dataset


def test_report_waits_for_quiet_period(make_site):
    site = make_site(quiet_seconds=3600)
    spool_dataset(site, make_synthetic_scan(create_study()))
    run_queued_jobs(site)
    assert (load_rows(site, Report), load_study(site, 1).state) == ([], "grading")


def test_late_instance_replaces_and_cancels_previous_report(make_site, any_database):
    site, identity = make_site(**any_database, **DESTINATION), create_study()
    for eye in Eye:
        spool_dataset(site, make_synthetic_scan(identity, eye=eye))
        run_queued_jobs(site)
    first, second = load_structured_reports(site)
    assert list_predecessor_uids(second)[0] == first.SOPInstanceUID
    assert [delivery.state for delivery in load_rows(site, Delivery)] == ["cancelled", "pending"]
    assert load_study(site, 1).state == "delivering"


def test_report_names_every_predecessor_that_pacs_may_hold(make_site):
    site, identity = make_site(**DESTINATION), create_study()
    for delivered in (True, True, False, False):
        spool_dataset(site, make_synthetic_scan(identity))
        run_queued_jobs(site)
        if delivered:
            deliver_next_report(site)
    _, second, third, fourth = load_structured_reports(site)
    assert list_predecessor_uids(third) == [second.SOPInstanceUID]
    assert list_predecessor_uids(fourth) == [third.SOPInstanceUID, second.SOPInstanceUID]


def test_report_outdated_during_build_is_discarded(site, monkeypatch):
    identity, publish_report = create_study(), reports.publish_report
    spool_dataset(site, make_synthetic_scan(identity))

    def publish_after_arrival(*arguments):
        monkeypatch.undo()
        spool_dataset(site, make_synthetic_scan(identity, "fluid", Eye.LEFT))
        publish_report(*arguments)

    monkeypatch.setattr(reports, "publish_report", publish_after_arrival)
    run_queued_jobs(site)
    assert [report.summary.urgency for report in load_rows(site, Report)] == ["urgent"]
    assert len(list(site.data_directory.root.glob("reports/*/*"))) == len(
        load_rows(site, ReportFile)
    )


def test_later_report_reuses_unchanged_images(site):
    identity = create_study()
    for eye in Eye:
        spool_dataset(site, make_synthetic_scan(identity, "fluid", eye))
        run_queued_jobs(site)
    heatmaps = [file for file in load_rows(site, ReportFile) if file.role == "heatmap"]
    first, reused, new = ((file.sop_instance_uid, file.file) for file in heatmaps)
    assert first == reused != new
    stored_files = {file.file for file in load_rows(site, ReportFile)}
    assert len(list(site.data_directory.root.glob("reports/*/*"))) == len(stored_files)
