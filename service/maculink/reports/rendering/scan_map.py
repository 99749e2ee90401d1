"""The en face view of an OCT scan, over its localizer or as a schematic."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from maculink.domain.findings import Colour
from maculink.domain.results import Acquisition
from maculink.reports.rendering.overlay import (
    SUBPIXEL_BITS,
    resize_image,
    to_fixed_point,
    to_greyscale,
)
from maculink.reports.rendering.theme import BLACK, WHITE
from maculink_models.arrays import Pixels
from maculink_models.types import FoveaPosition, ScanPattern

type ScanLines = NDArray[np.float64]
"""(B-scans, 2, 2): the start and the end of each line, as (x, y)."""
type MarkedColumns = Mapping[Colour, Mapping[int, NDArray[np.bool_]]]
"""For each colour in drawing order, and each B-scan index: which of its columns are marked."""

ETDRS_DIAMETERS_MM = (1, 3, 6)
THICKNESS_COLOURS: dict[int, Colour] = {
    100: (30, 10, 70),
    180: (40, 70, 210),
    240: (20, 170, 160),
    300: (60, 190, 60),
    380: (235, 225, 40),
    460: (240, 70, 40),
    550: (245, 150, 200),
    650: (255, 255, 255),
}
"""The thickness scale: colours by µm, interpolated linearly and constant beyond its ends."""

_THICKNESS_STEP_UM = 4
_THICKNESS_OPACITY = 0.7
_SCHEMATIC_BACKGROUND = 34
_LINE_COLOUR = (205, 213, 222)
_MAX_LINES = 25
_ARROWHEAD_LENGTH = 7
_MAX_COORDINATE = 100_000


@dataclass(frozen=True)
class ScanMap:
    """A square RGB image, and the positions of a scan's B-scans on it."""

    image: Pixels
    lines: ScanLines
    """In the pixels of `image`."""
    is_schematic: bool
    caption: str

    @classmethod
    def from_scan(cls, scan: Acquisition, localizer: Pixels | None, size: int) -> Self:
        """Return the unmarked map of `scan`, `size` pixels square."""
        lines = get_recorded_lines(scan)
        if lines is not None and localizer is not None:
            return cls(*_project_on_localizer(localizer, lines, size), False, "On the localizer")
        lines = _fit_lines(_generate_typical_lines(scan) if lines is None else lines, size)
        is_missing = localizer is None and scan.metadata.localizer_uid
        caption = "Schematic: localizer missing" if is_missing else "Schematic, not to scale"
        return cls(np.full((size, size, 3), _SCHEMATIC_BACKGROUND, np.uint8), lines, True, caption)

    def draw_findings(self, scan: Acquisition, marked_columns: MarkedColumns) -> Self:
        """Return a map with the scan lines, the unusable B-scans in black, and the marks."""
        lines = self.lines
        # All the lines of a dense raster would hide the retina.
        sample = np.linspace(0, len(lines) - 1, min(len(lines), _MAX_LINES)).round().astype(int)
        image = _draw_strokes(self.image, {_LINE_COLOUR: lines[sample]}, 1, 0.2)
        unusable = [index for index, bscan in enumerate(scan.bscans) if bscan.grade.unusable]
        strokes: dict[Colour, ScanLines] = {BLACK: lines[unusable]}
        strokes |= {colour: _find_spans(lines, marks) for colour, marks in marked_columns.items()}
        width = _compute_stroke_width(lines, scan.pattern)
        return replace(self, image=_draw_strokes(image, strokes, width, 0.75))

    def draw_thickness(self, scan: Acquisition) -> Self:
        """Return a map with retinal thickness and the ETDRS grid. Needs `has_thickness_map`."""
        assert scan.oct
        assert scan.oct.measurements
        assert scan.metadata.spacing
        image = _overlay_thickness(self.image, np.array(scan.oct.thickness_map), self.lines)
        length_mm = scan.metadata.columns * scan.metadata.spacing.lateral_mm
        centre = locate_grid_centre(self.lines, scan.oct.measurements.fovea)
        _draw_etdrs_grid(image, centre, math.dist(*self.lines[0]) / length_mm)
        caption = "Thickness, no localizer" if self.is_schematic else "Thickness and ETDRS grid"
        return replace(self, image=image, caption=caption)

    def render_image(self, bscan_index: int | None = None) -> Pixels:
        """Return the image, with an arrow from the first column of that B-scan to its last."""
        image = self.image.copy()
        if bscan_index is not None:
            line = self.lines[bscan_index]
            start, end = to_fixed_point(line).tolist()
            tip = _ARROWHEAD_LENGTH / max(math.dist(*line), _ARROWHEAD_LENGTH)
            cv2.arrowedLine(image, start, end, WHITE, 1, cv2.LINE_AA, SUBPIXEL_BITS, tip)
        return image


