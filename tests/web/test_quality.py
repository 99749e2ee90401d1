from tests.quality.helpers import create_mixed_decisions
from tests.web.helpers import get_page_text, list_audit_entries


def test_page_shows_agreement_plots_and_linked_misses(site, administrator):
    missed_id = create_mixed_decisions(site, second_model="<script>")
    page = administrator.get("/quality")
    assert "Fluid 66.7% (21 to 94), 2 of 3" in get_page_text(page)
    assert f'href="/studies/{missed_id}"' in page.text
    assert "data:image/svg+xml" in page.text
    assert "<script>" not in page.text


def test_empty_site_has_page_and_audited_pdf(site, administrator):
    assert "No clinician has read" in administrator.get("/quality").text
    assert administrator.get("/quality.pdf").content.startswith(b"%PDF")
    assert ("admin", "export", None) in list_audit_entries(site)


def test_reversed_dates_show_error_beside_field(administrator):
    page = administrator.get("/quality.pdf?since=2026-02-01&until=2026-01-01")
    assert page.status_code == 400
    assert 'value="2026-01-01" aria-invalid' in page.text


def test_clinician_is_refused(clinician):
    assert {clinician.get(path).status_code for path in ("/quality", "/quality.pdf")} == {403}
