from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from maculink.db.models.studies import Alert, AuditEntry, Decision, Study
from maculink.demo.scan_patterns import build_raster_lines
from maculink.domain.decisions import DecisionRejectedError, EyeDecisionRequest
from maculink.domain.identity import PatientIdentity
from maculink.domain.results import Eye, GradeStatus, Outcome, Urgency
from maculink.studies import decisions, progress
from tests.studies.helpers import (
    list_report_summaries,
    make_slice,
    move_to_series,
    regrade_instance,
    run_report_jobs,
)
from tests.support.factories import (
    create_graded_study,
    decide_study,
    list_alert_causes,
    load_rows,
    load_study,
    make_instance_result,
    make_line_scan,
    make_photograph,
    make_study_identity,
    receive_instance,
)


def test_urgent_second_eye_reopens_and_alerts(any_site):
    identity = make_study_identity()
    study_id = create_graded_study(any_site, identity, make_line_scan(fluid=True))
    decide_study(any_site, study_id, Urgency.ROUTINE, "under treatment")
    closed = load_study(any_site, study_id)
    assert (closed.is_open, closed.urgency) == (False, "routine")
    assert closed.reason == "Set by dr: under treatment"
    create_graded_study(any_site, identity, make_line_scan(Eye.LEFT, fluid=True))
    reopened = load_study(any_site, study_id)
    assert (reopened.is_open, reopened.urgency) == (True, "urgent")
    assert list_alert_causes(any_site) == ["urgent", "urgent"]


def test_override_does_not_cover_later_scan(site):
    identity = make_study_identity()
    study_id = create_graded_study(site, identity, make_line_scan(fluid=True))
    decide_study(site, study_id, Urgency.NONE, "an artefact")
    create_graded_study(site, identity, make_line_scan(fluid=True))
    assert (load_study(site, study_id).is_open, load_study(site, study_id).urgency) == (
        True,
        "urgent",
    )


def test_late_pdf_keeps_decision(site):
    identity = make_study_identity()
    study_id = create_graded_study(site, identity, make_line_scan(fluid=True))
    decide_study(site, study_id, Urgency.NONE, "an artefact")
    create_graded_study(
        site, identity, make_instance_result(None, None, GradeStatus.SKIPPED, "a PDF")
    )
    assert (load_study(site, study_id).is_open, load_study(site, study_id).urgency) == (
        False,
        "none",
    )
    assert list_alert_causes(site) == ["urgent"]


def test_decision_on_changed_findings_is_rejected(site):
    identity = make_study_identity()
    study_id = create_graded_study(site, identity, make_line_scan())
    token = decisions.compute_findings_token(load_study(site, study_id))
    create_graded_study(site, identity, make_line_scan(Eye.LEFT, fluid=True))
    with pytest.raises(DecisionRejectedError, match="findings have changed"):
        decisions.record_decision(site, study_id, "dr", token)
    assert load_study(site, study_id).is_open


def test_override_requires_reason_and_is_audited(site):
    study_id = create_graded_study(site, make_study_identity(), make_line_scan())
    with pytest.raises(DecisionRejectedError, match="needs a reason"):
        decide_study(site, study_id, Urgency.URGENT, " ")
    decide_study(site, study_id, Urgency.URGENT, "a bleed")
    (entry,) = load_rows(site, AuditEntry)
    assert (entry.actor, entry.action, entry.detail) == ("dr", "override", "urgent: a bleed")


def test_override_does_not_cover_later_photograph_of_same_series(site):
    identity = make_study_identity()
    study_id = create_graded_study(
        site, identity, move_to_series(make_photograph(wet=True), "1.2.3")
    )
    decide_study(site, study_id, Urgency.NONE, "a reflection")
    create_graded_study(site, identity, move_to_series(make_photograph(wet=True), "1.2.3"))
    assert (load_study(site, study_id).is_open, load_study(site, study_id).urgency) == (
        True,
        "urgent",
    )


def test_override_of_partial_volume_does_not_cover_remaining_bscans(site):
    identity, wet = make_study_identity(), {0, 1, 12, 13}
    slices = [
        make_slice("1.2.3", line, index in wet) for index, line in enumerate(build_raster_lines(25))
    ]
    study_id = create_graded_study(site, identity, *slices[:6])
    decide_study(site, study_id, Urgency.NONE, "an artefact at the edge")
    receive_instance(site, identity)
    create_graded_study(site, identity, *slices[6:14])
    assert (load_study(site, study_id).urgency, list_alert_causes(site)) == (
        "urgent",
        ["urgent", "urgent"],
    )


def test_override_does_not_cover_other_pixels_with_same_uid(site):
    identity, scan = make_study_identity(), make_line_scan(fluid=True)
    first, second = (replace(scan, source=replace(scan.source, pixel_digest=d)) for d in "12")
    study_id = create_graded_study(site, identity, first)
    decide_study(site, study_id, Urgency.NONE, "an artefact")
    create_graded_study(site, identity, second)
    assert (load_study(site, study_id).urgency, list_alert_causes(site)) == (
        "urgent",
        ["urgent", "urgent"],
    )


