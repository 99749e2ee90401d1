import re
from dataclasses import replace

from tests.support.factories import DEFAULT_PATIENT
from tests.web.helpers import create_scanned_study, get_form_value, get_page_text, submit_form


def test_administrator_merges_records_and_undoes_merge(any_site, create_logged_in_client):
    client = create_logged_in_client(any_site, "admin", "administrator")
    duplicate = replace(DEFAULT_PATIENT, id="TEMP7", birth_date="19450203")
    create_scanned_study(any_site, duplicate, "20260105", fluid=True)
    create_scanned_study(any_site, DEFAULT_PATIENT, "20260216")
    page, action = client.get("/studies/2/merge"), "/studies/2/merge"
    assert "TEMP7 CLINIC 3 Feb 1945 Differs" in get_page_text(page)
    source = get_form_value(page, "source")
    assert submit_form(client, page, action, source=source).status_code == 422
    submit_form(client, page, action, source=source, confirmed="true")
    assert "Fluid resolved since 5 Jan 2026" in client.get("/studies/2").text
    assert submit_form(client, page, action, source=source, confirmed="true").status_code == 409

    page = client.get("/studies/1/merge")
    assert re.search("P1 .* Undo merge .* TEMP7", get_page_text(page))
    submit_form(client, page, re.search(r'action="([^"]*/undo)"', page.text)[1])
    assert client.get("/api/studies/2").json()["earlier"] == []


def test_clinician_cannot_merge(site, clinician):
    create_scanned_study(site, DEFAULT_PATIENT)
    page = clinician.get("/studies/1")
    assert clinician.get("/studies/1/merge").status_code == 403
    for action in ("/studies/1/merge", "/studies/1/merges/1/undo"):
        assert submit_form(clinician, page, action).status_code == 403
