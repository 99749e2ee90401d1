"""The equipment attributes that identify Maculink's results when a PACS routes them back.

An archive may rewrite UIDs and descriptions and strip private elements, but it preserves
Manufacturer and Manufacturer's Model Name. Either one identifies a result.
"""

from pydicom import Dataset, uid

MANUFACTURER = "Maculink"
MODEL_NAME = "Maculink AMD triage"

_RESULT_CLASSES = {
    uid.ComprehensiveSRStorage,
    uid.Comprehensive3DSRStorage,
    uid.EncapsulatedPDFStorage,
    uid.SegmentationStorage,
    uid.SecondaryCaptureImageStorage,
    uid.MultiFrameTrueColorSecondaryCaptureImageStorage,
}


def set_equipment(result: Dataset) -> None:
    """Set Manufacturer and Manufacturer's Model Name of `result` to Maculink's."""
    result.Manufacturer = MANUFACTURER
    result.ManufacturerModelName = MODEL_NAME


def is_maculink_result(sop_class_uid: str, manufacturer: str, model: str) -> bool:
    """Return whether Maculink wrote this instance. Never true for a gradable class."""
    return sop_class_uid in _RESULT_CLASSES and (
        manufacturer.casefold() == MANUFACTURER.casefold()
        or model.casefold() == MODEL_NAME.casefold()
    )
