import pytest

from maculink.domain.results import Eye, GradeStatus, Urgency
from tests.studies.helpers import regrade_instance
from tests.support.factories import (
    create_graded_study,
    decide_study,
    format_days_ago,
    list_alert_causes,
    load_study,
    make_instance_result,
    make_line_scan,
    make_photograph,
    make_study_identity,
    receive_instance,
)


def test_ungraded_instance_keeps_study_in_review(site):
    identity = make_study_identity()
    study_id = create_graded_study(site, identity, make_line_scan())
    receive_instance(site, identity)
    assert load_study(site, study_id).urgency == "review"
    create_graded_study(site, identity, make_photograph())
    assert load_study(site, study_id).urgency == "review"


def test_regrade_keeps_unreviewed_study_urgent(site):
    study_id = create_graded_study(site, make_study_identity(), make_line_scan(fluid=True))
    for _ in range(2):
        retained = regrade_instance(site, study_id)
        assert (retained.urgency, retained.summary.eyes[0].urgency) == ("urgent", "none")
        assert retained.reason.endswith("An earlier model found: Right eye: fluid on OCT.")
    assert list_alert_causes(site) == ["urgent"]


@pytest.mark.parametrize("decided", [Urgency.URGENT, Urgency.NONE])
def test_regrade_keeps_decision(site, decided):
    study_id = create_graded_study(site, make_study_identity(), make_line_scan(fluid=True))
    decide_study(site, study_id, decided, "seen in clinic")
    for findings in ({}, {"fluid": True}):
        after = regrade_instance(site, study_id, **findings)
        assert (after.is_open, after.urgency) == (False, decided)
    assert list_alert_causes(site) == ["urgent"]


@pytest.mark.parametrize(("age", "superseded", "reopens"), [(5, 0, 1), (31, 0, 0), (5, 1, 0)])
def test_regrade_raise_reopens_only_current_visit(site, age, superseded, reopens):
    study_id = create_graded_study(
        site, make_study_identity(date=format_days_ago(age)), make_line_scan()
    )
    decide_study(site, study_id)
    if superseded:
        create_graded_study(site, make_study_identity(date=format_days_ago(1)), make_line_scan())
    after = regrade_instance(site, study_id, fluid=True)
    assert (after.urgency, after.is_open) == ("urgent", reopens)
    assert list_alert_causes(site) == ["raised"] * reopens


@pytest.mark.parametrize(("age", "is_open"), [(400, 0), (3, 1)])
def test_backfill_opens_only_current_visit_and_never_alerts(site, age, is_open):
    study_id = create_graded_study(
        site,
        make_study_identity(date=format_days_ago(age)),
        make_line_scan(fluid=True),
        retrieved=True,
    )
    assert (load_study(site, study_id).is_open, len(list_alert_causes(site))) == (is_open, 0)


def test_regrade_keeps_unreviewed_eye_urgent_beside_overridden_eye(site):
    identity = make_study_identity()
    study_id = create_graded_study(site, identity, make_line_scan(fluid=True))
    decide_study(site, study_id, Urgency.NONE, "an artefact")
    create_graded_study(site, identity, make_line_scan(Eye.LEFT, fluid=True))
    after = regrade_instance(site, study_id, 1)
    assert (after.is_open, after.urgency) == (True, "urgent")
    assert after.reason.endswith("An earlier model found: Left eye: fluid on OCT.")


def test_decision_does_not_cover_later_retained_urgency(site):
    identity = make_study_identity()
    study_id = create_graded_study(site, identity, make_line_scan(fluid=True))
    regrade_instance(site, study_id)
    decide_study(site, study_id, Urgency.NONE, "an artefact")
    assert (load_study(site, study_id).is_open, load_study(site, study_id).urgency) == (
        False,
        "none",
    )
    create_graded_study(site, identity, make_line_scan(Eye.LEFT, fluid=True))
    assert regrade_instance(site, study_id, 1).urgency == "urgent"


def test_regrade_of_failed_image_to_urgent_reopens_and_alerts(site):
    failed = make_instance_result(None, None, GradeStatus.FAILED, "its worker crashed")
    study_id = create_graded_study(site, make_study_identity(), make_line_scan(fluid=True), failed)
    decide_study(site, study_id)
    assert regrade_instance(site, study_id, 1, eye=Eye.LEFT, fluid=True).is_open
    assert list_alert_causes(site) == ["urgent", "raised"]


def test_regrade_finding_fluid_in_overridden_eye_reopens_and_alerts(site):
    study_id = create_graded_study(
        site, make_study_identity(), make_line_scan(), make_line_scan(fluid=True)
    )
    decide_study(site, study_id, Urgency.NONE, "an artefact")
    after = regrade_instance(site, study_id, fluid=True)
    assert (after.is_open, after.urgency, list_alert_causes(site)) == (
        True,
        "urgent",
        ["urgent", "raised"],
    )


def test_backfilled_urgent_study_stays_open_until_reviewed(site):
    identity = make_study_identity(date=format_days_ago(3))
    study_id = create_graded_study(site, identity, make_line_scan(fluid=True), retrieved=True)
    create_graded_study(
        site, make_study_identity(date=format_days_ago(0)), make_photograph(Eye.LEFT)
    )
    create_graded_study(site, identity, make_photograph(), retrieved=True)
    assert load_study(site, study_id).is_open


def test_regrade_finding_fluid_reopens_eye_that_was_urgent_for_another_reason(site):
    study_id = create_graded_study(site, make_study_identity(), make_line_scan())
    decide_study(site, study_id, Urgency.URGENT, "a bleed")
    decide_study(site, study_id)
    assert regrade_instance(site, study_id, fluid=True).is_open
