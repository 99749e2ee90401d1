"""The patient, study and instance identifiers that intake reads before it responds."""

from functools import partial
from pathlib import Path

from maculink.dicom.attributes import get_codecs, get_text
from maculink.dicom.equipment import is_maculink_result
from maculink.dicom.parser import MAX_ELEMENTS, DicomFile, parse_leading_elements
from maculink.domain.identity import InstanceHeader, PatientIdentity, StudyIdentity
from maculink_models.images.errors import UnreadableImageError

_STUDY_ID_TAG = 0x00200010


def read_header(source: Path | bytes) -> InstanceHeader:
    """Read the identifiers of an instance from its file, or from the leading bytes of that.

    Other defects of the file are left to grading, which reports them on the patient's study.

    Raises:
        UnreadableImageError: The file has no Study Instance UID or no SOP Instance UID.
    """
    return extract_header(parse_leading_elements(source, _STUDY_ID_TAG, max_depth=MAX_ELEMENTS))


def extract_header(file: DicomFile) -> InstanceHeader:
    """Like `read_header`, for a file that is already parsed at least up to Study ID."""
    get_value = partial(get_text, file.dataset, codecs=get_codecs(file.dataset))
    study_uid = get_text(file.dataset, "StudyInstanceUID")
    if not study_uid or not file.sop_instance_uid:
        missing = "SOP Instance UID" if study_uid else "Study Instance UID"
        raise UnreadableImageError(str(file.error or f"the file has no {missing}"))
    patient = PatientIdentity(
        id=get_value("PatientID"),
        issuer=get_value("IssuerOfPatientID"),
        name=get_value("PatientName"),
        birth_date=get_value("PatientBirthDate"),
        sex=get_value("PatientSex"),
    )
    study = StudyIdentity(
        study_uid,
        patient,
        date=get_value("StudyDate"),
        time=get_value("StudyTime"),
        study_id=get_value("StudyID"),
        accession_number=get_value("AccessionNumber"),
        referring_physician=get_value("ReferringPhysicianName"),
        description=get_value("StudyDescription"),
        timezone_offset=get_value("TimezoneOffsetFromUTC").strip(),
    )
    is_own_result = is_maculink_result(
        file.sop_class_uid, get_value("Manufacturer"), get_value("ManufacturerModelName")
    )
    return InstanceHeader(
        study,
        file.sop_class_uid,
        file.sop_instance_uid,
        is_own_result,
        get_text(file.dataset, "SeriesInstanceUID"),
    )
