"""From grades to urgency. docs/triage.md states these rules for clinicians.

An eye collects reasons from all of its images of one visit and takes the highest urgency among
them; a study takes its highest eye. An eye is `none` only if something was graded and no rule
gave a reason.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date

from maculink.domain.findings import list_finding_definitions
from maculink.domain.results import (
    Acquisition,
    Eye,
    EyeResult,
    GradeStatus,
    StudyResult,
    TriageReason,
    Urgency,
)
from maculink.domain.scans import explain_inconclusive, is_conclusive_oct, summarize_scans
from maculink.domain.trend import (
    MAX_BASELINE_AGE_DAYS,
    EarlierScan,
    EyeTrend,
    FluidTrend,
    compute_trend,
    is_fluid_known,
    select_primary_scan,
)
from maculink_models.types import MIN_AMD_AREDS_STEP, Kind

URGENT, REVIEW, ROUTINE, NONE = Urgency.URGENT, Urgency.REVIEW, Urgency.ROUTINE, Urgency.NONE

_CODE_ORDER = ("fluid", "lone_fluid", "wet_amd", "amd", "other_disease")
"""Among reasons of equal priority, the first of these is the eye's reason."""


@dataclass(frozen=True)
class VisitContext:
    """What is known of a study's patient, beyond the study's own images."""

    visit_date: date = date.min
    other_acquisitions: Sequence[Acquisition] = ()
    """From the patient's other studies of that day."""
    earlier_scans: Mapping[Eye, Sequence[EarlierScan]] = field(default_factory=dict)
    """Newest first."""
    treated_eyes: frozenset[Eye] = frozenset()
    has_missing_images: bool = False
    """An instance of the visit was refused, or its transfer was interrupted."""


@dataclass(frozen=True)
class _EyeEvidence:
    """The facts about an eye, over the whole visit, that the rule of one finding depends on."""

    has_conclusive_oct: bool
    has_possible_fluid: bool
    suspects_late_amd: bool
    found: frozenset[str]
    """The keys of the findings that any image shows."""
    is_under_treatment: bool
    trend: EyeTrend | None

    @property
    def is_fluid_decided(self) -> bool:
        """Whether OCT has established the presence or absence of fluid."""
        return self.has_conclusive_oct and not self.has_possible_fluid


type _Rule = Callable[[Acquisition, _EyeEvidence], tuple[Urgency, str]]


def triage_study(
    acquisitions: Sequence[Acquisition],
    reasons: Sequence[TriageReason] = (),
    visit: VisitContext | None = None,
) -> StudyResult:
    """Triage the eyes that `acquisitions` show.

    Args:
        acquisitions: All acquisitions of one study.
        reasons: Reasons that apply to the whole study, such as a UID conflict.
        visit: The rest of the visit and the patient's history. By default there is none.
    """
    visit = visit or VisitContext()
    has_unassigned_oct = any(
        a.kind is Kind.OCT and a.eye is None for a in (*acquisitions, *visit.other_acquisitions)
    )
    eyes = []
    for eye in (Eye.RIGHT, Eye.LEFT, None):
        # A PDF or raw data has no laterality, and is no evidence of an image of unknown eye.
        own = [a for a in acquisitions if a.eye is eye and (eye or not _is_skipped(a))]
        if own:
            eyes.append(_triage_eye(eye, own, visit, has_unassigned_oct))
    if not eyes and not reasons:
        text = f"No image to grade{_format_causes(acquisitions)}"
        reasons = [TriageReason(REVIEW, "no_image", text)]
    triaged = {a.instances[0].key: a for eye in eyes for a in eye.acquisitions}
    acquisitions = [triaged.get(a.instances[0].key, a) for a in acquisitions]
    return StudyResult(tuple(eyes), tuple(acquisitions), tuple(reasons))


