"""An alert or a result as an HL7 v2.5.1 ORU^R01 message. A retry produces the same bytes."""

from datetime import tzinfo

from maculink.config.settings import AlertChannel
from maculink.delivery.hl7_encoding import Fields, format_code, format_field, format_segment
from maculink.delivery.hl7_observations import iter_observations
from maculink.domain.alerts import AlertMessage
from maculink.domain.formatting import parse_dicom_date
from maculink.domain.identity import PatientIdentity

# Result statuses, HL7 tables 0123 and 0085.
_PRELIMINARY, _FINAL, _CORRECTED = "P", "F", "C"


def get_control_id(alert: AlertMessage) -> str:
    return alert.id[:20]  # the maximum length of MSH-10


def build_oru_message(alert: AlertMessage, channel: AlertChannel, timezone: tzinfo) -> bytes:
    """Return the message in UTF-8, without MLLP framing."""
    created_at = f"{alert.created_at.astimezone(timezone):%Y%m%d%H%M%S%z}"
    header = {
        3: "MACULINK",
        4: _format_designator(channel.sending_facility),
        5: _format_designator(channel.receiving_application),
        6: _format_designator(channel.receiving_facility),
        7: created_at,
        9: "ORU^R01^ORU_R01",
        10: get_control_id(alert),
        11: "P",
        12: "2.5.1",
        18: "UNICODE UTF-8",
    }
    segments = [
        format_segment("MSH", header),
        format_segment("PID", _build_patient_fields(alert.identity.patient)),
        format_segment("OBR", _build_request_fields(alert, created_at)),
    ]
    status = _get_observation_status(alert)
    for set_id, fields in enumerate(iter_observations(alert), start=1):
        segments.append(format_segment("OBX", {1: str(set_id), 11: status} | fields))
    return "".join(segments).encode()


def _get_observation_status(alert: AlertMessage) -> str:
    if not alert.is_final:
        return _PRELIMINARY
    return _CORRECTED if alert.follows_decision else _FINAL


def _build_patient_fields(patient: PatientIdentity) -> Fields:
    return {
        1: "1",
        3: format_field(patient.id, "", "", patient.issuer, "MR") if patient.id else "",
        5: _format_person_name(patient.name),
        7: _format_date(patient.birth_date),
        8: patient.sex if patient.sex in ("M", "F", "O") else "U",
    }


def _build_request_fields(alert: AlertMessage, created_at: str) -> Fields:
    is_amendment = alert.is_withdrawal or alert.is_correction
    fields = {
        1: "1",
        # Maculink's own number: with the accession number, this could replace another report.
        3: format_field(str(alert.study_id), "MACULINK"),
        4: format_code("TRIAGE", "Maculink AMD triage"),
        7: _format_date(alert.identity.date) or created_at,
        18: format_field(alert.identity.accession_number),
        22: created_at,
        25: _CORRECTED if is_amendment else _get_observation_status(alert),
    }
    if alert.is_final:
        verifier = format_field(alert.summary.verifier or "")
        fields[32] = f"{verifier}&{verifier}"  # principal result interpreter: ID and family name
    return fields


def _format_designator(setting: str | None) -> str:
    """A hierarchic designator may have three components, as in "HOSPITAL^1.2.3^ISO"."""
    return format_field(*(setting or "").split("^"))


def _format_person_name(name: str) -> str:
    """DICOM puts the prefix before the suffix, and HL7 after it. Each script is a repetition."""
    names = []
    for group, script in zip(name.split("="), "AIP", strict=False):
        family, given, middle, prefix, suffix, *_ = [*group.split("^"), "", "", "", ""]
        if group.strip("^ "):
            code = script if "=" in name else ""
            names.append(format_field(family, given, middle, suffix, prefix, "", "", code))
    return "~".join(names)


def _format_date(dicom_date: str) -> str:
    day = parse_dicom_date(dicom_date)
    return day.isoformat().replace("-", "") if day else ""
