"""Measurements, the trend and treatment, on the page, in the API and in the export."""

import re

import pytest

from maculink.worklist.csv_export import export_csv
from tests.web.helpers import (
    create_bearer_header,
    create_follow_up,
    create_scanned_study,
    decode_image,
    get_page_text,
    make_patient,
    submit_form,
)
from tests.worklist.helpers import list_study_ids, parse_csv


def test_page_api_and_export_agree_on_measurements_and_trend(site, clinician):
    create_follow_up(site)
    detail = clinician.get("/api/studies/2").json()
    (eye,) = detail["eyes"]
    srf_nl = eye["measurements"]["srf_nl"]
    assert eye["measurements"] == detail["acquisitions"][-1]["measurements"]
    assert (eye["trend"]["fluid"], eye["trend"]["interval_days"]) == ("decreased", 42)
    points = detail["histories"][0]["points"]
    assert points[0]["measurements"]["srf_nl"] == pytest.approx(2 * srf_nl, rel=0.01)
    assert "profile" not in detail["acquisitions"][-1]["bscans"][0]

    page = get_page_text(clinician.get("/studies/2"))
    assert "Fluid decreased since 5 Jan 2026 (6 weeks)" in page
    assert f"SRF {srf_nl:.0f} nL" in page
    assert f"5 Jan 2026: {points[0]['measurements']['srf_nl']:.0f} nL" in page
    assert re.search(r"Fluid Found Score \d+; the mark is the threshold", page)

    first, second = parse_csv(b"".join(export_csv(site, "admin")))
    assert (first["right_fluid_trend"], second["right_fluid_trend"]) == ("", "decreased")
    assert float(second["right_srf_nl"]) == srf_nl
    thickness = eye["measurements"]["thickness_um"]["central"]
    assert int(second["right_thickness_um_central"]) == thickness
    assert int(second["right_central_thickness_change_um"]) < 0
    assert second["left_srf_nl"] == ""


def test_fluid_outlines_and_thickness_map_are_served(site, clinician):
    create_follow_up(site)
    assert (decode_image(clinician.get("/studies/1/images/2/6")) == 60).all()
    red, _, blue = decode_image(clinician.get("/studies/1/images/2/6?outlines=true"))[248, 256]
    assert blue - red > 30
    assert "ETDRS" in clinician.get("/studies/1/maps/2?thickness=true").json()["caption"]


def test_treatment_and_injections_are_recorded_on_page(site, clinician):
    create_follow_up(site)
    referral_id = create_scanned_study(site, make_patient(2), fluid=True)
    page, eye_url = clinician.get("/studies/2"), "/studies/2/eyes/R"
    submit_form(clinician, page, f"{eye_url}/treatment")
    assert 2 in list_study_ids(site, group="treated")
    assert list_study_ids(site, group="referrals")[-1] == referral_id

    fields = {"right_injected_on": "2999-01-01", "right_drug": "<aflibercept>"}
    response = submit_form(clinician, page, f"{eye_url}/injections", **fields)
    assert (response.status_code, response.text.count("error-right_injected_on")) == (422, 2)
    fields["right_injected_on"] = "2026-01-12"
    submit_form(clinician, page, f"{eye_url}/injections", **fields)
    html = clinician.get("/studies/2").text
    assert "&lt;aflibercept&gt;" in html
    assert '<path class="injection" d="M0.1667 0v1"/>' in html  # one week of six
    submit_form(clinician, page, "/studies/2/injections/1/delete")
    assert "Injections: none recorded" in clinician.get("/studies/2").text


def test_treatment_and_injections_are_recorded_through_api(site, clinician):
    create_scanned_study(site, make_patient(1), fluid=True)
    clinician.headers.update(create_bearer_header(site, "decide", "dr.lee"))
    eye_url = "/api/studies/1/eyes/R"
    detail = clinician.put(f"{eye_url}/treatment", json={"under_treatment": True}).json()
    assert [history["under_treatment"] for history in detail["histories"]] == [True, False]
    future = clinician.post(f"{eye_url}/injections", json={"injected_on": "2999-01-01"})
    assert future.status_code == 422
    injection = clinician.post(f"{eye_url}/injections", json={"injected_on": "2026-01-12"}).json()
    assert clinician.get("/api/studies/1").json()["histories"][0]["injections"] == [injection]
    assert clinician.delete(f"/api/injections/{injection['id']}").status_code == 204
    assert clinician.get("/api/studies/1").json()["histories"][0]["injections"] == []
