"""The geometry of B-scans on their localizer: pattern, spatial order and distances.

Points are complex numbers in millimetres from the localizer's top left corner. The real part
increases to the right and the imaginary part downward.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from maculink.domain.results import InstanceMetadata, ScanLine
from maculink_models.types import ScanPattern

POSITION_TOLERANCE_MM = 0.003
"""Half the distance between the lines of the densest raster."""

_PARALLEL_TOLERANCE = math.sin(math.radians(0.9))
"""Half the angle between the lines of the densest radial scan, which has 96."""


@dataclass(frozen=True)
class ScanLineMm:
    """The line of one B-scan, in millimetres."""

    midpoint: complex
    direction: complex
    """The unit vector from the first column to the last."""
    length_mm: float
    mm_per_pixel: float
    """The scale of the localizer."""

    @classmethod
    def from_scan_line(
        cls, line: ScanLine, metadata: InstanceMetadata, mm_per_pixel: float | None = None
    ) -> ScanLineMm:
        """Convert `line`. By default the localizer's scale follows from the B-scan's width."""
        start, end = (complex(column, row) for row, column in (line.start, line.end))
        length_mm = metadata.columns * metadata.spacing.lateral_mm if metadata.spacing else 0.0
        scale = mm_per_pixel or length_mm / abs(end - start)
        return cls((start + end) / 2 * scale, (end - start) / abs(end - start), length_mm, scale)

    @property
    def angle(self) -> float:
        """Radians from 0 up to pi, independent of the scan direction."""
        return round(math.atan2(self.direction.imag, self.direction.real), 6) % round(math.pi, 6)

    @property
    def endpoints(self) -> tuple[tuple[float, float], tuple[float, float]]:
        """The (x, y) of the first column and of the last."""
        half = self.direction * self.length_mm / 2
        start, end = self.midpoint - half, self.midpoint + half
        return (start.real, start.imag), (end.real, end.imag)

    def is_parallel_to(self, other: ScanLineMm) -> bool:
        return abs((self.direction / other.direction).imag) < _PARALLEL_TOLERANCE

    def coincides_with(self, other: ScanLineMm) -> bool:
        distance_mm = abs(self.midpoint - other.midpoint)
        return distance_mm < POSITION_TOLERANCE_MM and self.is_parallel_to(other)

    def compute_parallel_offset(self, point: complex) -> float:
        """Return the signed distance from the midpoint to `point` along the line."""
        return ((point - self.midpoint) / self.direction).real

    def compute_perpendicular_offset(self, point: complex) -> float:
        """Return how far `point` lies above the line, or to the right of a vertical line."""
        normal = self.direction * 1j
        is_horizontal = abs(normal.imag) >= abs(normal.real)
        is_flipped = normal.imag > 0 if is_horizontal else normal.real < 0
        return ((point - self.midpoint) / (-normal if is_flipped else normal)).real


def convert_lines_to_mm(located: Sequence[tuple[ScanLine, InstanceMetadata]]) -> list[ScanLineMm]:
    """Convert lines with one shared scale, so that rounded coordinates keep their order."""
    scale = median(ScanLineMm.from_scan_line(*pair).mm_per_pixel for pair in located)
    return [ScanLineMm.from_scan_line(line, metadata, scale) for line, metadata in located]


def classify_scan_pattern(lines: Sequence[ScanLineMm]) -> ScanPattern:
    """Return the pattern of `lines`. Any set that is not all parallel counts as radial."""
    first = lines[0]
    if not all(line.is_parallel_to(first) for line in lines):
        return ScanPattern.RADIAL
    spread_mm = max(abs(first.compute_perpendicular_offset(line.midpoint)) for line in lines)
    return ScanPattern.RASTER if spread_mm > POSITION_TOLERANCE_MM else ScanPattern.LINE


def compute_positions(lines: Sequence[ScanLineMm], pattern: ScanPattern) -> list[float]:
    """Return the spatial sort keys: millimetres from a raster's lowest line, or else angles."""
    if pattern is not ScanPattern.RASTER:
        return [line.angle for line in lines]
    offsets_mm = [lines[0].compute_perpendicular_offset(line.midpoint) for line in lines]
    lowest_mm = min(offsets_mm)
    return [offset_mm - lowest_mm for offset_mm in offsets_mm]


def find_localizer_center(
    lines: Sequence[ScanLineMm], localizer: InstanceMetadata | None
) -> complex:
    """Return the center of the localizer, which is the fixation point.

    Without `localizer`, assume that it is square and that the lines are centered lengthwise.
    """
    first = lines[0]
    if localizer and localizer.rows:
        return complex(localizer.columns, localizer.rows) / 2 * first.mm_per_pixel
    is_horizontal = abs(first.direction.real) >= abs(first.direction.imag)
    return (first.midpoint.real if is_horizontal else first.midpoint.imag) * (1 + 1j)
