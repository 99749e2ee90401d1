from datetime import UTC, datetime, timedelta

import pytest
from pydicom import uid
from sqlalchemy import update
from sqlalchemy.exc import IntegrityError

from maculink.db.models.operations import RegradeItem, RegradeRun
from maculink.db.models.studies import Alert, Delivery, Grade, Report, Study
from maculink.db.types import get_utc_now
from maculink.demo.datasets import build_photograph, create_study
from maculink.domain.identity import PatientIdentity
from maculink.domain.results import Eye, GradeStatus
from maculink.grading import model_registry
from maculink.grading.graders import Graders
from maculink.grading.warm_up import load_sample_photograph
from maculink.job_types import Job, JobType
from maculink.jobs import retention
from maculink.jobs.worker import GradingWorker
from maculink.outbox.enqueue import DeliveryPriority
from maculink.regrade import queries, runs, staleness
from maculink.regrade.dry_run import iter_dry_run_results
from maculink.regrade.outcomes import describe_change
from maculink.studies import decisions, failures
from maculink_models.runtime.bundle import open_default_bundle
from maculink_models.types import Kind
from tests.support.factories import (
    create_graded_study,
    generate_uid,
    load_rows,
    load_study,
    make_instance_result,
    make_study_identity,
)
from tests.support.job_runner import (
    copy_bundle_with_threshold,
    make_synthetic_scan,
    run_queued_jobs,
    spool_dataset,
)


@pytest.fixture(scope="module")
def sensitive_bundle(tmp_path_factory):
    return copy_bundle_with_threshold(
        open_default_bundle(Kind.OCT), tmp_path_factory.mktemp("b") / "sensitive", 0
    )


def store_graded_scan(site, condition, worker=None):
    file = spool_dataset(
        site,
        make_synthetic_scan(
            create_study(PatientIdentity(generate_uid()), f"{get_utc_now():%Y%m%d}"), condition
        ),
    )
    run_queued_jobs(site, worker)
    return file


def run_regrade(site, worker=None):
    runs.start_run(site, generate_uid(), get_utc_now())
    run_queued_jobs(site, worker)
    runs.advance_run(site)
    return [item.outcome for item in load_rows(site, RegradeItem)]


def test_new_bundle_reports_changed_study(any_site, sensitive_bundle):
    worker = GradingWorker(any_site, threads=1)
    store_graded_scan(any_site, "normal", worker)
    assert run_regrade(any_site, worker) == []
    model_registry.activate_bundle(any_site, sensitive_bundle, "admin")

    assert run_regrade(any_site, worker) == ["raised"]
    assert [report.summary.urgency for report in load_rows(any_site, Report)] == ["none", "urgent"]
    assert [alert.cause for alert in load_rows(any_site, Alert)] == ["raised"]
    versions = [grade.bundle_version for grade in load_rows(any_site, Grade)]
    assert versions == [open_default_bundle(Kind.OCT).version, sensitive_bundle.version]
    assert all(run.finished_at and not run.remaining for run in load_rows(any_site, RegradeRun))


def test_unchanged_findings_send_nothing(site, sensitive_bundle, tmp_path):
    model_registry.activate_bundle(site, sensitive_bundle, "admin")
    store_graded_scan(site, "fluid")
    model_registry.activate_bundle(
        site, copy_bundle_with_threshold(sensitive_bundle, tmp_path / "nearly", 1e-30), "admin"
    )
    assert run_regrade(site) == ["unchanged"]
    assert (
        len(load_rows(site, Grade)),
        len(load_rows(site, Report)),
        load_study(site, 1).state,
    ) == (2, 1, "done")


def test_failed_study_is_regraded(site):
    spool_dataset(site, make_synthetic_scan(create_study()))
    for _ in range(3):
        failures.record_job_failure(site, Job(JobType.GRADE, "1"), "its worker crashed")
    run_queued_jobs(site)
    assert run_regrade(site) == ["lowered"]
    assert (load_study(site, 1).urgency, load_study(site, 1).state) == ("none", "done")


def test_corrupt_file_keeps_grade(site, sensitive_bundle):
    store_graded_scan(site, "normal").write_bytes(b"corrupt")
    model_registry.activate_bundle(site, sensitive_bundle, "admin")
    assert run_regrade(site) == ["failed"]
    assert (len(load_rows(site, Grade)), load_study(site, 1).urgency) == (1, "none")


