"""The values that pass down the pipeline: instance, acquisition, eye, study.

Field names are stored as JSON keys, so renaming one requires a migration.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from itertools import chain

from maculink.domain.trend import EyeTrend, ScanSummary
from maculink_models.types import (
    AredsGrade,
    BScanGrade,
    Finding,
    FundusGrade,
    Kind,
    Measurements,
    OctGrade,
    PixelSpacing,
    ScanPattern,
    get_findings,
)


class Eye(StrEnum):
    RIGHT = "R"
    LEFT = "L"


def format_eye_name(eye: Eye | None) -> str:
    return f"{eye.name.capitalize() if eye else 'Unknown'} eye"


class GradeStatus(StrEnum):
    GRADED = "graded"
    UNGRADABLE = "ungradable"
    SKIPPED = "skipped"
    FAILED = "failed"


class Urgency(StrEnum):
    """Compare by `rank`: the members are strings, so `<` is alphabetical."""

    NONE = "none"
    ROUTINE = "routine"
    REVIEW = "review"
    URGENT = "urgent"

    @property
    def rank(self) -> int:
        return _URGENCY_RANKS[self]


_URGENCY_RANKS = {urgency: rank for rank, urgency in enumerate(Urgency)}


class ReviewKind(StrEnum):
    """Why the urgency is `review`."""

    SUSPECTED_DISEASE = "suspected_disease"
    TECHNICAL = "technical"


class Outcome(StrEnum):
    """The next step that a clinician has chosen for an eye."""

    REFER = "refer"
    BOOK_OCT = "book_oct"
    TREAT = "treat"
    MONITOR = "monitor"
    DISCHARGE = "discharge"


@dataclass(frozen=True)
class ModelVersion:
    bundle: str
    version: str


@dataclass(frozen=True)
class ScanLine:
    """The position of a B-scan on its localizer, as (row, column) in localizer pixels."""

    start: tuple[float, float]
    end: tuple[float, float]


@dataclass(frozen=True)
class InstanceMetadata:
    """The attributes of an instance that grading and assembly use."""

    sop_class_uid: str = ""
    sop_instance_uid: str = ""
    series_instance_uid: str = ""
    kind: Kind | None = None
    eye: Eye | None = None
    manufacturer: str = ""
    model: str = ""
    frames: int = 1
    spacing: PixelSpacing | None = None
    lines: tuple[ScanLine, ...] = ()
    """One for each frame, or none."""
    localizer_uid: str | None = None
    pixel_digest: str | None = None
    """Digest of the decoded pixels, which identifies a resend in another transfer syntax."""
    rows: int = 0
    columns: int = 0
    scale_assumed: bool = False
    """The file gives no reliable spacing, and `spacing` is estimated from its dimensions."""
    instance_number: int | None = None
    scan_id: str = ""
    """Attribute values that distinguish two scans of one series."""
    concatenation_uid: str = ""
    stack_position: int | None = None
    """The position of its first frame in the whole scan, counted from 1."""
    scan_instances: int | None = None
    """The declared number of instances in the whole scan."""
    declared_pattern: ScanPattern | None = None
    """From Scan Pattern Type. Frame locations take precedence over it."""


@dataclass(frozen=True)
class InstanceResult:
    key: str
    """The caller's identifier for the instance. Not a UID, because devices reuse UIDs."""
    source: InstanceMetadata
    status: GradeStatus
    reason: str | None = None
    model: ModelVersion | None = None
    device_checked: bool = True
    bscans: tuple[BScanGrade, ...] = ()
    """In the order of the frames."""
    photograph: FundusGrade | None = None


@dataclass(frozen=True)
class BScan:
    instance: InstanceResult
    frame: int
    """Counted from 0."""

    @property
    def grade(self) -> BScanGrade:
        return self.instance.bscans[self.frame]

    @property
    def line(self) -> ScanLine | None:
        lines = self.instance.source.lines
        return lines[self.frame] if lines else None


