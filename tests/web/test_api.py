import numpy as np

from maculink.auth import accounts
from maculink.db.models.studies import Instance
from maculink.demo import datasets as devices
from maculink.domain.results import Eye
from tests.support import factories
from tests.support.factories import DEFAULT_PATIENT
from tests.web.helpers import (
    PASSWORD,
    create_bearer_header,
    create_scanned_study,
    create_two_eye_study,
    list_audit_entries,
    make_patient,
)


def test_lists_worklist_and_study_as_json(site, create_client):
    create_scanned_study(site, DEFAULT_PATIENT, "20250714")
    create_scanned_study(site, DEFAULT_PATIENT, fluid=True)
    client, token = create_client(site), create_bearer_header(site, "read")
    first = client.get("/api/studies?limit=1", headers=token).json()
    (urgent,) = first["studies"]
    assert (urgent["id"], urgent["urgency"], urgent["new_fluid"]) == (2, "urgent", True)
    second = client.get("/api/studies", params={"after": first["next"]}, headers=token).json()
    assert ([study["id"] for study in second["studies"]], second["next"]) == ([1], None)
    detail = client.get("/api/studies/2", headers=token).json()
    fluid = detail["acquisitions"][0]["findings"]["fluid"]
    assert (fluid["present"], fluid["probability"]) == (True, 0.99)
    assert [visit["id"] for visit in detail["earlier"]] == [1]
    assert list_audit_entries(site)[-1] == ("token for-read", "view study", 2)
    paths = client.get("/openapi.json", headers=token).json()["paths"]
    assert "/api/studies/{study_id}/decisions" in paths
    assert "/login" not in paths


def test_token_scope_limits_routes(site, create_client):
    accounts.create_user(site, "dr.lee", PASSWORD, "clinician")
    client = create_client(site)
    calls = [
        ("GET", "/api/studies"),
        ("POST", "/api/studies/1/decisions"),
        ("GET", "/metrics"),
        ("POST", "/dicom-web/studies"),
    ]
    allowed = {"read": [0, 2], "decide": [0, 1, 2], "metrics": [2], "send": [3]}
    for scope, expected in allowed.items():
        token = create_bearer_header(site, scope, "dr.lee")
        status_codes = [client.request(*call, headers=token).status_code for call in calls]
        assert [n for n, status in enumerate(status_codes) if status != 403] == expected
        assert client.get("/", headers=token).status_code == 303


def test_stow_accepts_body_above_form_limit(site, create_client, tmp_path):
    opt = devices.build_spectralis_opt(np.zeros((496, 512), np.uint8), devices.create_study())
    content = devices.save_dataset(opt, tmp_path / "scan.dcm").read_bytes()
    body = b"--b\r\nContent-Type: application/dicom\r\n\r\n" + content + b"\r\n--b--\r\n"
    kind = {"Content-Type": 'multipart/related; type="application/dicom"; boundary=b'}
    device = create_client(site)
    for token, status in (({}, 401), (create_bearer_header(site, "send"), 200)):
        sent = device.post("/dicom-web/studies", content=body, headers=kind | token)
        assert sent.status_code == status
    assert ["for-send" in row.sender for row in factories.load_rows(site, Instance)] == [True]


def test_token_rejected_after_revocation_or_user_disabled(site, clinician):
    own, shared = create_bearer_header(site, "decide", "dr.lee"), create_bearer_header(site, "read")
    accounts.revoke_token(site, "for-read", "admin")
    assert clinician.get("/api/studies", headers=shared).status_code == 401
    assert clinician.get("/api/studies", headers=own).status_code == 200
    accounts.set_disabled(site, "dr.lee", True, "admin")
    assert clinician.get("/api/studies", headers=own).status_code == 401


def test_decision_requires_current_findings_token(site, clinician, create_client):
    client, token = create_client(site), create_bearer_header(site, "decide", "dr.lee")

    def post(**decision):
        return client.post("/api/studies/1/decisions", json=decision, headers=token)

    factories.create_graded_study(
        site, visit := factories.make_study_identity(), factories.make_line_scan()
    )
    seen = client.get("/api/studies/1", headers=token).json()["findings_token"]
    assert post(findings_token=seen, urgency="urgent").status_code == 422
    assert post(findings_token=seen, urgncy="urgent").status_code == 422
    decided = post(findings_token=seen, urgency="routine", reason="drusen").json()
    assert (decided["open"], decided["urgency"], decided["machine_urgency"]) == (
        False,
        "routine",
        "none",
    )
    assert decided["decision"]["username"] == "dr.lee (token for-decide)"
    factories.create_graded_study(site, visit, factories.make_line_scan(Eye.LEFT, fluid=True))
    assert post(findings_token=seen).status_code == 409


def test_decision_by_eye_and_bulk_acknowledgement(site, clinician):
    create_two_eye_study(site)
    create_scanned_study(site, make_patient(2))
    clinician.headers.update(create_bearer_header(site, "decide", "dr.lee"))
    studies = [
        {"id": study["id"], "findings_token": study["findings_token"]}
        for study in clinician.get("/api/studies").json()["studies"]
    ]
    response = clinician.post("/api/acknowledgements", json={"studies": studies})
    assert response.json() == {"acknowledged": [2], "refused": [1]}

    def post_decision(**eye):
        body = {"findings_token": studies[0]["findings_token"], "eyes": [eye]}
        return clinician.post("/api/studies/1/decisions", json=body)

    assert post_decision(eye="R", findings={"drusen": True}).status_code == 422
    detail = post_decision(eye="R", findings={"fluid": False}, outcome="monitor").json()
    right, left = detail["eyes"]
    assert (right["urgency"], right["effective_urgency"]) == ("urgent", "none")
    assert right["decision"]["corrected_findings"] == {"fluid": False}
    assert (detail["decision"]["eyes"][0]["outcome"], left["decision"]) == ("monitor", None)
