from dataclasses import replace
from datetime import date, timedelta

import pytest
from sqlalchemy import event

from maculink.db.models.studies import Alert, AuditEntry, Study
from maculink.db.types import get_utc_now
from maculink.domain.decisions import EyeDecisionRequest, InvalidDecisionError
from maculink.domain.identity import PatientIdentity
from maculink.domain.results import Eye, Urgency
from maculink.studies import history, merges, treatment
from maculink.studies.withdrawal import withdraw_study
from maculink.worklist.listing import list_studies
from tests.studies.helpers import list_report_summaries, run_report_jobs
from tests.support.factories import (
    DEFAULT_PATIENT,
    create_graded_study,
    decide_study,
    format_days_ago,
    list_alert_causes,
    load_rows,
    load_study,
    make_line_scan,
    make_measured_line_scan,
    make_photograph,
    make_study_identity,
)


def test_new_fluid_ranks_above_known_fluid_in_either_arrival_order(any_site):
    known = create_graded_study(
        any_site, make_study_identity(date=format_days_ago(0)), make_line_scan(fluid=True)
    )
    before = create_graded_study(
        any_site, make_study_identity(date=format_days_ago(30)), make_line_scan(fluid=True)
    )
    decide_study(any_site, before)
    routine = create_graded_study(
        any_site, make_study_identity(PatientIdentity("P3")), make_line_scan(amd=True)
    )
    new = create_graded_study(
        any_site, make_study_identity(PatientIdentity("P2")), make_line_scan(fluid=True)
    )
    assert [s["id"] for s in list_studies(any_site) if s["open"]] == [new, known, routine]
    assert not load_study(any_site, known).new_fluid


@pytest.mark.parametrize(
    "earlier", ["other eye", "same day", "dry since", "overridden", "withdrawn"]
)
def test_fluid_is_new_unless_last_oct_of_same_eye_confirms_it(site, earlier):
    eye = Eye.LEFT if earlier == "other eye" else Eye.RIGHT
    date = format_days_ago(0 if earlier == "same day" else 60)
    before = create_graded_study(
        site, make_study_identity(date=date), make_line_scan(eye, fluid=True)
    )
    if earlier == "dry since":
        create_graded_study(
            site, make_study_identity(date=format_days_ago(30)), make_line_scan(amd=True)
        )
    today = create_graded_study(
        site, make_study_identity(date=format_days_ago(0)), make_line_scan(fluid=True)
    )
    if earlier == "overridden":
        decide_study(site, before, Urgency.NONE, "an artefact")
    if earlier == "withdrawn":
        withdraw_study(site, before, "clerk", "wrong patient")
    assert load_study(site, today).new_fluid


def create_scan_visit(site, age_days, irf_mm2, patient=DEFAULT_PATIENT):
    identity = make_study_identity(patient, format_days_ago(age_days))
    study_id = create_graded_study(site, identity, make_measured_line_scan(irf_mm2))
    run_report_jobs(site)
    return study_id


def load_history(site, study_id):
    with site.read() as session:
        study = session.get_one(Study, study_id)
        return history.load_eye_histories(session, study, site.config.zone)[Eye.RIGHT]


@pytest.mark.parametrize(("age_days", "is_reviewed"), [(30, False), (2500, True)])
def test_unreviewed_or_old_fluid_is_not_known(site, age_days, is_reviewed):
    earlier_id = create_scan_visit(site, age_days, 0.2)
    if is_reviewed:
        decide_study(site, earlier_id)
    assert load_study(site, create_scan_visit(site, 0, 0.2)).new_fluid


def test_overridden_fluid_is_not_known_after_other_eye_reopens_study(site):
    identity = make_study_identity(date=format_days_ago(30))
    earlier_id = create_graded_study(site, identity, make_measured_line_scan(0.2))
    decide_study(site, earlier_id, Urgency.NONE, "an artefact")
    create_graded_study(site, identity, make_line_scan(Eye.LEFT, fluid=True))
    decide_study(site, earlier_id)
    study = load_study(site, create_scan_visit(site, 0, 0.2))
    assert (study.new_fluid, study.summary.eyes[0].trend.fluid) == (True, "new")


