"""Extraction of instance metadata, tolerating the variations that devices and converters write."""

import math

from pydicom import Dataset

from maculink.dicom.attributes import (
    get_code_strings,
    get_first_item,
    get_integer,
    get_items,
    get_numbers,
    get_text,
)
from maculink.dicom.parser import DicomFile
from maculink.domain.results import Eye, InstanceMetadata, ScanLine
from maculink_models.types import SPECTRALIS_AXIAL_MM, PixelSpacing, ScanPattern

SPECTRALIS_ROWS = 496

_MAX_PIXEL_SPACING_MM = 0.2
"""No OCT is coarser. A larger spacing is a converter's placeholder, or in another unit."""
_PLACEHOLDER_SPACINGS = ((0.002, 0.002), (0.015, 0.015), (0.02, 0.02))
"""What OCT-Converter writes for Zeiss, Optovue and Bioptigen files that state no scale."""
_MAX_AXIAL_MM = 0.01
_SCAN_PATTERNS = {
    **dict.fromkeys(("128279", "128280"), ScanPattern.RASTER),
    "128281": ScanPattern.LINE,
    **dict.fromkeys(("128282", "128283", "128288"), ScanPattern.RADIAL),
}
"""DCM codes of CID 4272: cube, raster; line; radial, cross, grid."""

LATERALITY_CODES = {"R": Eye.RIGHT, "OD": Eye.RIGHT, "RIGHT": Eye.RIGHT}
LATERALITY_CODES |= {"L": Eye.LEFT, "OS": Eye.LEFT, "LEFT": Eye.LEFT}


def extract_metadata(file: DicomFile) -> InstanceMetadata:
    """Return the metadata of `file`, leaving `kind` and `pixel_digest` unset."""
    dataset = file.dataset
    frames = max(get_integer(dataset, "NumberOfFrames") or 1, 1)
    per_frame = get_items(dataset, "PerFrameFunctionalGroupsSequence")
    content = get_first_item(per_frame[0], "FrameContentSequence") if per_frame else Dataset()
    references = [
        *get_frame_locations(dataset),
        *get_functional_group_items(dataset, "ReferencedImageSequence"),
    ]
    scan_keywords = ("AcquisitionUID", "AcquisitionNumber", "FrameOfReferenceUID")
    # Every OPT instance is a concatenation of one (PS3.3 C.8.17.7), which joins it to nothing.
    part_count = get_integer(dataset, "InConcatenationTotalNumber")
    is_part = part_count != 1
    patterns = (_SCAN_PATTERNS.get(code) for code in sorted(get_scan_pattern_codes(dataset)))
    return InstanceMetadata(
        sop_class_uid=file.sop_class_uid,
        sop_instance_uid=file.sop_instance_uid,
        series_instance_uid=get_text(dataset, "SeriesInstanceUID"),
        eye=_get_laterality(dataset),
        manufacturer=get_text(dataset, "Manufacturer").strip(),
        model=get_text(dataset, "ManufacturerModelName").strip(),
        frames=frames,
        spacing=_get_pixel_spacing(dataset),
        lines=_get_scan_lines(dataset, frames),
        localizer_uid=next(
            filter(None, (get_text(item, "ReferencedSOPInstanceUID") for item in references)), None
        ),
        rows=get_integer(dataset, "Rows") or 0,
        columns=get_integer(dataset, "Columns") or 0,
        instance_number=get_integer(dataset, "InstanceNumber"),
        scan_id="/".join(
            [
                *(get_text(dataset, keyword) for keyword in scan_keywords),
                get_text(content, "StackID"),
            ]
        ),
        concatenation_uid=get_text(dataset, "ConcatenationUID") if is_part else "",
        stack_position=get_integer(content, "InStackPositionNumber"),
        scan_instances=(is_part and part_count) or get_integer(dataset, "ImagesInAcquisition"),
        declared_pattern=next(filter(None, patterns), None),
    )


def is_spectralis(metadata: InstanceMetadata) -> bool:
    return "spectralis" in metadata.model.casefold()


