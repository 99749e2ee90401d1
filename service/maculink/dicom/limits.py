"""Checks of a DICOM file against the limits on image input, without decoding its pixels."""

from pathlib import Path

from pydicom import Dataset

from maculink.dicom.attributes import get_integer
from maculink.dicom.parser import DicomFile, parse_leading_elements
from maculink_models.images.errors import ImageTooLargeError
from maculink_models.images.limits import MAX_OBJECT_BYTES, check_dimensions, check_file_size

__all__ = [
    "MAX_OBJECT_BYTES",
    "check_dataset_dimensions",
    "check_file_limits",
    "check_file_size",
    "check_parsed_limits",
    "parse_up_to_dimensions",
]

_COLUMNS_TAG = 0x00280011


def check_file_limits(path: Path) -> None:
    """Raise `ImageTooLargeError` if the file size or the leading elements exceed a limit."""
    check_file_size(path.stat().st_size)
    check_parsed_limits(parse_up_to_dimensions(path))


def parse_up_to_dimensions(path: Path) -> DicomFile:
    return parse_leading_elements(path, _COLUMNS_TAG)


def check_parsed_limits(file: DicomFile) -> None:
    """Raise `ImageTooLargeError` if the result of `parse_up_to_dimensions` exceeds a limit."""
    if isinstance(file.error, ImageTooLargeError):
        raise file.error
    check_dataset_dimensions(file.dataset)


def check_dataset_dimensions(dataset: Dataset) -> None:
    """Raise `ImageTooLargeError` if the declared image dimensions exceed a limit."""
    keywords = ("NumberOfFrames", "Rows", "Columns", "SamplesPerPixel")
    check_dimensions(*(get_integer(dataset, keyword) or 1 for keyword in keywords))
