"""Pages as uncompressed RGB Secondary Capture, which every viewer can display."""

import copy
import uuid
from collections.abc import Iterable

from PIL.Image import Image
from pydicom import Dataset, uid
from pydicom.tag import Tag

from maculink.domain.results import Eye, InstanceMetadata
from maculink.reports.sequence_encoding import set_sequence
from maculink.reports.sop_instance import create_instance, encode_reference, list_sop_references
from maculink.reports.types import ReportContext

_MULTI_FRAME_SOP_CLASS = uid.MultiFrameTrueColorSecondaryCaptureImageStorage
_MULTI_FRAME_KEYWORDS = ("PixelData", "NumberOfFrames", "FrameIncrementPointer", "PageNumberVector")


def build_secondary_capture(
    context: ReportContext,
    series_index: int,
    description: str,
    pages: Iterable[Image],
    sources: Iterable[InstanceMetadata] = (),
    eye: Eye | None = None,
) -> Dataset:
    """Return one or more `pages` of one size as an object.

    The multi-frame class is used only for several pages, because some archives reject it.
    """
    sizes, frames = zip(*((page.size, page.tobytes()) for page in pages), strict=True)
    sop_class = _MULTI_FRAME_SOP_CLASS if len(frames) > 1 else uid.SecondaryCaptureImageStorage
    dataset = create_instance(context, sop_class, "OT", series_index, description)
    dataset.ImageType = ["DERIVED", "SECONDARY"]
    dataset.ConversionType = "WSD"
    dataset.BurnedInAnnotation = "YES"
    dataset.PatientOrientation = ""
    dataset.Laterality = eye.value if eye else ""
    if references := list_sop_references(sources):
        set_sequence(dataset, "SourceImageSequence", map(encode_reference, references))
    if len(frames) > 1:
        dataset.NumberOfFrames = len(frames)
        dataset.FrameIncrementPointer = Tag("PageNumberVector")
        dataset.PageNumberVector = list(range(1, len(frames) + 1))
    ((dataset.Columns, dataset.Rows),) = set(sizes)
    dataset.SamplesPerPixel, dataset.PhotometricInterpretation = 3, "RGB"
    dataset.BitsAllocated, dataset.BitsStored, dataset.HighBit = 8, 8, 7
    dataset.PlanarConfiguration = dataset.PixelRepresentation = 0
    dataset.add_new("PixelData", "OB", b"".join(frames))
    return dataset


def split_into_single_frames(dataset: Dataset) -> list[Dataset]:
    """Return a multi-frame capture as one single-frame capture per frame, in the same series.

    The UIDs derive from the parent's, so a retry sends the same objects. Any other object is
    returned unchanged, as the only element.
    """
    if dataset.SOPClassUID != _MULTI_FRAME_SOP_CLASS:
        return [dataset]
    frame_size = dataset.Rows * dataset.Columns * dataset.SamplesPerPixel
    captures = []
    for index in range(int(dataset.NumberOfFrames)):
        capture = copy.deepcopy(dataset)
        for keyword in _MULTI_FRAME_KEYWORDS:
            delattr(capture, keyword)
        derived = uuid.uuid5(uuid.NAMESPACE_OID, f"{dataset.SOPInstanceUID}.{index + 1}")
        capture.SOPInstanceUID = uid.UID(f"2.25.{derived.int}")
        capture.file_meta.MediaStorageSOPInstanceUID = capture.SOPInstanceUID
        capture.SOPClassUID = uid.SecondaryCaptureImageStorage
        capture.file_meta.MediaStorageSOPClassUID = capture.SOPClassUID
        capture.InstanceNumber = index + 1
        frame = dataset.PixelData[index * frame_size : (index + 1) * frame_size]
        capture.add_new("PixelData", "OB", frame)
        captures.append(capture)
    return captures
