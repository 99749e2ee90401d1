"""The coded concepts of the result objects: the standard's where it has one, else private ones.

The findings' own codes are in `domain.findings`.
"""

from maculink.domain.findings import FLUID_DEFINITIONS, PRIVATE_SCHEME, CodedConcept, FindingStatus
from maculink.domain.formatting import OUTCOME_TITLES, REVIEW_KIND_TITLES, URGENCY_TITLES
from maculink.domain.results import Eye, GradeStatus, ReviewKind
from maculink.domain.trend import FluidTrend


def _make_private_code(value: str, meaning: str) -> CodedConcept:
    return CodedConcept(value, PRIVATE_SCHEME, meaning)


def _make_eye_codes(prefix: str, meaning: str) -> dict[Eye | None, CodedConcept]:
    return {
        Eye.RIGHT: _make_private_code(f"{prefix}_R", f"{meaning} the right eye"),
        Eye.LEFT: _make_private_code(f"{prefix}_L", f"{meaning} the left eye"),
        None: _make_private_code(f"{prefix}_U", f"{meaning} an unknown eye"),
    }


# The document (TID 1500).
MEASUREMENT_REPORT = CodedConcept("126000", "DCM", "Imaging Measurement Report")
TEXT_REPORT = _make_private_code("TRIAGE_REPORT", "Maculink triage report")
IMAGING_REPORT = CodedConcept("18748-4", "LN", "Diagnostic imaging report")
LANGUAGE = CodedConcept("121049", "DCM", "Language of Content Item and Descendants")
ENGLISH = CodedConcept("en", "RFC5646", "English")
OBSERVER_TYPE = CodedConcept("121005", "DCM", "Observer Type")
PERSON = CodedConcept("121006", "DCM", "Person")
DEVICE = CodedConcept("121007", "DCM", "Device")
PERSON_OBSERVER_NAME = CodedConcept("121008", "DCM", "Person Observer Name")
DEVICE_OBSERVER_UID = CodedConcept("121012", "DCM", "Device Observer UID")
DEVICE_OBSERVER_NAME = CodedConcept("121013", "DCM", "Device Observer Name")
PROCEDURE_REPORTED = CodedConcept("121058", "DCM", "Procedure reported")
IMAGING_PROCEDURE = CodedConcept("363679005", "SCT", "Imaging procedure")
IMAGE_LIBRARY = CodedConcept("111028", "DCM", "Image Library")
IMAGE_LIBRARY_GROUP = CodedConcept("126200", "DCM", "Image Library Group")
QUALITATIVE_EVALUATIONS = CodedConcept("C0034375", "UMLS", "Qualitative Evaluations")
IMAGING_MEASUREMENTS = CodedConcept("126010", "DCM", "Imaging Measurements")
COMMENT = CodedConcept("121106", "DCM", "Comment")
REPORT_VERSION = _make_private_code("EDITION", "Report version")

# Triage.
URGENCY = _make_private_code("URGENCY", "Urgency")
REASON = _make_private_code("REASON", "Reason")
URGENCIES = {urgency: _make_private_code(urgency.name, t) for urgency, t in URGENCY_TITLES.items()}
NOT_RECEIVED = _make_private_code("NOT_RECEIVED", "Not received")
RETRACTED = _make_private_code("RETRACTED", "Retracted")
RETRACTED_OBJECT = _make_private_code("RETRACTED_OBJECT", "Retracted object")
REVIEW_KIND = _make_private_code("REVIEW_KIND", "Kind of review")
REVIEW_KINDS = {
    kind: _make_private_code(value, REVIEW_KIND_TITLES[kind])
    for kind, value in (
        (ReviewKind.SUSPECTED_DISEASE, "REVIEW_DISEASE"),
        (ReviewKind.TECHNICAL, "REVIEW_TECHNICAL"),
    )
}
EYE_URGENCIES = _make_eye_codes("URGENCY", "Urgency of")
EYE_REASONS = {
    Eye.RIGHT: _make_private_code("REASON_R", "Right eye"),
    Eye.LEFT: _make_private_code("REASON_L", "Left eye"),
    None: _make_private_code("REASON_U", "Unknown eye"),
}
EYE_TREATMENTS = _make_eye_codes("TREATMENT", "Treatment of")
UNDER_TREATMENT = _make_private_code("UNDER_TREATMENT", "Under treatment")
EYE_TRENDS = _make_eye_codes("TREND", "Trend of")
EYE_DECISIONS = _make_eye_codes("DECISION", "Decision for")
EYE_OUTCOMES = _make_eye_codes("OUTCOME", "Outcome for")
OUTCOMES = {outcome: _make_private_code(outcome.name, t) for outcome, t in OUTCOME_TITLES.items()}
SKIPPED = _make_private_code("SKIPPED", "Received and not graded")
UNLINKED = _make_private_code("UNLINKED", "Source with a malformed UID")

