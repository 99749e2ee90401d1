"""An OCT scan's IRF, SRF and PED as a binary DICOM Segmentation (PS3.3 section A.51).

Each frame has the size of its source B-scan and references it. An OPT instance has no patient
geometry, so the object has no Frame of Reference.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from pydicom import Dataset, uid
from pydicom.tag import Tag

from maculink.dicom.equipment import MANUFACTURER
from maculink.domain.findings import FLUID_DEFINITIONS, Colour, FluidDefinition
from maculink.domain.results import Acquisition, BScan, format_eye_name
from maculink.reports import sr_codes
from maculink.reports.sequence_encoding import Item, encode_code_sequence, encode_item, set_sequence
from maculink.reports.sop_instance import (
    create_instance,
    declare_private_scheme,
    encode_series_references,
    generate_uid,
    get_frame_number,
    get_sop_reference,
    list_sop_references,
)
from maculink.reports.types import ReportContext
from maculink_models.arrays import Pixels, resize_mask

_DIMENSIONS = {
    "ReferencedSegmentNumber": "SegmentIdentificationSequence",
    "InStackPositionNumber": "FrameContentSequence",
}
"""Each dimension's attribute, and the functional group that holds it."""


class _Frame(NamedTuple):
    segment_number: int
    bscan_index: int


def build_segmentation(
    context: ReportContext,
    series_index: int,
    scan: Acquisition,
    masks: Iterable[tuple[int, Pixels]],
) -> Dataset | None:
    """Return the Segmentation of `scan`, whose segment numbers are the `FluidLabel` values.

    Args:
        masks: Pairs of a spatial B-scan index and that B-scan's label mask, at any resolution.

    Returns:
        None if every mask is empty, or if a source has a malformed UID and cannot be referenced.
    """
    if not all(get_sop_reference(instance.source) for instance in scan.instances):
        return None
    frames, pixel_data = _pack_frames(masks, (scan.metadata.rows, scan.metadata.columns))
    if not frames:
        return None
    description = f"segmentation, {format_eye_name(scan.eye)}: IRF, SRF and PED"
    dataset = create_instance(context, uid.SegmentationStorage, "SEG", series_index, description)
    dataset.ImageType = ["DERIVED", "PRIMARY"]
    dataset.DeviceSerialNumber = "0"
    dataset.PatientOrientation = ""
    dataset.ContentLabel, dataset.ContentCreatorName = "RETINAL_FLUID", ""
    is_doubtful = scan.oct and scan.oct.measurement_withheld_reason
    caution = "; measurements withheld" if is_doubtful else ""
    dataset.ContentDescription = f"Unverified machine result{caution}"
    dataset.SegmentationType, dataset.SegmentsOverlap = "BINARY", "NO"
    declare_private_scheme(dataset)
    set_sequence(dataset, "SegmentSequence", (_encode_segment(f, scan) for f in FLUID_DEFINITIONS))
    references = list_sop_references(instance.source for instance in scan.instances)
    series = encode_series_references(references, "ReferencedInstanceSequence")
    set_sequence(dataset, "ReferencedSeriesSequence", series)
    _set_functional_groups(dataset, scan, frames)
    dataset.NumberOfFrames = len(frames)
    dataset.Rows, dataset.Columns = scan.metadata.rows, scan.metadata.columns
    dataset.SamplesPerPixel, dataset.PhotometricInterpretation = 1, "MONOCHROME2"
    dataset.BitsAllocated, dataset.BitsStored, dataset.HighBit = 1, 1, 0
    dataset.PixelRepresentation, dataset.LossyImageCompression = 0, "00"
    dataset.add_new("PixelData", "OB", pixel_data)
    return dataset


def _encode_segment(fluid: FluidDefinition, scan: Acquisition) -> Item:
    model = scan.instances[0].model
    retina = encode_item(
        CodeValue=sr_codes.RETINA.value,
        CodingSchemeDesignator=sr_codes.RETINA.scheme_designator,
        CodeMeaning=sr_codes.RETINA.meaning,
        AnatomicRegionModifierSequence=(
            encode_code_sequence(sr_codes.LATERALITIES[scan.eye]) if scan.eye else None
        ),
    )
    algorithm = (
        None
        if model is None
        else encode_item(
            AlgorithmFamilyCodeSequence=encode_code_sequence(sr_codes.ARTIFICIAL_INTELLIGENCE),
            AlgorithmName=model.bundle,
            AlgorithmVersion=model.version,
        )
    )
    return encode_item(
        SegmentNumber=[fluid.mask_label.value],
        SegmentLabel=fluid.abbreviation,
        SegmentDescription=fluid.name,
        SegmentAlgorithmType="AUTOMATIC",
        SegmentAlgorithmName=MANUFACTURER,
        SegmentationAlgorithmIdentificationSequence=[algorithm] if algorithm else None,
        SegmentedPropertyCategoryCodeSequence=encode_code_sequence(sr_codes.ABNORMAL_STRUCTURE),
        SegmentedPropertyTypeCodeSequence=encode_code_sequence(fluid.sr_code),
        AnatomicRegionSequence=[retina],
        RecommendedDisplayCIELabValue=_convert_to_cielab(fluid.colour),
    )


