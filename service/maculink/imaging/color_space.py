"""Detection and correction of photographs whose samples are not in their declared color space.

Converters store YCbCr samples under Photometric Interpretation RGB, convert twice, or write
OpenCV's BGR order. A network grades such pixels without any sign of doubt, so they are tested
against two properties of a fundus: red is its brightest channel, and its surround is neutral.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from maculink_models.arrays import Pixels

COLOR_SPACE_ERROR = (
    "the colours are not those of a retina: the colour space (Photometric Interpretation) or the "
    "channel order is probably wrong"
)

_THUMBNAIL_SIDE = 64
_MIN_SWAPPED_RATIO = 1.4
"""Mean blue over mean red. The highest among 3,375 training photographs is 1.15."""
_MIN_BRIGHTNESS = 20
_MAX_CHROMA_SLOPE = 0.15
"""Green rises with red and with blue, so RGB and BGR exceed this. Cb does not rise with luma."""


def correct_color_space(rgb: Pixels) -> Pixels:
    """Return `rgb` (rows, columns, 3) as true RGB if it is clearly YCbCr or BGR, else unchanged."""
    thumbnail = _create_thumbnail(rgb)
    if _is_ycbcr(thumbnail):
        # OpenCV orders the chroma channels as Cr, Cb.
        rgb = np.asarray(cv2.cvtColor(rgb.take((0, 2, 1), axis=-1), cv2.COLOR_YCrCb2RGB), np.uint8)
        thumbnail = _create_thumbnail(rgb)
    red, green, blue = _compute_central_color(thumbnail)
    is_blue = blue > max(_MIN_SWAPPED_RATIO * red, green, _MIN_BRIGHTNESS)
    if is_blue and _compute_green_slope(thumbnail) > 2 * _MAX_CHROMA_SLOPE:
        return np.ascontiguousarray(rgb[..., ::-1])
    return rgb


def has_retinal_colors(rgb: Pixels) -> bool:
    """Return False if `rgb` (rows, columns, 3) cannot be a fundus in RGB. Dark images pass."""
    thumbnail = _create_thumbnail(rgb)
    red, green, blue = _compute_central_color(thumbnail)
    if max(green, blue) > max(red + 1, _MIN_BRIGHTNESS):
        return False
    # Black is (0, 128, 128) in YCbCr, and (0, 135, 0) after a second conversion to RGB.
    tinted_surround = (thumbnail[..., 0] < 24) & (thumbnail[..., 1] > 100)
    return bool(tinted_surround.mean() < 0.03)


def _create_thumbnail(rgb: Pixels) -> NDArray[np.float32]:
    row_step, column_step = (max(side // _THUMBNAIL_SIDE, 1) for side in rgb.shape[:2])
    return rgb[::row_step, ::column_step].astype(np.float32)


def _compute_central_color(thumbnail: NDArray[np.float32]) -> list[float]:
    rows, columns = (slice(side // 4, side - side // 4) for side in thumbnail.shape[:2])
    return [float(mean) for mean in thumbnail[rows, columns].mean(axis=(0, 1))]


def _is_ycbcr(thumbnail: NDArray[np.float32]) -> bool:
    """Chroma is 128 at black, and in a fundus Cb stays below 128 and Cr above it."""
    _, cb, cr = thumbnail.reshape(-1, 3).T
    is_fundus_chroma = cb.min() > 15 and np.median(cb) < 145 and np.percentile(cr, 2) > 100
    return bool(is_fundus_chroma) and _compute_green_slope(thumbnail) < _MAX_CHROMA_SLOPE


def _compute_green_slope(thumbnail: NDArray[np.float32]) -> float:
    """Return the regression slope of the second channel on the first."""
    first, second, _ = (thumbnail - thumbnail.mean(axis=(0, 1))).reshape(-1, 3).T
    return float((first * second).mean() / (np.square(first).mean() + 1e-6))
