import re
from dataclasses import replace

import pytest

from maculink.config.settings import Config
from maculink.db.models.studies import Decision, Delivery, DeliveryState, Instance, Report, Study
from maculink.domain.identity import PatientIdentity, StudyIdentity
from maculink.domain.results import Eye, GradeStatus, TriageReason, Urgency
from maculink.studies.decisions import compute_findings_token, record_decision
from maculink.studies.withdrawal import withdraw_study
from maculink.web import study_images
from maculink.web.study_page import build_viewer_url
from maculink_models.types import Kind
from tests.support import factories
from tests.support.factories import DEFAULT_PATIENT
from tests.support.job_runner import run_queued_jobs
from tests.web.helpers import (
    create_scanned_study,
    decode_image,
    get_page_text,
    insert_rows,
    list_audit_entries,
    make_patient,
    store_fluid_volume,
    submit_form,
    update_rows,
)


def test_page_shows_findings_and_areds_characteristics(site, clinician):
    results = (
        factories.make_line_scan(amd=True),
        factories.make_photograph(Eye.RIGHT, amd=True, step=5),
    )
    study_id = factories.create_graded_study(site, factories.make_study_identity(), *results)
    page = get_page_text(clinician.get(f"/studies/{study_id}"))
    assert re.search(r"Right eye Routine .* Left eye No result yet.* AMD Found", page)
    assert re.search(r"Estimated AREDS step 5 of 9 .* Drusen area .* Depigmentation", page)
    assert "Not looked for: atrophy" in page
    assert ("dr.lee", "view study", 1) in list_audit_entries(site)


@pytest.mark.parametrize(
    ("before", "today", "expected_text"),
    [
        (None, True, "New fluid (no earlier OCT"),
        (False, True, "Fluid new since 14 Jul 2025"),
        (True, True, "Known fluid (also found on 14 Jul 2025"),
        (True, False, "Fluid resolved since 14 Jul 2025"),
    ],
)
def test_fluid_is_compared_with_last_oct(site, clinician, before, today, expected_text):
    if before is not None:
        create_scanned_study(site, DEFAULT_PATIENT, "20250714", fluid=before)
        submit_form(clinician, clinician.get("/studies/1"), "/studies/1/decisions")
    factories.create_graded_study(
        site,
        factories.make_study_identity(DEFAULT_PATIENT, "20251001"),
        factories.make_photograph(),
    )
    create_scanned_study(site, DEFAULT_PATIENT, "20251101", eye=Eye.LEFT, fluid=True)
    study_id = create_scanned_study(site, DEFAULT_PATIENT, "20251201", fluid=today)
    assert expected_text in get_page_text(clinician.get(f"/studies/{study_id}"))


def test_rejected_fluid_is_new_at_next_visit(site, clinician):
    earlier = factories.load_study(
        site, create_scanned_study(site, DEFAULT_PATIENT, "20250714", fluid=True)
    )
    record_decision(
        site, earlier.id, "dr.lee", compute_findings_token(earlier), Urgency.NONE, "an artefact"
    )
    page = get_page_text(
        clinician.get(f"/studies/{create_scanned_study(site, DEFAULT_PATIENT, fluid=True)}")
    )
    assert "Fluid new since 14 Jul 2025" in page


def test_report_versions_show_deliveries(site, clinician):
    study = factories.load_study(site, create_scanned_study(site, DEFAULT_PATIENT))
    common = {"study_id": study.id, "summary": study.summary, "instance_count": 1}
    insert_rows(site, Report(version=1, **common), Report(version=2, **common))
    sent = {"study_id": study.id, "destination": "pacs"}
    insert_rows(
        site,
        Delivery(report_id=1, state=DeliveryState.SENT, **sent),
        Delivery(report_id=2, state=DeliveryState.FAILED, last_error="0xA900", **sent),
    )
    expected = "Version 2 Current .* Failed to pacs 0xA900 .* Version 1 Replaced .* Sent to pacs"
    assert re.search(expected, get_page_text(clinician.get("/studies/1")))


def test_acknowledge_closes_study_and_override_requires_reason(site, clinician):
    create_scanned_study(site, DEFAULT_PATIENT, fluid=True)
    page, action = clinician.get("/studies/1"), "/studies/1/decisions"
    assert "needs a reason" in submit_form(clinician, page, action, urgency="none", reason=" ").text
    assert submit_form(clinician, page, action).headers["Location"] == "/?decided=1"
    assert not factories.load_study(site, 1).is_open
    submit_form(clinician, clinician.get("/studies/1"), action, urgency="routine", reason="a cyst")
    assert factories.load_study(site, 1).urgency is Urgency.ROUTINE
    assert "The machine's result: Urgent" in get_page_text(clinician.get("/studies/1"))
    assert list_audit_entries(site)[-2:] == [
        ("dr.lee", "acknowledge", 1),
        ("dr.lee", "override", 1),
    ]


def test_stale_decision_is_rejected_with_text_preserved(site, clinician):
    factories.create_graded_study(
        site, visit := factories.make_study_identity(), factories.make_line_scan()
    )
    page = clinician.get("/studies/1")
    factories.create_graded_study(site, visit, factories.make_line_scan(Eye.LEFT, fluid=True))
    response = submit_form(
        clinician, page, "/studies/1/decisions", urgency="none", reason="looks dry"
    )
    assert response.status_code == 409
    assert re.search(
        "findings have changed .* looks dry .* Left eye: fluid", get_page_text(response)
    )
    assert factories.load_rows(site, Decision) == []