def test_history_reads_every_study_of_a_day(site):
    wet_id = create_scan_visit(site, 30, 0.2)
    create_scan_visit(site, 30, 0)
    trend = load_study(site, create_scan_visit(site, 0, 0.2)).summary.eyes[0].trend
    assert (trend.fluid, trend.previous_study_id) == ("stable", wet_id)


def test_late_earlier_visit_replaces_report_with_trend(site):
    today_id = create_scan_visit(site, 0, 0.4)
    earlier_id = create_scan_visit(site, 30, 0.2)
    withdraw_study(site, earlier_id, "clerk", "wrong patient")
    run_report_jobs(site)
    trends = [summary.eyes[0].trend for summary in list_report_summaries(site, today_id)]
    assert [trend and trend.fluid for trend in trends] == [None, "increased", None]


def test_treated_eye_alerts_only_for_new_or_increased_fluid(any_site):
    first_id = create_scan_visit(any_site, 140, 0.4)
    decide_study(any_site, first_id)
    treatment.set_treatment_status(any_site, first_id, Eye.RIGHT, True, "dr")
    for _ in range(2):
        injected_on = get_utc_now().date() - timedelta(days=139)
        treatment.record_injection(any_site, first_id, Eye.RIGHT, injected_on, "aflibercept", "dr")
    areas_mm2 = {112: 0.2, 84: 0.2, 56: 0, 28: 0.1, 0: 0.3}
    ids = [create_scan_visit(any_site, *item) for item in areas_mm2.items()]
    studies = [load_study(any_site, study_id) for study_id in ids]
    assert [s.urgency for s in studies] == ["review", "review", "routine", "urgent", "urgent"]
    assert all(study.is_treated for study in studies)
    assert [alert.study_id for alert in load_rows(any_site, Alert)] == [first_id, *ids[3:]]
    eye_history = load_history(any_site, ids[-2])
    assert [point.measurements.irf_mm2 for point in eye_history.points] == [0.4, 0.2, 0.2, 0, 0.1]
    assert (eye_history.previous.study_id, len(eye_history.injections)) == (ids[2], 1)


def test_treatment_status_applies_to_open_visit_and_spares_closed_visit(site):
    create_scan_visit(site, 28, 0.2)
    study_id = create_scan_visit(site, 0, 0.2)
    for is_under_treatment, urgency in ((True, "review"), (False, "urgent"), (True, "review")):
        treatment.set_treatment_status(site, study_id, Eye.RIGHT, is_under_treatment, "dr")
        assert [study.urgency for study in load_rows(site, Study)] == ["urgent", urgency]
    decide_study(site, study_id)
    treatment.set_treatment_status(site, study_id, Eye.RIGHT, False, "dr")
    assert (
        load_study(site, study_id).is_open,
        load_history(site, study_id).is_under_treatment,
    ) == (False, False)


def test_rejecting_baseline_fluid_makes_treated_eye_urgent(site):
    first_id = create_scan_visit(site, 28, 0.2)
    treatment.set_treatment_status(site, first_id, Eye.RIGHT, True, "dr")
    study_id = create_scan_visit(site, 0, 0.2)
    decide_study(site, first_id, eyes=[EyeDecisionRequest(Eye.RIGHT, findings={"fluid": False})])
    assert load_study(site, study_id).reason.startswith("Right eye: new fluid")
    assert load_rows(site, Alert)[-1].study_id == study_id


def test_doubtful_comparison_in_treated_eye_alerts_once_study_is_reported(site):
    first_id = create_scan_visit(site, 28, 0.2)
    treatment.set_treatment_status(site, first_id, Eye.RIGHT, True, "dr")
    create_graded_study(site, make_study_identity(), make_measured_line_scan(0.2, model="Other"))
    assert list_alert_causes(site) == ["urgent"]
    run_report_jobs(site)
    assert list_alert_causes(site) == ["urgent", "urgent"]


