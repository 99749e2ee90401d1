"""The SR's measurement group (TID 1501) for one photograph or one OCT scan."""

from collections.abc import Iterator, Sequence

from pydicom import uid

from maculink.domain import formatting
from maculink.domain.findings import CodedConcept, FindingStatus
from maculink.domain.results import Acquisition, EyeDecision, GradeStatus, InstanceMetadata
from maculink.domain.trend import EyeTrend
from maculink.reports import sr_codes as codes
from maculink.reports.key_images import select_key_bscans, select_key_images
from maculink.reports.sequence_encoding import Item
from maculink.reports.sop_instance import generate_uid, get_frame_number, get_sop_reference
from maculink.reports.sr_items import (
    HAS_CONCEPT_MOD,
    HAS_OBS_CONTEXT,
    SELECTED_FROM,
    encode_code,
    encode_container,
    encode_date,
    encode_image,
    encode_number,
    encode_polyline,
    encode_text,
    encode_uid,
)
from maculink.reports.types import EncodedReportFile, SopReference
from maculink_models.types import AredsGrade, Kind, Measurements

_LINK_CODES = {"heatmap": codes.VISUAL_EXPLANATION, "segmentation": codes.REFERENCED_SEGMENT}


def encode_measurement_group(
    acquisition: Acquisition,
    decision: EyeDecision | None,
    trend: EyeTrend | None,
    derived_files: Sequence[EncodedReportFile],
) -> Item:
    """Encode an acquisition's results, with links to its sources and its `derived_files`."""
    items = [*_iter_context_items(acquisition), *_iter_finding_items(acquisition, decision)]
    if acquisition.status is GradeStatus.GRADED:
        items += _iter_grade_items(acquisition)
    if trend:
        items += _iter_trend_items(trend)
    items += _iter_source_items(acquisition)
    items += [encode_image(_LINK_CODES[file.role], file.reference) for file in derived_files]
    return encode_container(codes.MEASUREMENT_GROUP, items, template_id="1501")


def get_image_reference(source: InstanceMetadata) -> SopReference | None:
    """Return the reference to `source`, if an IMAGE content item may hold it."""
    reference = get_sop_reference(source)
    is_image = reference and "Image Storage" in uid.UID(reference.sop_class_uid).name
    return reference if is_image else None


def get_displayed_frame(acquisition: Acquisition) -> tuple[InstanceMetadata, int]:
    """Return the source and the frame index on which a viewer opens the acquisition's group."""
    images = select_key_images(acquisition)
    return (
        (images[0].instance.source, images[0].frame_index) if images else (acquisition.metadata, 0)
    )


def _iter_context_items(acquisition: Acquisition) -> Iterator[Item]:
    title = formatting.format_acquisition_title(acquisition)
    yield encode_text(codes.TRACKING_IDENTIFIER, title, HAS_OBS_CONTEXT)
    yield encode_uid(codes.TRACKING_UID, generate_uid())
    eye = acquisition.eye
    side = (encode_code(codes.LATERALITY, codes.LATERALITIES[eye], HAS_CONCEPT_MOD),) if eye else ()
    yield encode_code(codes.FINDING_SITE, codes.RETINA, HAS_CONCEPT_MOD, side)
    for model in dict.fromkeys(i.model for i in acquisition.instances if i.model):
        yield encode_text(codes.ALGORITHM_NAME, model.bundle, HAS_CONCEPT_MOD)
        yield encode_text(codes.ALGORITHM_VERSION, model.version, HAS_CONCEPT_MOD)
    yield encode_code(codes.STATUS, codes.STATUSES[acquisition.status])
    if acquisition.status is not GradeStatus.GRADED:
        yield encode_text(codes.REASON, formatting.format_ungraded_reason(acquisition))


def _iter_finding_items(acquisition: Acquisition, decision: EyeDecision | None) -> Iterator[Item]:
    findings = acquisition.findings
    for row in formatting.build_finding_rows([acquisition], decision):
        code = row.definition.sr_code
        yield encode_code(code, codes.FINDING_STATUSES[row.status])
        if finding := findings.get(row.key):
            modifier = [encode_code(codes.FINDING, code, HAS_CONCEPT_MOD)]
            values = {codes.PROBABILITY: finding.probability, codes.THRESHOLD: finding.threshold}
            for name, value in values.items():
                if value is not None:
                    yield encode_number(name, round(float(value) * 100, 1), codes.PERCENT, modifier)
        if row.is_corrected:
            yield encode_code(codes.CORRECTED, code)