def triage_single_eye(acquisitions: Sequence[Acquisition]) -> EyeResult:
    """Triage `acquisitions` as images of one eye, whether or not they state their laterality.

    For a file graded alone, where an unknown eye cannot be confused with another.
    """
    result = _triage_eye(Eye.RIGHT, acquisitions, VisitContext(), has_unassigned_oct=False)
    return replace(result, eye=acquisitions[0].eye)


def _triage_eye(
    eye: Eye | None, own: Sequence[Acquisition], visit: VisitContext, has_unassigned_oct: bool
) -> EyeResult:
    # Two images of unknown laterality may show different eyes, so neither informs the other.
    others = [a for a in visit.other_acquisitions if eye and a.eye is eye]
    acquisitions = [*own, *others]
    earlier = visit.earlier_scans.get(eye, ()) if eye else ()
    visit_scan = select_primary_scan(summarize_scans(acquisitions))
    evidence = _EyeEvidence(
        has_conclusive_oct=eye is not None and any(map(is_conclusive_oct, acquisitions)),
        has_possible_fluid=any(a.oct and a.oct.lone_fluid for a in acquisitions),
        suspects_late_amd=any(
            a.photograph and a.photograph.suspects_late_amd for a in acquisitions
        ),
        found=frozenset(key for a in acquisitions for key in a.findings if a.has_finding(key)),
        is_under_treatment=eye in visit.treated_eyes,
        trend=compute_trend(visit_scan, visit.visit_date, earlier),
    )
    own = [_withhold_step(a, evidence) for a in own]
    reasons = [reason for a in own for reason in _iter_reasons(a, evidence)]
    reasons += (
        replace(reason, text=f"{reason.text} (another study of this visit)", from_other_study=True)
        for a in others
        for reason in _iter_reasons(_withhold_step(a, evidence), evidence)
    )
    if eye and not evidence.has_conclusive_oct:
        reasons += _iter_missing_oct_reasons(visit, has_unassigned_oct)
    reasons += _iter_eye_reasons(eye, acquisitions, evidence, has_reasons=bool(reasons))
    own_scan = select_primary_scan(summarize_scans(own))
    return EyeResult(
        eye,
        tuple(sorted(dict.fromkeys(reasons), key=_get_sort_key)),
        tuple(own),
        scan=own_scan,
        trend=evidence.trend if own_scan else None,
        is_under_treatment=evidence.is_under_treatment,
        is_fluid_known="fluid" in evidence.found and is_fluid_known(visit.visit_date, earlier),
    )


def _iter_reasons(acquisition: Acquisition, evidence: _EyeEvidence) -> Iterator[TriageReason]:
    fingerprint = acquisition.fingerprint
    for definition in list_finding_definitions(acquisition.kind):
        if acquisition.has_finding(definition.key):
            rule = FINDING_RULES[definition.modality, definition.triage_rule]
            urgency, text = rule(acquisition, evidence)
            yield TriageReason(urgency, definition.triage_rule, text, fingerprint)
    for urgency, code, text in _iter_other_reasons(acquisition, evidence):
        yield TriageReason(urgency, code, text, fingerprint)


def _triage_fluid(scan: Acquisition, evidence: _EyeEvidence) -> tuple[Urgency, str]:
    if evidence.is_under_treatment:
        return _triage_treated_fluid(evidence.trend)
    # A model that does not look for a neovascular lesion cannot say what the fluid comes from.
    if "wet_amd" not in scan.findings:
        return URGENT, "fluid on OCT"
    has_amd = not evidence.found.isdisjoint({"amd", "wet_amd"})
    return URGENT, f"fluid on OCT {'with' if has_amd else 'without'} signs of AMD"


