import pytest

from maculink.db.models.studies import Study
from maculink.domain.identity import InstanceHeader
from maculink.studies import transfers
from tests.studies.helpers import list_report_summaries, move_to_series, run_report_jobs
from tests.support.factories import (
    create_graded_study,
    decide_study,
    load_rows,
    load_study,
    make_line_scan,
    make_photograph,
    make_study_identity,
)


def test_interrupted_volume_is_not_none_until_series_completes(any_site):
    identity = make_study_identity()
    uid = identity.study_instance_uid
    create_graded_study(any_site, identity, move_to_series(make_line_scan(), "1.2.3"))
    create_graded_study(any_site, make_study_identity(), make_photograph())
    for _ in range(2):
        transfers.record_interrupted_transfer(any_site, uid, "1.2.3")
    transfers.record_completed_transfer(any_site, uid, ["1.2.4"])
    run_report_jobs(any_site)
    for study in load_rows(any_site, Study):
        assert (study.urgency, study.summary.eyes[0].urgency) == ("review", "review")
    assert "interrupted" in list_report_summaries(any_site, 1)[-1].reason
    transfers.record_completed_transfer(any_site, uid, ["1.2.3"])
    assert [study.urgency for study in load_rows(any_site, Study)] == ["none", "none"]


@pytest.mark.parametrize("is_refused_first", [True, False])
def test_refused_instance_counts_until_it_arrives(site, is_refused_first):
    identity, scan = make_study_identity(), make_line_scan()
    header = InstanceHeader(identity, "1.2", scan.source.sop_instance_uid)
    steps = [
        lambda: transfers.record_refused_instance(site, header, "the file is too large"),
        lambda: create_graded_study(site, identity, make_photograph()),
    ]
    for step in steps if is_refused_first else reversed(steps):
        step()
        run_report_jobs(site)
    study = load_study(site, 1)
    assert (study.summary.eyes[0].urgency, "too large" in study.reason) == ("review", True)
    decide_study(site, 1)
    create_graded_study(site, identity, scan)
    transfers.record_refused_instance(site, header, "a resend was cut off")
    assert load_study(site, 1).urgency == "none"


def test_interruption_reopens_acknowledged_study_and_ignores_unknown_study(site):
    identity = make_study_identity()
    decide_study(site, create_graded_study(site, identity, make_line_scan()))
    for uid in (identity.study_instance_uid, "1.9"):
        transfers.record_interrupted_transfer(site, uid, "1.2.3")
    assert [(study.is_open, study.urgency) for study in load_rows(site, Study)] == [
        (True, "review")
    ]
