"""Normalization of B-scans that a viewer exported as images: layout, polarity and scale."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from maculink.dicom.metadata import SPECTRALIS_ROWS, get_default_spacing
from maculink_models.arrays import Pixels
from maculink_models.types import SPECTRALIS_AXIAL_MM, PixelSpacing

NATIVE_COLUMNS = (384, 512, 768, 1024, 1536)

_LOCALIZER_SIDES = (496, 768)
_BANNER_ROWS = 100
_SQUARE_SHAPE = (512, 512)
"""A second native size: 496 rows and a margin."""
_MIN_EDGE_CONTRAST = 12
"""Gray levels between the last column of the localizer and the first of the B-scan."""


@dataclass(frozen=True)
class Region:
    """The rectangle of an input image that holds the B-scan."""

    image_shape: tuple[int, int]
    left: int
    rows: int

    def crop(self, frames: Pixels) -> Pixels:
        """Return the region of each of `frames` (n, rows, columns, ...)."""
        return np.ascontiguousarray(frames[:, : self.rows, self.left :])

    def pad(self, frames: Pixels) -> Pixels:
        """Return cropped `frames` (n, rows, columns) at `image_shape`, padded with 0."""
        return np.pad(frames, ((0, 0), (0, self.image_shape[0] - self.rows), (self.left, 0)))


def find_bscan_region(image: Pixels) -> Region:
    """Locate the B-scan in `image` (rows, columns) or (rows, columns, 3).

    HEYEX draws a square localizer at the top left, the B-scan to its right, and optionally a
    banner below both. Any other image is taken to be a B-scan as a whole.
    """
    gray = image[..., 2] if image.ndim == 3 else image
    rows, columns = gray.shape
    for side in _iter_localizer_sides(gray):
        if _is_margin(gray[side + 2 :]) and _is_en_face(gray[:side, :side]):
            break
    else:
        return Region((rows, columns), 0, rows)
    # Beside a localizer of 768 pixels, the B-scan keeps its 496 rows and the rest is filled.
    is_padded = side > SPECTRALIS_ROWS and _is_margin(gray[SPECTRALIS_ROWS + 2 : side, side + 2 :])
    return Region((rows, columns), side, SPECTRALIS_ROWS if is_padded else side)


def correct_polarity(bscans: Pixels) -> Pixels:
    """Return `bscans` (n, rows, columns) white on black, inverting a black-on-white export."""
    sample = bscans[:: math.ceil(len(bscans) / 8), ::4, ::4]
    # Registration borders are pure black or pure white in either polarity.
    scanned = sample[(sample > 4) & (sample < 251)]
    if scanned.size == 0:
        return bscans
    low, median, high = np.percentile(scanned, (2, 50, 98))
    # Most pixels are background, and the retina forms the long tail of the histogram.
    return np.invert(bscans) if median > 128 and median - low > high - median else bscans


def is_native_size(shape: tuple[int, ...], is_width_known: bool) -> bool:
    """Return whether a B-scan of `shape` (rows, columns) has the size that a Spectralis exports."""
    rows, columns = shape
    has_native_width = is_width_known or _find_native_columns(columns, tolerance=0.02) is not None
    return (rows == SPECTRALIS_ROWS and has_native_width) or shape == _SQUARE_SHAPE


def estimate_spacing(shape: tuple[int, ...], width_mm: float | None = None) -> PixelSpacing:
    """Return the most likely spacing of a B-scan of `shape` (rows, columns), `width_mm` wide."""
    rows, columns = shape
    uncropped_columns = _find_native_columns(columns, tolerance=0.02)
    original_columns = _find_original_columns(shape) or uncropped_columns
    # A native width with another aspect ratio indicates cropped rows, not resampled ones.
    is_cropped = uncropped_columns and not _find_original_columns(shape) and rows <= 512
    axial_mm = SPECTRALIS_AXIAL_MM * (1 if is_cropped else SPECTRALIS_ROWS / rows)
    original_columns = original_columns or columns
    width_mm = width_mm or get_default_spacing(original_columns).lateral_mm * original_columns
    return PixelSpacing(axial_mm, width_mm / columns)


def has_stale_spacing(shape: tuple[int, ...], spacing: PixelSpacing) -> bool:
    """Return whether a Spectralis B-scan was resized and its axial spacing left unchanged."""
    is_resized = shape[0] not in (SPECTRALIS_ROWS, 512) and _find_original_columns(shape)
    return bool(is_resized) and math.isclose(spacing.axial_mm, SPECTRALIS_AXIAL_MM, rel_tol=0.01)


def _find_original_columns(shape: tuple[int, ...]) -> int | None:
    """Return the native width that has the aspect ratio of `shape`, if there is one."""
    return _find_native_columns(shape[1] * SPECTRALIS_ROWS / shape[0], tolerance=0.005)


def _find_native_columns(columns: float, tolerance: float) -> int | None:
    matches = (native for native in NATIVE_COLUMNS if abs(columns / native - 1) <= tolerance)
    return next(matches, None)


def _iter_localizer_sides(gray: Pixels) -> Iterator[int]:
    """Yield the possible sizes of a square localizer at the top left, the most likely first."""
    rows, columns = gray.shape
    side = rows - _BANNER_ROWS
    if side in _LOCALIZER_SIDES and columns - side in NATIVE_COLUMNS:
        yield side
    # Without the native banner, the localizer must end in a vertical edge.
    first, last = rows * 2 // 3, min(rows, columns * 5 // 8)
    if first < 64 or last < first:
        return
    steps = np.abs(np.diff(gray[:first, first - 1 : last + 1].astype(np.int16), axis=1))
    contrast = np.median(steps, axis=0)
    edges = first + np.flatnonzero(contrast > max(_MIN_EDGE_CONTRAST, 2.5 * np.median(contrast)))
    yield from reversed(edges.tolist())


def _is_en_face(gray: Pixels) -> bool:
    """A localizer is lit from top to bottom, while the top or bottom of a B-scan is dark."""
    bands = np.array_split(gray[::4, ::4], 4)
    return all(20 < np.median(band) < 250 for band in bands)


def _is_margin(gray: Pixels) -> bool:
    """Return whether `gray` is empty, or black or white apart from some text."""
    return gray.size == 0 or bool(max((gray < 6).mean(), (gray > 249).mean()) > 0.8)
