"""Clinical display text, shared by the reports, the web pages, the alerts and the command line."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date, datetime, tzinfo

from maculink.domain.findings import (
    FINDING_LABELS,
    FindingDefinition,
    FindingRow,
    FindingStatus,
    build_finding_row,
    list_finding_definitions,
)
from maculink.domain.results import (
    Acquisition,
    Eye,
    EyeDecision,
    GradeStatus,
    ModelVersion,
    Outcome,
    ReviewKind,
    StudyResult,
    TriageReason,
    Urgency,
    format_eye_name,
)
from maculink.domain.summary import StudySummary
from maculink.domain.trend import EyeTrend
from maculink_models.types import AredsGrade, Kind, ScanPattern

DISCLAIMER = "Unverified machine result. Not a diagnosis: a clinician must check the images."
RETRACTION_TEXT = "The earlier Maculink results of this study are withdrawn. Do not use them."

URGENCY_TITLES = {
    Urgency.URGENT: "Urgent",
    Urgency.REVIEW: "Review",
    Urgency.ROUTINE: "Routine",
    Urgency.NONE: "Not flagged",
}
URGENCY_ADVICE = {
    Urgency.URGENT: "For a clinician within one working day",
    Urgency.REVIEW: "A person must look at the images",
    Urgency.ROUTINE: "Signs of AMD, no urgent sign found",
    Urgency.NONE: "Only the signs listed were looked for",
}
REVIEW_KIND_TITLES = {
    ReviewKind.SUSPECTED_DISEASE: "Suspected disease",
    ReviewKind.TECHNICAL: "Technical",
}
OUTCOME_TITLES = {
    Outcome.REFER: "Refer",
    Outcome.BOOK_OCT: "Book an OCT",
    Outcome.TREAT: "Treat",
    Outcome.MONITOR: "Monitor",
    Outcome.DISCHARGE: "Discharge",
}
KIND_NAMES = {Kind.OCT: "OCT", Kind.FUNDUS: "Photograph"}

_UNASSESSED_SIGNS = {Kind.OCT: "atrophy, pseudodrusen, haemorrhage", Kind.FUNDUS: "fluid"}
_NO_REASON = "no reason was given"

# AREDS states an area as that of a standard circle: C-1, C-2, I-2, O-2, or half a disc area.
_DRUSEN_AREAS = (
    "under a 125 µm circle",
    "a circle of 125 to 250 µm",
    "a circle of 250 to 354 µm",
    "a circle of 354 to 650 µm",
    "a 650 µm circle to half a disc area",
    "half a disc area or more",
)
_DEPIGMENTED_AREAS = (
    "not found",
    "under a 354 µm circle",
    "a 354 µm circle to half a disc area",
    "half a disc area or more",
)


def build_finding_rows(
    acquisitions: Sequence[Acquisition], decision: EyeDecision | None = None
) -> list[FindingRow]:
    """Return one row for each finding of the acquisitions' modality: the strongest among them.

    The corrections in `decision` apply only to the acquisitions that its clinician saw.
    """
    return [
        max(
            (_build_decided_row(definition, acquisition, decision) for acquisition in acquisitions),
            key=lambda row: row.strength,
        )
        for definition in list_finding_definitions(acquisitions[0].kind)
    ]


def _build_decided_row(
    definition: FindingDefinition, acquisition: Acquisition, decision: EyeDecision | None
) -> FindingRow:
    is_graded = acquisition.status is GradeStatus.GRADED
    grade = (acquisition.oct or acquisition.photograph) if is_graded else None
    row = build_finding_row(definition, grade)
    if not (decision and is_graded):
        return row
    if (is_present := list_corrections(decision).get(row.key)) is None:
        return row
    status = FindingStatus.FOUND if is_present else FindingStatus.NOT_FOUND
    seen_fingerprints = decision.reviewed_fingerprints or ()
    if status is row.status or acquisition.fingerprint not in seen_fingerprints:
        return row
    return replace(row, status=status, score=None, is_corrected=True)


def list_corrections(decision: EyeDecision) -> dict[str, bool]:
    """Return the presence, by key, of each finding that this or an earlier decision corrected."""
    return {
        key: is_present
        for key, is_present in decision.findings.items()
        if is_present != decision.reviewed_findings.get(key)
    } | decision.corrected_findings


def list_flagged_keys(acquisition: Acquisition, decision: EyeDecision | None = None) -> list[str]:
    """Return the keys of the found or possible findings: the only ones to draw on an image."""
    return [row.key for row in build_finding_rows([acquisition], decision) if row.is_flagged]


def format_volume(volume_nl: float) -> str:
    """Format nanolitres, with one decimal below 10 nL. Only zero reads as zero."""
    if 0 < volume_nl < 0.05:
        return "<0.1 nL"
    return f"{volume_nl:.1f} nL" if 0 < volume_nl < 9.95 else f"{volume_nl:.0f} nL"


def format_area(area_mm2: float) -> str:
    """Format square millimetres, with three decimals below 0.01 mm². Only zero reads as zero."""
    if 0 < area_mm2 < 0.0005:
        return "<0.001 mm²"
    decimals = 0 if area_mm2 == 0 else 3 if area_mm2 < 0.01 else 2
    return f"{area_mm2:.{decimals}f} mm²"


def format_thickness_change(change_um: int) -> str:
    """Format a change in micrometres, with its sign."""
    return f"{change_um:+d} µm".replace("-", "\N{MINUS SIGN}") if change_um else "0 µm"


def format_interval(days: int) -> str:
    """Format days as a clinic counts them: in days, then weeks, then years."""
    if days < 14:
        return "1 day" if days == 1 else f"{days} days"
    return f"{round(days / 7)} weeks" if days < 730 else f"{days / 365.25:.1f} years"


def format_trend_headline(trend: EyeTrend, has_fluid: bool) -> str:
    """Return the overall change, such as "Fluid increased since 3 Dec 2025 (6 weeks)"."""
    visit = f"{format_date(trend.previous_visit_date)} ({format_interval(trend.interval_days)})"
    if trend.fluid:
        return f"Fluid {trend.fluid} since {visit}"
    return f"Fluid, as on {visit}" if has_fluid else f"No fluid found, as on {visit}"


def format_trend_details(trend: EyeTrend) -> str:
    """Return the change in IRF, SRF and thickness as a sentence, or why it is unknown, or ""."""
    if trend.presence_only:
        cause = f", because {trend.presence_only_reason}" if trend.presence_only_reason else ""
        return f"Compared by presence only{cause}."
    parts = [f"{name} {value}" for name, value in (("IRF", trend.irf), ("SRF", trend.srf)) if value]
    if (change_um := trend.central_thickness_change_um) is not None:
        parts.append(f"central thickness {format_thickness_change(change_um)}")
    return format_sentence(", ".join(parts)) if parts else ""


def format_decision(decision: EyeDecision) -> str:
    """Return a decision's outcome, corrections and reason as sentences, without the clinician."""
    corrections = ", ".join(
        f"{FINDING_LABELS.get(key, key)} {'found' if is_present else 'not found'}"
        for key, is_present in list_corrections(decision).items()
    )
    parts = [
        decision.outcome and f"Outcome: {OUTCOME_TITLES[decision.outcome]}",
        corrections and f"Corrected: {corrections}",
        decision.override_reason and f"Reason: {decision.override_reason}",
    ]
    return " ".join(format_sentence(part) for part in parts if part) or "Result acknowledged."


