import re

from maculink.db.models.studies import Decision
from maculink.domain.results import Eye, Outcome, Urgency
from maculink.worklist.csv_export import export_csv
from tests.support import factories
from tests.web.helpers import (
    create_scanned_study,
    create_two_eye_study,
    get_page_text,
    make_patient,
    submit_form,
)
from tests.worklist.helpers import parse_csv

ACTION = "/studies/1/decisions"
BOTH_EYES = {"right_included": "true", "left_included": "true"}


def test_decision_corrects_finding_and_names_outcome_by_eye(site, clinician):
    create_two_eye_study(site)
    fields = {"right_fluid": "false", "right_outcome": "monitor", "left_outcome": "discharge"}
    page = clinician.get("/studies/1")
    submit_form(clinician, page, ACTION, reason="a shadow", **BOTH_EYES, **fields)
    right, left = factories.load_rows(site, Decision)[0].details.eyes
    assert (right.corrected_findings, right.override_reason) == ({"fluid": False}, "a shadow")
    assert (left.eye, left.outcome, left.override_reason) == (Eye.LEFT, Outcome.DISCHARGE, None)
    study = factories.load_study(site, 1)
    assert (study.urgency, study.is_open) == (Urgency.NONE, False)
    assert "Fluid Not found Corrected" in get_page_text(clinician.get("/studies/1"))
    (row,) = parse_csv(b"".join(export_csv(site, "admin")))
    assert (row["right_corrected_findings"], row["left_outcome"]) == ("fluid:no", "discharge")
    worklist = get_page_text(clinician.get("/?show=all"))
    assert re.search("Set by dr.lee: a shadow Outcome: Monitor .* Outcome: Discharge", worklist)


def test_decision_for_one_eye_returns_to_study_for_other_eye(site, clinician):
    create_two_eye_study(site)
    response = submit_form(clinician, clinician.get("/studies/1"), ACTION, left_included="true")
    assert response.headers["Location"] == "/studies/1?decided=1"
    assert factories.load_study(site, 1).urgency is Urgency.URGENT


def test_page_older_than_colleagues_decision_is_refused(site, clinician, create_logged_in_client):
    create_two_eye_study(site)
    colleague, old_page = create_logged_in_client(site, "dr.roy"), clinician.get("/studies/1")
    submit_form(colleague, colleague.get("/studies/1"), ACTION, urgency="none", reason="artefact")
    response = submit_form(clinician, old_page, ACTION, **BOTH_EYES)
    assert response.status_code == 409
    assert "dr.roy has recorded a decision" in response.text
    assert [decision.username for decision in factories.load_rows(site, Decision)] == ["dr.roy"]


def test_double_submission_makes_one_decision(site, clinician):
    create_two_eye_study(site)
    page, fields = clinician.get("/studies/1"), BOTH_EYES | {"right_fluid": "false"}
    assert [submit_form(clinician, page, ACTION, **fields).status_code for _ in "12"] == [303, 303]
    assert len(factories.load_rows(site, Decision)) == 1


def test_reason_of_500_characters_with_line_breaks_is_accepted(site, clinician):
    create_scanned_study(site, make_patient(1), fluid=True)
    page, reason = clinician.get("/studies/1"), "\r\n".join(["é" * 49] * 10) + "."
    response = submit_form(clinician, page, ACTION, urgency="none", reason=f"{reason}!")
    assert response.status_code == 422
    assert re.search('id="error-reason"[^<]*at most 500 characters', response.text)
    assert f"{'é' * 49}.!</textarea>" in response.text
    submit_form(clinician, page, ACTION, urgency="none", reason=reason)
    assert len(factories.load_rows(site, Decision)[0].override_reason) == 500


def test_invalid_value_is_shown_beside_its_field_with_other_values_kept(site, clinician):
    create_two_eye_study(site)
    page, fields = clinician.get("/studies/1"), BOTH_EYES | {"reason": "", "left_outcome": "refer"}
    for invalid, field_name in (
        ({"right_urgency": "soon"}, "right_urgency"),
        ({"right_urgency": "none"}, "reason"),
        ({"right_included": "", "left_included": ""}, "scope"),
    ):
        response = submit_form(clinician, page, ACTION, **fields | invalid)
        assert response.status_code == 422
        assert re.findall(r'id="error-(\w+)"', response.text) == [field_name]
        assert 'value="refer" selected' in response.text


def test_decision_leads_to_next_open_study_of_filtered_list(site, clinician):
    for number, has_amd in enumerate((True, True, False, True), 1):
        create_scanned_study(site, make_patient(number), amd=has_amd)
    assert 'href="/studies/2?urgency=routine"' in clinician.get("/?urgency=routine").text
    url, visited = "/studies/2?urgency=routine", []
    while url.startswith("/studies"):
        page = clinician.get(url)
        action = re.search(r'action="(/studies/\d/decisions[^"]*)"', page.text)[1]
        visited.append(url := submit_form(clinician, page, action).headers["Location"])
    assert visited == ["/studies/4?urgency=routine&decided=2", "/?urgency=routine&decided=4"]
    assert "Your decision for Patient, No4 was recorded" in get_page_text(clinician.get(url))


def test_unflagged_studies_are_acknowledged_together_unless_changed(site, clinician):
    create_scanned_study(site, make_patient(1))
    identity = factories.make_study_identity(make_patient(2))
    factories.create_graded_study(site, identity, factories.make_line_scan())
    create_scanned_study(site, make_patient(3), amd=True)
    page = clinician.get("/")
    selected = dict(re.findall(r'name="(study_\d)" value="([^"]+)"', page.text))
    assert list(selected) == ["study_1", "study_2"]
    factories.create_graded_study(site, identity, factories.make_line_scan(Eye.LEFT, fluid=True))
    url = submit_form(clinician, page, "/acknowledgements", **selected).headers["Location"]
    assert re.search("Acknowledged: 1 .* Not acknowledged: 1", get_page_text(clinician.get(url)))
    assert [factories.load_study(site, n).is_open for n in (1, 2, 3)] == [False, True, True]
