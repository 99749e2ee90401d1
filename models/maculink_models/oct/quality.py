"""Rules that reject a B-scan before inference. Each check returns the reason, or None."""

import cv2
import numpy as np

from maculink_models.arrays import Floats
from maculink_models.oct.preprocessing import COARSE_FACTOR, Retina
from maculink_models.types import PixelSpacing

BLANK = "the image is blank"
NOISY = "the signal is too weak or noisy"
CUT_OFF = "the retina is cut off by the edge of the scan"
SHADOWED = "too much of the retina is missing or in shadow"
NOT_RETINA = "the image does not show the layers of a retina"
UNREADABLE = "no whole, upright retina can be made out"

_WIDTH_RANGE_MM = (2.0, 20.0)
_DEPTH_RANGE_MM = (0.5, 8.0)


def check_geometry(shape: tuple[int, ...], spacing: PixelSpacing) -> str | None:
    """Check the extent and the pixel size of B-scans whose last two axes are `shape`'s."""
    depth_mm, width_mm = shape[-2] * spacing.axial_mm, shape[-1] * spacing.lateral_mm
    is_width_valid = _WIDTH_RANGE_MM[0] <= width_mm <= _WIDTH_RANGE_MM[1]
    if not (is_width_valid and _DEPTH_RANGE_MM[0] <= depth_mm <= _DEPTH_RANGE_MM[1]):
        return f"a scan {width_mm:.3g} mm wide and {depth_mm:.3g} mm deep cannot be graded"
    if spacing.axial_mm > 0.01 or spacing.lateral_mm > 0.05:
        return "the pixels are too coarse to show small lesions"
    return None


def check_pixels(retina: Retina) -> str | None:
    """Check signal and framing. About one training scan in a thousand exceeds each limit."""
    contrast = retina.bright_level - retina.background_level
    if contrast < 12:
        return BLANK
    tissue, row_mm = retina.tissue, retina.config.coarse_axial_mm
    rows = np.arange(len(tissue), dtype=np.float32)[:, None]
    centre_rows = retina.centre_rows[COARSE_FACTOR // 2 :: COARSE_FACTOR] / COARSE_FACTOR
    depth_mm = ((rows - centre_rows) * row_mm).astype(np.float32)
    is_tissue = cv2.blur(tissue, (3, 3)) > 0.3
    is_near_centre = np.abs(depth_mm) < 0.5
    central_columns = slice(tissue.shape[1] // 4, -tissue.shape[1] // 4)

    if contrast < 25 or _measure_roughness(tissue, depth_mm) > 0.145:
        return NOISY
    if (is_tissue & ~is_near_centre).sum() > 0.33 * is_tissue.sum():
        return NOT_RETINA
    touches_top = is_tissue[0] & (depth_mm[0] > -0.3)
    touches_bottom = depth_mm[-1] < 0.15
    if (touches_top | touches_bottom)[central_columns].mean() > 0.3:
        return CUT_OFF
    is_visible = (is_tissue & is_near_centre).sum(axis=0) * row_mm >= 0.08
    if is_visible.mean() < 0.55 or is_visible[central_columns].mean() < 0.6:
        return SHADOWED
    return None


def _measure_roughness(tissue: Floats, depth_mm: Floats) -> float:
    """Return the mean difference between adjacent columns. Layers are lateral, so it is noise."""
    differences = np.abs(np.diff(tissue, axis=1))[np.abs(depth_mm[:, 1:]) < 0.3]
    return float(differences.mean()) if differences.size else 0.0