def format_decision_author(decision: EyeDecision, zone: tzinfo | None) -> str:
    """Return who made `decision`, and when in `zone`."""
    decided_at = format_timestamp(decision.decided_at.astimezone(zone))
    return f"Decided by {decision.clinician}, {decided_at}"


def format_verification(result: StudyResult | StudySummary) -> str:
    """Return who verified `result`, or `DISCLAIMER` if it is unverified."""
    if not result.is_verified:
        return DISCLAIMER
    return f"Verified by {result.verifier}. Scores, outlines and measurements are the machine's."


def get_unassessed_signs(kind: Kind) -> str:
    """Return the signs of AMD that the model for `kind` does not look for."""
    return _UNASSESSED_SIGNS[kind]


def list_limitations(acquisition: Acquisition) -> list[str]:
    """Return what limits this acquisition's result. Triage omits these if another scan is whole."""
    grade = acquisition.oct if acquisition.status is GradeStatus.GRADED else None
    unusable_count = sum(1 for bscan in acquisition.bscans if bscan.grade.unusable) if grade else 0
    limitations = [
        acquisition.incomplete_reason and f"incomplete ({acquisition.incomplete_reason})",
        grade and grade.off_macula and f"does not cover the macula ({grade.off_macula})",
        not acquisition.device_checked and "the model was not checked on this device",
        unusable_count and f"{unusable_count} of {len(acquisition.bscans)} B-scans unusable",
    ]
    return [text for text in limitations if isinstance(text, str) and text]


def format_ungraded_reason(acquisition: Acquisition) -> str:
    """Return why `acquisition` has no findings, starting with its status."""
    status = "Grading failed" if acquisition.status is GradeStatus.FAILED else acquisition.status
    return f"{capitalize_first(status)}: {acquisition.reason or _NO_REASON}"


def format_skipped_reasons(result: StudyResult) -> str:
    """Return why instances of the study were skipped, or "" if none was."""
    skipped = [a for a in result.acquisitions if a.status is GradeStatus.SKIPPED]
    return "; ".join(dict.fromkeys(a.reason or _NO_REASON for a in skipped))