def test_withdrawn_study_offers_no_decision(site, clinician):
    withdraw_study(
        site, create_scanned_study(site, DEFAULT_PATIENT, fluid=True), "admin", "wrong patient"
    )
    page = get_page_text(clinician.get("/studies/1"))
    assert "wrong patient . Do not use these results" in page
    assert "Acknowledge" not in page


def test_dicom_text_is_escaped_on_every_page(site, administrator):
    markup = '"><b id=planted>{{7*7}}'
    patient = PatientIdentity(markup, markup, markup, markup, markup)
    identity = replace(
        factories.make_study_identity(patient), accession_number=markup, description=markup
    )
    failed = factories.make_instance_result(Kind.OCT, status=GradeStatus.FAILED, reason=markup)
    factories.create_graded_study(
        site, identity, replace(failed, source=replace(failed.source, model=markup))
    )
    page = administrator.get("/studies/1")
    submit_form(administrator, page, "/studies/1/decisions", urgency="none", reason=markup)
    for path in ("/studies/1", "/?show=all", f"/?q={markup}", "/audit", "/studies/1/merge"):
        page = administrator.get(path)
        assert "<b id=planted>" not in page.text
        assert "&lt;b id=planted&gt;{{7*7}}" in page.text


def test_viewer_url_quotes_values():
    config = Config(
        web={"viewer_url": "https://pacs.example/?s={study_instance_uid}&p={patient_id}"}
    )
    link = build_viewer_url(config, StudyIdentity("1.2", PatientIdentity("a&b=/{issuer} é")))
    assert link == "https://pacs.example/?s=1.2&p=a%26b%3D%2F%7Bissuer%7D%20%C3%A9"
    assert build_viewer_url(config, StudyIdentity("1.2")) is None


def test_frame_is_served_with_and_without_heatmap(site, clinician):
    base = f"/studies/1/images/{store_fluid_volume(site, factories.make_study_identity()).id}"
    assert (decode_image(clinician.get(f"{base}/3")) == 80).all()
    red, _, blue = decode_image(clinician.get(f"{base}/3?heatmap=true"))[248, 256]
    assert blue - red > 100
    assert (decode_image(clinician.get(f"{base}/0?heatmap=true")) == 20).all()
    assert clinician.get(f"{base}/7").status_code == 404
    scan_map = clinician.get("/studies/1/maps/2").json()
    assert (scan_map["caption"], len(scan_map["lines"])) == ("On the localizer", 7)
    assert list_audit_entries(site).count(("dr.lee", "view study", 1)) == 1


def test_undecoded_instance_is_not_decoded_by_web_process(site, clinician, monkeypatch):
    monkeypatch.setattr(study_images, "read_frames", lambda *_: pytest.fail("it was decoded"))
    results = [
        factories.make_instance_result(Kind.OCT, status=s, reason="why")
        for s in GradeStatus
        if s != "graded"
    ]
    factories.create_graded_study(site, visit := factories.make_study_identity(), *results)
    factories.receive_instance(site, visit)
    create_scanned_study(site, make_patient(2))
    assert [clinician.get(f"/studies/1/images/{n}/0").status_code for n in range(1, 6)] == [404] * 5
    assert "/images/" not in clinician.get("/studies/1").text


def test_deleted_or_damaged_file_is_explained(site, clinician):
    create_scanned_study(site, DEFAULT_PATIENT)
    assert clinician.get("/studies/1/images/1/0").status_code == 410
    update_rows(site, Instance, file=None)
    assert "no longer kept" in clinician.get("/studies/1").text


def test_unknown_study_returns_404(any_site, create_logged_in_client):
    browser = create_logged_in_client(any_site)
    assert [browser.get(f"/studies/{n}").status_code for n in (5, 10**30)] == [404, 422]


def test_page_and_api_show_stored_result_after_triage_code_changes(site, clinician):
    study = factories.load_study(site, create_scanned_study(site, DEFAULT_PATIENT, fluid=True))
    stored_reason = TriageReason(Urgency.ROUTINE, "amd", "as an older rule had it")
    eye = study.summary.eyes[0].replace_reasons([stored_reason])
    summary = replace(study.summary, urgency=Urgency.ROUTINE, eyes=(eye,))
    update_rows(site, Study, summary=summary, urgency=Urgency.ROUTINE)
    assert "Right eye Routine As an older rule" in get_page_text(clinician.get("/studies/1"))
    assert clinician.get("/api/studies/1").json()["eyes"][0]["urgency"] == "routine"


def test_pdf_of_current_report_is_downloaded_and_audited(site, clinician):
    create_scanned_study(site, DEFAULT_PATIENT, fluid=True)
    assert clinician.get("/studies/1/report.pdf").status_code == 404
    run_queued_jobs(site)
    assert "Download PDF" in clinician.get("/studies/1").text
    response = clinician.get("/studies/1/report.pdf")
    assert (response.headers["Content-Type"], response.content[:5]) == ("application/pdf", b"%PDF-")
    assert clinician.get("/api/studies/1/report.pdf").content == response.content
    assert ("dr.lee", "download report", 1) in list_audit_entries(site)


def test_older_visits_are_listed_on_request(site, clinician, monkeypatch):
    monkeypatch.setattr("maculink.web.study_page._MAX_SHOWN_VISITS", 1)
    for visit_date in ("20260101", "20260201", "20260301"):
        create_scanned_study(site, DEFAULT_PATIENT, visit_date)
    assert "Show all 2" in clinician.get("/studies/3").text
    assert 'href="/studies/1"' in clinician.get("/studies/3?all_visits=true").text
