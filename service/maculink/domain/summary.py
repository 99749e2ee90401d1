"""A study's result in brief: the content of the worklist, of an alert and of a decision.

Field names are stored as JSON keys and are public in the API, `concerns` among them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import chain
from typing import Self

from maculink.domain.results import (
    Acquisition,
    Eye,
    EyeDecision,
    EyeResult,
    GradeStatus,
    ModelVersion,
    ReviewKind,
    StudyResult,
    TriageReason,
    Urgency,
    compute_study_urgency,
    get_highest_urgency,
    get_leading_reason,
    get_review_kind,
)
from maculink.domain.trend import EyeTrend, ScanSummary
from maculink_models.types import Finding, Kind, Measurements

UNKNOWN_DEVICE = "Unknown device"


@dataclass(frozen=True)
class DeviceResult:
    """What one device's images of one modality show in an eye."""

    kind: Kind | None
    name: str
    is_graded: bool
    findings: dict[str, Finding]
    model_version: str | None


@dataclass(frozen=True)
class EyeSummary:
    """An `EyeResult` without its acquisitions."""

    eye: Eye | None
    urgency: Urgency
    reason: str
    concerns: tuple[TriageReason, ...]
    findings: dict[str, Finding]
    """The strongest of each finding in this study's images. A missing key was not assessed."""
    areds_step: int | None = None
    areds_estimate: bool = True
    fingerprints: tuple[str, ...] | None = None
    """Of this study's acquisitions of the eye, except skipped ones. None for release 0.1."""
    scan: ScanSummary | None = None
    trend: EyeTrend | None = None
    is_under_treatment: bool = False
    is_fluid_known: bool = False
    decision: EyeDecision | None = None
    devices: tuple[DeviceResult, ...] = ()

    @classmethod
    def from_result(cls, result: EyeResult) -> Self:
        areds_grades = [a.areds for a in result.acquisitions if a.areds]
        areds = max(areds_grades, key=lambda grade: grade.step, default=None)
        images = [a for a in result.acquisitions if a.status is not GradeStatus.SKIPPED]
        return cls(
            result.eye,
            result.urgency,
            result.reason,
            result.reasons,
            _get_strongest_findings(images),
            areds.step if areds else None,
            areds.estimate if areds else True,
            tuple(sorted(image.fingerprint for image in images)),
            result.scan,
            result.trend,
            result.is_under_treatment,
            result.is_fluid_known,
            result.decision,
            _summarize_devices(images),
        )

    @property
    def measurements(self) -> Measurements | None:
        return self.scan.measurements if self.scan else None

    @property
    def review_kind(self) -> ReviewKind | None:
        return get_review_kind(self.concerns)

    @property
    def finding_presence(self) -> dict[str, bool]:
        return {key: finding.present for key, finding in self.findings.items()}

    def has_finding(self, key: str) -> bool:
        """Return whether the finding `key` was assessed and is present."""
        return key in self.findings and self.findings[key].present

    def replace_reasons(self, reasons: Iterable[TriageReason]) -> Self:
        """Return a copy with these `reasons`, and the urgency and the reason that they give."""
        ordered = tuple(sorted(reasons, key=lambda reason: reason.priority, reverse=True))
        leading = get_leading_reason(ordered)
        text = leading.text if leading else ""
        return replace(self, urgency=get_highest_urgency(ordered), reason=text, concerns=ordered)


@dataclass(frozen=True)
class StudySummary:
    """A `StudyResult` without its acquisitions."""

    urgency: Urgency
    reason: str
    eyes: tuple[EyeSummary, ...] = ()
    concerns: tuple[TriageReason, ...] = ()
    """The reasons that belong to no single eye."""
    models: tuple[ModelVersion, ...] = ()
    verifier: str | None = None
    verified_at: datetime | None = None

    @classmethod
    def from_result(cls, result: StudyResult) -> Self:
        return cls(
            result.urgency,
            result.reason,
            tuple(EyeSummary.from_result(eye) for eye in result.eyes),
            result.reasons,
            result.models,
            result.verifier,
            result.verified_at,
        )

    @property
    def is_verified(self) -> bool:
        return self.verifier is not None

    @property
    def all_reasons(self) -> tuple[TriageReason, ...]:
        return tuple(chain(self.concerns, *(eye.concerns for eye in self.eyes)))

    @property
    def review_kind(self) -> ReviewKind | None:
        return get_review_kind(self.all_reasons)

    @property
    def change_key(self) -> tuple[object, ...]:
        """Findings, steps and urgencies, without the probabilities that any new model changes."""
        eyes = [
            (eye.eye, eye.urgency, eye.areds_step, sorted(eye.finding_presence.items()))
            for eye in self.eyes
        ]
        return self.urgency, eyes, sorted(reason.code for reason in self.concerns)

    def get_eye(self, eye: Eye | None) -> EyeSummary | None:
        """Return the summary of `eye`, or None if the study has no image of it."""
        return next((summary for summary in self.eyes if summary.eye is eye), None)

    def replace_parts(self, eyes: Sequence[EyeSummary], reasons: Sequence[TriageReason]) -> Self:
        """Return a copy with these `eyes` and study-level `reasons`, and the resulting urgency."""
        urgency, text = compute_study_urgency({eye.eye: eye.concerns for eye in eyes}, reasons)
        return replace(
            self, urgency=urgency, reason=text, eyes=tuple(eyes), concerns=tuple(reasons)
        )

    def add_reason(self, reason: TriageReason) -> Self:
        """Return a copy with the study-level `reason`, in place of any with the same code."""
        return self.replace_parts(self.eyes, (reason, *self.remove_reason(reason.code).concerns))

    def remove_reason(self, code: str) -> Self:
        """Return a copy without the study-level reasons that have this `code`."""
        return self.replace_parts(self.eyes, [r for r in self.concerns if r.code != code])


def _get_strongest_findings(acquisitions: Iterable[Acquisition]) -> dict[str, Finding]:
    findings = [item for acquisition in acquisitions for item in acquisition.findings.items()]
    return dict(sorted(findings, key=lambda item: (item[1].present, item[1].probability)))


def _summarize_devices(acquisitions: Iterable[Acquisition]) -> tuple[DeviceResult, ...]:
    groups: dict[tuple[Kind | None, str], list[Acquisition]] = {}
    for acquisition in acquisitions:
        name = f"{acquisition.metadata.manufacturer} {acquisition.metadata.model}".strip()
        groups.setdefault((acquisition.kind, name or UNKNOWN_DEVICE), []).append(acquisition)
    return tuple(
        DeviceResult(
            kind,
            name,
            any(acquisition.status is GradeStatus.GRADED for acquisition in group),
            _get_strongest_findings(group),
            next((i.model.version for a in group for i in a.instances if i.model), None),
        )
        for (kind, name), group in groups.items()
    )
