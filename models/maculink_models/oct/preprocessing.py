"""Resampling, intensity normalisation and flattening of a B-scan into a network input band.

Image size, borders and brightness depend on the scanner and its export, and in public data they
predict the label. This step removes all three.
"""

from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from maculink_models.arrays import Floats, Pixels
from maculink_models.types import PixelSpacing

COLUMN_MULTIPLE = 32
"""Band widths are multiples of the networks' total stride."""
COARSE_FACTOR = 4
"""The retina is located on a copy downsampled by this factor."""
WHITE_LEVEL = 245
BACKGROUND_LEVEL, BRIGHT_LEVEL = 24, 216
"""Grey levels of the vitreous and of the brightest layers after normalisation."""
TISSUE_DEPTH_MM = 0.6
"""Depth that is excluded, as probable tissue, when the background level is estimated."""


@dataclass(frozen=True)
class BandConfig:
    """Geometry of the band. The field names are the keys of a manifest's `preprocessing`."""

    axial_mm: float
    lateral_mm: float
    band_rows: int
    above_centre_mm: float = 0.55
    """Distance from the band's first row to the retina's centre line."""

    @property
    def coarse_axial_mm(self) -> float:
        return self.axial_mm * COARSE_FACTOR

    @property
    def coarse_lateral_mm(self) -> float:
        return self.lateral_mm * COARSE_FACTOR

    def compute_resampled_shape(
        self, shape: tuple[int, ...], spacing: PixelSpacing
    ) -> tuple[int, int]:
        """Return the (rows, columns) of a whole B-scan of `shape` at this scale."""
        coarse_rows = round(shape[-2] * spacing.axial_mm / self.coarse_axial_mm)
        blocks = round(shape[-1] * spacing.lateral_mm / self.lateral_mm / COLUMN_MULTIPLE)
        return max(1, coarse_rows) * COARSE_FACTOR, max(1, blocks) * COLUMN_MULTIPLE


@dataclass(frozen=True)
class Retina:
    """A resampled B-scan and the position of the retina in it."""

    config: BandConfig
    image: Pixels
    """The whole B-scan at the scale of `config`, with any white border set to 0."""
    tissue: Floats
    """A coarse copy, scaled to 0 at `background_level` and 1 at `bright_level`."""
    background_level: float
    bright_level: float
    centre_rows: Floats
    """For each column of `image`, the row of a smooth line through the retina."""

    @property
    def top_rows(self) -> Floats:
        """For each column, the row of `image` at which the band starts."""
        return self.centre_rows - np.float32(self.config.above_centre_mm / self.config.axial_mm)

    def extract_band(self, margin_rows: int = 0) -> Pixels:
        """Return the flattened, normalised band: (band_rows + 2 * margin_rows, columns)."""
        band = self.flatten_image(self.image, margin_rows, cv2.INTER_LINEAR)
        gain = (BRIGHT_LEVEL - BACKGROUND_LEVEL) / max(self.bright_level - self.background_level, 1)
        levels = (np.arange(256) - self.background_level) * gain + BACKGROUND_LEVEL
        return np.asarray(cv2.LUT(band, levels.clip(0, 255).round().astype(np.uint8)))

    def flatten_image(self, image: Pixels, margin_rows: int, interpolation: int) -> Pixels:
        """Sample the band's pixels from any array with the shape of `self.image`."""
        columns, rows = get_pixel_grid(self.config.band_rows + 2 * margin_rows, image.shape[1])
        source_rows = rows + (self.top_rows - margin_rows)
        return np.asarray(cv2.remap(image, columns, source_rows, interpolation))

    def restore_map(self, band_map: Floats, shape: tuple[int, int]) -> Floats:
        """Resample a map that spans the band to `shape`, spanning the whole B-scan."""
        height, width = self.image.shape
        columns, rows = get_pixel_grid(*shape)
        top = np.interp((columns[0] + 0.5) * width / shape[1], np.arange(width), self.top_rows)
        band_fraction = ((rows + 0.5) * height / shape[0] - top) / self.config.band_rows
        widened = cv2.resize(band_map, (shape[1], len(band_map)))
        map_rows = (band_fraction * len(band_map) - 0.5).astype(np.float32)
        return np.asarray(cv2.remap(widened, columns, map_rows, cv2.INTER_LINEAR))


@dataclass(frozen=True)
class BScan:
    """A source B-scan with the results of its preprocessing."""

    pixels: Pixels
    spacing: PixelSpacing
    retina: Retina
    band: Pixels


def preprocess_bscan(pixels: Pixels, spacing: PixelSpacing, config: BandConfig) -> BScan:
    """Locate the retina in a (rows, columns) B-scan, and extract its band."""
    retina = find_retina(pixels, spacing, config)
    return BScan(pixels, spacing, retina, retina.extract_band())


