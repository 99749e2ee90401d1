"""Classification of an instance from its header: OCT, fundus photograph, or skipped."""

import re
from collections.abc import Iterator

from pydicom import Dataset, uid

from maculink.dicom.attributes import (
    get_code_strings,
    get_integer,
    get_items,
    get_numbers,
    get_text,
    get_uid_name,
)
from maculink.dicom.equipment import is_maculink_result
from maculink.dicom.metadata import (
    get_frame_locations,
    get_functional_group_items,
    get_scan_pattern_codes,
    has_retinal_scale,
    is_spectralis,
)
from maculink.dicom.sop_classes import SECONDARY_CAPTURE_CLASSES
from maculink.domain.results import InstanceMetadata
from maculink_models.types import Kind

MAX_FIELD_DEGREES = 65
GRAYSCALE_SKIP_REASON = "not a colour photograph: a localizer or another grey picture"
CIRCLE_SKIP_REASON = "a circle scan, as of the optic disc"
ANTERIOR_SCALE_SKIP_REASON = (
    "not at the axial scale of a retinal scan, so probably of the anterior segment"
)

_PHOTOGRAPH_CLASSES = {
    uid.OphthalmicPhotography8BitImageStorage,
    uid.OphthalmicPhotography16BitImageStorage,
}
_NON_COLOR_IMAGE_TYPES = {
    *("REDFREE", "RED FREE", "RED", "BLUE", "GREEN", "IR", "INFRARED"),
    *("FA", "ICG", "FAF", "FAFGREEN", "FAFBLUE", "AUTOFLUORESCENCE"),
}
_SCANNING_LASER_CODES = {"A-00E8A", "392001008"}
_CIRCLE_PATTERN_CODES = {"128284", "128285", "128286", "128287"}
"""The DCM codes of CID 4272 that include a circle."""
_REGION_NAMES = {
    **dict.fromkeys(("81016008", "T-AA630"), "optic nerve head"),
    **dict.fromkeys(("28726007", "T-AA200"), "cornea"),
    **dict.fromkeys(("31636006", "T-AA050"), "anterior chamber"),
}
"""SNOMED CT and SRT codes of CID 4211, since Code Meaning may be absent or translated."""
_ANTERIOR_SEGMENT_PATTERN = re.compile(
    r"\b(anterior|cornea\w*|iris|lens|sclera|conjunctiva|eyelid|pachymetry)\b", re.I
)
_OPTIC_DISC_PATTERN = re.compile(r"\b(optic nerve|dis[ck]|onh|rnfl)\b", re.I)
_MACULA_PATTERN = re.compile(r"macul|fove|wide", re.I)


def classify_instance(
    dataset: Dataset, metadata: InstanceMetadata, secondary_capture: bool
) -> tuple[Kind | None, str]:
    """Return the modality of an instance, and the reason to skip it (empty if it is gradable).

    Anything that an OCT scan produced has the kind `OCT` even when it is skipped, so that triage
    knows that the eye had a scan.
    """
    sop_class = metadata.sop_class_uid
    modality = "".join(get_code_strings(dataset, "Modality"))
    is_capture = sop_class in SECONDARY_CAPTURE_CLASSES
    is_opt_class = sop_class == uid.OphthalmicTomographyImageStorage
    has_oct_modality = modality in ("OPT", "OCT")
    if is_maculink_result(sop_class, metadata.manufacturer, metadata.model):
        return None, "one of Maculink's own results"
    # OCT-Converter 0.7 writes photographs and localizers in the OPT class, with Modality OP.
    is_converted_photograph = is_opt_class and modality == "OP" and metadata.frames == 1
    # A screenshot of an OCT report has Modality OPT too, but no pixel spacing.
    is_converted_scan = (
        is_capture and has_oct_modality and metadata.spacing and _is_monochrome(dataset)
    )
    if (is_opt_class and not is_converted_photograph) or is_converted_scan:
        return Kind.OCT, next(_iter_oct_skip_reasons(dataset, metadata), "")
    if is_capture and not secondary_capture:
        reason = "a Secondary Capture, which is graded only for senders that the site names"
    elif (
        sop_class in _PHOTOGRAPH_CLASSES
        or is_capture
        or is_converted_photograph
        or (sop_class == uid.VLPhotographicImageStorage and modality == "OP")
    ):
        reason = next(_iter_fundus_skip_reasons(dataset, metadata), "")
    else:
        reason = f"neither an OCT scan nor a fundus photograph ({get_uid_name(sop_class)})"
    if not reason:
        return Kind.FUNDUS, ""
    return Kind.OCT if has_oct_modality and sop_class not in _PHOTOGRAPH_CLASSES else None, reason


