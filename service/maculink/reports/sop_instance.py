"""The header of every result object, which makes a PACS file it under the right patient."""

import io
import re
from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime, tzinfo
from importlib.metadata import version

from pydicom import DataElement, Dataset, FileMetaDataset, config, uid
from pydicom.charset import convert_encodings

from maculink.dicom.equipment import MANUFACTURER, set_equipment
from maculink.domain.findings import PRIVATE_SCHEME
from maculink.domain.formatting import parse_dicom_date
from maculink.domain.identity import StudyIdentity
from maculink.domain.results import InstanceMetadata
from maculink.reports.sequence_encoding import Item, encode_item, set_sequence
from maculink.reports.types import EncodedReportFile, ReportContext, ReportFileRole, SopReference

SOFTWARE_VERSION = version("maculink")
SR_SERIES_INDEX, SUMMARY_SERIES_INDEX, PDF_SERIES_INDEX = 0, 1, 2
FIRST_HEATMAP_SERIES_INDEX, FIRST_SEGMENTATION_SERIES_INDEX = 3, 50

_CHARACTER_SET = "ISO_IR 192"
# Far above a device's own series numbers, so that viewers list the results after the images.
_FIRST_SERIES_NUMBER = 9000
_SERIES_NUMBERS_PER_VERSION = 100
_MAX_LO_BYTES = 64
_SEXES = {"M": "M", "MALE": "M", "F": "F", "FEMALE": "F", "O": "O", "OTHER": "O"}
_TIME_PATTERN = re.compile(r"([01]\d|2[0-3])([0-5]\d([0-5]\d(\.\d{1,6})?)?)?", re.ASCII)
_UTC_OFFSET_PATTERN = re.compile(r"[+-](0\d|1[0-4])[0-5]\d", re.ASCII)


def create_instance(
    context: ReportContext, sop_class_uid: str, modality: str, series_index: int, description: str
) -> Dataset:
    """Return the header of a new object in a new series.

    Args:
        series_index: Orders the series of one report version in a viewer, from 0.
        description: Follows "Maculink v<version>" in the Series Description.
    """
    report_version, identity = context.report_version, context.identity
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.SpecificCharacterSet = _CHARACTER_SET
    # With this, pydicom writes the elements from `set_sequence` without parsing them.
    dataset.set_original_encoding(False, True, convert_encodings(_CHARACTER_SET))
    dataset.SOPClassUID, dataset.SOPInstanceUID = sop_class_uid, generate_uid()
    dataset.SeriesInstanceUID, dataset.Modality = generate_uid(), modality
    dataset.SeriesNumber = (
        _FIRST_SERIES_NUMBER
        + _SERIES_NUMBERS_PER_VERSION * report_version.version
        + min(series_index, _SERIES_NUMBERS_PER_VERSION - 1)
    )
    dataset.SeriesDescription = f"{MANUFACTURER} v{report_version.version} {description}"
    dataset.InstanceNumber, dataset.SoftwareVersions = 1, SOFTWARE_VERSION
    created_at = report_version.created_at
    # The device's offset qualifies every time in the object, including those written here.
    if zone := _parse_utc_offset(identity.timezone_offset):
        created_at = created_at.astimezone(zone)
        dataset.TimezoneOffsetFromUTC = identity.timezone_offset
    for event in ("Series", "Content", "InstanceCreation"):
        dataset.add_new(f"{event}Date", "DA", f"{created_at:%Y%m%d}")
        dataset.add_new(f"{event}Time", "TM", f"{created_at:%H%M%S}")
    set_equipment(dataset)
    _set_identity(dataset, identity)
    return dataset


def get_series_index(dataset: Dataset) -> int:
    """Return the `series_index` with which `dataset` was created."""
    return int(dataset.SeriesNumber) % _SERIES_NUMBERS_PER_VERSION


def _parse_utc_offset(text: str) -> tzinfo | None:
    return datetime.strptime(text, "%z").tzinfo if _UTC_OFFSET_PATTERN.fullmatch(text) else None