def _iter_grade_items(acquisition: Acquisition) -> Iterator[Item]:
    if areds := acquisition.areds:
        yield from _iter_areds_items(areds)
    elif acquisition.kind is Kind.FUNDUS:
        reason = formatting.format_missing_step_reason(acquisition)
        yield encode_text(codes.COMMENT, f"AREDS step: {reason}")
    if acquisition.photograph and acquisition.photograph.suspects_central_atrophy:
        yield encode_code(codes.CENTRAL_ATROPHY, codes.FINDING_STATUSES[FindingStatus.POSSIBLE])
    if (grade := acquisition.oct) and grade.measurements:
        yield from _iter_measurement_items(grade.measurements)
    elif grade and grade.measurement_withheld_reason:
        yield encode_text(codes.WITHHELD, grade.measurement_withheld_reason)
    if limitations := formatting.list_limitations(acquisition):
        yield encode_text(codes.LIMITS, "; ".join(limitations))
    if acquisition.kind:
        yield encode_text(codes.NOT_LOOKED_FOR, formatting.get_unassessed_signs(acquisition.kind))


def _iter_areds_items(areds: AredsGrade) -> Iterator[Item]:
    grades = {
        codes.AREDS_ESTIMATE if areds.estimate else codes.AREDS_STEP: areds.step,
        codes.AREDS_LOWEST: areds.step_range[0],
        codes.AREDS_HIGHEST: areds.step_range[1],
        codes.DRUSEN_AREA: areds.drusen_area,
        codes.DEPIGMENTATION: areds.depigmentation,
    }
    for name, grade in grades.items():
        yield encode_number(name, grade, codes.NO_UNITS)
    signs = {
        codes.GEOGRAPHIC_ATROPHY: areds.geographic_atrophy,
        codes.INCREASED_PIGMENT: areds.increased_pigment,
    }
    for name, is_present in signs.items():
        status = FindingStatus.FOUND if is_present else FindingStatus.NOT_FOUND
        yield encode_code(name, codes.FINDING_STATUSES[status])


def _iter_measurement_items(measurements: Measurements) -> Iterator[Item]:
    def iter_numbers(
        values: object, names: dict[str, CodedConcept], suffix: str, unit: CodedConcept
    ) -> Iterator[Item]:
        for key, name in names.items():
            if values and (value := getattr(values, key + suffix)) is not None:
                yield encode_number(name, value, unit)

    yield from iter_numbers(measurements, codes.FLUID_VOLUMES, "_nl", codes.NANOLITRE)
    yield from iter_numbers(measurements, codes.FLUID_AREAS, "_mm2", codes.SQUARE_MILLIMETRE)
    thickness = measurements.thickness_um
    yield from iter_numbers(thickness, codes.ETDRS_THICKNESSES, "", codes.MICROMETRE)
    for diameter_mm, names in codes.FLUID_VOLUMES_BY_DIAMETER.items():
        volumes = getattr(measurements, f"within_{diameter_mm}mm")
        yield from iter_numbers(volumes, names, "_nl", codes.NANOLITRE)


def _iter_trend_items(trend: EyeTrend) -> Iterator[Item]:
    yield encode_date(codes.PREVIOUS_VISIT, trend.previous_visit_date)
    yield encode_number(codes.INTERVAL, trend.interval_days, codes.DAY)
    trends = {
        codes.FLUID_TREND: trend.fluid,
        codes.IRF_TREND: trend.irf,
        codes.SRF_TREND: trend.srf,
    }
    for name, value in trends.items():
        if value:
            yield encode_code(name, codes.TRENDS[value])
    if (change_um := trend.central_thickness_change_um) is not None:
        yield encode_number(codes.THICKNESS_CHANGE, change_um, codes.MICROMETRE)
    if trend.presence_only:
        yield encode_text(codes.PRESENCE_ONLY, formatting.format_trend_details(trend))


def _iter_source_items(acquisition: Acquisition) -> Iterator[Item]:
    for instance in acquisition.instances:
        if reference := get_image_reference(instance.source):
            yield encode_image(codes.SOURCE_OF_MEASUREMENT, reference)
    key_bscans = [acquisition.bscans[index] for index in select_key_bscans(acquisition)]
    for bscan in key_bscans:
        if reference := get_image_reference(source := bscan.instance.source):
            yield encode_image(codes.KEY_BSCAN, reference, get_frame_number(source, bscan.frame))
    if not key_bscans and (reference := get_image_reference(acquisition.metadata)):
        yield encode_image(codes.SOURCE_IMAGE, reference)
    # OHIF displays a group only through an SCOORD. The region that was assessed is the whole frame.
    source, frame_index = get_displayed_frame(acquisition)
    if reference := get_image_reference(source):
        frame_number = get_frame_number(source, frame_index)
        image = encode_image(codes.SOURCE_OF_MEASUREMENT, reference, frame_number, SELECTED_FROM)
        right, bottom = max(source.columns, 1), max(source.rows, 1)
        corners = [(0, 0), (right, 0), (right, bottom), (0, bottom), (0, 0)]
        yield encode_polyline(codes.SOURCE_OF_MEASUREMENT, corners, image)
