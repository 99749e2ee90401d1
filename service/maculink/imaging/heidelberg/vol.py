"""VOL files, the raw export of one scan, parsed by eyepy."""

import mmap
import struct
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
from construct import ConstructError
from eyepy.core.utils import from_vol_intensity
from eyepy.io.he.vol_reader import vol_format

from maculink.dicom.metadata import LATERALITY_CODES
from maculink.domain.identity import PatientIdentity, StudyIdentity
from maculink.imaging.heidelberg.series import (
    TRUNCATED_EXPORT,
    HeidelbergSeries,
    build_scan_line,
    to_dicom_date,
)
from maculink_models.arrays import Pixels
from maculink_models.images.errors import UnreadableImageError
from maculink_models.images.limits import check_dimensions
from maculink_models.types import PixelSpacing

_DIMENSIONS = struct.Struct("<12x3L24x2L")
"""Columns, B-scans and rows; then the localizer's columns and rows."""
_CIRCLE_PATTERN = 2


def list_vol_series(path: Path) -> list[HeidelbergSeries]:
    """Return the one series of a VOL file. Raises `UnreadableImageError` if it is invalid."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            columns, count, rows, localizer_columns, localizer_rows = _DIMENSIONS.unpack_from(data)
            # eyepy loads the whole file, so the limits are checked first.
            check_dimensions(count, rows, columns, 1)
            check_dimensions(1, localizer_rows, localizer_columns, 1)
            export = vol_format.parse_stream(cast("BinaryIO", data))
    except ConstructError, struct.error, ValueError, OverflowError:
        raise UnreadableImageError(TRUNCATED_EXPORT) from None

    def read_bscans() -> Pixels:
        # HEYEX marks samples outside the scanned area with the largest float; they become black.
        frames = (np.nan_to_num(bscan.data).clip(0) for bscan in export.bscans)
        return np.stack([from_vol_intensity(frame) for frame in frames])

    patient = PatientIdentity(export.patient_id, birth_date=to_dicom_date(export.dob))
    series = HeidelbergSeries(
        series_id=export.id,
        identity=StudyIdentity("", patient, to_dicom_date(export.exam_time)),
        eye=LATERALITY_CODES.get(export.scan_position.strip().upper()),
        shape=(count, rows, columns),
        spacing=PixelSpacing(export.scale_y, export.scale_x),
        lines=[
            build_scan_line(
                (item.start_x, item.start_y, item.end_x, item.end_y), export.scale_x_slo
            )
            for item in export.bscans
        ],
        is_circle=export.scan_pattern == _CIRCLE_PATTERN,
        read_bscans=read_bscans,
        localizer=export.localizer,
    )
    return [series]