def has_retinal_scale(spacing: PixelSpacing, rows: int = SPECTRALIS_ROWS) -> bool:
    """Return whether `spacing` fits a Spectralis retinal scan, native or resampled to `rows`."""
    return any(
        math.isclose(spacing.axial_mm * scale, SPECTRALIS_AXIAL_MM, rel_tol=0.05)
        for scale in (1, rows / SPECTRALIS_ROWS)
    )


def get_default_spacing(columns: int) -> PixelSpacing:
    """Return the Spectralis spacing for 30 degrees at 768 or 1536 `columns`, else for 20."""
    return PixelSpacing(SPECTRALIS_AXIAL_MM, (8.8 if columns in (768, 1536) else 5.9) / columns)


def get_scan_pattern_codes(dataset: Dataset) -> set[str]:
    """Return the code values of Scan Pattern Type (0022,1618)."""
    items = get_functional_group_items(dataset, "ScanPatternTypeCodeSequence")
    return {get_text(item, "CodeValue").strip() for item in items}


def get_frame_locations(dataset: Dataset) -> list[Dataset]:
    """Return the items of every Ophthalmic Frame Location Sequence."""
    return get_functional_group_items(dataset, "OphthalmicFrameLocationSequence")


def get_functional_group_items(dataset: Dataset, keyword: str) -> list[Dataset]:
    """Return the items of `keyword` from the per-frame groups, shared groups and top level."""
    containers = [
        *get_items(dataset, "PerFrameFunctionalGroupsSequence"),
        *get_items(dataset, "SharedFunctionalGroupsSequence"),
        dataset,
    ]
    return [item for container in containers for item in get_items(container, keyword)]


def _get_laterality(dataset: Dataset) -> Eye | None:
    codes = [
        *get_code_strings(dataset, "ImageLaterality"),
        *get_code_strings(dataset, "Laterality"),
    ]
    for anatomy in get_functional_group_items(dataset, "FrameAnatomySequence"):
        codes += get_code_strings(anatomy, "FrameLaterality")
    eyes = {LATERALITY_CODES.get(code) for code in codes}
    return eyes.pop() if len(eyes) == 1 else None


def _get_pixel_spacing(dataset: Dataset) -> PixelSpacing | None:
    # For Optovue files, OCT-Converter writes the scale of the fundus video image.
    device = [get_text(dataset, keyword) for keyword in ("Manufacturer", "ManufacturerModelName")]
    if device == ["Optovue", ""] and get_code_strings(dataset, "ImageType")[:1] == ["DERIVED"]:
        return None
    for container in (*get_functional_group_items(dataset, "PixelMeasuresSequence"), dataset):
        pair = get_numbers(container, "PixelSpacing")
        if len(pair) == 2 and 0 < min(pair) <= max(pair) < _MAX_PIXEL_SPACING_MM:
            return None if pair in _PLACEHOLDER_SPACINGS else _correct_axis_order(dataset, *pair)
    return None


def _correct_axis_order(dataset: Dataset, first_mm: float, second_mm: float) -> PixelSpacing:
    """Some converters write the lateral spacing first. The axial one is then the finer second."""
    stated, swapped = PixelSpacing(first_mm, second_mm), PixelSpacing(second_mm, first_mm)
    is_heidelberg = "heidelberg" in get_text(dataset, "Manufacturer").casefold()
    is_swapped = first_mm > _MAX_AXIAL_MM or (
        is_heidelberg and has_retinal_scale(swapped) and not has_retinal_scale(stated)
    )
    return swapped if is_swapped and second_mm < first_mm else stated


def _get_scan_lines(dataset: Dataset, frames: int) -> tuple[ScanLine, ...]:
    per_frame = get_items(dataset, "PerFrameFunctionalGroupsSequence")
    locations = [get_first_item(groups, "OphthalmicFrameLocationSequence") for groups in per_frame]
    if frames == 1:
        locations = get_frame_locations(dataset)[:1]
    points = [get_numbers(location, "ReferenceCoordinates") for location in locations]
    if len(points) != frames or any(
        len(values) < 4 or values[:2] == values[-2:] for values in points
    ):
        return ()
    return tuple(ScanLine((values[0], values[1]), (values[-2], values[-1])) for values in points)