# A measurement group (TID 1501).
MEASUREMENT_GROUP = CodedConcept("125007", "DCM", "Measurement Group")
TRACKING_IDENTIFIER = CodedConcept("112039", "DCM", "Tracking Identifier")
TRACKING_UID = CodedConcept("112040", "DCM", "Tracking Unique Identifier")
FINDING_SITE = CodedConcept("363698007", "SCT", "Finding Site")
RETINA = CodedConcept("5665001", "SCT", "Retina")
LATERALITY = CodedConcept("272741003", "SCT", "Laterality")
LATERALITIES = {
    Eye.RIGHT: CodedConcept("24028007", "SCT", "Right"),
    Eye.LEFT: CodedConcept("7771000", "SCT", "Left"),
}
ALGORITHM_NAME = CodedConcept("111001", "DCM", "Algorithm Name")
ALGORITHM_VERSION = CodedConcept("111003", "DCM", "Algorithm Version")
STATUS = _make_private_code("STATUS", "Grading status")
STATUSES = {
    GradeStatus.GRADED: _make_private_code("GRADED", "Graded"),
    GradeStatus.UNGRADABLE: _make_private_code("UNGRADABLE", "Ungradable"),
    GradeStatus.FAILED: _make_private_code("FAILED", "Grading failed"),
}
FINDING = CodedConcept("121071", "DCM", "Finding")
PROBABILITY = CodedConcept("122157", "DCM", "Probability")
THRESHOLD = _make_private_code("THRESHOLD", "Probability threshold")
CORRECTED = _make_private_code("CORRECTED", "Corrected by the clinician")
FINDING_STATUSES = {
    FindingStatus.FOUND: CodedConcept("52101004", "SCT", "Present"),
    FindingStatus.POSSIBLE: CodedConcept("373068000", "SCT", "Undetermined"),
    FindingStatus.NOT_FOUND: CodedConcept("272519000", "SCT", "Absent"),
    FindingStatus.NOT_ASSESSED: CodedConcept("373121007", "SCT", "Not Evaluated"),
}
LIMITS = _make_private_code("LIMITS", "Limits of this image")
NOT_LOOKED_FOR = _make_private_code("NOT_LOOKED_FOR", "Not looked for")

# Links to images.
KEY_BSCAN = _make_private_code("KEY_BSCAN", "Key B-scan")
SOURCE_IMAGE = CodedConcept("121324", "DCM", "Source Image")
SOURCE_OF_MEASUREMENT = CodedConcept("121112", "DCM", "Source of Measurement")
VISUAL_EXPLANATION = CodedConcept("130401", "DCM", "Visual explanation")
REFERENCED_SEGMENT = CodedConcept("121191", "DCM", "Referenced Segment")

