"""The OBX segments of a message. Codes are stable, so that a receiver can update a value."""

from collections.abc import Iterator
from dataclasses import asdict

from maculink.delivery.hl7_encoding import Fields, format_code, format_field
from maculink.domain.alerts import AlertMessage
from maculink.domain.findings import FLUID_DEFINITIONS
from maculink.domain.formatting import (
    OUTCOME_TITLES,
    URGENCY_TITLES,
    format_decision,
    format_model_versions,
    format_verification,
)
from maculink.domain.results import Eye, EyeDecision, Urgency, format_eye_name
from maculink.domain.summary import EyeSummary
from maculink.domain.trend import EyeTrend
from maculink_models.types import Measurements

_ABNORMAL_FLAGS = {Urgency.URGENT: "AA", Urgency.REVIEW: "A", Urgency.ROUTINE: "A"}


def iter_observations(alert: AlertMessage) -> Iterator[Fields]:
    """Yield the fields of each OBX segment, without its set ID."""
    summary = alert.summary
    yield _build_coded("CAUSE", "Alert", alert.cause, alert.headline)
    yield _build_urgency(alert)
    yield _build_text("REASON", "Reason", summary.reason)
    texts = {eye.eye: f"{URGENCY_TITLES[eye.urgency]}: {eye.reason}" for eye in summary.eyes}
    defaults: dict[Eye | None, str] = dict.fromkeys(Eye, "Not received") if texts else {}
    for side, text in (defaults | texts).items():
        yield _build_text(f"EYE-{side or 'U'}", format_eye_name(side), text)
    yield {2: "ST", 3: "113014^Study^DCM", 5: format_field(alert.identity.study_instance_uid)}
    if summary.models:
        yield _build_text("MODELS", "Models", format_model_versions(summary.models))
    yield _build_text("NOTICE", "Notice", format_verification(summary))
    for eye in summary.eyes:
        yield from _iter_eye_observations(eye)


def _build_urgency(alert: AlertMessage) -> Fields:
    urgency = alert.summary.urgency
    fields = _build_coded("URGENCY", "Urgency", urgency, URGENCY_TITLES[urgency])
    if alert.is_withdrawal:
        return fields | {5: '""', 11: "W"}  # the HL7 null, and "post original as wrong"
    fields[8] = _ABNORMAL_FLAGS.get(urgency, "")
    return fields | {11: "C"} if alert.is_correction else fields


def _iter_eye_observations(eye: EyeSummary) -> Iterator[Fields]:
    """Each code ends in -R, -L or -U, and each name starts with the eye."""
    items: list[tuple[str, str, Fields]] = []
    if eye.measurements:
        items += _iter_measurements(eye.measurements)
    if eye.trend:
        items += _iter_trend(eye.trend)
    if eye.is_under_treatment:
        items.append(("TREATMENT", "treatment", _encode_code("under_treatment", "Under treatment")))
    if eye.decision:
        items += _iter_decision(eye.decision)
    for code, name, fields in items:
        identifier = format_code(f"{code}-{eye.eye or 'U'}", f"{format_eye_name(eye.eye)}, {name}")
        yield {3: identifier} | fields


def _iter_measurements(measurements: Measurements) -> Iterator[tuple[str, str, Fields]]:
    for suffix, quantity, unit in (("nl", "volume", "nL"), ("mm2", "largest area", "mm2")):
        for fluid in FLUID_DEFINITIONS:
            key = f"{fluid.key}_{suffix}"
            if (value := getattr(measurements, key)) is not None:
                yield key.upper(), f"{fluid.abbreviation} {quantity}", _encode_number(value, unit)
    for subfield, value in asdict(measurements.thickness_um).items():
        if value is not None:
            name = f"{subfield.replace('_', ' ')} thickness"
            yield f"THICKNESS_{subfield.upper()}", name, _encode_number(value, "um")


def _iter_trend(trend: EyeTrend) -> Iterator[tuple[str, str, Fields]]:
    for name, value in (("fluid", trend.fluid), ("IRF", trend.irf), ("SRF", trend.srf)):
        if value:
            yield f"{name.upper()}_TREND", f"{name} trend", _encode_code(value, value.capitalize())
    if (change_um := trend.central_thickness_change_um) is not None:
        yield "THICKNESS_CHANGE", "change in central thickness", _encode_number(change_um, "um")
    yield "PREVIOUS_VISIT", "previous visit", {2: "DT", 5: f"{trend.previous_visit_date:%Y%m%d}"}
    yield "INTERVAL", "interval", _encode_number(trend.interval_days, "d")
    if trend.presence_only:
        yield (
            "PRESENCE_ONLY",
            "compared by presence only",
            _encode_text(trend.presence_only_reason or ""),
        )


def _iter_decision(decision: EyeDecision) -> Iterator[tuple[str, str, Fields]]:
    observer = {16: format_field(decision.clinician, decision.clinician)}
    yield "DECISION", "decision", _encode_text(format_decision(decision)) | observer
    if outcome := decision.outcome:
        yield "OUTCOME", "outcome", _encode_code(outcome, OUTCOME_TITLES[outcome]) | observer


def _build_text(code: str, name: str, text: str) -> Fields:
    return {3: format_code(code, name)} | _encode_text(text)


def _build_coded(code: str, name: str, value: str, meaning: str) -> Fields:
    return {3: format_code(code, name)} | _encode_code(value, meaning)


def _encode_text(text: str) -> Fields:
    return {2: "TX", 5: format_field(text)}


def _encode_code(code: str, meaning: str) -> Fields:
    return {2: "CWE", 5: format_code(code, meaning)}


def _encode_number(value: float, ucum_unit: str) -> Fields:
    # The NM type has no exponent notation.
    text = f"{value:.4f}".rstrip("0").rstrip(".")
    return {2: "NM", 5: text, 6: format_field(ucum_unit, ucum_unit, "UCUM")}
