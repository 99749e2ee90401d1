"""Which B-scan of an earlier scan shows the same part of the retina as each of today's."""

import numpy as np
from numpy.typing import NDArray

from maculink.domain.results import Acquisition
from maculink.reports.rendering.scan_map import get_recorded_lines, locate_grid_centre
from maculink_models.types import FoveaPosition

_MAX_ANGLE_RADIANS = np.radians(16)
"""Just over half the angle between the spokes of a six-line radial scan."""
_MAX_OFFSET_MM = 0.3
"""Just over the spacing of the sparsest common raster, 0.25 mm."""


def match_bscans(current: Acquisition, previous: Acquisition) -> list[int | None]:
    """Return, for each B-scan of `current`, the index of the matching one in `previous`.

    Lines are compared by their angle and by their distance from the fovea. If either scan has no
    fovea, each scan's centre is used. Images are not registered. The entry is None where
    `previous` has no such line. Scans without positions match by index, and only if they have the
    same pattern and B-scan count.
    """
    foveas = _get_fovea(current), _get_fovea(previous)
    if not all(foveas):
        foveas = None, None
    current_lines, previous_lines = map(_locate_lines, (current, previous), foveas, strict=True)
    if current_lines is None or previous_lines is None:
        is_same = (current.pattern, len(current.bscans)) == (previous.pattern, len(previous.bscans))
        return [index if is_same else None for index in range(len(current.bscans))]
    (directions, points), (previous_directions, previous_points) = current_lines, previous_lines
    sines = np.abs((directions[:, np.newaxis] * previous_directions.conj()).imag)
    angles = np.arcsin(sines.clip(max=1)) / _MAX_ANGLE_RADIANS
    offsets = np.abs(points[:, np.newaxis] - previous_points) / _MAX_OFFSET_MM
    costs = np.where((angles <= 1) & (offsets <= 1), angles + offsets, np.inf)
    return [int(row.argmin()) if np.isfinite(row.min()) else None for row in costs]


def _get_fovea(scan: Acquisition) -> FoveaPosition | None:
    return scan.oct.measurements.fovea if scan.oct and scan.oct.measurements else None


def _locate_lines(
    scan: Acquisition, fovea: FoveaPosition | None
) -> tuple[NDArray[np.complex128], NDArray[np.complex128]] | None:
    """Return each line's unit direction, and its point nearest to the origin in mm, as x + iy."""
    lines, spacing = get_recorded_lines(scan), scan.metadata.spacing
    if lines is None or spacing is None:
        return None
    starts, ends = (lines @ (1, 1j)).T
    lengths = np.abs(ends - starts)
    if not lengths.all():
        return None
    origin = complex(*locate_grid_centre(lines, fovea))
    mm_per_pixel = scan.metadata.columns * spacing.lateral_mm / np.median(lengths)
    directions = (ends - starts) / lengths
    distances_mm = ((starts - origin) / directions).imag * mm_per_pixel
    return directions, 1j * directions * distances_mm