def test_dry_run_stores_nothing(site, sensitive_bundle):
    store_graded_scan(site, "normal")
    graders = Graders(model_registry.load_active_bundles(site) | {Kind.OCT: sensitive_bundle})
    (result,) = iter_dry_run_results(site, graders, [1])
    assert (result.change.before.urgency, result.change.after.urgency) == ("none", "urgent")
    assert (
        len(load_rows(site, Grade)),
        load_rows(site, Alert),
        site.queue.list_unfinished_jobs(),
    ) == (1, [], [])


def test_site_keeps_bundle_after_package_upgrade(site, sensitive_bundle, monkeypatch):
    first = model_registry.load_active_bundles(site)[Kind.OCT]
    monkeypatch.setattr(model_registry, "open_default_bundle", lambda _: sensitive_bundle)
    assert model_registry.load_active_bundles(site)[Kind.OCT].version == first.version
    assert first.path.is_relative_to(site.data_directory.root)


def get_tokyo_time(days, hour):
    """Return `hour` in Tokyo, `days` after a base date in the future."""
    day = get_utc_now() + timedelta(days=2 + days)
    return datetime(day.year, day.month, day.day, hour, tzinfo=UTC) - timedelta(hours=9)


def test_nightly_run_starts_once_stops_at_deadline_and_resumes(
    make_site, any_database, sensitive_bundle
):
    site = make_site(**any_database, timezone="Asia/Tokyo")
    store_graded_scan(site, "normal")
    runs.start_run(site, "the evening before", get_tokyo_time(0, 0))
    model_registry.activate_bundle(site, sensitive_bundle, "admin")

    assert runs.start_run_if_due(site, get_tokyo_time(0, 0)) is None
    assert runs.start_run_if_due(site, get_tokyo_time(0, 1))
    assert runs.start_run_if_due(site, get_tokyo_time(0, 1)) is None, "a second host"
    runs.advance_run(site, get_tokyo_time(0, 6))
    run_queued_jobs(site)
    nightly_run = load_rows(site, RegradeRun)[-1]
    assert (nightly_run.deadline, nightly_run.remaining, len(load_rows(site, Grade))) == (
        get_tokyo_time(0, 6),
        1,
        1,
    )

    assert runs.start_run_if_due(site, get_tokyo_time(3, 10)), "three nights were missed"
    assert load_rows(site, RegradeRun)[-1].deadline == get_tokyo_time(3, 15)
    run_queued_jobs(site)
    assert load_study(site, 1).urgency == "urgent"


def test_duplicate_slot_does_not_end_active_run(any_site):
    create_graded_study(
        any_site, make_study_identity(), make_instance_result(status=GradeStatus.FAILED)
    )
    runs.start_run(any_site, "tonight", get_utc_now())
    with pytest.raises(IntegrityError):
        runs.start_run(any_site, "tonight", get_utc_now())
    assert [run.finished_at for run in load_rows(any_site, RegradeRun)] == [None]
    assert len(load_rows(any_site, RegradeItem)) == 1


def test_nightly_schedule_does_not_interrupt_manual_run(site):
    create_graded_study(
        site, make_study_identity(), make_instance_result(status=GradeStatus.FAILED)
    )
    runs.start_run(site, "by hand", get_utc_now())
    assert runs.start_run_if_due(site, get_tokyo_time(0, 1)) is None


def test_retention_skips_queued_and_raised_studies(make_site, sensitive_bundle):
    site = make_site(storage={"retention_days": 30})
    spool_dataset(site, make_synthetic_scan(create_study(date="20200101")))
    run_queued_jobs(site)
    decisions.record_decision(site, 1, "dr", decisions.compute_findings_token(load_study(site, 1)))
    model_registry.activate_bundle(site, sensitive_bundle, "admin")
    runs.start_run(site, "tonight", get_utc_now())
    assert retention.delete_expired_images(site, get_utc_now() + timedelta(days=31)) == 0
    run_queued_jobs(site)
    assert [item.outcome for item in load_rows(site, RegradeItem)] == ["raised"]
    assert retention.delete_expired_images(site, get_utc_now() + timedelta(days=31)) == 0


