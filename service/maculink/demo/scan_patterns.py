"""The scan lines of Spectralis patterns, on a localizer that is centered on the fovea."""

import math

from maculink.domain.results import ScanLine

LOCALIZER_PIXELS = 768
MM_PER_PIXEL = 5.9 / 512
LOCALIZER_CENTER = LOCALIZER_PIXELS / 2


def build_raster_lines(
    count: int, width_mm: float = 5.9, height_mm: float = 5.9
) -> tuple[ScanLine, ...]:
    """Return parallel lines, the lowest first. A count of one is a line through the fovea."""
    half_width = width_mm / MM_PER_PIXEL / 2
    step = height_mm / MM_PER_PIXEL / max(count - 1, 1)
    rows = (LOCALIZER_CENTER + step * ((count - 1) / 2 - index) for index in range(count))
    return tuple(
        ScanLine((row, LOCALIZER_CENTER - half_width), (row, LOCALIZER_CENTER + half_width))
        for row in rows
    )


def build_radial_lines(count: int, width_mm: float = 5.9) -> tuple[ScanLine, ...]:
    """Return lines through the fovea at equal angles, the horizontal one first."""
    half_width = width_mm / MM_PER_PIXEL / 2
    angles = (math.pi * index / count for index in range(count))
    offsets = ((half_width * math.sin(angle), half_width * math.cos(angle)) for angle in angles)
    return tuple(
        ScanLine(
            (LOCALIZER_CENTER - row_offset, LOCALIZER_CENTER - column_offset),
            (LOCALIZER_CENTER + row_offset, LOCALIZER_CENTER + column_offset),
        )
        for row_offset, column_offset in offsets
    )
