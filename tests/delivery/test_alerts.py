import hashlib
import hmac
import json
import re
from dataclasses import replace
from datetime import UTC, date, datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import hl7
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maculink.config.settings import AlertChannel
from maculink.db.models.studies import AlertCause
from maculink.delivery import hl7_message
from maculink.domain.alerts import AlertMessage
from maculink.domain.identity import PatientIdentity, StudyIdentity
from maculink.domain.results import EyeDecision, Outcome, Urgency
from maculink.domain.summary import StudySummary
from maculink.domain.trend import EyeTrend, FluidTrend, ScanSummary
from maculink.jobs.deliver import run_delivery_job
from maculink.network.tls import create_server_context
from maculink.outbox import attempts
from maculink_models.types import EtdrsThickness, Measurements
from tests.delivery.factories import (
    PATIENT,
    advance_retry_times,
    get_single_delivery,
    make_urgent_summary,
    queue_alert,
    queue_report,
)
from tests.delivery.mock_servers import MockHttpHandler, MockMllpHandler, run_receiver

MANUAL = Path(__file__).parents[2] / "docs" / "alerts.md"


def parse_frame(frame):
    assert (frame[:1], frame[-2:]) == (b"\x0b", b"\x1c\r")
    return hl7.parse(frame[1:-2], encoding="utf-8")


def make_ack_responder(code, change=lambda text: text):
    return lambda frame: b"\x0b%s\x1c\r" % change(str(parse_frame(frame).create_ack(code))).encode()


def get_observations(message):
    numbers = range(1, len(message.segments("OBX")) + 1)
    return {message[f"OBX{n}.F3.R1.C1"]: message[f"OBX{n}.F5.R1.C1"] for n in numbers}


def build_message(cause="urgent", summary=None, patient=PATIENT, **channel_settings):
    identity = StudyIdentity("1.2.3", patient, "20260112", accession_number="A77")
    created = datetime(2026, 1, 12, 8, 31, 5, tzinfo=UTC)
    alert = AlertMessage("ab" * 16, cause, created, 7, identity, summary or make_urgent_summary())
    channel = AlertChannel(name="ehr", host="127.0.0.1", port=2575, **channel_settings)
    return hl7.parse(
        hl7_message.build_oru_message(alert, channel, ZoneInfo("Europe/Berlin")), encoding="utf-8"
    )


def make_hl7_site(make_site, receiver, **overrides):
    return make_site(
        alerts=[{"name": "ehr", "host": "127.0.0.1", "port": receiver.port} | overrides]
    )


def test_message_identifies_patient_study_and_eyes():
    message = build_message()

    assert str(message.segment("MSH")) == (
        "MSH|^~\\&|MACULINK||||20260112093105+0100||ORU^R01^ORU_R01|abababababababababab|P|2.5.1"
        "||||||UNICODE UTF-8"
    )
    assert message["MSH.F18"] == "UNICODE UTF-8"
    assert str(message.segment("PID")) == "PID|1||4711^^^HEYEX^MR||Müller^Käthe||19450302|F"
    assert [message[f"OBR.F{n}"] for n in (3, 7, 18, 25)] == ["7", "20260112", "A77", "P"]
    observations = get_observations(message)
    assert (observations["URGENCY"], message["OBX2.F8"], observations["113014"]) == (
        "urgent",
        "AA",
        "1.2.3",
    )
    assert observations["EYE-R"].startswith("Urgent: ")
    assert observations["EYE-L"] == "Not received"
    assert "Unverified" in observations["NOTICE"]


def test_withdrawal_marks_urgency_as_wrong():
    message = build_message("withdrawn", StudySummary(Urgency.REVIEW, "Withdrawn: wrong patient"))

    assert (message["OBR.F25"], message["OBX2.F5"], message["OBX2.F11"]) == ("C", '""', "W")
    assert "EYE-R" not in get_observations(message)


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("Doe^Jane^Q^Dr^III", "Doe^Jane^Q^III^Dr"),
        ("Yamada^Tarou=山田^太郎", "Yamada^Tarou^^^^^^A~山田^太郎^^^^^^I"),
        ("", ""),
    ],
)
def test_dicom_name_is_converted_to_hl7(name, field):
    patient = PatientIdentity(name=name, birth_date="00000000", sex="?")

    assert str(build_message(patient=patient).segment("PID")) == f"PID|1||||{field}|||U"


@settings(max_examples=40)
@given(st.text("|^~\\&\r\n\x0b\x1cXF.é山 ", min_size=1).map("a{}z".format))
def test_delimiters_in_text_are_escaped(text):
    summary = replace(make_urgent_summary(), reason=text)
    message = build_message(summary=summary, patient=PatientIdentity(text, text, "Doe"))

    assert len(message) == len(build_message())
    assert message["PID.F3.R1.C1"] == message["PID.F3.R1.C4"] == text
    assert get_observations(message)["REASON"] == text
    assert not re.search("[\n\x0b\x1c]", str(message))