def test_raised_urgent_report_gets_urgent_priority(make_site, sensitive_bundle):
    pacs = {"name": "pacs", "host": "127.0.0.1", "port": 9, "ae_title": "PACS"}
    site = make_site(destinations=[pacs])
    store_graded_scan(site, "normal")
    model_registry.activate_bundle(site, sensitive_bundle, "admin")
    run_regrade(site)
    assert [delivery.priority for delivery in load_rows(site, Delivery)] == [
        DeliveryPriority.LIVE,
        DeliveryPriority.URGENT,
    ]


def acknowledge_study(site, study_id):
    token = decisions.compute_findings_token(load_study(site, study_id))
    decisions.record_decision(site, study_id, "dr", token)


@pytest.mark.parametrize("has_channel", [False, True])
@pytest.mark.parametrize("is_closed", [False, True])
def test_item_records_only_actual_reopening_and_alert(
    make_site, sensitive_bundle, is_closed, has_channel
):
    site = make_site(alerts=[{"name": "ehr", "host": "127.0.0.1", "port": 9}] * has_channel)
    store_graded_scan(site, "normal")
    if is_closed:
        acknowledge_study(site, 1)
    model_registry.activate_bundle(site, sensitive_bundle, "admin")
    outcome = "reopened" if is_closed else "raised"
    assert run_regrade(site) == [outcome]
    [run] = load_rows(site, RegradeRun)
    assert (run.counts.outcomes, run.counts.alerted_count) == ({outcome: 1}, has_channel)


def test_lowered_study_is_listed_and_empty_run_does_not_hide_it(site, sensitive_bundle):
    model_registry.activate_bundle(site, sensitive_bundle, "admin")
    store_graded_scan(site, "normal")
    acknowledge_study(site, 1)
    model_registry.activate_bundle(site, open_default_bundle(Kind.OCT), "admin")
    assert run_regrade(site) == run_regrade(site) == ["lowered"]
    with site.read() as session:
        run = queries.get_latest_run(session)
        [(item, _)] = queries.list_flagged_items(session, run, 10)
    assert run.id == 1
    [description] = describe_change(item.change)
    assert description.startswith("Right eye: urgency urgent -> none;")
    assert "Fluid found -> not found" in description


def test_study_changed_through_its_visit_is_listed(site, sensitive_bundle):
    patient, today = PatientIdentity("P1"), f"{get_utc_now():%Y%m%d}"
    spool_dataset(site, make_synthetic_scan(create_study(patient, today)))
    spool_dataset(site, build_photograph(load_sample_photograph(), create_study(patient, today)))
    run_queued_jobs(site)
    model_registry.activate_bundle(site, sensitive_bundle, "admin")
    assert run_regrade(site) == ["raised", "raised"]


@pytest.mark.parametrize("version", [None, "0123456789ab"], ids=["first release", "other"])
def test_other_code_version_is_regraded_once(any_site, version):
    store_graded_scan(any_site, "normal")
    for statement, grade_count in (
        (update(Study).values(triage_version=version), 1),
        (update(Grade).values(code_version=version), 2),
    ):
        with any_site.write() as session:
            session.execute(statement)
        assert run_regrade(any_site)[-1] == "unchanged"
        assert len(load_rows(any_site, Grade)) == grade_count
        with any_site.read() as session:
            configuration = runs.load_active_configuration(any_site, session)
            assert staleness.count_stale_studies(session, configuration) == 0
    assert (len(load_rows(any_site, RegradeItem)), len(load_rows(any_site, Report))) == (2, 1)


def test_enabling_secondary_capture_grades_skipped_instance(make_site):
    sender = {"ae_title": "DEVICE", "host": "127.0.0.1"}
    site = make_site(senders=[sender])
    capture = build_photograph(load_sample_photograph(), create_study(), Eye.LEFT)
    capture.SOPClassUID = uid.SecondaryCaptureImageStorage
    spool_dataset(site, capture)
    run_queued_jobs(site)
    assert (run_regrade(site), load_study(site, 1).urgency) == ([], "review")
    site.config = site.config.model_copy(
        update={"senders": [site.config.senders[0].model_copy(update={"secondary_capture": True})]}
    )
    assert run_regrade(site) == run_regrade(site) == ["lowered"]
    assert [grade.status for grade in load_rows(site, Grade)] == ["skipped", "graded"]
