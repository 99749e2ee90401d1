import re

import pytest

from maculink.db.models.care import BlindRead
from maculink.db.models.studies import Study
from tests.support import factories
from tests.web.helpers import (
    create_scanned_study,
    decode_image,
    get_page_text,
    list_audit_entries,
    make_patient,
    store_measured_volume,
    submit_form,
    update_rows,
)


@pytest.fixture
def site(make_site):
    return make_site(mode="silent")


def test_concealed_pages_are_identical_for_wet_and_dry_scans(make_site, create_logged_in_client):
    pages = []
    for srf_um in (0, 120):
        site = make_site(mode="silent")
        create_scanned_study(site, make_patient(2), "20260105", amd=True)
        store_measured_volume(site, factories.make_study_identity(date="20260105"), srf_um)
        client = create_logged_in_client(site)
        paths = "/", "/?show=all", "/?urgency=urgent", "/?group=referrals", "/studies/2"
        html = "".join(client.get(path).text for path in paths)
        # Tokens, UIDs and times differ between any two sites.
        pages.append(re.sub(r"[0-9a-f]{16,}|2\.25\.\d+|\d\d:\d\d(:\d\d)?|\d+ min", "", html))
        pages.append(client.get("/studies/2/maps/3?thickness=true").text)
        assert (decode_image(client.get("/studies/2/images/3/6?outlines=true")) == 60).all()
        assert client.get("/studies/2/report.pdf").status_code == 409
    assert pages[:2] == pages[2:]
    assert "Silent mode" in pages[0]


def test_read_is_recorded_before_result_is_shown(site, clinician):
    create_scanned_study(site, make_patient(1), fluid=True)
    page = clinician.get("/studies/1")
    response = submit_form(clinician, page, "/studies/1/reads")
    assert (response.status_code, "error-right_urgency" in response.text) == (422, True)
    assert "fluid on OCT" not in response.text
    submit_form(clinician, page, "/studies/1/reads", right_urgency="routine", right_amd="true")
    (read,) = factories.load_rows(site, BlindRead)
    assert (read.urgency, read.findings["amd"], read.findings["fluid"]) == ("routine", True, False)
    text = get_page_text(clinician.get("/studies/1"))
    assert re.search("fluid on OCT.* Blind read by dr.lee : Routine AMD", text)
    assert "(1 urgent)" in clinician.get("/").text


def test_revealing_result_is_audited_and_prevents_read(site, clinician):
    create_scanned_study(site, make_patient(1), fluid=True)
    page = clinician.get("/studies/1")
    submit_form(clinician, page, "/studies/1/reveal")
    assert ("dr.lee", "reveal result", 1) in list_audit_entries(site)
    assert submit_form(clinician, page, "/studies/1/reads", right_urgency="none").status_code == 409


def test_later_visit_does_not_reveal_unread_earlier_visit(site, clinician):
    create_scanned_study(site, make_patient(1), "20260105", fluid=True)
    create_scanned_study(site, make_patient(1), "20260216")
    submit_form(clinician, clinician.get("/studies/2"), "/studies/2/reveal")
    assert not re.search("resolved|was found|fluid on OCT", clinician.get("/studies/2").text)


def test_live_site_conceals_nothing(make_site, create_logged_in_client):
    create_scanned_study(site := make_site(), make_patient(1), fluid=True)
    update_rows(site, Study, is_awaiting_read=True, is_silent=True)
    page = create_logged_in_client(site).get("/").text
    assert ("(1 urgent)" in page, "Silent mode" in page) == (True, False)


def test_only_administrator_releases_study(site, clinician, administrator):
    create_scanned_study(site, make_patient(1))
    page = clinician.get("/studies/1")
    assert "Release and send" not in page.text
    assert submit_form(clinician, page, "/studies/1/release").status_code == 403
    page = administrator.get("/studies/1")
    assert submit_form(administrator, page, "/studies/1/release").status_code == 303
    assert factories.load_study(site, 1).released_at
    assert "Release and send" not in administrator.get("/studies/1").text