def format_acquisition_name(acquisition: Acquisition) -> str:
    """Return a name such as "OCT raster, 49 B-scans"."""
    name = KIND_NAMES[acquisition.kind] if acquisition.kind else "Image"
    if acquisition.pattern is ScanPattern.LINE:
        return f"{name} line scan"
    if (count := len(acquisition.bscans)) > 1:
        return f"{name} {acquisition.pattern or 'scan'}, {count} B-scans"
    return name


def format_acquisition_title(acquisition: Acquisition) -> str:
    """Return the acquisition's name, preceded by its eye."""
    return f"{format_eye_name(acquisition.eye)}: {format_acquisition_name(acquisition)}"


def format_bscan_name(acquisition: Acquisition, index: int) -> str:
    """Name the B-scan at spatial `index` as a viewer does: by frame in a multi-frame instance."""
    number = acquisition.bscans[index].frame if len(acquisition.instances) == 1 else index
    return f"B-scan {number + 1} of {len(acquisition.bscans)}"


def format_areds_title(areds: AredsGrade) -> str:
    return "Estimated AREDS step" if areds.estimate else "AREDS step"


def format_areds_range(areds: AredsGrade) -> str:
    low, high = areds.step_range
    return f"{low} to {high}" if low != high else f"{low} only"


def list_areds_characteristics(areds: AredsGrade) -> list[tuple[str, str]]:
    """Return the name and the description of each of the four characteristics."""
    drusen, depigmentation = areds.drusen_area, areds.depigmentation
    return [
        ("Drusen area", f"{drusen} of 5: {_DRUSEN_AREAS[drusen]}"),
        ("Geographic atrophy", "found" if areds.geographic_atrophy else "not found"),
        ("Increased pigment", "found" if areds.increased_pigment else "not found"),
        ("Depigmentation", f"{depigmentation} of 3: {_DEPIGMENTED_AREAS[depigmentation]}"),
    ]


def format_missing_step_reason(acquisition: Acquisition) -> str:
    """Return the text that replaces the AREDS step of a photograph that has none."""
    reason = acquisition.photograph.no_step if acquisition.photograph else None
    return f"not given, because {reason}" if reason else "not assessed"


def format_model_versions(models: Sequence[ModelVersion]) -> str:
    return ", ".join(f"{model.bundle} {model.version[:12]}" for model in models)


def format_reason_sentences(reasons: Sequence[TriageReason]) -> list[str]:
    """Return each distinct reason as a sentence."""
    return list(dict.fromkeys(format_sentence(reason.text) for reason in reasons))


def list_headlines(result: StudyResult) -> list[str]:
    """Return the study's reason, one line for each eye. A low urgency also names a missing eye."""
    eyes = {eye.eye: eye for eye in result.eyes}
    lines = []
    for side in (Eye.RIGHT, Eye.LEFT, None):
        if (eye := eyes.get(side)) and eye.urgency is result.urgency:
            lines.append(format_sentence(f"{format_eye_name(side)}: {eye.reason}"))
        elif side and not eye and result.urgency.rank < Urgency.REVIEW.rank:
            lines.append(f"{format_eye_name(side)}: not received.")
    leading = [reason for reason in result.reasons if reason.urgency is result.urgency]
    return lines + format_reason_sentences(leading)


def list_study_remarks(result: StudyResult) -> list[str]:
    """Return the study-level reasons that its headline omits, because an eye is more urgent."""
    return format_reason_sentences([r for r in result.reasons if r.urgency is not result.urgency])


def capitalize_first(text: str) -> str:
    """Capitalise the first letter only. `str.capitalize` would turn "AMD" into "Amd"."""
    return text[:1].upper() + text[1:]


def format_sentence(text: str) -> str:
    """Return `text` with a capital first letter and one full stop."""
    return f"{capitalize_first(text).rstrip('.')}."


def format_person_name(group: str) -> str:
    """Format one component group of a DICOM person name as "Family, Given Middle"."""
    family, *others = (part.strip() for part in group.split("^"))
    given, middle, prefix, suffix = [*others, "", "", "", ""][:4]
    rest = " ".join(filter(None, (prefix, given, middle, suffix)))
    return ", ".join(filter(None, (family, rest)))


def parse_dicom_date(text: str) -> date | None:
    """Parse a DICOM date, also with the separators that some devices write. None if invalid."""
    digits = text.strip().translate(str.maketrans("", "", "-./"))
    try:
        return date.fromisoformat(digits) if digits.isdigit() and digits >= "1" else None
    except ValueError:
        return None


def format_date(day: date) -> str:
    """Format as "2 Mar 1945": a month in letters is unambiguous in every country."""
    return f"{day.day} {day:%b %Y}"


def format_timestamp(timestamp: datetime) -> str:
    """Format an aware time in its own zone, as "2 Mar 2026 09:31 CET"."""
    return f"{format_date(timestamp)} {timestamp:%H:%M %Z}"


def format_dicom_date(text: str) -> str:
    """Format a DICOM date with `format_date`, or return "" if it is invalid."""
    day = parse_dicom_date(text)
    return format_date(day) if day else ""