def has_thickness_map(scan: Acquisition) -> bool:
    """Return whether `scan` is a measured raster whose thickness can be drawn en face."""
    return bool(
        scan.pattern is ScanPattern.RASTER
        and scan.oct
        and scan.oct.measurements
        and len(scan.oct.thickness_map) == len(scan.bscans) > 1
        and scan.metadata.spacing
        and scan.metadata.columns
    )


def locate_grid_centre(lines: ScanLines, fovea: FoveaPosition | None) -> NDArray[np.float64]:
    """Return (x, y) of the fovea, or of the scan's centre if the fovea was not located."""
    if fovea is None:
        return np.asarray(lines.mean(axis=(0, 1)))
    start, end = lines[fovea.bscan_index]
    return np.asarray(start + fovea.column_fraction * (end - start))


def get_recorded_lines(scan: Acquisition) -> ScanLines | None:
    """Return the B-scans' positions in localizer pixels; None unless every one is plausible."""
    lines = np.array([(line.start, line.end) for b in scan.bscans if (line := b.line)], float)
    is_valid = 0 < len(lines) == len(scan.bscans) and (np.abs(lines) < _MAX_COORDINATE).all()
    return lines[..., ::-1] if is_valid else None


@cache
def render_thickness_legend(width: int, height: int) -> Pixels:
    """Return the thickness scale as an RGB bar, from its lowest value to its highest."""
    ramp = np.linspace(min(THICKNESS_COLOURS), max(THICKNESS_COLOURS), width)
    return _colourize_thickness(np.tile(ramp, (height, 1)))


def _colourize_thickness(thickness_um: NDArray[np.floating]) -> Pixels:
    levels = cv2.convertScaleAbs(thickness_um, alpha=1 / _THICKNESS_STEP_UM)
    return np.asarray(cv2.applyColorMap(levels, _build_thickness_palette()))


@cache
def _build_thickness_palette() -> Pixels:
    thickness_um = np.arange(256) * _THICKNESS_STEP_UM
    channels = np.transpose(list(THICKNESS_COLOURS.values()))
    table = [np.interp(thickness_um, list(THICKNESS_COLOURS), channel) for channel in channels]
    return np.column_stack(table).astype(np.uint8)[:, np.newaxis]


def _overlay_thickness(image: Pixels, thickness_um: NDArray[np.int_], lines: ScanLines) -> Pixels:
    """Blend a raster's (B-scans, samples) thickness into `image`. 0 is unknown, and stays clear."""
    row_count, sample_count = thickness_um.shape
    start, end = lines[0]
    directions = lines[:, 1] - lines[:, 0]
    is_reversed = (directions @ directions[0] < 0)[:, np.newaxis]
    samples = np.where(is_reversed, thickness_um[:, ::-1], thickness_um).astype(np.float32)
    along = (end - start) / sample_count
    across = (lines[-1].mean(axis=0) - lines[0].mean(axis=0)) / (row_count - 1)
    transform = np.column_stack([along, across, start + along / 2])
    size = image.shape[1], image.shape[0]
    # Normalised interpolation, so that an unknown sample does not lower its neighbours.
    weighted = cv2.warpAffine(samples, transform, size)
    weight = cv2.warpAffine((samples > 0).astype(np.float32), transform, size)
    colours = _colourize_thickness(weighted / np.maximum(weight, np.float32(1e-3)))
    opacity = (weight > 0.5) * np.float32(_THICKNESS_OPACITY)
    return np.asarray(cv2.blendLinear(colours, image, opacity, 1 - opacity))