def _triage_treated_fluid(trend: EyeTrend | None) -> tuple[Urgency, str]:
    text = "fluid on OCT in an eye under treatment"
    if trend is None:
        doubt = "there is no earlier OCT"
    elif trend.fluid in (FluidTrend.NEW, FluidTrend.INCREASED):
        return URGENT, f"{trend.fluid} {text}"
    elif trend.fluid is None:
        doubt = trend.presence_only_reason or "too little fluid was segmented"
    elif trend.interval_days > MAX_BASELINE_AGE_DAYS:
        doubt = f"the previous OCT is {trend.interval_days} days old"
    else:
        return REVIEW, f"{trend.fluid} {text}"
    return URGENT, f"{text}, with no reliable comparison ({doubt})"


def _triage_wet_amd_on_oct(scan: Acquisition, evidence: _EyeEvidence) -> tuple[Urgency, str]:
    if "fluid" in evidence.found or not evidence.is_fluid_decided:
        return REVIEW, "signs of wet AMD on OCT"
    if evidence.is_under_treatment:
        return ROUTINE, "a neovascular lesion without fluid on OCT, in an eye under treatment"
    return REVIEW, "signs of wet AMD on OCT, with no fluid found"


def _triage_amd_on_oct(scan: Acquisition, evidence: _EyeEvidence) -> tuple[Urgency, str]:
    may_have_fluid = evidence.has_possible_fluid or "fluid" in evidence.found
    is_dry = "fluid" in scan.findings and not may_have_fluid
    return ROUTINE, "AMD without fluid on OCT" if is_dry else "AMD on OCT"


def _triage_wet_amd_on_photograph(_: Acquisition, evidence: _EyeEvidence) -> tuple[Urgency, str]:
    if evidence.is_fluid_decided:
        return REVIEW, "signs of wet AMD on the photograph: compare with the OCT"
    return URGENT, "signs of wet AMD on the photograph, and no OCT to rule it out"


def _triage_amd_on_photograph(image: Acquisition, evidence: _EyeEvidence) -> tuple[Urgency, str]:
    grade, text = image.photograph, "AMD on the photograph"
    if grade and grade.suspects_central_atrophy:
        text += ", with suspected atrophy at the fovea"
    if evidence.is_fluid_decided or (grade and grade.rules_out_wet_amd):
        return ROUTINE, text
    return REVIEW, f"{text}, and no OCT to rule out fluid"


def _triage_other_disease(image: Acquisition, _: _EyeEvidence) -> tuple[Urgency, str]:
    modality = "OCT" if image.kind is Kind.OCT else "the photograph"
    return REVIEW, f"signs of another disease on {modality}"


FINDING_RULES: dict[tuple[Kind, str], _Rule] = {
    (Kind.OCT, "fluid"): _triage_fluid,
    (Kind.OCT, "wet_amd"): _triage_wet_amd_on_oct,
    (Kind.OCT, "amd"): _triage_amd_on_oct,
    (Kind.OCT, "other_disease"): _triage_other_disease,
    (Kind.FUNDUS, "wet_amd"): _triage_wet_amd_on_photograph,
    (Kind.FUNDUS, "amd"): _triage_amd_on_photograph,
    (Kind.FUNDUS, "other_disease"): _triage_other_disease,
}
"""The rule for a present finding, by `FindingDefinition.modality` and `.triage_rule`."""


def _iter_other_reasons(
    acquisition: Acquisition, evidence: _EyeEvidence
) -> Iterator[tuple[Urgency, str, str]]:
    """Yield the urgency, code and text of each reason that is not a present finding."""
    if acquisition.has_reused_uid:
        yield REVIEW, "reused_uid", "different images arrived under one instance UID"
    match acquisition.status, acquisition.kind:
        case GradeStatus.FAILED, _:
            yield REVIEW, "failed", f"grading failed ({acquisition.reason})"
        # A photograph does not show fluid, so it cannot replace an OCT that was requested.
        case GradeStatus.UNGRADABLE | GradeStatus.SKIPPED, Kind.OCT:
            if not evidence.has_conclusive_oct:
                yield REVIEW, "no_usable_oct", f"no usable OCT ({acquisition.reason})"
        case GradeStatus.GRADED, Kind.OCT:
            if acquisition.oct and acquisition.oct.lone_fluid:
                yield REVIEW, "lone_fluid", "possible fluid on one B-scan alone"
            is_superseded = evidence.has_conclusive_oct and acquisition.device_checked
            if (doubt := explain_inconclusive(acquisition)) and not is_superseded:
                yield REVIEW, "no_usable_oct", doubt
        case GradeStatus.GRADED, Kind.FUNDUS:
            if (areds := acquisition.areds) and areds.step >= MIN_AMD_AREDS_STEP:
                name = "estimated AREDS step" if areds.estimate else "AREDS step"
                yield ROUTINE, "areds_step", f"{name} {areds.step} on the photograph"