@dataclass(frozen=True)
class Acquisition:
    """One photograph or one OCT scan, however many instances it came in."""

    instances: tuple[InstanceResult, ...]
    status: GradeStatus
    reason: str | None = None
    photograph: FundusGrade | None = None
    oct: OctGrade | None = None
    pattern: ScanPattern | None = None
    bscans: tuple[BScan, ...] = ()
    """In spatial order; `oct.key_bscans` indexes this tuple."""
    incomplete_reason: str | None = None
    """Why this volume is taken to have arrived only in part."""
    has_reused_uid: bool = False
    """Other pixels arrived under the UID of one of these instances."""

    @property
    def metadata(self) -> InstanceMetadata:
        return self.instances[0].source

    @property
    def fingerprint(self) -> str:
        """Identifies the images: constant over re-grades, and changed by each added B-scan."""
        names = sorted(
            instance.key
            if self.has_reused_uid
            else instance.source.sop_instance_uid or instance.key
            for instance in self.instances
        )
        return hashlib.sha256(repr(names).encode()).hexdigest()[:16]

    @property
    def kind(self) -> Kind | None:
        return self.metadata.kind

    @property
    def eye(self) -> Eye | None:
        return self.metadata.eye

    @property
    def device_checked(self) -> bool:
        return all(instance.device_checked for instance in self.instances)

    @property
    def findings(self) -> dict[str, Finding]:
        """The assessed findings, by key."""
        grade = self.oct or self.photograph
        return get_findings(grade) if grade and self.status is GradeStatus.GRADED else {}

    def has_finding(self, key: str) -> bool:
        """Return whether the finding `key` was assessed and is present."""
        finding = self.findings.get(key)
        return finding is not None and finding.present

    @property
    def areds(self) -> AredsGrade | None:
        return (
            self.photograph.areds if self.photograph and self.status is GradeStatus.GRADED else None
        )

    @property
    def areds_step(self) -> int | None:
        return self.areds.step if self.areds else None


OVERRIDE_CODE = "override"
"""The reason code of an urgency that a clinician set for one eye."""
STUDY_OVERRIDE_CODE = "study_override"
"""The reason code of an urgency that a clinician set for a whole study."""

TECHNICAL_CODES = frozenset(
    {
        "conflict",
        "failed",
        "incomplete_transfer",
        "no_image",
        "no_report",
        "no_usable_oct",
        "not_assessed",
        "reused_uid",
        "unknown_eye",
        "waiting",
    }
)
"""Reason codes that concern the images or the service. All others suggest disease."""


@dataclass(frozen=True)
class TriageReason:
    """One reason for an urgency."""

    urgency: Urgency
    code: str
    text: str
    seen_in: str = ""
    """The acquisition's `fingerprint`, so that a decision covers no image that arrives later."""
    from_other_study: bool = False
    """The acquisition belongs to another study of the same visit."""

    @property
    def review_kind(self) -> ReviewKind | None:
        if self.urgency is not Urgency.REVIEW:
            return None
        is_technical = self.code in TECHNICAL_CODES
        return ReviewKind.TECHNICAL if is_technical else ReviewKind.SUSPECTED_DISEASE

    @property
    def priority(self) -> tuple[int, bool]:
        """Orders reasons by urgency, then suspected disease above a technical problem."""
        return self.urgency.rank, self.review_kind is not ReviewKind.TECHNICAL


def get_highest_urgency(reasons: Iterable[TriageReason]) -> Urgency:
    """Return the highest urgency among `reasons`, or `none` if there are none."""
    return max((r.urgency for r in reasons), key=lambda u: u.rank, default=Urgency.NONE)


def get_leading_reason(reasons: Iterable[TriageReason]) -> TriageReason | None:
    """Return the first reason of the highest priority."""
    return max(reasons, key=lambda reason: reason.priority, default=None)


def get_review_kind(reasons: Iterable[TriageReason]) -> ReviewKind | None:
    """Return the kind of review that `reasons` amount to, or None for another urgency."""
    leading = get_leading_reason(reasons)
    return leading.review_kind if leading else None