def _draw_etdrs_grid(image: Pixels, centre: NDArray[np.float64], pixels_per_mm: float) -> None:
    radii = np.array(ETDRS_DIAMETERS_MM) / 2 * pixels_per_mm
    origin = to_fixed_point(centre).tolist()
    for radius in to_fixed_point(radii).tolist():
        cv2.circle(image, origin, radius, BLACK, 1, cv2.LINE_AA, SUBPIXEL_BITS)
    diagonals = np.array([(1, 1), (1, -1), (-1, 1), (-1, -1)]) / math.sqrt(2)
    spokes = centre + diagonals[:, np.newaxis] * radii[[0, -1], np.newaxis]
    cv2.polylines(image, list(to_fixed_point(spokes)), False, BLACK, 1, cv2.LINE_AA, SUBPIXEL_BITS)


def _generate_typical_lines(scan: Acquisition) -> ScanLines:
    count = len(scan.bscans)
    if scan.pattern is ScanPattern.RADIAL:
        angles = np.linspace(0, np.pi, count, endpoint=False)
        ends = np.column_stack([np.cos(angles), -np.sin(angles)])
        return np.stack([-ends, ends], axis=1)
    # A Spectralis scans from inferior to superior.
    return np.array([((-1, y), (1, y)) for y in np.linspace(1, -1, count)])


def _fit_lines(lines: ScanLines, size: int) -> ScanLines:
    low, high = lines.min(axis=(0, 1)), lines.max(axis=(0, 1))
    extent = max(float((high - low).max()), 1.0)
    return np.asarray((lines - (low + high) / 2) / extent * 0.84 * size + size / 2)


def _project_on_localizer(
    localizer: Pixels, lines: ScanLines, size: int
) -> tuple[Pixels, ScanLines]:
    scale = size / max(localizer.shape[:2])
    height, width = (max(round(side * scale), 1) for side in localizer.shape[:2])
    dimmed = cv2.convertScaleAbs(to_greyscale(resize_image(localizer, width, height)), alpha=0.8)
    top, left = (size - height) // 2, (size - width) // 2
    image = np.zeros((size, size, 3), np.uint8)
    image[top : top + height, left : left + width] = cv2.cvtColor(dimmed, cv2.COLOR_GRAY2RGB)
    return image, np.clip(lines * scale + (left, top), -4 * size, 4 * size)


def _compute_stroke_width(lines: ScanLines, pattern: ScanPattern | None) -> int:
    """In a raster, wide enough for the marks of adjacent B-scans to join."""
    if pattern is not ScanPattern.RASTER or len(lines) < 2:
        return 4
    spacings = np.linalg.norm(np.diff(lines.mean(axis=1), axis=0), axis=1)
    return int(np.clip(np.ceil(np.median(spacings)), 2, 8))


def _find_spans(lines: ScanLines, columns_by_index: Mapping[int, NDArray[np.bool_]]) -> ScanLines:
    """Return the segments of `lines` that cover each run of marked columns."""
    spans = [lines[:0]]
    for width in {len(columns) for columns in columns_by_index.values()}:
        selected = {i: columns for i, columns in columns_by_index.items() if len(columns) == width}
        rows, edges = np.diff(list(selected.values()), prepend=False, append=False).nonzero()
        starts, ends = lines[list(selected)][rows].transpose(1, 0, 2)
        spans.append((starts + edges[:, np.newaxis] / width * (ends - starts)).reshape(-1, 2, 2))
    return np.concatenate(spans)


def _draw_strokes(
    image: Pixels, strokes: Mapping[Colour, ScanLines], width: int, opacity: float
) -> Pixels:
    layer = image.copy()
    for colour, lines in strokes.items():
        paths = list(to_fixed_point(lines))
        cv2.polylines(layer, paths, False, colour, width, cv2.LINE_AA, SUBPIXEL_BITS)
    return np.asarray(cv2.addWeighted(layer, opacity, image, 1 - opacity, 0))