# AREDS.
AREDS_STEP = _make_private_code("AREDS_STEP", "AREDS step")
AREDS_ESTIMATE = _make_private_code("AREDS_ESTIMATE", "Estimated AREDS step")
AREDS_LOWEST = _make_private_code("AREDS_LOWEST", "Lowest plausible AREDS step")
AREDS_HIGHEST = _make_private_code("AREDS_HIGHEST", "Highest plausible AREDS step")
DRUSEN_AREA = _make_private_code("DRUSEN_AREA", "Drusen area, AREDS grade 0 to 5")
DEPIGMENTATION = _make_private_code("DEPIGMENTATION", "Depigmentation, AREDS grade 0 to 3")
GEOGRAPHIC_ATROPHY = _make_private_code("ATROPHY", "Geographic atrophy")
CENTRAL_ATROPHY = _make_private_code("CENTRAL_ATROPHY", "Atrophy at the fovea")
INCREASED_PIGMENT = _make_private_code("PIGMENT", "Increased pigment")

# Units.
NO_UNITS = CodedConcept("1", "UCUM", "no units")
PERCENT = CodedConcept("%", "UCUM", "Percent")
NANOLITRE = CodedConcept("nL", "UCUM", "nanoliter")
SQUARE_MILLIMETRE = CodedConcept("mm2", "UCUM", "square millimeter")
MICROMETRE = CodedConcept("um", "UCUM", "micrometer")
DAY = CodedConcept("d", "UCUM", "day")

# Measurements. The fluid codes are keyed by `FluidDefinition.key`.
FLUID_AREAS = {
    f.key: _make_private_code(f"{f.abbreviation}_AREA", f"{f.abbreviation} area, largest")
    for f in FLUID_DEFINITIONS
}
FLUID_VOLUMES = {
    f.key: _make_private_code(f"{f.abbreviation}_VOLUME", f"{f.abbreviation} volume")
    for f in FLUID_DEFINITIONS
}
FLUID_VOLUMES_BY_DIAMETER = {
    diameter_mm: {
        key: _make_private_code(
            f"{code.value}_{diameter_mm}MM", f"{code.meaning}, central {diameter_mm} mm"
        )
        for key, code in FLUID_VOLUMES.items()
    }
    for diameter_mm in (1, 3, 6)
}
ETDRS_THICKNESSES = {
    subfield: CodedConcept(value, "LN", f"Macular grid.{name} subfield thickness")
    for subfield, value, name in (
        ("central", "57109-1", "center"),
        ("inner_superior", "57110-9", "inner superior"),
        ("inner_nasal", "57111-7", "inner nasal"),
        ("inner_inferior", "57112-5", "inner inferior"),
        ("inner_temporal", "57113-3", "inner temporal"),
        ("outer_superior", "57114-1", "outer superior"),
        ("outer_nasal", "57115-8", "outer nasal"),
        ("outer_inferior", "57116-6", "outer inferior"),
        ("outer_temporal", "57117-4", "outer temporal"),
    )
}
"""By the field name in `EtdrsThickness`."""
WITHHELD = _make_private_code("WITHHELD", "Measurements withheld")

# The trend.
FLUID_TREND = _make_private_code("FLUID_TREND", "Fluid trend")
IRF_TREND = _make_private_code("IRF_TREND", "IRF trend")
SRF_TREND = _make_private_code("SRF_TREND", "SRF trend")
TRENDS = {
    trend: _make_private_code(f"FLUID_{trend.name}", trend.value.capitalize())
    for trend in FluidTrend
}
PREVIOUS_VISIT = _make_private_code("PREVIOUS_VISIT", "Date of the previous visit")
INTERVAL = _make_private_code("INTERVAL", "Interval since the previous visit")
THICKNESS_CHANGE = _make_private_code("THICKNESS_CHANGE", "Change in central thickness")
PRESENCE_ONLY = _make_private_code("PRESENCE_ONLY", "Compared by presence only")

# The Segmentation.
ABNORMAL_STRUCTURE = CodedConcept("49755003", "SCT", "Morphologically abnormal structure")
ARTIFICIAL_INTELLIGENCE = CodedConcept("123110", "DCM", "Artificial Intelligence")
SEGMENTATION = CodedConcept("113076", "DCM", "Segmentation")
PROCESSING_SOURCE = CodedConcept("121322", "DCM", "Source image for image processing operation")