@pytest.mark.parametrize("cause", AlertCause)
def test_every_cause_is_sent_by_both_protocols(make_site, cause):
    with (
        run_receiver(MockMllpHandler, make_ack_responder("AA")) as ehr,
        run_receiver(MockHttpHandler, lambda _: (204, {}, b"")) as hook,
    ):
        site = make_site(
            alerts=[
                {"name": "ehr", "host": "127.0.0.1", "port": ehr.port, "causes": [cause.value]},
                {
                    "name": "hook",
                    "url": hook.get_url(),
                    "secret": "s3cret",
                    "causes": [cause.value],
                },
            ]
        )
        queue_alert(site, cause)
        run_delivery_job(site, "ehr"), run_delivery_job(site, "hook")

    message, body = parse_frame(ehr.requests[0]), json.loads(hook.requests[0].body)
    assert get_observations(message)["CAUSE"] == body["cause"] == cause
    assert message["OBX1.F5.R1.C2"] == body["headline"]


@pytest.mark.parametrize(
    ("respond", "state", "expected_error"),
    [
        (make_ack_responder("AA"), "sent", None),
        (make_ack_responder("CA"), "sent", None),
        (
            make_ack_responder("AA", lambda text: text.replace("|", "#").replace("\r", "\r\n")),
            "sent",
            None,
        ),
        (make_ack_responder("AR"), "pending", "returned AR"),
        (make_ack_responder("CE"), "pending", "returned CE"),
        (
            make_ack_responder("AE", lambda text: text.strip() + "|no Müller"),
            "failed",
            "returned AE",
        ),
        (make_ack_responder("CR"), "failed", "returned CR"),
        (
            make_ack_responder("AA", lambda text: text.replace("AA|", "AA|0")),
            "pending",
            "not for message",
        ),
        (make_ack_responder("AA", lambda text: text.strip() + "-2"), "pending", "not for message"),
        (lambda frame: frame, "pending", "other than an HL7 ACK"),
        (lambda _: None, "pending", "closed the connection"),
    ],
)
def test_ack_code_determines_delivery_state(make_site, respond, state, expected_error):
    with run_receiver(MockMllpHandler, respond) as receiver:
        queue_alert(site := make_hl7_site(make_site, receiver))
        run_delivery_job(site, "ehr")

    row = get_single_delivery(site)
    assert row.state == state
    assert expected_error in row.last_error if expected_error else row.last_error is None
    assert "Müller" not in (row.last_error or "")


def test_retry_over_tls_sends_same_message(make_site, tls):
    with run_receiver(
        MockMllpHandler, make_ack_responder("AR"), create_server_context(tls.server)
    ) as receiver:
        queue_alert(site := make_hl7_site(make_site, receiver, tls=tls.client))
        run_delivery_job(site, "ehr")
        receiver.respond = make_ack_responder("AA")
        advance_retry_times(site)
        run_delivery_job(site, "ehr")

    assert receiver.requests[0] == receiver.requests[-1]
    assert (get_single_delivery(site).state, get_single_delivery(site).attempts) == (
        "sent",
        len(receiver.requests),
    )


