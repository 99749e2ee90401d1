import pytest

from maculink.db.models.studies import Alert, Delivery
from maculink.demo.scan_patterns import build_raster_lines
from maculink.domain.results import Eye, Urgency
from tests.studies.helpers import ALERT_CHANNEL, make_slice, regrade_instance, run_report_jobs
from tests.support.factories import (
    create_graded_study,
    decide_study,
    list_alert_causes,
    load_rows,
    load_study,
    make_line_scan,
    make_photograph,
    make_study_identity,
    receive_instance,
)


def test_fluid_alerts_before_study_is_fully_graded(make_site, any_database):
    site, identity = make_site(**any_database, **ALERT_CHANNEL), make_study_identity()
    receive_instance(site, identity)
    early = load_study(site, create_graded_study(site, identity, make_line_scan(fluid=True)))
    assert (early.urgency, early.state, early.new_fluid) == ("urgent", "grading", True)
    assert [(d.destination, d.state) for d in load_rows(site, Delivery)] == [("pager", "pending")]


def test_each_urgent_eye_alerts_once(site):
    identity = make_study_identity()
    create_graded_study(
        site,
        identity,
        make_line_scan(fluid=True),
        make_line_scan(fluid=True),
        make_photograph(wet=True),
    )
    assert list_alert_causes(site) == ["urgent"]
    create_graded_study(site, identity, make_line_scan(Eye.LEFT, fluid=True))
    assert list_alert_causes(site) == ["urgent", "urgent"]


def test_alert_from_first_bscans_is_corrected_when_volume_settles_lower(site):
    identity = make_study_identity()
    slices = [
        make_slice("1.2.3", line, index == 0) for index, line in enumerate(build_raster_lines(25))
    ]
    create_graded_study(site, identity, *slices)
    assert list_alert_causes(site) == ["urgent"]
    run_report_jobs(site)
    correction = load_rows(site, Alert)[-1]
    assert (correction.cause, correction.summary.urgency) == ("corrected", "review")
    create_graded_study(site, identity, make_line_scan(fluid=True))
    run_report_jobs(site)
    assert list_alert_causes(site) == ["urgent", "corrected", "urgent"]


@pytest.mark.parametrize("lowered_by", ["clinician", "regrade"])
def test_no_correction_follows_decision_or_regrade(site, lowered_by):
    study_id = create_graded_study(site, make_study_identity(), make_line_scan(fluid=True))
    if lowered_by == "clinician":
        decide_study(site, study_id, Urgency.NONE, "an artefact")
    else:
        regrade_instance(site, study_id)
    run_report_jobs(site)
    assert list_alert_causes(site) == ["urgent"]


@pytest.mark.parametrize("override", [None, Urgency.NONE])
def test_regrade_alert_names_raised_eye_and_its_urgency(site, override):
    scans = make_line_scan(fluid=True), make_line_scan(Eye.LEFT)
    study_id = create_graded_study(site, make_study_identity(), *scans)
    decide_study(site, study_id, override, "seen in clinic")
    regrade_instance(site, study_id, 1, amd=True)
    summary = load_rows(site, Alert)[-1].summary
    assert (summary.urgency, summary.reason) == ("routine", "Left eye: AMD without fluid on OCT.")
    assert [eye.urgency for eye in summary.eyes] == [override or "urgent", "routine"]
