from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from maculink.db.models.studies import Study
from maculink.demo.scan_patterns import build_raster_lines
from maculink.domain.identity import PatientIdentity
from maculink.domain.results import Eye, GradeStatus, Urgency
from maculink.domain.summary import StudySummary
from maculink.domain.worklist import WorklistRank
from maculink.studies import visit
from maculink.studies.progress import record_first_grade
from maculink.studies.results import load_study_result
from maculink.studies.withdrawal import withdraw_study
from maculink_models.types import Kind
from tests.studies.helpers import list_report_summaries, make_slice, run_report_jobs
from tests.support.factories import (
    DEFAULT_PATIENT,
    create_graded_study,
    decide_study,
    format_days_ago,
    list_alert_causes,
    load_rows,
    load_study,
    make_instance_result,
    make_line_scan,
    make_photograph,
    make_study_identity,
    receive_instance,
)


def create_visit(site, *results):
    """Store and report each result as a study of its own, on one day. Returns their ids."""
    study_ids = []
    for result in results:
        study_ids.append(create_graded_study(site, make_study_identity(), result))
        run_report_jobs(site)
    return study_ids


@pytest.mark.parametrize("step", [1, -1], ids=["photograph first", "OCT first"])
def test_visit_result_ignores_arrival_order(any_site, step):
    results = make_photograph(wet=True), make_line_scan()
    photograph_id, oct_id = create_visit(any_site, *results[::step])[::step]
    reason = "Right eye: signs of wet AMD on the photograph: compare with the OCT"
    for study_id, suffix in ((photograph_id, "."), (oct_id, " (another study of this visit).")):
        study = load_study(any_site, study_id)
        assert (study.urgency, study.reason, study.is_open) == ("review", reason + suffix, True)
        assert list_report_summaries(any_site, study_id)[-1].reason == study.reason
    assert list_alert_causes(any_site) == (["urgent", "corrected"] if step == 1 else [])


def test_unchanged_report_of_same_visit_is_not_replaced(site):
    first_id, _, _ = create_visit(
        site, make_line_scan(), make_photograph(), make_line_scan(Eye.LEFT, fluid=True)
    )
    assert [summary.urgency for summary in list_report_summaries(site, first_id)] == ["none"]


@pytest.mark.parametrize("difference", ["patient", "day"])
def test_other_patient_or_day_is_another_visit(site, difference):
    patient, age_days = (
        (PatientIdentity("P2"), 0) if difference == "patient" else (DEFAULT_PATIENT, 2)
    )
    create_graded_study(
        site, make_study_identity(patient, format_days_ago(age_days)), make_line_scan()
    )
    (study_id,) = create_visit(site, make_photograph(wet=True))
    assert load_study(site, study_id).urgency == "urgent"


def test_withdrawing_oct_makes_photograph_urgent_again(site):
    oct_id, photograph_id = create_visit(site, make_line_scan(), make_photograph(wet=True))
    withdraw_study(site, oct_id, "clerk", "wrong patient")
    assert (load_study(site, photograph_id).urgency, list_alert_causes(site)) == (
        "urgent",
        ["urgent"],
    )


def test_skipped_oct_in_another_study_keeps_photograph_from_clearing_eye(site):
    skipped = make_instance_result(Kind.OCT, status=GradeStatus.SKIPPED, reason="no spacing")
    photograph_id, _ = create_visit(site, make_photograph(), skipped)
    assert load_study(site, photograph_id).worklist_rank == WorklistRank.TECHNICAL


def test_decision_on_oct_closes_photograph_study_but_not_the_reverse(site):
    oct_id, first_id, second_id = create_visit(
        site, make_line_scan(fluid=True), make_photograph(), make_photograph()
    )
    assert list_alert_causes(site) == ["urgent"]
    decide_study(site, first_id)
    assert load_study(site, oct_id).is_open
    decide_study(site, oct_id, Urgency.NONE, "an artefact")
    run_report_jobs(site)
    assert (load_study(site, second_id).is_open, load_study(site, second_id).urgency) == (
        False,
        "none",
    )
    report = list_report_summaries(site, second_id)[-1]
    assert (report.urgency, report.is_verified) == ("none", False)


def test_concurrent_studies_of_one_visit_agree(make_site, postgres_url):
    site = make_site(database_url=postgres_url)
    results = [make_photograph(wet=True), make_line_scan()] * 3
    instances = [receive_instance(site, make_study_identity()) for _ in results]

    def record_grade(instance, result):
        with site.write() as session:
            record_first_grade(
                site, session, instance.id, replace(result, key=str(instance.id)), {}
            )

    with ThreadPoolExecutor(6) as workers:
        list(workers.map(record_grade, instances, results))
    assert [study.urgency for study in load_rows(site, Study)] == ["review"] * 6


def test_stored_result_is_loaded_without_triage(site, monkeypatch):
    slices = [
        make_slice("1.2.3", line, 10 < index < 14)
        for index, line in enumerate(build_raster_lines(25))
    ]
    study_id = create_graded_study(site, make_study_identity(), *slices, make_photograph(step=5))
    monkeypatch.setattr("maculink.studies.results.assemble_acquisitions", None)
    with site.read() as session:
        study = session.get_one(Study, study_id)
        result = load_study_result(session, study)
        assert StudySummary.from_result(result) == study.summary
        assert visit.preview_study_summary(session, study, site.config.zone, {}) == study.summary
    volume, photograph = result.acquisitions
    assert (len(volume.bscans), photograph.photograph.no_step) == (25, "fluid is suspected on OCT")