def compute_study_urgency(
    eye_reasons: Mapping[Eye | None, Sequence[TriageReason]], study_reasons: Sequence[TriageReason]
) -> tuple[Urgency, str]:
    """Return a study's urgency, and its reason: one sentence for each eye at that urgency."""
    urgency = get_highest_urgency(chain(study_reasons, *eye_reasons.values()))

    def format_sentence(reason: TriageReason, prefix: str = "") -> str:
        if reason.code == STUDY_OVERRIDE_CODE:
            return reason.text
        return f"{prefix}{reason.text.rstrip('.')}."

    sentences = [
        format_sentence(leading, f"{format_eye_name(eye)}: ")
        for eye, reasons in eye_reasons.items()
        if (leading := get_leading_reason(reasons)) and leading.urgency is urgency
    ]
    sentences += [format_sentence(r) for r in study_reasons if r.urgency is urgency]
    return urgency, " ".join(dict.fromkeys(sentences))


@dataclass(frozen=True)
class EyeDecision:
    """A clinician's decision for one eye of one study."""

    eye: Eye | None
    urgency: Urgency
    clinician: str
    decided_at: datetime
    outcome: Outcome | None = None
    corrected_findings: dict[str, bool] = field(default_factory=dict)
    """The findings that this clinician changed, by key, with their corrected presence."""
    override_reason: str | None = None
    """This clinician's own words, if any."""
    findings: dict[str, bool] = field(default_factory=dict)
    """The presence of each finding after all corrections.

    A finding is left out if an override contradicts it without correcting it.
    """
    reasons: tuple[TriageReason, ...] = ()
    """The reasons for `urgency`. They replace `reviewed_reasons`."""
    reviewed_reasons: tuple[TriageReason, ...] = ()
    """The machine's reasons that the clinician saw. The decision covers no others."""
    reviewed_findings: dict[str, bool] = field(default_factory=dict)
    """The machine's findings that the clinician saw."""
    reviewed_fingerprints: tuple[str, ...] | None = None
    """The acquisitions that the clinician saw. None in decisions of release 0.1."""
    is_override: bool = False
    """This clinician set the urgency or corrected a finding."""
    is_escalation: bool = False
    """The clinician raised the eye to urgent, so the study stays open until acknowledged."""


@dataclass(frozen=True)
class EyeResult:
    """One eye of one study, triaged over all studies of the visit."""

    eye: Eye | None
    reasons: tuple[TriageReason, ...]
    """Never empty; the highest priority first. Display `reason`, not all of these."""
    acquisitions: tuple[Acquisition, ...]
    """Those of this study only."""
    scan: ScanSummary | None = None
    """This study's primary OCT scan of the eye."""
    trend: EyeTrend | None = None
    is_under_treatment: bool = False
    is_fluid_known: bool = False
    decision: EyeDecision | None = None
    """Set once decisions have been applied, which also replaces `reasons`."""

    @property
    def urgency(self) -> Urgency:
        return get_highest_urgency(self.reasons)

    @property
    def reason(self) -> str:
        leading = get_leading_reason(self.reasons)
        return leading.text if leading else ""

    @property
    def review_kind(self) -> ReviewKind | None:
        return get_review_kind(self.reasons)

    @property
    def measurements(self) -> Measurements | None:
        return self.scan.measurements if self.scan else None


@dataclass(frozen=True)
class StudyResult:
    eyes: tuple[EyeResult, ...]
    """Right, left, unknown. An eye that is absent was not received."""
    acquisitions: tuple[Acquisition, ...]
    """All of this study's, including skipped ones."""
    reasons: tuple[TriageReason, ...] = ()
    """The reasons that belong to no single eye."""
    verifier: str | None = None
    """The clinician of the latest decision, if decisions cover every image and finding."""
    verified_at: datetime | None = None

    @property
    def urgency(self) -> Urgency:
        return get_highest_urgency(chain(self.reasons, *(eye.reasons for eye in self.eyes)))

    @property
    def reason(self) -> str:
        return compute_study_urgency({eye.eye: eye.reasons for eye in self.eyes}, self.reasons)[1]

    @property
    def review_kind(self) -> ReviewKind | None:
        return get_review_kind(chain(self.reasons, *(eye.reasons for eye in self.eyes)))

    @property
    def is_verified(self) -> bool:
        return self.verifier is not None

    @property
    def models(self) -> tuple[ModelVersion, ...]:
        used = (i.model for a in self.acquisitions for i in a.instances if i.model)
        return tuple(dict.fromkeys(used))
