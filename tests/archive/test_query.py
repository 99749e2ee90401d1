"""Searches of simulated archives that truncate their results in different ways."""

from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maculink.archive.query import FindResult, Period, StudySearch, build_identifier, iter_months
from maculink.network.associations import PeerError

MARCH = Period(date(2024, 3, 1), date(2024, 3, 31))


def make_archive(visits, result_limit, status=0, refuses=False, heavy=False, matches_time=True):
    """`visits` are (day, time) pairs. Past `result_limit` it returns `status`."""
    studies = [
        build_identifier(
            "STUDY", StudyDate=f"202403{day:02}", StudyTime=time, StudyInstanceUID=f"1.{n}"
        )
        for n, (day, time) in enumerate(visits)
    ]

    def is_within(value, key_range):
        return not key_range or key_range.split("-")[0] <= value <= key_range.split("-")[1]

    def run_query(query):
        matches = [
            study
            for study in studies
            if query.ModalitiesInStudy == "OP"
            and is_within(study.StudyDate, query.StudyDate)
            and (not matches_time or is_within(study.StudyTime, query.StudyTime))
        ]
        # As in Orthanc, a study of several series may count several times against the cap.
        rows = [s for s in matches for _ in range(3 if heavy and s is studies[0] else 1)]
        if len(rows) <= result_limit:
            return FindResult(matches, 0)
        return FindResult([] if refuses else rows[:result_limit], status)

    return run_query


@settings(max_examples=50)
@given(
    st.lists(
        st.tuples(st.sampled_from([1, 2, 31]), st.integers(0, 1439)), max_size=12, unique=True
    ),
    st.integers(2, 6),
    st.sampled_from(
        [(0, False), (0xFE00, False), (0xA700, False), (0xC000, True), (0, False, True)]
    ),
)
def test_all_studies_are_found_despite_result_limit(minutes, result_limit, behaviour):
    visits = [(day, f"{minute // 60:02}{minute % 60:02}59.5") for day, minute in minutes]
    search = StudySearch()
    studies = search.list_studies(make_archive(visits, result_limit, *behaviour), MARCH)
    assert [(int(study.date[-2:]), study.time) for study in studies] == sorted(visits, reverse=True)
    assert not search.truncated_days


@pytest.mark.parametrize("status", [0, 0xFE00])
def test_truncated_day_is_reported(status):
    visits = [(1, "080000"), *((20, f"09000{n}") for n in range(5))]
    search = StudySearch()
    assert len(search.list_studies(make_archive(visits, 3, status, matches_time=False), MARCH)) == 4
    assert search.truncated_days == {date(2024, 3, 20)}


def test_failing_queries_raise_error():
    with pytest.raises(PeerError, match="fails every C-FIND, with status 0xC000"):
        StudySearch().list_studies(lambda query: FindResult([], 0xC000), MARCH)


def test_months_are_newest_first():
    periods = iter_months(date(2024, 1, 20), date(2024, 3, 5))
    days = ["20240301-20240305", "20240201-20240229", "20240120-20240131"]
    assert [period.to_matching_keys()["StudyDate"] for period in periods] == days


def test_truncated_day_with_missing_study_times_is_reported():
    visits = [(20, ""), (20, "090000"), (20, "150000"), (20, "")]
    search = StudySearch()
    assert len(search.list_studies(make_archive(visits, 2), MARCH)) == 3
    assert search.truncated_days == {date(2024, 3, 20)}
