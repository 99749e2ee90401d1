"""Sending alerts as JSON, signed with HMAC-SHA256 over the timestamp and the body."""

import hmac
import json
import time
from dataclasses import asdict
from datetime import date

import httpx

from maculink.config.settings import AlertChannel
from maculink.delivery.base import DeliveryClient
from maculink.delivery.http_client import HttpEndpoint
from maculink.domain.alerts import AlertMessage
from maculink.domain.formatting import format_verification, list_corrections
from maculink.domain.results import EyeDecision
from maculink.domain.summary import EyeSummary


class WebhookClient(DeliveryClient):
    def __init__(self, channel: AlertChannel) -> None:
        assert channel.secret
        self._key = channel.secret.get_secret_value().encode()
        self._endpoint = HttpEndpoint(channel, httpx.URL(str(channel.url)))

    def connect(self) -> None:
        """Each request opens its own connection."""

    def close(self) -> None:
        self._endpoint.close()

    def check(self) -> str:
        """Connect only: a receiver may page someone for any request."""
        self._endpoint.check_connection()
        return f"{self._endpoint} accepts connections. Nothing was sent, so the secret is untested."

    def send_alert(self, alert: AlertMessage) -> None:
        body, timestamp = _build_body(alert), str(int(time.time()))
        signature = hmac.new(self._key, f"{timestamp}.".encode() + body, "sha256").hexdigest()
        headers = {
            "Content-Type": "application/json",
            "Maculink-Timestamp": timestamp,
            "Maculink-Signature": f"sha256={signature}",
        }
        self._endpoint.raise_for_status(self._endpoint.post(body, headers), "the alert")


def _build_body(alert: AlertMessage) -> bytes:
    identity, summary = alert.identity, alert.summary
    body = {
        "id": alert.id,
        "cause": alert.cause,
        "created_at": alert.created_at.isoformat(timespec="seconds"),
        "headline": alert.headline,
        "urgency": summary.urgency,
        "reason": summary.reason,
        "patient": asdict(identity.patient),
        "study": {
            "id": alert.study_id,
            "study_instance_uid": identity.study_instance_uid,
            "accession_number": identity.accession_number,
            "date": identity.date,
        },
        "eyes": [_serialize_eye(eye) for eye in summary.eyes],
        "models": [asdict(model) for model in summary.models],
        "verified_by": summary.verifier,
        "notice": format_verification(summary),
    }
    return json.dumps(body, default=date.isoformat).encode()


def _serialize_eye(eye: EyeSummary) -> dict[str, object]:
    return {
        "eye": eye.eye,
        "urgency": eye.urgency,
        "reason": eye.reason,
        "review_kind": eye.review_kind,
        "areds_step": eye.areds_step,
        "findings": {name: asdict(finding) for name, finding in eye.findings.items()},
        "measurements": eye.measurements and asdict(eye.measurements),
        "trend": eye.trend and asdict(eye.trend),
        "is_under_treatment": eye.is_under_treatment,
        "decision": eye.decision and _serialize_decision(eye.decision),
    }


def _serialize_decision(decision: EyeDecision) -> dict[str, object]:
    return {
        "clinician": decision.clinician,
        "decided_at": decision.decided_at.isoformat(timespec="seconds"),
        "urgency": decision.urgency,
        "outcome": decision.outcome,
        "corrected_findings": list_corrections(decision),
        "reason": decision.override_reason,
    }
