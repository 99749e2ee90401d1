"""The same B-scan as another scanner, operator or export would give it, and lesions to find."""

import cv2
import numpy as np

from maculink_models.oct.layer_tracing import trace_rpe
from maculink_models.oct.motozawa_crops import TRACING_BAND
from maculink_models.oct.preprocessing import preprocess_bscan, remove_white_border
from maculink_models.types import SPECTRALIS_AXIAL_MM, PixelSpacing


def build_spacing(pixels, width_mm=5.9):
    return PixelSpacing(SPECTRALIS_AXIAL_MM, width_mm / pixels.shape[-1])


def tilt_image(pixels, degrees=8, border=0):
    rows, columns = pixels.shape
    slope = np.tan(np.radians(degrees)) * 512 / columns
    shear = np.array([[1, 0, 0], [slope, 1, -slope * columns / 2]])
    return cv2.warpAffine(pixels, shear, (columns, rows), borderValue=border)


def adjust_contrast(pixels, gain=1.0, gamma=1.0):
    return (255 * gain * (remove_white_border(pixels) / 255) ** gamma).clip(0, 255).astype("u1")


def resample_columns(pixels, factor):
    return cv2.resize(pixels, None, fx=factor, fy=1, interpolation=cv2.INTER_LINEAR)


def recompress_jpeg(pixels, quality=40):
    return cv2.imdecode(cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], 0)


def add_noise(pixels, strength=20):
    noise = np.random.default_rng(0).normal(0, strength, pixels.shape)
    return (remove_white_border(pixels) + noise).clip(0, 254).astype("u1")


PERTURBATIONS = {
    "mirrored": lambda pixels: np.ascontiguousarray(pixels[:, ::-1]),
    "tilted, black border": tilt_image,
    "tilted, white border": lambda pixels: tilt_image(pixels, -8, border=255),
    "gain 0.6": lambda pixels: adjust_contrast(pixels, gain=0.6),
    "gain 1.3": lambda pixels: adjust_contrast(pixels, gain=1.3),
    "gamma 0.7": lambda pixels: adjust_contrast(pixels, gamma=0.7),
    "gamma 1.4": lambda pixels: adjust_contrast(pixels, gamma=1.4),
    "half the A-scans": lambda pixels: np.ascontiguousarray(pixels[:, ::2]),
    "twice the A-scans": lambda pixels: resample_columns(pixels, 2),
    "JPEG quality 40": recompress_jpeg,
    "added noise": add_noise,
}


def insert_pocket(pixels, column, floor, height, half_width, grey):
    """Lift everything above the row `floor` in a dome, and fill the gap with one grey."""
    rows, columns = np.indices(pixels.shape, dtype=np.float32)
    dome = height * (1 - ((columns - column) / half_width) ** 2).clip(0)
    lifted = cv2.remap(pixels, columns, np.where(rows < floor, rows + dome, rows).astype("f4"), 1)
    fill = np.random.default_rng(0).normal(grey, 6, pixels.shape).clip(0, 255)
    return np.where((rows < floor) & (rows >= floor - dome), fill, lifted).astype("u1")


def trace_rpe_rows(pixels, spacing):
    bscan = preprocess_bscan(pixels, spacing, TRACING_BAND)
    rows = (bscan.retina.top_rows + trace_rpe(bscan.band)) * len(pixels) / len(bscan.retina.image)
    return cv2.resize(rows[None], (pixels.shape[1], 1))[0]


def find_peak(heatmap, shape):
    """Return the row and column of the source image at which `heatmap` is highest."""
    return np.unravel_index(cv2.resize(heatmap, shape[::-1]).argmax(), shape)
