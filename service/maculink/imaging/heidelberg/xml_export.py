"""XML exports: a directory with one XML file that describes an image file for each B-scan.

The XML is read directly. eyepy's reader merges the series of a file, takes any laterality but R
for a left eye, cannot identify a circle, and decodes images without limits.
"""

import re
from functools import partial
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from maculink.dicom.metadata import LATERALITY_CODES
from maculink.domain.identity import PatientIdentity, StudyIdentity
from maculink.imaging.heidelberg.series import TRUNCATED_EXPORT, HeidelbergSeries, build_scan_line
from maculink_models.arrays import Pixels
from maculink_models.images.errors import ImageTooLargeError, UnreadableImageError
from maculink_models.images.files import read_image_file
from maculink_models.images.limits import check_file_size
from maculink_models.images.samples import collapse_gray_channels
from maculink_models.types import PixelSpacing

MAX_XML_BYTES = 128 << 20
MAX_XML_TAGS = 400_000

_COORDINATE_PATHS = ("Start/Coord/X", "Start/Coord/Y", "End/Coord/X", "End/Coord/Y")


def list_xml_series(path: Path) -> list[HeidelbergSeries]:
    """Return the OCT series of an XML export. Raises `UnreadableImageError` if it is invalid."""
    return [
        _build_series(path.parent, _build_identity(patient, study), series)
        for patient in _parse_xml(path).iter("Patient")
        for study in patient.findall("Study")
        for series in study.findall("Series")
        if _list_images(series, "OCT")
    ]


def list_xml_image_files(path: Path) -> list[Path]:
    """Return the image files of the OCT series in the XML export at `path`."""
    return [
        _get_image_path(path.parent, image)
        for series in _parse_xml(path).iter("Series")
        if _list_images(series, "OCT")
        for image in series.findall("Image")
    ]


def _parse_xml(path: Path) -> Element:
    if path.stat().st_size > MAX_XML_BYTES:
        raise ImageTooLargeError(f"the XML file is over the limit of {MAX_XML_BYTES >> 20} MiB")
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if text.count("<") > MAX_XML_TAGS:
        raise ImageTooLargeError(f"the XML file has over the limit of {MAX_XML_TAGS:,} tags")
    try:
        return ElementTree.fromstring(text)
    except ElementTree.ParseError:
        raise UnreadableImageError(TRUNCATED_EXPORT) from None


def _build_series(directory: Path, identity: StudyIdentity, series: Element) -> HeidelbergSeries:
    images = _list_images(series, "OCT")
    localizer = next(iter(_list_images(series, "LOCALIZER")), None)
    localizer_scale = 0.0 if localizer is None else _get_number(localizer, "ScaleX")
    rows, columns = (int(_get_number(images[0], name)) for name in ("Height", "Width"))
    series_type = series.findtext("Type", "")
    if localizer is not None and not _get_image_path(directory, localizer).is_file():
        localizer = None
    return HeidelbergSeries(
        series_id=series.findtext("ID", ""),
        identity=identity,
        eye=LATERALITY_CODES.get(series.findtext("Laterality", "").strip().upper()),
        shape=(len(images), rows, columns),
        spacing=PixelSpacing(_get_number(images[0], "ScaleY"), _get_number(images[0], "ScaleX")),
        lines=[
            build_scan_line(
                [_get_number(image, name) for name in _COORDINATE_PATHS], localizer_scale
            )
            for image in images
        ],
        is_circle="circ" in series_type.casefold()
        or any(image.find("OphthalmicAcquisitionContext/Center") is not None for image in images),
        read_bscans=partial(_read_bscans, directory, images, (rows, columns)),
        localizer=None if localizer is None else _read_image(directory, localizer),
        region_description=series.findtext("ExaminedStructure", ""),
    )


def _list_images(series: Element, image_type: str) -> list[Element]:
    images = series.findall("Image")
    return [image for image in images if image.findtext("ImageType/Type", "").strip() == image_type]


def _get_number(image: Element, name: str) -> float:
    """Return a value of the acquisition context, or 0. Some locales write a decimal comma."""
    text = image.findtext(f"OphthalmicAcquisitionContext/{name}") or "0"
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise UnreadableImageError(f"the export's {name} is not a number") from None


def _get_image_path(directory: Path, image: Element) -> Path:
    """ExamURL is a path on the exporting computer, so only its last component is used."""
    return directory / re.split(r"[\\/]", image.findtext("ImageData/ExamURL", "").strip())[-1]


def _read_image(directory: Path, image: Element) -> Pixels:
    path = _get_image_path(directory, image)
    if not path.is_file():
        raise UnreadableImageError("an image file that the XML lists is missing from its directory")
    check_file_size(path.stat().st_size)
    pixels: Pixels = collapse_gray_channels(read_image_file(path))[0]
    return pixels


def _read_bscans(directory: Path, images: list[Element], shape: tuple[int, int]) -> Pixels:
    bscans = np.empty((len(images), *shape), np.uint8)
    for index, image in enumerate(images):
        pixels = _read_image(directory, image)
        if pixels.shape != shape:
            raise UnreadableImageError(
                f"B-scan {index + 1} has shape {pixels.shape}, and the XML declares {shape}"
            )
        bscans[index] = pixels
    return bscans


def _build_identity(patient: Element, study: Element) -> StudyIdentity:
    name = "^".join(patient.findtext(part, "") for part in ("LastName", "FirstNames"))
    birth_date = _get_date(patient, "Birthdate")
    identity = PatientIdentity(patient.findtext("PatientID", ""), "", name, birth_date)
    return StudyIdentity("", identity, _get_date(study, "StudyDate"))


def _get_date(parent: Element, name: str) -> str:
    parts = [parent.findtext(f"{name}/Date/{part}", "") for part in ("Year", "Month", "Day")]
    return "".join(part.strip().zfill(2) for part in parts) if all(parts) else ""