def find_region_skip_reason(description: str) -> str | None:
    """Return why an OCT of the region or protocol named in `description` is skipped, or None."""
    if _ANTERIOR_SEGMENT_PATTERN.search(description):
        return "a scan of the anterior segment"
    if _OPTIC_DISC_PATTERN.search(description) and not _MACULA_PATTERN.search(description):
        return "a scan of the optic disc"
    return None


def _iter_oct_skip_reasons(dataset: Dataset, metadata: InstanceMetadata) -> Iterator[str]:
    orientations = {
        orientation
        for location in get_frame_locations(dataset)
        for orientation in get_code_strings(location, "OphthalmicImageOrientation")
    }
    # Cirrus and Optovue name the scan protocol here, such as "Optic Disc Cube 200x200".
    protocol = [get_text(dataset, keyword) for keyword in ("ProtocolName", "SeriesDescription")]
    if "ANTERION" in metadata.model.upper():
        yield "a scan of the anterior segment"
    if "NONLINEAR" in orientations or _CIRCLE_PATTERN_CODES & get_scan_pattern_codes(dataset):
        yield CIRCLE_SKIP_REASON
    if reason := find_region_skip_reason(" ".join([*_list_region_names(dataset), *protocol])):
        yield reason
    spacing = metadata.spacing
    if is_spectralis(metadata) and spacing and not has_retinal_scale(spacing, metadata.rows):
        yield ANTERIOR_SCALE_SKIP_REASON
    if "TRANSVERSE" in orientations:
        yield "an en face image, not B-scans"


def _iter_fundus_skip_reasons(dataset: Dataset, metadata: InstanceMetadata) -> Iterator[str]:
    image_type = get_code_strings(dataset, "ImageType")
    series_description = get_text(dataset, "SeriesDescription").casefold()
    device_codes = {
        get_text(item, "CodeValue")
        for item in get_items(dataset, "AcquisitionDeviceTypeCodeSequence")
    }
    if _is_monochrome(dataset):
        yield GRAYSCALE_SKIP_REASON
    if non_color_types := _NON_COLOR_IMAGE_TYPES.intersection(image_type):
        yield f"not a colour photograph: its image type is {min(non_color_types)}"
    has_agent = get_text(dataset, "ContrastBolusAgent").strip().upper() not in ("", "NONE")
    if has_agent or any(get_items(dataset, "ContrastBolusAgentSequence")):
        yield "an angiogram: a contrast agent was given"
    # The Eidon is a scanning device too, but it uses white light.
    is_laser = device_codes & _SCANNING_LASER_CODES and "EIDON" not in metadata.model.upper()
    if is_laser or "mcolor" in series_description:
        yield "a scanning-laser picture, whose colours are not true"
    if (
        any(value.startswith("OPTOMAP") for value in image_type)
        or metadata.manufacturer.upper().startswith("OPTOS")
        or get_integer(dataset, "SamplesPerPixelUsed") == 2
    ):
        yield "an ultra-widefield picture, whose colours are not true"
    if re.search("montage|mosaic", " ".join([*image_type, series_description]), re.I):
        yield "a montage of several fields"
    if max(get_numbers(dataset, "HorizontalFieldOfView"), default=0) > MAX_FIELD_DEGREES:
        yield f"a field wider than {MAX_FIELD_DEGREES} degrees"
    if any(map(_ANTERIOR_SEGMENT_PATTERN.search, _list_region_names(dataset))):
        yield "a picture of the front of the eye"


def _is_monochrome(dataset: Dataset) -> bool:
    return get_text(dataset, "PhotometricInterpretation").upper().startswith("MONOCHROME")


def _list_region_names(dataset: Dataset) -> list[str]:
    """Return the anatomic regions and structures, from the top level and from Frame Anatomy."""
    return [
        _REGION_NAMES.get(get_text(code, "CodeValue")) or get_text(code, "CodeMeaning")
        for container in (dataset, *get_functional_group_items(dataset, "FrameAnatomySequence"))
        for keyword in ("AnatomicRegionSequence", "PrimaryAnatomicStructureSequence")
        for code in get_items(container, keyword)
    ]
