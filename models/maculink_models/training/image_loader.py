"""Loading the images that the rows of a manifest name."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from maculink_models.arrays import Pixels
from maculink_models.errors import MaculinkError
from maculink_models.images.errors import UnreadableImageError
from maculink_models.images.files import read_image_file
from maculink_models.training.manifest import ManifestRow
from maculink_models.types import SPECTRALIS_AXIAL_MM, Kind, PixelSpacing


@dataclass(frozen=True)
class DicomImage:
    kind: Kind
    pixels: Pixels
    """B-scans as (frames, rows, columns), or a photograph as (rows, columns, 3)."""
    spacing: PixelSpacing | None = None


DicomReader = Callable[[Path], DicomImage]


class ImageLoader:
    """Reads image files, and DICOM files through `read_dicom`, which the service supplies."""

    def __init__(self, read_dicom: DicomReader | None = None) -> None:
        # Consecutive rows name frames of one volume, which is then decoded only once.
        self._read_dicom = lru_cache(maxsize=2)(read_dicom) if read_dicom else None

    def load_photograph(self, row: ManifestRow) -> Pixels:
        """Return the photograph of `row` as RGB (rows, columns, 3)."""
        dicom = self._load_dicom(row, Kind.FUNDUS)
        return dicom.pixels if dicom else _read_photograph(row)

    def load_bscan(self, row: ManifestRow) -> tuple[Pixels, PixelSpacing]:
        """Return the B-scan of `row` as (rows, columns), and its spacing."""
        dicom = self._load_dicom(row, Kind.OCT)
        if dicom and dicom.spacing:
            return dicom.pixels[_get_frame_index(row, len(dicom.pixels))], dicom.spacing
        pixels, width_mm = _read_bscan(row), row.get_number("scan_width_mm")
        if width_mm is None or not 1 <= width_mm <= 20:
            raise row.build_error(
                "an image file does not hold its scale. Give its width in millimetres (1 to 20; "
                "a 20 degree scan is about 5.9) in the column scan_width_mm."
            )
        axial_mm = row.get_number("axial_mm") or SPECTRALIS_AXIAL_MM
        return pixels, PixelSpacing(axial_mm, width_mm / pixels.shape[1])

    def _load_dicom(self, row: ManifestRow, kind: Kind) -> DicomImage | None:
        with row.path.open("rb") as file:
            if file.read(132)[128:] != b"DICM":
                return None
        if self._read_dicom is None:
            raise row.build_error("this is a DICOM file, which only the `maculink` command reads.")
        try:
            image = self._read_dicom(row.path)
        except MaculinkError as error:
            raise row.build_error(str(error)) from error
        if image.kind != kind:
            raise row.build_error(
                f"this file holds a {image.kind} image, and the model is for {kind}."
            )
        return image


def _read_first_page(row: ManifestRow) -> Pixels:
    """Decode an image file as the service does, to (rows, columns) or (rows, columns, 3)."""
    try:
        page: Pixels = read_image_file(row.path)[0]
    except UnreadableImageError as error:
        raise row.build_error(f"cannot read {row.path.name} as an image: {error}") from error
    return page


def _read_photograph(row: ManifestRow) -> Pixels:
    page = _read_first_page(row)
    return page if page.ndim == 3 else np.dstack([page] * 3)


def _read_bscan(row: ManifestRow) -> Pixels:
    page = _read_first_page(row)
    return page if page.ndim == 2 else np.ascontiguousarray(page[..., 1])


def _get_frame_index(row: ManifestRow, frames: int) -> int:
    frame = row.get_number("frame") or (1 if frames == 1 else None)
    if frame not in range(1, frames + 1):
        raise row.build_error(
            f"the file holds {frames} B-scans. Name the labelled one, from 1 to {frames}, in the "
            "column frame."
        )
    assert frame is not None
    return int(frame) - 1
