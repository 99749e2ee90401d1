"""The format-independent description of one series of a Heidelberg export."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from maculink.domain.identity import StudyIdentity
from maculink.domain.results import Eye, ScanLine
from maculink_models.arrays import Pixels
from maculink_models.types import PixelSpacing

TRUNCATED_EXPORT = "the export is cut short or damaged"


@dataclass(frozen=True)
class HeidelbergSeries:
    """One OCT scan. Its B-scans are decoded only after its dimensions have been checked."""

    series_id: str
    identity: StudyIdentity
    eye: Eye | None
    shape: tuple[int, int, int]
    """B-scans, rows, columns."""
    spacing: PixelSpacing
    lines: Sequence[ScanLine]
    """In pixels of the localizer."""
    is_circle: bool
    read_bscans: Callable[[], Pixels]
    """Return the B-scans as uint8 of `shape`."""
    localizer: Pixels | None = None
    """As (rows, columns)."""
    region_description: str = ""
    """The examined structure and the scan pattern, as the export names them."""


def build_scan_line(coordinates: Sequence[float], units_per_pixel: float) -> ScanLine:
    """Convert start x, start y, end x and end y to localizer pixels.

    An invalid `units_per_pixel` is treated as 1: scan geometry derives the scale from the B-scan.
    """
    scale = units_per_pixel if 0 < units_per_pixel < math.inf else 1
    start_x, start_y, end_x, end_y = (value / scale for value in coordinates)
    return ScanLine((start_y, start_x), (end_y, end_x))


def to_dicom_date(iso_timestamp: str) -> str:
    """Return YYYYMMDD, or an empty string for an unset date, which decodes as before 1900."""
    return iso_timestamp[:10].replace("-", "") if iso_timestamp >= "1900" else ""