def _convert_to_cielab(colour: Colour) -> list[int]:
    """OpenCV's 8-bit L*a*b* is DICOM's 16-bit encoding (PS3.3 C.10.7.1.1) divided by 257."""
    lab = cv2.cvtColor(np.array([[colour]], np.uint8), cv2.COLOR_RGB2Lab)
    return [int(channel) * 257 for channel in lab[0, 0]]


def _set_functional_groups(dataset: Dataset, scan: Acquisition, frames: Sequence[_Frame]) -> None:
    organization_uid = generate_uid()
    organization = encode_item(DimensionOrganizationUID=organization_uid)
    set_sequence(dataset, "DimensionOrganizationSequence", [organization])
    dimensions = [
        encode_item(
            DimensionOrganizationUID=organization_uid,
            DimensionIndexPointer=(Tag(keyword).group, Tag(keyword).element),
            FunctionalGroupPointer=(Tag(group).group, Tag(group).element),
        )
        for keyword, group in _DIMENSIONS.items()
    ]
    set_sequence(dataset, "DimensionIndexSequence", dimensions)
    set_sequence(dataset, "SharedFunctionalGroupsSequence", [encode_item()])
    # A dimension index counts the values that occur, from 1 and with no gaps.
    segment_ranks = _rank_values(frame.segment_number for frame in frames)
    bscan_ranks = _rank_values(frame.bscan_index for frame in frames)
    derivations = {index: _encode_derivation(scan.bscans[index]) for index in bscan_ranks}
    groups = []
    for segment_number, bscan_index in frames:
        content = encode_item(
            StackID="1",
            InStackPositionNumber=[bscan_ranks[bscan_index]],
            DimensionIndexValues=[segment_ranks[segment_number], bscan_ranks[bscan_index]],
        )
        group = encode_item(
            DerivationImageSequence=[derivations[bscan_index]],
            FrameContentSequence=[content],
            SegmentIdentificationSequence=[encode_item(ReferencedSegmentNumber=[segment_number])],
        )
        groups.append(group)
    set_sequence(dataset, "PerFrameFunctionalGroupsSequence", groups)


def _rank_values(values: Iterable[int]) -> dict[int, int]:
    return {value: rank for rank, value in enumerate(sorted(set(values)), start=1)}


def _encode_derivation(bscan: BScan) -> Item:
    source = bscan.instance.source
    frame_number = get_frame_number(source, bscan.frame)
    image = encode_item(
        ReferencedSOPClassUID=source.sop_class_uid,
        ReferencedSOPInstanceUID=source.sop_instance_uid,
        ReferencedFrameNumber=str(frame_number) if frame_number else None,
        SpatialLocationsPreserved="YES",
        PurposeOfReferenceCodeSequence=encode_code_sequence(sr_codes.PROCESSING_SOURCE),
    )
    return encode_item(
        SourceImageSequence=[image],
        DerivationCodeSequence=encode_code_sequence(sr_codes.SEGMENTATION),
    )


def _pack_frames(
    masks: Iterable[tuple[int, Pixels]], shape: tuple[int, int]
) -> tuple[list[_Frame], bytes]:
    """Return the non-empty frames, by B-scan and then by segment, and their Pixel Data."""
    frames, chunks, pending_bits = [], [], np.zeros(0, bool)
    for bscan_index, mask in masks:
        labels = resize_mask(mask, shape).ravel()
        for fluid in FLUID_DEFINITIONS:
            bits = labels == fluid.mask_label.value
            if bits.any():
                frames.append(_Frame(fluid.mask_label.value, bscan_index))
                # Frames are not padded, so one can start in the middle of a byte.
                bits = np.concatenate([pending_bits, bits]) if pending_bits.size else bits
                whole_bits, pending_bits = np.split(bits, [bits.size // 8 * 8])
                chunks.append(np.packbits(whole_bits, bitorder="little"))
    chunks.append(np.packbits(pending_bits, bitorder="little"))
    return frames, np.concatenate(chunks).tobytes()