def find_retina(bscan: Pixels, spacing: PixelSpacing, config: BandConfig) -> Retina:
    """Resample a (rows, columns) B-scan to the scale of `config`, and locate its retina."""
    rows, columns = config.compute_resampled_shape(bscan.shape, spacing)
    image = resize_image(remove_white_border(bscan), rows, columns)
    coarse = resize_image(image, rows // COARSE_FACTOR, columns // COARSE_FACTOR)
    background, bright = _estimate_grey_range(coarse, config)
    tissue = ((coarse - np.float32(background)) / np.float32(max(bright - background, 1))).clip(0)
    coarse_centre = cv2.resize(_fit_centre_line(tissue, config)[None], (columns, 1))[0]
    centre_rows = coarse_centre * COARSE_FACTOR + (COARSE_FACTOR - 1) / 2
    return Retina(config, image, tissue, background, bright, centre_rows.astype(np.float32))


def remove_white_border(bscan: Pixels) -> Pixels:
    """Set to 0 the white fill that exports leave where registration moved the frame."""
    if max(bscan[0].max(), bscan[-1].max()) < WHITE_LEVEL:
        return bscan
    # Only runs from the top or bottom edge are border: a saturated layer is white too.
    white = bscan >= WHITE_LEVEL
    rows = np.arange(len(bscan), dtype=np.int32)[:, None]
    inside = (rows >= white.argmin(axis=0)) & (rows < len(bscan) - white[::-1].argmin(axis=0))
    inside[:, white.all(axis=0)] = False
    # JPEG compression spreads the edge over about 2 pixels.
    return np.asarray(bscan * cv2.erode(inside.view(np.uint8), np.ones((5, 5), np.uint8)))


def resize_image(image: Pixels, rows: int, columns: int) -> Pixels:
    """Resize a 2-D image to (`rows`, `columns`)."""
    interpolation = choose_interpolation(image.shape, rows, columns)
    return np.asarray(cv2.resize(image, (columns, rows), interpolation=interpolation))


def choose_interpolation(shape: tuple[int, ...], rows: int, columns: int) -> int:
    """Return OpenCV's flag for area averaging if neither axis grows, and for bilinear otherwise."""
    return cv2.INTER_AREA if rows <= shape[0] and columns <= shape[1] else cv2.INTER_LINEAR


@cache
def get_regression_kernels(column_count: int, column_mm: float) -> Floats:
    """Return (3, columns, columns) Gaussian weights times the offset to the powers 0, 1 and 2."""
    positions_mm = np.arange(column_count) * column_mm
    offsets_mm = positions_mm[None] - positions_mm[:, None]
    weights = np.exp(-0.5 * (offsets_mm / 0.9) ** 2)
    return np.stack([weights * offsets_mm**power for power in range(3)]).astype(np.float32)


@cache
def get_pixel_grid(row_count: int, column_count: int) -> tuple[Floats, Floats]:
    """Return the column index and the row index of every pixel."""
    columns, rows = np.meshgrid(
        np.arange(column_count, dtype=np.float32), np.arange(row_count, dtype=np.float32)
    )
    return columns, rows


def _estimate_grey_range(coarse: Pixels, config: BandConfig) -> tuple[float, float]:
    """Return the grey levels of the vitreous and of the brightest layers."""
    scanned = cv2.erode((coarse > 0).view(np.uint8), None)  # type: ignore[call-overload]
    counts = np.bincount(coarse[scanned > 0], minlength=256).cumsum()
    # Ranks are counted in rows, not percentiles, so the frame's empty depth does not affect them.
    tissue_pixels = round(TISSUE_DEPTH_MM / config.coarse_axial_mm) * coarse.shape[1]
    bright = np.searchsorted(counts, counts[-1] - coarse.shape[1])
    background = np.searchsorted(counts, max(0.4 * (counts[-1] - tissue_pixels), 1))
    return float(min(background, 255)), float(bright)


def _fit_centre_line(tissue: Floats, config: BandConfig) -> Floats:
    """Fit a robust local linear regression to each column's intensity centroid.

    The kernel spans millimetres, so curvature and tilt are removed and lesions keep their shape.
    """
    row_mm = config.coarse_axial_mm
    signal = (tissue - 0.2).clip(0, 0.5)
    rows = np.arange(len(tissue), dtype=np.float32)[:, None]
    peak_rows = cv2.blur(signal, (5, 17), borderType=cv2.BORDER_CONSTANT).argmax(axis=0)
    windowed = signal * (np.abs(rows - peak_rows) <= 0.5 / row_mm)
    mass = windowed.sum(axis=0) + 1e-4
    centroids = (windowed * rows).sum(axis=0) / mass
    weights = np.minimum(mass / np.median(mass), 1) ** 2
    kernels = get_regression_kernels(len(centroids), config.coarse_lateral_mm)
    residuals_mm = (centroids - _fit_local_lines(centroids, weights, kernels)) * row_mm
    return _fit_local_lines(centroids, weights / (1 + (residuals_mm / 0.1) ** 4), kernels)


def _fit_local_lines(values: Floats, weights: Floats, kernels: Floats) -> Floats:
    w0, w1, w2 = kernels @ (weights + 1e-6)
    v0, v1 = kernels[:2] @ ((weights + 1e-6) * values)
    w2 = w2 + 1e-3 * w0
    return np.asarray((w2 * v0 - w1 * v1) / (w0 * w2 - w1**2), np.float32)
