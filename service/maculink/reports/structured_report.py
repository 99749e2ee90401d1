"""The Structured Report: TID 1500 in a Comprehensive SR, with the urgency first."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime

from pydicom import Dataset, uid

from maculink.dicom.equipment import MANUFACTURER
from maculink.domain import formatting
from maculink.domain.results import Acquisition, Eye, EyeResult, GradeStatus, StudyResult
from maculink.reports import sr_codes as codes
from maculink.reports.key_images import find_primary_scan
from maculink.reports.sequence_encoding import Item, encode_code_sequence, encode_item, set_sequence
from maculink.reports.sop_instance import (
    SR_SERIES_INDEX,
    create_instance,
    declare_private_scheme,
    encode_series_references,
    get_sop_reference,
    list_sop_references,
)
from maculink.reports.sr_items import (
    HAS_CONCEPT_MOD,
    HAS_OBS_CONTEXT,
    convert_to_person_name,
    encode_code,
    encode_container,
    encode_image,
    encode_person_name,
    encode_template,
    encode_text,
    encode_uid,
)
from maculink.reports.sr_measurement_group import (
    encode_measurement_group,
    get_displayed_frame,
    get_image_reference,
)
from maculink.reports.types import DerivedFiles, ReportContext, SopReference

_OBSERVER_UID = "2.25.172314590463921784615093348170265511807"


def build_structured_report(
    context: ReportContext, result: StudyResult, derived_files: DerivedFiles
) -> Dataset:
    """Return the SR of `result`. It is verified and final only if `result.is_verified`."""
    reported = [pair for eye in result.eyes for pair in _iter_groups(eye, derived_files)]
    groups = [group for _, group in reported]
    displayed = [get_image_reference(get_displayed_frame(a)[0]) for a, _ in reported]
    evaluations = [
        *_iter_triage_items(context, result),
        encode_text(codes.COMMENT, formatting.format_verification(result)),
    ]
    verifications = _list_verifications(result)
    content = [*_iter_context_items(verifications), _encode_evaluations(context, evaluations)]
    # OHIF opens the title 126000 in its measurement viewport, which needs an image for every
    # group. It shows a report with any other title as text.
    is_displayable = bool(displayed) and all(displayed)
    if is_displayable:
        content.append(_encode_image_library(filter(None, displayed)))
    if groups:
        content.append(encode_container(codes.IMAGING_MEASUREMENTS, groups))
    title = formatting.URGENCY_TITLES[result.urgency]
    document = _create_document(context, title, content, is_displayable)
    if verifications:
        _set_verification(document, verifications)
    sources = list_sop_references(i.source for a in result.acquisitions for i in a.instances)
    _set_references(document, context, "CurrentRequestedProcedureEvidenceSequence", sources)
    derived = [file.reference for files in derived_files.values() for file in files]
    _set_references(document, context, "PertinentOtherEvidenceSequence", derived)
    return document


def build_structured_retraction(
    context: ReportContext, retracted: Sequence[SopReference], reason: str
) -> Dataset:
    """Return the SR that withdraws the objects `retracted`."""
    evaluations = [
        encode_code(codes.URGENCY, codes.RETRACTED),
        encode_text(codes.REASON, f"{formatting.RETRACTION_TEXT} Reason: {reason}"),
    ]
    # As text, because these objects are to be deleted, and references to them would dangle.
    for reference in dict.fromkeys(retracted):
        text = f"Instance {reference.sop_instance_uid} in series {reference.series_instance_uid}"
        evaluations.append(encode_text(codes.RETRACTED_OBJECT, text))
    evaluations.append(encode_text(codes.COMMENT, formatting.DISCLAIMER))
    content = [*_iter_context_items({}), _encode_evaluations(context, evaluations)]
    return _create_document(context, "Retracted", content, is_displayable=False)


def _create_document(
    context: ReportContext, title: str, content: Sequence[Item], is_displayable: bool
) -> Dataset:
    document = create_instance(
        context, uid.ComprehensiveSRStorage, "SR", SR_SERIES_INDEX, f"report: {title}"
    )
    document.ValueType, document.ContinuityOfContent = "CONTAINER", "SEPARATE"
    name = codes.MEASUREMENT_REPORT if is_displayable else codes.TEXT_REPORT
    set_sequence(document, "ConceptNameCodeSequence", encode_code_sequence(name))
    set_sequence(document, "ContentTemplateSequence", [encode_template("1500")])
    set_sequence(document, "ContentSequence", content)
    document.CompletionFlag = "COMPLETE"
    document.VerificationFlag, document.PreliminaryFlag = "UNVERIFIED", "PRELIMINARY"
    document.PerformedProcedureCodeSequence = []
    document.ReferencedPerformedProcedureStepSequence = []
    declare_private_scheme(document)
    version = context.report_version
    replaced = list(filter(None, (version.predecessor, *version.also_replaces)))
    _set_references(document, context, "PredecessorDocumentsSequence", replaced)
    return document


def _set_references(
    document: Dataset, context: ReportContext, keyword: str, references: Sequence[SopReference]
) -> None:
    """Set a hierarchical SOP instance reference sequence, unless `references` is empty."""
    if references:
        study = encode_item(
            StudyInstanceUID=context.identity.study_instance_uid,
            ReferencedSeriesSequence=encode_series_references(references, "ReferencedSOPSequence"),
        )
        set_sequence(document, keyword, [study])


def _list_verifications(result: StudyResult) -> dict[str, datetime]:
    """Return when each clinician last decided, if `result` is verified; else nothing."""
    if not (result.verifier and result.verified_at):
        return {}
    decisions = sorted((e.decision for e in result.eyes if e.decision), key=lambda d: d.decided_at)
    return {d.clinician: d.decided_at for d in decisions} | {result.verifier: result.verified_at}


def _set_verification(document: Dataset, verifications: Mapping[str, datetime]) -> None:
    document.VerificationFlag, document.PreliminaryFlag = "VERIFIED", "FINAL"
    observers = [
        encode_item(
            VerifyingObserverName=convert_to_person_name(clinician),
            VerifyingObserverIdentificationCodeSequence=[],
            VerifyingOrganization="Not specified",
            VerificationDateTime=f"{verified_at:%Y%m%d%H%M%S%z}",
        )
        for clinician, verified_at in verifications.items()
    ]
    set_sequence(document, "VerifyingObserverSequence", observers)


def _iter_context_items(clinicians: Iterable[str]) -> Iterator[Item]:
    yield encode_code(codes.LANGUAGE, codes.ENGLISH, HAS_CONCEPT_MOD)
    yield encode_code(codes.OBSERVER_TYPE, codes.DEVICE, HAS_OBS_CONTEXT)
    yield encode_uid(codes.DEVICE_OBSERVER_UID, _OBSERVER_UID)
    yield encode_text(codes.DEVICE_OBSERVER_NAME, MANUFACTURER, HAS_OBS_CONTEXT)
    for clinician in clinicians:
        yield encode_code(codes.OBSERVER_TYPE, codes.PERSON, HAS_OBS_CONTEXT)
        yield encode_person_name(codes.PERSON_OBSERVER_NAME, clinician)
    yield encode_code(codes.PROCEDURE_REPORTED, codes.IMAGING_PROCEDURE, HAS_CONCEPT_MOD)


def _encode_evaluations(context: ReportContext, items: Sequence[Item]) -> Item:
    version = encode_text(codes.REPORT_VERSION, context.report_version.description)
    return encode_container(codes.QUALITATIVE_EVALUATIONS, [*items, version])


def _encode_image_library(references: Iterable[SopReference]) -> Item:
    images = [encode_image(codes.SOURCE_IMAGE, image) for image in dict.fromkeys(references)]
    group = encode_container(codes.IMAGE_LIBRARY_GROUP, images)
    return encode_container(codes.IMAGE_LIBRARY, [group])


def _iter_groups(eye: EyeResult, derived_files: DerivedFiles) -> Iterator[tuple[Acquisition, Item]]:
    trend_scan = find_primary_scan(eye) if eye.trend else None
    for acquisition in eye.acquisitions:
        if acquisition.status is not GradeStatus.SKIPPED:
            trend = eye.trend if acquisition is trend_scan else None
            files = derived_files.get(id(acquisition), ())
            yield acquisition, encode_measurement_group(acquisition, eye.decision, trend, files)


def _iter_triage_items(context: ReportContext, result: StudyResult) -> Iterator[Item]:
    yield encode_code(codes.URGENCY, codes.URGENCIES[result.urgency])
    yield encode_text(codes.REASON, result.reason)
    if result.review_kind:
        yield encode_code(codes.REVIEW_KIND, codes.REVIEW_KINDS[result.review_kind])
    eyes = {eye.eye: eye for eye in result.eyes}
    for side in (Eye.RIGHT, Eye.LEFT, None):
        if eye := eyes.get(side):
            yield from _iter_eye_items(context, eye)
        elif side:
            yield encode_code(codes.EYE_URGENCIES[side], codes.NOT_RECEIVED)
    for remark in formatting.list_study_remarks(result):
        yield encode_text(codes.COMMENT, remark)
    if skipped := formatting.format_skipped_reasons(result):
        yield encode_text(codes.SKIPPED, skipped)
    sources = [instance.source for a in result.acquisitions for instance in a.instances]
    unlinked = [s.sop_instance_uid for s in sources if not get_sop_reference(s)]
    if any(unlinked):
        yield encode_text(codes.UNLINKED, ", ".join(filter(None, dict.fromkeys(unlinked))))


def _iter_eye_items(context: ReportContext, eye: EyeResult) -> Iterator[Item]:
    side = eye.eye
    yield encode_code(codes.EYE_URGENCIES[side], codes.URGENCIES[eye.urgency])
    yield encode_text(codes.EYE_REASONS[side], formatting.format_sentence(eye.reason))
    if eye.is_under_treatment:
        yield encode_code(codes.EYE_TREATMENTS[side], codes.UNDER_TREATMENT)
    if trend := eye.trend:
        headline = formatting.format_trend_headline(trend, bool(eye.scan and eye.scan.has_fluid))
        text = f"{headline}. {formatting.format_trend_details(trend)}"
        yield encode_text(codes.EYE_TRENDS[side], text)
    if decision := eye.decision:
        author = formatting.format_decision_author(
            decision, context.report_version.created_at.tzinfo
        )
        text = f"{author}. {formatting.format_decision(decision)}"
        yield encode_text(codes.EYE_DECISIONS[side], text)
        if decision.outcome:
            yield encode_code(codes.EYE_OUTCOMES[side], codes.OUTCOMES[decision.outcome])