def _iter_missing_oct_reasons(
    visit: VisitContext, has_unassigned_oct: bool
) -> Iterator[TriageReason]:
    """Yield reasons to think that an eye with no conclusive OCT was in fact scanned."""
    if has_unassigned_oct:
        text = "no usable OCT (an OCT of this visit does not say which eye it shows)"
        yield TriageReason(REVIEW, "no_usable_oct", text)
    if visit.has_missing_images:
        yield TriageReason(REVIEW, "incomplete_transfer", "images of this visit did not arrive")


def _iter_eye_reasons(
    eye: Eye | None, acquisitions: Sequence[Acquisition], evidence: _EyeEvidence, has_reasons: bool
) -> Iterator[TriageReason]:
    """Yield the reasons that concern the eye's images together. An eye always gets one."""
    graded = [a for a in acquisitions if a.status is GradeStatus.GRADED]
    if graded and eye is None:
        yield TriageReason(REVIEW, "unknown_eye", "the image does not say which eye it shows")
    elif has_reasons:
        return
    elif not graded:
        yield TriageReason(REVIEW, "no_image", f"no usable image{_format_causes(acquisitions)}")
    elif not any("amd" in a.findings for a in graded):
        yield TriageReason(REVIEW, "not_assessed", "the model did not look for AMD")
    elif evidence.has_conclusive_oct:
        yield TriageReason(NONE, "nothing_found", "no AMD and no fluid found")
    else:
        yield TriageReason(NONE, "nothing_found", "no AMD found on the photograph")


def _withhold_step(acquisition: Acquisition, evidence: _EyeEvidence) -> Acquisition:
    """The AREDS scale applies only to an eye without late AMD or another macular disease."""
    if not (acquisition.photograph and acquisition.photograph.areds):
        return acquisition
    if "wet_amd" in evidence.found:
        reason = "wet AMD is suspected"
    elif "fluid" in evidence.found or evidence.has_possible_fluid:
        reason = "fluid is suspected on OCT"
    elif evidence.suspects_late_amd:
        reason = "late AMD is suspected"
    elif "other_disease" in evidence.found:
        reason = "another disease is suspected"
    elif evidence.is_under_treatment:
        reason = "the eye is under treatment"
    else:
        return acquisition
    photograph = replace(acquisition.photograph, areds=None, no_step=reason)
    return replace(acquisition, photograph=photograph)


def _get_sort_key(reason: TriageReason) -> tuple[object, ...]:
    """Sort by descending priority, in an order that does not depend on the order of arrival."""
    rank, is_disease = reason.priority
    code_index = _CODE_ORDER.index(reason.code) if reason.code in _CODE_ORDER else len(_CODE_ORDER)
    is_specific = bool(reason.seen_in)
    return (
        (-rank, not is_disease, code_index),
        (reason.from_other_study, not is_specific, reason.text, reason.seen_in),
    )


def _is_skipped(acquisition: Acquisition) -> bool:
    return acquisition.status is GradeStatus.SKIPPED


def _format_causes(acquisitions: Sequence[Acquisition]) -> str:
    causes = sorted({a.reason for a in acquisitions if a.reason})
    return f" ({'; '.join(causes[:3])})" if causes else ""
