import subprocess
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from maculink.db.models.operations import BundleActivation
from maculink.domain.reference_reads import LabelSource
from maculink.domain.results import GradeStatus, Urgency
from maculink.monitoring.metrics import render_metrics
from maculink.quality import drift
from maculink.quality.agreement import ALL_DEVICES
from maculink.quality.pdf import build_quality_pdf
from maculink.quality.report import build_quality_report
from maculink.studies.blind_reads import record_blind_read
from maculink.studies.withdrawal import withdraw_study
from maculink_models.types import BScanGrade, Finding, Kind
from tests.quality import helpers
from tests.support import factories
from tests.support.external_tools import find_program


def get_counts(report, task, device=ALL_DEVICES):
    (row,) = (a for a in report.agreements if (a.task, a.device) == (task, device))
    return [rate and (rate.count, rate.total) for rate in (row.sensitivity, row.specificity)]


def test_scores_findings_by_device_with_misses(any_site):
    missed_id = helpers.create_mixed_decisions(any_site)
    report = build_quality_report(any_site)
    assert get_counts(report, "fluid") == get_counts(report, "urgent") == [(2, 3), (2, 3)]
    assert get_counts(report, "fluid", "Maker Model (OCT)") == [(2, 2), (2, 3)]
    assert get_counts(report, "fluid", "Maker Other (OCT)") == [(0, 1), None]
    assert [(m.study_id, m.labelled_eye.missed_findings) for m in report.misses] == [
        (missed_id, ["fluid"])
    ]
    overrides = {urgency: (r.count, r.total) for urgency, r in report.override_rates.items()}
    assert overrides == {Urgency.URGENT: (1, 3), Urgency.NONE: (1, 3)}
    assert [len(hours) for hours in report.decision_hours.values()] == [3, 3]


def test_leaves_out_withdrawn_undecided_and_other_periods(site):
    withdraw_study(site, helpers.create_decided_study(site, helpers.MISSED_FLUID), "admin", "Wrong")
    factories.create_graded_study(site, helpers.make_new_identity(), factories.make_line_scan())
    old = helpers.make_new_identity("20190101")
    old_id = factories.create_graded_study(site, old, factories.make_line_scan())
    factories.decide_study(site, old_id, eyes=[helpers.MISSED_FLUID])
    report = build_quality_report(site)
    assert (report.study_count, report.eye_count) == (1, 0)
    since = datetime(2019, 1, 1, tzinfo=UTC).date()
    assert [miss.study_id for miss in build_quality_report(site, since).misses] == [old_id]


def test_decision_does_not_label_later_images(site):
    identity = helpers.make_new_identity()
    study_id = factories.create_graded_study(site, identity, factories.make_line_scan())
    factories.decide_study(site, study_id, eyes=[helpers.ACKNOWLEDGEMENT])
    factories.create_graded_study(site, identity, factories.make_line_scan(fluid=True))
    assert build_quality_report(site).eye_count == 0


def test_blind_read_takes_precedence_over_decision(make_site):
    site = make_site(mode="silent")
    identity = helpers.make_new_identity()
    study_id = factories.create_graded_study(site, identity, factories.make_line_scan())
    record_blind_read(site, study_id, "dr.lee", [helpers.MISSED_FLUID])
    factories.decide_study(site, study_id, eyes=[helpers.ACKNOWLEDGEMENT])
    (miss,) = build_quality_report(site, blind_only=True).misses
    assert miss.labelled_eye.reference.source is LabelSource.BLIND_READ


def test_counts_ungradable_instances(site):
    ungradable = factories.make_instance_result(Kind.OCT, status=GradeStatus.UNGRADABLE)
    skipped = factories.make_instance_result(status=GradeStatus.SKIPPED)
    results = (factories.make_line_scan(), ungradable, skipped)
    factories.create_graded_study(site, helpers.make_new_identity(), *results)
    ((device, rate),) = build_quality_report(site).ungradable_rates.items()
    assert (device, rate.count, rate.total) == ("Maker Model (OCT)", 1, 2)


def create_scored_study(site, probability, date=""):
    finding = Finding(probability >= 0.5, probability, 0.5)
    scan = replace(factories.make_line_scan(), bscans=(BScanGrade(None, finding, finding),))
    return factories.create_graded_study(site, helpers.make_new_identity(date), scan)


def test_lower_threshold_trial_finds_missed_fluid(site):
    factories.decide_study(site, create_scored_study(site, 0.3), eyes=[helpers.MISSED_FLUID])
    factories.decide_study(site, create_scored_study(site, 0.15), eyes=[helpers.ACKNOWLEDGEMENT])
    trials = [t for t in build_quality_report(site).threshold_trials if t.finding == "fluid"]
    assert [t.threshold for t in trials] == pytest.approx([0.1, 0.25, 0.5, 0.75, 0.9])
    counts = [(t.sensitivity.count, t.specificity.count) for t in trials]
    assert counts == [(1, 0), (1, 1), (0, 1), (0, 1), (0, 1)]


@pytest.mark.parametrize(
    ("shift", "active_version", "drifted_count"), [(0, "0", 0), (0.3, "0", 2), (0.3, "1", 0)]
)
def test_drift_is_detected_for_active_model(
    make_site, monkeypatch, shift, active_version, drifted_count
):
    monkeypatch.setattr(drift, "MIN_SAMPLE_SIZE", 10)
    baseline = datetime.now(UTC).date() - timedelta(100)
    site = make_site(quality={"baseline_since": baseline})
    with site.write() as session:
        session.add(BundleActivation(kind="oct", bundle="b", version=active_version, actor="me"))
    for index in range(1, 11):
        create_scored_study(site, index / 100, f"{baseline:%Y%m%d}")
        create_scored_study(site, index / 100 + shift)
    report = build_quality_report(site)
    assert bool(report.drift.warning) is bool(drifted_count)
    assert f"maculink_drifted_scores {drifted_count}.0" in render_metrics(site).decode()
    assert build_quality_pdf(report).startswith(b"%PDF")


def test_pdf_keeps_device_name_as_text(site):
    helpers.create_mixed_decisions(site, second_model="<b>&x")
    pdf = build_quality_pdf(build_quality_report(site))
    text = subprocess.check_output([find_program("pdftotext"), "-", "-"], input=pdf).decode()
    for expected in ("Maker <b>&x (OCT)", "66.7% (21 to 94), 2 of 3", "Misses (1)", "Signature"):
        assert expected in text


def test_default_period_is_shortened_on_busy_site(any_site, monkeypatch):
    monkeypatch.setattr("maculink.quality.report.MAX_DEFAULT_STUDY_COUNT", 2)
    dates = [datetime.now(UTC).date() - timedelta(days) for days in (30, 20, 10)]
    for date in dates:
        study_id = create_scored_study(any_site, 0.1, f"{date:%Y%m%d}")
        factories.decide_study(any_site, study_id, eyes=[helpers.ACKNOWLEDGEMENT])
    report = build_quality_report(any_site)
    assert (report.since, report.eye_count) == (dates[1], 2)
    assert build_quality_report(any_site, dates[0]).eye_count == 3