def test_injection_is_validated_audited_and_deletable(site):
    study_id = create_scan_visit(site, 0, 0.2)
    with pytest.raises(InvalidDecisionError, match="2999-01-01"):
        treatment.record_injection(site, study_id, Eye.RIGHT, date(2999, 1, 1), "", "dr")
    injection_id = treatment.record_injection(site, study_id, Eye.RIGHT, date(2026, 1, 1), "", "dr")
    treatment.delete_injection(site, injection_id, "dr")
    assert load_history(site, study_id).injections == ()
    assert [entry.action for entry in load_rows(site, AuditEntry)] == [
        "record injection",
        "delete injection",
    ]


def test_merge_joins_history_and_treatment_until_undone(any_site):
    other = replace(DEFAULT_PATIENT, id="P2", name="Other^Name")
    first_id, second_id = (
        create_scan_visit(any_site, 56, 0.2),
        create_scan_visit(any_site, 28, 0.2, other),
    )
    treatment.set_treatment_status(any_site, first_id, Eye.RIGHT, True, "dr")
    target_id, source_id = (study.patient_id for study in load_rows(any_site, Study))
    merge_id = merges.merge_patients(any_site, source_id, target_id, "admin")
    with pytest.raises(InvalidDecisionError, match="already one patient"):
        merges.merge_patients(any_site, target_id, source_id, "admin")
    create_scan_visit(any_site, 0, 0.2, other)
    studies = load_rows(any_site, Study)
    assert [(s.patient_id, s.urgency) for s in studies[1:]] == [(target_id, "review")] * 2
    with any_site.read() as session:
        assert [merge.id for merge in merges.list_active_merges(session, target_id)] == [merge_id]
    merges.undo_merge(any_site, merge_id, "admin")
    studies = load_rows(any_site, Study)
    assert [(s.patient_id, s.urgency) for s in studies[1:]] == [(source_id, "urgent")] * 2
    assert load_study(any_site, second_id).summary.eyes[0].trend is None


def test_merge_joins_same_day_studies_until_undone(site):
    study_id = create_graded_study(site, make_study_identity(), make_photograph(wet=True))
    create_graded_study(site, make_study_identity(PatientIdentity("P2")), make_line_scan())
    merge_id = merges.merge_patients(site, 2, 1, "admin")
    assert load_study(site, study_id).urgency == "review"
    merges.undo_merge(site, merge_id, "admin")
    assert [study.urgency for study in load_rows(site, Study)] == ["urgent", "none"]


def test_query_count_does_not_grow_with_visit_count(site):
    statements, query_counts = [], []
    event.listen(site.database.engine, "before_cursor_execute", lambda *_: statements.append(1))
    for age_days in range(12 * 60, 0, -60):
        statements.clear()
        identity = make_study_identity(date=format_days_ago(age_days))
        load_history(site, create_graded_study(site, identity, make_measured_line_scan(0.2)))
        query_counts.append(len(statements))
    assert query_counts[-1] == query_counts[4]


def test_report_has_no_trend_for_rejected_fluid(site):
    create_scan_visit(site, 28, 0.2)
    study_id = create_scan_visit(site, 0, 0.4)
    decide_study(site, study_id, eyes=[EyeDecisionRequest(Eye.RIGHT, findings={"fluid": False})])
    run_report_jobs(site)
    machine, verified = list_report_summaries(site, study_id)
    assert (machine.eyes[0].trend.fluid, verified.eyes[0].trend) == ("increased", None)


@pytest.mark.parametrize("marks", [[True], [True, False]], ids=["start", "end"])
def test_withdrawal_keeps_injections_and_never_leaves_eye_under_treatment(site, marks):
    for age_days, is_under_treatment in zip((56, 28), marks, strict=False):
        study_id = create_scan_visit(site, age_days, 0.2)
        treatment.set_treatment_status(site, study_id, Eye.RIGHT, is_under_treatment, "dr")
    treatment.record_injection(site, study_id, Eye.RIGHT, date(2026, 1, 1), "", "dr")
    withdraw_study(site, study_id, "clerk", "wrong eye")
    eye_history = load_history(site, create_scan_visit(site, 0, 0.2))
    assert (eye_history.is_under_treatment, len(eye_history.injections)) == (False, 1)