def test_new_finding_after_override_sets_reason(site):
    identity = make_study_identity()
    study_id = create_graded_study(site, identity, make_line_scan(fluid=True))
    decide_study(site, study_id, Urgency.NONE, "an artefact")
    create_graded_study(site, identity, make_line_scan(Eye.LEFT, amd=True))
    after = load_study(site, study_id)
    assert (after.urgency, after.reason) == ("routine", "Left eye: AMD without fluid on OCT.")


@pytest.mark.parametrize("waits_first", [True, False])
def test_study_stays_open_only_while_instance_is_ungraded(any_site, waits_first):
    identity = make_study_identity()
    waiting = receive_instance(any_site, identity) if waits_first else None
    study_id = create_graded_study(any_site, identity, make_photograph())
    waiting = waiting or receive_instance(any_site, identity)
    decide_study(any_site, study_id)
    assert (load_study(any_site, study_id).is_open, load_study(any_site, study_id).urgency) == (
        True,
        "review",
    )
    with any_site.write() as session:
        progress.record_first_grade(any_site, session, waiting.id, make_line_scan(Eye.LEFT), {})
    assert (load_study(any_site, study_id).is_open, load_study(any_site, study_id).urgency) == (
        False,
        "none",
    )


def test_study_closes_and_is_verified_once_every_eye_is_decided(any_site):
    scans = make_line_scan(amd=True, fluid=True), make_line_scan(Eye.LEFT)
    study_id = create_graded_study(any_site, make_study_identity(), *scans)
    right = EyeDecisionRequest(Eye.RIGHT, findings={"fluid": False}, outcome=Outcome.MONITOR)
    for request, username in ((right, "ada"), (EyeDecisionRequest(Eye.LEFT), "bob")):
        assert load_study(any_site, study_id).is_open
        run_report_jobs(any_site)
        decide_study(any_site, study_id, eyes=[request], username=username)
    run_report_jobs(any_site)
    summaries = list_report_summaries(any_site, study_id)
    assert [(s.urgency, s.verifier) for s in summaries] == [
        ("urgent", None),
        ("routine", None),
        ("routine", "bob"),
    ]
    decision = summaries[-1].eyes[0].decision
    assert (decision.clinician, decision.outcome, decision.corrected_findings) == (
        "ada",
        "monitor",
        {"fluid": False},
    )
    assert not load_study(any_site, study_id).is_open


def test_late_image_ends_verification_but_regrade_keeps_verified_report(site):
    identity = make_study_identity()
    study_id = create_graded_study(site, identity, make_line_scan(amd=True))
    decide_study(site, study_id)
    run_report_jobs(site)
    regrade_instance(site, study_id)
    run_report_jobs(site)
    create_graded_study(site, identity, make_photograph())
    run_report_jobs(site)
    assert [s.is_verified for s in list_report_summaries(site, study_id)] == [True, False]


def test_raise_to_urgent_keeps_study_open_alerts_and_reports(site):
    study_id = create_graded_study(site, make_study_identity(), make_line_scan())
    decide_study(site, study_id)
    decide_study(site, study_id, Urgency.URGENT, "a bleed")
    run_report_jobs(site)
    (alert,) = load_rows(site, Alert)
    assert (alert.cause, alert.summary.reason) == ("urgent", "Set by dr: a bleed")
    assert list_report_summaries(site, study_id)[-1].urgency == "urgent"
    assert load_study(site, study_id).is_open
    decide_study(site, study_id, username="colleague")
    study = load_study(site, study_id)
    assert (study.is_open, study.urgency, study.reason) == (False, "urgent", "Set by dr: a bleed")
    assert [row.override_reason for row in load_rows(site, Decision)] == [None, "a bleed", None]


def test_decision_from_page_older_than_colleague_decision_is_rejected(site):
    study_id = create_graded_study(site, make_study_identity(), make_line_scan(fluid=True))
    token = decisions.compute_findings_token(load_study(site, study_id))
    decide_study(site, study_id, Urgency.NONE, "an artefact", username="ada")
    with pytest.raises(DecisionRejectedError, match="ada has recorded a decision"):
        decisions.record_decision(site, study_id, "bob", token)
    assert len(load_rows(site, Decision)) == 1


def test_concurrent_double_submission_makes_one_decision(any_site):
    study_id = create_graded_study(any_site, make_study_identity(), make_line_scan())
    arguments = (
        any_site,
        study_id,
        "dr",
        decisions.compute_findings_token(load_study(any_site, study_id)),
    )
    with ThreadPoolExecutor(2) as clicks:
        list(
            clicks.map(
                lambda _: decisions.record_decision(*arguments, Urgency.URGENT, "a bleed"), "12"
            )
        )
    assert (len(load_rows(any_site, Decision)), list_alert_causes(any_site)) == (1, ["urgent"])


def test_only_unchanged_unflagged_studies_are_acknowledged_together(site):
    for index, amd in enumerate((False, False, True, False)):
        create_graded_study(
            site, make_study_identity(PatientIdentity(f"P{index}")), make_line_scan(amd=amd)
        )
    tokens = {study.id: decisions.compute_findings_token(study) for study in load_rows(site, Study)}
    assert decisions.acknowledge_studies(site, tokens | {4: "stale", 99: ""}, "dr") == [3, 4, 99]
    assert [study.is_open for study in load_rows(site, Study)] == [False, False, True, True]
