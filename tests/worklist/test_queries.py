import random
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from itertools import pairwise

from maculink.db.models.studies import Study, StudyState
from maculink.domain.identity import PatientIdentity
from maculink.worklist.filters import Show
from tests.support import factories
from tests.web.helpers import (
    create_scanned_study,
    insert_rows,
    make_patient,
)
from tests.worklist.helpers import get_page, list_study_ids


def test_same_day_studies_are_grouped(site):
    photo = factories.create_graded_study(
        site,
        factories.make_study_identity(make_patient(1), "20260112"),
        factories.make_photograph(),
    )
    other_patient = create_scanned_study(site, make_patient(2), amd=True)
    wet = create_scanned_study(site, make_patient(1), "20260112", fluid=True)
    other_day = create_scanned_study(site, make_patient(1), "20260113")
    nameless = [create_scanned_study(site, PatientIdentity(name=name), "20260112") for name in "AB"]
    assert get_page(site).visits == [
        [photo, wet],  # both are urgent, since the eye is triaged over the visit
        [other_patient],
        [other_day],
        *([n] for n in nameless),
    ]


def test_pagination_returns_every_visit_once(any_site):
    rng, start = random.Random(1), datetime(2026, 1, 12, 12, tzinfo=UTC)
    studies = [
        factories.load_study(any_site, create_scanned_study(any_site, make_patient(n)))
        for n in range(4)
    ]
    copies = [
        Study(
            patient_id=rng.choice(studies).patient_id,
            study_instance_uid="1",
            identity=studies[0].identity,
            visited_at=start + timedelta(days=rng.randrange(6)),
            waiting_since=start + timedelta(hours=rng.randrange(3)),
            worklist_rank=rng.randrange(5),
            is_open=rng.random() < 0.6,
            **rng.choice([{}, {"state": StudyState.FAILED, "failure": "no report"}]),
        )
        for _ in range(36)
    ]
    insert_rows(any_site, *copies)
    for show in Show:
        all_visits = get_page(any_site, show=show).visits
        pages = [get_page(any_site, show=show, limit=4)]
        while pages[-1].next:
            pages.append(get_page(any_site, show=show, limit=4, after=pages[-1].next))
        assert len(pages) > 2
        assert [visit for page in pages for visit in page.visits] == all_visits
        for earlier, later in pairwise(pages):
            assert get_page(any_site, show=show, limit=4, before=later.previous) == earlier
    expected_ids = [s.id for s in (*studies, *copies) if s.is_open or s.failure]
    assert sorted(list_study_ids(any_site)) == sorted(expected_ids)


def test_search_ignores_case_and_accents(any_site):
    patient = PatientIdentity("X-100%", "", "O'Neill-Müller^Søren", "19450302")
    identity = replace(
        factories.make_study_identity(patient),
        accession_number="ACC77",
        study_instance_uid="1.2.3.4.5",
    )
    expected_id = factories.create_graded_study(any_site, identity, factories.make_line_scan())
    create_scanned_study(any_site, PatientIdentity("X-1000", "", "Другой^Иван", "19500101"))
    for typed in ("soren MULLER", "O\u2019Neill-Müller, Søren", "x-100%", "acc77", "1945-03-02"):
        assert list_study_ids(any_site, q=typed) == [expected_id], typed
    assert list_study_ids(any_site, q=" 1.2.3.4.5 ") == [expected_id]
    assert list_study_ids(any_site, q="ДРУГОЙ") == [expected_id + 1]
    assert list_study_ids(any_site, q="_") == list_study_ids(any_site, q="\0") == []


def test_date_filter_uses_site_time_zone(make_site):
    site = make_site(timezone="Pacific/Auckland")
    days = [
        create_scanned_study(site, make_patient(n), f"2026011{n}", fluid=n == 2) for n in (1, 2, 3)
    ]
    assert list_study_ids(site, show="all", since="2026-01-12") == [days[2], days[1]]
    assert list_study_ids(site, show="all", until="2026-01-12") == [days[1], days[0]]
    assert list_study_ids(site, urgency="urgent") == [days[1]]


def test_search_accepts_common_birth_date_formats(any_site):
    expected_id = create_scanned_study(any_site, PatientIdentity("A", "", "Roy^Ann", "19450325"))
    create_scanned_study(any_site, PatientIdentity("B25", "", "Marsh^Mary", "19451101"))
    formats = "%-d %b %Y|%d %B %Y|%B %d, %Y|%d/%m/%Y|%-m/%d/%Y|%d.%-m.%Y|%d-%m-%y|%Y/%m/%d|%Y%m%d"
    for date_format in (*formats.split("|"), "%d%m%Y", "%d-%b-%Y", "%dth %b %Y", "%d. %m. %Y"):
        text = date(1945, 3, 25).strftime(date_format)
        assert list_study_ids(any_site, q=text) == [expected_id], text
        assert list_study_ids(any_site, q=f"ann {text} roy") == [expected_id], text
    assert list_study_ids(any_site, q="26 Mar 1945") == []


def test_search_matches_ids_with_dots_or_spaces(site):
    patient_ids = ["756.1234.5678.97", "943 476 5919", "4857773456", "01.02.1950"]
    for patient_id in patient_ids:
        create_scanned_study(site, PatientIdentity(patient_id, "", "Roy"))
    queries = ["756.1234.5678.97", "9434765919", "485 777 3456", "01.02.1950", "roy 4765919"]
    assert [list_study_ids(site, q=text) for text in queries] == [[1], [2], [3], [4], [2]]


def test_exact_id_is_listed_first_on_every_page_size(any_site):
    exact_id = create_scanned_study(any_site, PatientIdentity("12"), "20200101")
    others = [create_scanned_study(any_site, PatientIdentity(f"12{n}"), fluid=True) for n in (0, 1)]
    assert list_study_ids(any_site, q="12") == [exact_id, *others]
    first_page = get_page(any_site, q="12", show="all", limit=1)
    assert first_page.visits == [[exact_id]]
    assert list_study_ids(any_site, q="12", show="all", after=first_page.next) == others[::-1]
