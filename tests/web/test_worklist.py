import re
from datetime import timedelta
from types import SimpleNamespace

from maculink.db.models.operations import RegradeItem, RegradeRun, SummaryChange
from maculink.db.models.studies import Delivery, DeliveryState, Study, StudyState
from maculink.db.types import get_utc_now
from maculink.domain.results import GradeStatus, Urgency
from maculink.domain.summary import StudySummary
from maculink.studies.decisions import compute_findings_token, record_decision
from maculink_models.types import Kind
from tests.support import factories
from tests.web.helpers import (
    create_scanned_study,
    get_page_text,
    insert_rows,
    list_audit_entries,
    make_patient,
    update_rows,
)
from tests.worklist.helpers import list_study_ids


def acknowledge_study(site, study_id):
    record_decision(
        site, study_id, "dr.lee", compute_findings_token(factories.load_study(site, study_id))
    )


def test_orders_by_rank_then_waiting_time(site, clinician):
    last_month = f"{get_utc_now() - timedelta(days=30):%Y%m%d}"
    clear = create_scanned_study(site, make_patient(1))
    routine = create_scanned_study(site, make_patient(2), amd=True)
    acknowledge_study(site, create_scanned_study(site, make_patient(3), last_month, fluid=True))
    known = create_scanned_study(site, make_patient(3), fluid=True)
    ungradable = factories.make_instance_result(
        Kind.OCT, status=GradeStatus.UNGRADABLE, reason="too dark"
    )
    review = factories.create_graded_study(
        site, factories.make_study_identity(make_patient(4)), ungradable
    )
    new, newer = (
        create_scanned_study(site, make_patient(5), fluid=True),
        create_scanned_study(site, make_patient(6), fluid=True),
    )
    page = clinician.get("/")
    rows = [int(number) for number in re.findall(r'<tr id="study-(\d+)"', page.text)]
    assert rows == [new, newer, known, review, routine, clear]
    assert re.findall("New fluid|Known fluid|too dark", page.text) == [
        "New fluid",
        "New fluid",
        "Known fluid",
        "too dark",
    ]
    assert "<title>(3 urgent)" in page.text


def test_invalid_filter_is_explained(clinician):
    assert clinician.get("/?urgency=&since=&until=&q=").status_code == 200
    for query in ("since=0001-01-01", "after=9", "urgency=high", "limit=0"):
        page = clinician.get(f"/?{query}")
        assert page.status_code == 422
        assert query.split("=")[0] in re.findall(r'(?:id="error-|parameter “)(\w+)', page.text)
    assert clinician.get("/?after=1.9.99999999999999999.999999999").status_code == 200


def test_overdue_study_is_labelled(site, clinician):
    late, _ = (
        create_scanned_study(site, make_patient(1)),
        create_scanned_study(site, make_patient(2)),
    )
    update_rows(site, Study, late, waiting_since=get_utc_now() - timedelta(days=4))
    assert "4 d 0 h Overdue" in get_page_text(clinician.get("/"))
    assert list_study_ids(site, show="overdue") == [late]


def test_failed_delivery_stays_listed_after_acknowledgement(site, clinician):
    refused, waiting = (
        create_scanned_study(site, make_patient(1), fluid=True),
        create_scanned_study(site, make_patient(2)),
    )
    acknowledge_study(site, refused)
    assert list_study_ids(site) == [waiting]
    insert_rows(site, Delivery(study_id=refused, destination="pacs", state=DeliveryState.FAILED))
    update_rows(site, Study, refused, state=StudyState.FAILED)
    assert list_study_ids(site) == [waiting, refused]
    page = get_page_text(clinician.get("/"))
    assert "1 result could not be delivered to pacs" in page
    assert "Not delivered Acknowledged by dr.lee" in page


def test_ungraded_study_is_listed_for_review(site, clinician):
    factories.receive_instance(site, factories.make_study_identity())
    assert re.search(
        r"Review Technical Test, Anna .* No result yet", get_page_text(clinician.get("/"))
    )


def test_regrade_page_lists_every_changed_study_and_survives_empty_run(site, clinician):
    same, raised, lowered = (create_scanned_study(site, make_patient(n)) for n in (1, 2, 3))
    dry, wet = StudySummary(Urgency.NONE, "Dry."), StudySummary(Urgency.URGENT, "Wet.")
    insert_rows(site, RegradeRun(slot="night", finished_at=get_utc_now(), remaining=7))
    insert_rows(
        site,
        RegradeItem(run_id=1, study_id=same, outcome="unchanged"),
        RegradeItem(run_id=1, study_id=raised, outcome="raised", change=SummaryChange(dry, wet)),
        RegradeItem(run_id=1, study_id=lowered, outcome="lowered", change=SummaryChange(wet, dry)),
        RegradeRun(slot="the next night", finished_at=get_utc_now()),
    )
    assert "3 re-graded, 1 raised , 1 lowered , 7 left" in get_page_text(clinician.get("/"))
    page = get_page_text(clinician.get("/regrades/1"))
    assert re.search("No2 .* Raised Not flagged Dry. Urgent Wet. .*No3 .* Lowered Urgent", page)
    assert not re.search("No1|alerted", page)
    assert 'href="/regrades/1"' in clinician.get("/regrades/2").text


def test_drift_banner_is_shown_to_administrators_only(clinician, administrator, monkeypatch):
    report = SimpleNamespace(warning="Scores have drifted.")
    monkeypatch.setattr("maculink.web.routes.worklist.compute_drift", lambda *_: report)
    assert report.warning in administrator.get("/").text
    assert report.warning not in clinician.get("/").text


def test_repeated_view_is_audited_once(site, clinician):
    for path in ("/", "/", "/?q=anna", "/api/studies?q=anna", "/?q=bob"):
        clinician.get(path)
    assert list_audit_entries(site).count(("dr.lee", "view worklist", None)) == 3


def test_kinds_of_review_are_labelled_and_filtered(site, clinician):
    ungradable = factories.make_instance_result(Kind.OCT, status=GradeStatus.UNGRADABLE, reason="x")
    for number, result in enumerate((ungradable, factories.make_photograph(other=True))):
        identity = factories.make_study_identity(make_patient(number))
        factories.create_graded_study(site, identity, result)
    page = get_page_text(clinician.get("/"))
    assert re.search(r"Review Suspected disease Patient, No1 .* Due \w+ .* Review Technical", page)
    assert list_study_ids(site, review_kind="technical") == [1]
    assert list_study_ids(site, urgency="review") == [2, 1]


def test_page_counts_are_capped(site, clinician, monkeypatch):
    for module in ("worklist.counts", "web.templating"):
        monkeypatch.setattr(f"maculink.{module}.MAX_DISPLAYED_COUNT", 2)
    for number in range(4):
        create_scanned_study(site, make_patient(number), amd=number == 0)
    assert "1 Routine 2+ Not flagged" in get_page_text(clinician.get("/"))
