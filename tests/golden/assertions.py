"""The expected state of the released site once its unfinished jobs have run."""

from maculink.db.models.operations import RegradeItem
from maculink.db.models.studies import Decision, Report
from maculink.worklist.listing import list_studies
from tests.golden.released_site import USERNAME
from tests.support.factories import load_rows

# Study 1 was overridden, and study 9 stays urgent after a re-grade. 2 and 11 are withdrawn.
EXPECTED_URGENCIES = {
    1: "routine",
    3: "review",
    4: "routine",
    5: "review",
    6: "none",
    7: "urgent",
    8: "review",
    9: "urgent",
    10: "urgent",
}


def assert_released_work_finished(site):
    studies = list(list_studies(site))
    assert {study["id"]: study["urgency"] for study in studies} == EXPECTED_URGENCIES
    assert {study["state"] for study in studies} <= {"done", "failed"}
    reports = load_rows(site, Report)
    assert {report.study_id for report in reports} >= {*range(1, 12)} - {8}  # its report failed
    assert [report.retraction for report in reports if report.study_id == 2] == [False, True]
    assert [decision.username for decision in load_rows(site, Decision)] == [USERNAME] * 2
    assert load_rows(site, RegradeItem)[-1].outcome in ("changed", "unchanged")
