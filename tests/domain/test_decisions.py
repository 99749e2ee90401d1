from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from maculink.domain.decisions import (
    DecisionRequest,
    EyeDecisionRequest,
    InvalidDecisionError,
    build_decision,
    convert_released_decision,
)
from maculink.domain.results import Eye, Urgency
from maculink.domain.review import apply_decisions, get_latest_eye_decisions
from maculink.domain.stored_result import restore_result
from maculink.domain.summary import StudySummary
from maculink.domain.triage import triage_study
from tests.support.factories import make_acquisition, make_line_scan, make_photograph

NOW = datetime(2026, 6, 1, tzinfo=UTC)
FINDINGS = [{}, {"amd": True}, {"other": True}, {"fluid": True, "amd": True}]
SCANS = [make_acquisition(make_line_scan(eye, **found)) for eye in Eye for found in FINDINGS]
RIGHT_WET, LEFT_DRY_AMD, LEFT_WET = SCANS[3], SCANS[5], SCANS[7]


def summarize_study(*acquisitions):
    return StudySummary.from_result(triage_study(acquisitions))


def add_decision(summary, decisions, *eyes, clinician="dr", **options):
    request = DecisionRequest(clinician, NOW, eyes, **options)
    return [*decisions, build_decision(summary, apply_decisions(summary, decisions), request)]


@pytest.mark.parametrize(
    ("scan", "findings", "urgency", "reason"),
    [
        (RIGHT_WET, {"fluid": False, "amd": True}, "routine", "set by dr: Fluid not found"),
        (SCANS[0], {"fluid": True}, "urgent", "set by dr: Fluid found"),
        (SCANS[0], {"other_disease": True}, "review", "set by dr: Other disease found"),
        (RIGHT_WET, {"fluid": True, "wet_amd": False}, "urgent", "fluid on OCT"),
    ],
)
def test_corrected_finding_sets_urgency(scan, findings, urgency, reason):
    summary = summarize_study(scan)
    decisions = add_decision(summary, [], EyeDecisionRequest(Eye.RIGHT, findings=findings))
    (eye,) = apply_decisions(summary, decisions).effective.eyes
    assert (eye.urgency, eye.reason) == (urgency, reason)
    assert eye.decision.findings == summary.eyes[0].finding_presence | findings


@pytest.mark.parametrize(
    ("requests", "field_name"),
    [
        ([EyeDecisionRequest(Eye.RIGHT, Urgency.NONE, reason=" ")], "reason"),
        ([EyeDecisionRequest(Eye.RIGHT, findings={"glaucoma": True})], "findings"),
        ([EyeDecisionRequest(Eye.LEFT)], "eye"),
        ([EyeDecisionRequest(Eye.RIGHT)] * 2, "eye"),
    ],
)
def test_invalid_request_names_field(requests, field_name):
    with pytest.raises(InvalidDecisionError) as error:
        add_decision(summarize_study(RIGHT_WET), [], *requests)
    assert error.value.field_name == field_name


def test_acknowledgement_keeps_colleague_override_under_colleague_name():
    summary = summarize_study(RIGHT_WET)
    decisions = add_decision(summary, [], override=Urgency.NONE, reason="artefact", clinician="ada")
    summary = summarize_study(RIGHT_WET, SCANS[1])
    decisions = add_decision(summary, decisions, clinician="bob")
    (decision,) = decisions[-1].eyes
    assert (decision.urgency, decision.is_override, decision.override_reason) == (
        "routine",
        False,
        None,
    )
    assert "Set by ada: artefact" in [reason.text for reason in decision.reasons]
    assert not decision.findings.get("fluid")


@given(
    st.lists(st.sampled_from(SCANS), min_size=1, max_size=3), st.none() | st.sampled_from(Urgency)
)
def test_whole_study_decision_keeps_released_meaning(scans, override):
    summary, reason = summarize_study(*scans), "the reason" if override else ""
    expected = override or summary.urgency, "Set by dr: the reason" if override else summary.reason
    released = [convert_released_decision(summary, "dr", NOW, expected[0], reason or None)]
    for decisions in (released, add_decision(summary, [], override=override, reason=reason)):
        review = apply_decisions(summary, decisions)
        assert (review.effective.urgency, review.effective.reason) == expected
        is_new = decisions is not released
        is_escalation = is_new and override is Urgency.URGENT and summary.urgency != "urgent"
        assert (review.is_required, review.effective.is_verified) == (is_escalation, is_new)
        later = summarize_study(*scans, make_acquisition(make_line_scan(fluid=True)))
        assert apply_decisions(later, decisions).unreviewed.urgency == "urgent"


@pytest.mark.parametrize(("left", "urgency"), [(LEFT_WET, "urgent"), (LEFT_DRY_AMD, "routine")])
def test_released_override_outlasts_acknowledgement_of_other_eye(left, urgency):
    both = summarize_study(RIGHT_WET, left)
    decisions = [
        convert_released_decision(summarize_study(RIGHT_WET), "ada", NOW, Urgency.NONE, "artefact"),
        convert_released_decision(both, "bob", NOW, Urgency(urgency), None),
    ]
    effective = apply_decisions(both, decisions).effective
    assert [eye.urgency for eye in effective.eyes] == ["none", urgency]
    assert not get_latest_eye_decisions(decisions)[Eye.RIGHT].findings.get("fluid")


@pytest.mark.parametrize(
    ("findings", "step"), [({"amd": True}, 6), ({"amd": False}, None), ({"wet_amd": True}, None)]
)
def test_correction_withholds_contradicted_step(findings, step):
    photograph = make_acquisition(make_photograph(amd=True, step=6))
    summary = summarize_study(photograph)
    decisions = add_decision(summary, [], EyeDecisionRequest(Eye.RIGHT, findings=findings))
    effective = apply_decisions(summary, decisions).effective
    (restored,) = restore_result(effective, [photograph]).eyes[0].acquisitions
    assert effective.eyes[0].areds_step == restored.areds_step == step