def _set_identity(dataset: Dataset, study: StudyIdentity) -> None:
    """Copy names, IDs and the study UID unchanged, valid or not: the PACS matches on them.

    A date, time or sex is converted to the standard's form, or left empty if it has none.
    """
    patient = study.patient
    _set_verbatim(dataset, "PatientName", "PN", patient.name)
    _set_verbatim(dataset, "PatientID", "LO", patient.id)
    _set_verbatim(dataset, "StudyInstanceUID", "UI", study.study_instance_uid)
    _set_verbatim(dataset, "StudyID", "SH", study.study_id)
    _set_verbatim(dataset, "AccessionNumber", "SH", study.accession_number)
    _set_verbatim(dataset, "ReferringPhysicianName", "PN", study.referring_physician)
    if patient.issuer:
        _set_verbatim(dataset, "IssuerOfPatientID", "LO", patient.issuer)
    # Optional, and in UTF-8 it can exceed a limit that many archives count in bytes.
    if 0 < len(study.description.encode(errors="replace")) <= _MAX_LO_BYTES:
        _set_verbatim(dataset, "StudyDescription", "LO", study.description)
    dataset.PatientBirthDate = _normalize_date(patient.birth_date)
    dataset.PatientSex = _SEXES.get(patient.sex.strip().upper(), "")
    dataset.StudyDate = _normalize_date(study.date)
    time = study.time.strip().replace(":", "")
    dataset.StudyTime = time if _TIME_PATTERN.fullmatch(time) else ""


def _set_verbatim(dataset: Dataset, keyword: str, vr: str, value: str) -> None:
    """Bypass pydicom's validation, which would normalise a name and log an invalid value."""
    codec = "latin-1" if vr == "UI" else "utf-8"
    encoded = value.encode(codec, "replace")
    exact = encoded.decode(codec) if vr == "UI" else encoded
    dataset.add(DataElement(keyword, vr, exact, validation_mode=config.IGNORE))


def _normalize_date(text: str) -> str:
    day = parse_dicom_date(text)
    return f"{day:%Y%m%d}" if day else ""


def declare_private_scheme(dataset: Dataset) -> None:
    """Identify Maculink's coding scheme in an object that uses it."""
    item = encode_item(
        CodingSchemeDesignator=PRIVATE_SCHEME,
        CodingSchemeName="Maculink triage codes",
        CodingSchemeResponsibleOrganization=MANUFACTURER,
    )
    set_sequence(dataset, "CodingSchemeIdentificationSequence", [item])


def generate_uid() -> str:
    """Return a new UUID-derived UID (root 2.25)."""
    return uid.generate_uid(prefix=None)


def get_sop_reference(source: InstanceMetadata) -> SopReference | None:
    """Return None if a UID is malformed: a strict reader rejects a report that references it."""
    uids = (source.sop_class_uid, source.sop_instance_uid, source.series_instance_uid)
    is_valid = all(len(value) <= 64 and uid.RE_VALID_UID.fullmatch(value) for value in uids)
    return SopReference(*uids) if is_valid else None


def list_sop_references(sources: Iterable[InstanceMetadata]) -> list[SopReference]:
    """Return the distinct, valid references to `sources`."""
    return list(dict.fromkeys(filter(None, map(get_sop_reference, sources))))


def encode_reference(reference: SopReference, frame_number: int | None = None) -> Item:
    """Encode a SOP instance reference. `frame_number` counts from 1."""
    return encode_item(
        ReferencedSOPClassUID=reference.sop_class_uid,
        ReferencedSOPInstanceUID=reference.sop_instance_uid,
        ReferencedFrameNumber=None if frame_number is None else str(frame_number),
    )


def get_frame_number(source: InstanceMetadata, frame_index: int) -> int | None:
    """Return the frame number for a reference. None for a single frame, which must not have one."""
    return frame_index + 1 if source.frames > 1 else None


def encode_series_references(references: Iterable[SopReference], keyword: str) -> list[Item]:
    """Encode a Referenced Series Sequence, with each series's instances in sequence `keyword`."""
    instances_by_series = defaultdict(list)
    for reference in dict.fromkeys(references):
        instances_by_series[reference.series_instance_uid].append(encode_reference(reference))
    return [
        encode_item(SeriesInstanceUID=series_uid, **{keyword: instances})
        for series_uid, instances in instances_by_series.items()
    ]


def encode_report_file(
    role: ReportFileRole, dataset: Dataset, content_key: str | None = None
) -> EncodedReportFile:
    """Encode `dataset` as a Part 10 file."""
    content = io.BytesIO()
    dataset.save_as(content, enforce_file_format=True)
    uids = (dataset.SOPClassUID, dataset.SOPInstanceUID, dataset.SeriesInstanceUID)
    return EncodedReportFile(role, SopReference(*map(str, uids)), content.getvalue(), content_key)