def test_webhook_signature_matches_the_manual(make_site):
    statuses = iter((503, 200))
    with run_receiver(MockHttpHandler, lambda _: (next(statuses), {}, b"")) as hook:
        site = make_site(
            alerts=[{"name": "hook", "url": hook.get_url("/in?a=1"), "secret": "s3cret"}]
        )
        queue_alert(site)
        run_delivery_job(site, "hook")
        advance_retry_times(site)
        run_delivery_job(site, "hook")

    first, request = hook.requests
    assert (get_single_delivery(site).state, first.body, request.path) == (
        "sent",
        request.body,
        "/in?a=1",
    )
    signed = f"{request.headers['Maculink-Timestamp']}.".encode() + request.body
    digest = hmac.new(b"s3cret", signed, hashlib.sha256).hexdigest()
    assert request.headers["Maculink-Signature"] == f"sha256={digest}"

    exec(re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1], example := {})
    assert example["is_genuine"]("s3cret", request.headers, request.body)
    assert not example["is_genuine"]("s3cret", request.headers, request.body + b" ")

    body = json.loads(request.body)
    documented = json.loads(re.search(r"```json\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1])
    assert body.keys() == documented.keys()
    assert body["patient"]["name"] == "Müller^Käthe"
    assert body["eyes"][0].keys() == documented["eyes"][0].keys()
    assert body["eyes"][0]["findings"]["fluid"].items() >= {
        ("present", True),
        ("probability", 0.97),
    }


def test_refused_webhook_fails_the_delivery(make_site):
    with run_receiver(MockHttpHandler, lambda _: (422, {}, b"")) as hook:
        site = make_site(alerts=[{"name": "hook", "url": hook.get_url(), "secret": "s3cret"}])
        queue_alert(site)
        run_delivery_job(site, "hook")

    assert get_single_delivery(site).state == "failed"
    assert "refused the alert (HTTP 422)" in get_single_delivery(site).last_error


def make_follow_up_summary(verifier=None):
    """Return the summary of a treated right eye with measurements, a trend and maybe a decision."""
    summary = make_urgent_summary()
    measurements = Measurements(41.0, 112.5, 0.0, 0.00004, 0.11, 0.0, EtdrsThickness(central=319))
    trend = EyeTrend(
        3, date(2025, 12, 1), "f0", 42, FluidTrend.INCREASED, None, FluidTrend.INCREASED, -12
    )
    decision = verifier and EyeDecision(
        summary.eyes[0].eye,
        Urgency.URGENT,
        verifier,
        datetime(2026, 1, 12, 9, tzinfo=UTC),
        Outcome.REFER,
        {"amd": False},
    )
    eye = replace(
        summary.eyes[0],
        scan=ScanSummary("f1", True, True, measurements=measurements),
        trend=trend,
        is_under_treatment=True,
        decision=decision,
    )
    return replace(summary, eyes=(eye,), verifier=verifier)


def test_hl7_carries_measurements_and_trend():
    message = build_message(summary=make_follow_up_summary())

    observations = get_observations(message)
    assert observations.items() >= {
        ("IRF_NL-R", "41"),
        ("SRF_NL-R", "112.5"),
        ("PED_NL-R", "0"),
        ("IRF_MM2-R", "0"),
        ("THICKNESS_CENTRAL-R", "319"),
        ("FLUID_TREND-R", "increased"),
        ("SRF_TREND-R", "increased"),
        ("THICKNESS_CHANGE-R", "-12"),
        ("PREVIOUS_VISIT-R", "20251201"),
        ("INTERVAL-R", "42"),
        ("TREATMENT-R", "under_treatment"),
    }
    assert not observations.keys() & {"IRF_TREND-R", "THICKNESS_INNER_NASAL-R", "DECISION-R"}
    assert "|NM|SRF_NL-R^Right eye, SRF volume^99MACULINK||112.5|nL^nL^UCUM|" in str(message)


def test_webhook_carries_measurements_trend_and_decision(make_site):
    with run_receiver(MockHttpHandler, lambda _: (204, {}, b"")) as hook:
        channel = {"name": "hook", "url": hook.get_url(), "secret": "s", "causes": ["result"]}
        queue_report(site := make_site(alerts=[channel]), summary=make_follow_up_summary("ada"))
        run_delivery_job(site, "hook")

    body = json.loads(hook.requests[0].body)
    (eye,) = body["eyes"]
    assert (body["cause"], body["verified_by"]) == ("decision", "ada")
    assert (eye["measurements"]["srf_nl"], eye["measurements"]["thickness_um"]["central"]) == (
        112.5,
        319,
    )
    assert (eye["trend"]["fluid"], eye["trend"]["previous_visit_date"]) == (
        "increased",
        "2025-12-01",
    )
    assert eye["decision"]["outcome"] == "refer"
    assert eye["decision"]["corrected_findings"] == {"amd": False}


def test_decision_is_final_and_a_second_decision_corrects_it(make_site):
    with run_receiver(MockMllpHandler, make_ack_responder("AA")) as receiver:
        site = make_hl7_site(make_site, receiver, causes=["result"])
        study_id = queue_report(site, summary=make_follow_up_summary())
        for clinician in ("Ada|Lovelace", "bob"):
            queue_report(site, study_id=study_id, summary=make_follow_up_summary(clinician))
        run_delivery_job(site, "ehr")

    messages = [parse_frame(frame) for frame in receiver.requests]
    assert [message["OBR.F25"] for message in messages] == ["P", "F", "C"]
    final = messages[1]
    assert {str(segment[11]) for segment in final.segments("OBX")} == {"F"}
    assert final["OBR.F32.R1.C1.S1"] == "Ada|Lovelace"
    observations = get_observations(final)
    assert (observations["CAUSE"], observations["OUTCOME-R"]) == ("decision", "refer")
    assert observations["NOTICE"].startswith("Verified by Ada|Lovelace")


def test_correction_marks_the_urgency_as_corrected():
    message = build_message("corrected", StudySummary(Urgency.ROUTINE, "AMD without fluid."))

    assert [message[path] for path in ("OBR.F25", "OBX2.F5", "OBX2.F11")] == ["C", "routine", "C"]


def test_header_names_the_configured_facilities():
    message = build_message(
        sending_facility="EYES^1.2.3^ISO", receiving_application="E|HR", receiving_facility="MAIN"
    )

    assert str(message.segment("MSH")).startswith(
        "MSH|^~\\&|MACULINK|EYES^1.2.3^ISO|E\\F\\HR|MAIN|20260112"
    )


@pytest.mark.parametrize("code", ["AR", "CE"])
def test_repeated_rejection_fails_the_delivery_until_retry(make_site, code):
    with run_receiver(MockMllpHandler, make_ack_responder(code)) as receiver:
        queue_alert(site := make_hl7_site(make_site, receiver))
        for _ in range(attempts.MAX_REJECTIONS + 2):
            advance_retry_times(site)
            run_delivery_job(site, "ehr")
        row = get_single_delivery(site)
        assert (row.state, len(receiver.requests)) == ("failed", attempts.MAX_REJECTIONS)
        assert f"returned {code}" in row.last_error

        attempts.retry_failed_deliveries(site)
        run_delivery_job(site, "ehr")
        assert get_single_delivery(site).state == "pending"
