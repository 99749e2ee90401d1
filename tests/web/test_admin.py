import re
from datetime import UTC, datetime

import pytest

from maculink.db.models.studies import AuditEntry
from maculink.domain.identity import PatientIdentity
from tests.support import factories
from tests.web.helpers import (
    create_bearer_header,
    create_scanned_study,
    get_form_value,
    get_page_text,
    make_patient,
    submit_form,
    update_rows,
)
from tests.worklist.helpers import parse_csv


def test_download_escapes_formulas(site, administrator):
    create_scanned_study(site, PatientIdentity("+1", "@x", "=HYPERLINK(1)^Åse"))
    download = submit_form(
        administrator, administrator.get("/export"), "/export", since="", until=""
    )
    (row,) = parse_csv(download.content)
    cells = row["patient_id"], row["issuer"], row["patient_name"]
    assert cells == ("'+1", "'@x", "'=HYPERLINK(1)^Åse")


@pytest.mark.parametrize(
    ("since", "until", "message"),
    [("2026-02-01", "2026-01-31", "before the start date"), ("2026-02-01", "soon", "YYYY-MM-DD")],
)
def test_invalid_export_date_is_shown_beside_its_field(administrator, since, until, message):
    page = administrator.get("/export")
    response = submit_form(administrator, page, "/export", since=since, until=until)
    assert response.status_code == 422
    assert re.search(f'id="error-until"[^<]*{message}', response.text)
    assert get_form_value(response, "since") == since


def test_audit_trail_is_searched_by_patient_date_and_partial_user(site, clinician, administrator):
    for number in (1, 2):
        clinician.get(f"/studies/{create_scanned_study(site, make_patient(number))}")
    update_rows(site, AuditEntry, at=datetime(2026, 1, 12, 12, tzinfo=UTC))

    def search_patients(query):
        return re.findall(r"View study Patient, No(\d)", get_page_text(administrator.get(query)))

    assert search_patients("/audit?patient=P2") == ["2"]
    assert search_patients("/audit?actor=LEE&since=2026-01-12&until=2026-01-12") == ["2", "1"]
    assert search_patients("/audit?actor=lee&since=2026-01-14") == []


def test_refused_access_is_audited_once(site, clinician, administrator):
    for _ in range(2):
        clinician.get("/audit?patient=secret")
        clinician.get("/api/studies/7", headers={"Authorization": "Bearer wrong"})
    clinician.get("/api/studies", headers=create_bearer_header(site, "metrics"))
    entries = [e for e in factories.load_rows(site, AuditEntry) if e.action == "refused access"]
    assert [(entry.actor, entry.detail.removesuffix(" from 127.0.0.1")) for entry in entries] == [
        ("dr.lee", "GET /audit"),
        ("(unknown)", "GET /api/studies/{study_id}"),
        ("token for-metrics", "GET /api/studies"),
    ]
