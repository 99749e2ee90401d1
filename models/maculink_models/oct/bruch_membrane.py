"""Interpolation of Bruch's membrane under lesions that hide it.

A tall PED or a scar shadows the membrane, and the network then tends to follow the raised RPE. In
the unflattened image the membrane is smooth, so it is fitted through the columns that show it.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from maculink_models.arrays import Floats
from maculink_models.oct.anatomy import CELL_STRIDE, OUTPUT_STRIDE, Surface

_FIT_STRIDE = 3
_SMOOTHING_LENGTHS = (20.0, 20.0, 12.0, 12.0, 7.0, 7.0)
"""Of successive fits, in points 0.12 mm apart. The first fits are almost parabolas."""
_ABOVE_TOLERANCE_ROWS, _BELOW_TOLERANCE_ROWS = 2.5, 8.0
_MIN_CORRECTION_ROWS = 4.0
_MIN_SUPPORT_WEIGHT = 0.15


def find_disc_columns(disc_cells: Floats) -> NDArray[np.bool_]:
    """Return, at the surfaces' stride, the columns of the optic disc, where the membrane ends."""
    return np.asarray((disc_cells.max(axis=0) > 0).repeat(CELL_STRIDE // OUTPUT_STRIDE))


def interpolate_bruch_membrane(
    surfaces: Floats, uncertainty: Floats, top_rows: Floats, is_disc: NDArray[np.bool_]
) -> Floats:
    """Return `surfaces` with Bruch's membrane replaced where it leaves the fit.

    Args:
        surfaces: (Surface, columns / 2) band rows, as the network gives them.
        uncertainty: Their uncertainty in rows, of the same shape.
        top_rows: (columns,) image rows at which the band starts.
        is_disc: The result of `find_disc_columns`.
    """
    offsets = top_rows[::OUTPUT_STRIDE]
    bruch = surfaces[Surface.BRUCH_MEMBRANE]
    sampled = slice(_FIT_STRIDE // 2, None, _FIT_STRIDE)
    rows = (bruch + offsets)[sampled].astype(np.float64)
    lesion_rows = (bruch - surfaces[Surface.RETINA_BASE] - 6).clip(0)
    confidence = (
        ~is_disc / (1 + (uncertainty[Surface.BRUCH_MEMBRANE] / 2) ** 2) / (1 + lesion_rows / 8)
    )[sampled]

    weights = confidence
    for length in _SMOOTHING_LENGTHS:
        # A Whittaker smoother. Points above the fit lose weight faster than points below it.
        fit = np.linalg.solve(
            np.diag(weights + 1e-6) + _get_penalty(len(rows), length), weights * rows
        )
        tolerances = np.where(rows < fit, _ABOVE_TOLERANCE_ROWS, _BELOW_TOLERANCE_ROWS)
        weights = confidence / (1 + ((rows - fit) / tolerances) ** 2)

    columns = np.arange(len(bruch))
    fitted = np.maximum(
        np.interp(columns, columns[sampled], fit) - offsets, surfaces[Surface.RPE_BASE]
    )
    blend = (np.abs(fitted - bruch) / _MIN_CORRECTION_ROWS - 0.5).clip(0, 1)
    # Beyond the outermost supporting points the fit extrapolates, for example into an optic disc.
    supports = columns[sampled][weights > _MIN_SUPPORT_WEIGHT * weights.max()]
    blend *= (columns >= supports.min(initial=len(columns))) & (columns <= supports.max(initial=0))
    corrected = surfaces.copy()
    corrected[Surface.BRUCH_MEMBRANE] += blend * (fitted - bruch)
    return corrected


@cache
def _get_penalty(point_count: int, length: float) -> NDArray[np.float64]:
    """Penalise the third difference, which leaves a parabola free, and slightly the second."""
    second, third = (np.diff(np.eye(point_count), order, axis=0) for order in (2, 3))
    return np.asarray((length / 2) ** 6 * third.T @ third + 5 * second.T @ second)
