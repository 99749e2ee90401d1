"""Converts the network's evidence to heatmaps that span the source image."""

import cv2
import numpy as np

from maculink_models.arrays import Pixels
from maculink_models.fundus.field_of_view import FIELD_PX, CvArray, FieldOfView
from maculink_models.fundus.preprocessing import FundusCrop

_CELLS_ACROSS_FIELD = 96
_MAX_CELLS = 512
_EVIDENCE_RANGE_LOGITS = 2.5
_MIN_PEAK_COVERAGE = 0.04
_LESION_NOISE_FLOOR = 0.15


def compute_heatmap(evidence: CvArray, lesion_logits: CvArray | None = None) -> CvArray:
    """Return the map of a finding that is present, from 0 to 1, scaled to its own peak.

    `evidence` (rows, columns) is trained on whole-image labels and often lies beside small drusen.
    So where `lesion_logits` (4, rows, columns) segments a lesion, the map shows that instead.
    """
    value_range = np.clip(evidence.max() - np.median(evidence), 1e-3, _EVIDENCE_RANGE_LOGITS)
    cells: CvArray = (1 + (evidence - evidence.max()) / value_range).clip(0, 1)
    if lesion_logits is None:
        return cells
    coverage = 0.5 + 0.5 * np.tanh(lesion_logits.max(axis=0) / 2)
    lesion_weight = min(coverage.max() / _MIN_PEAK_COVERAGE, 1)
    lesions = np.sqrt(coverage / max(coverage.max(), _MIN_PEAK_COVERAGE))
    lesions = (lesions - _LESION_NOISE_FLOOR) / (1 - _LESION_NOISE_FLOOR)
    return np.asarray(np.maximum(cv2.resize(cells, coverage.shape) * (1 - lesion_weight), lesions))


def project_to_source(
    cells: CvArray | None, crop: FundusCrop, field: FieldOfView, source_shape: tuple[int, ...]
) -> Pixels:
    """Return a map of `crop` as uint8 (1, rows, columns) over the source image; zeros for None."""
    source_size = np.array(source_shape[1::-1])
    scale = min(_CELLS_ACROSS_FIELD / field.square.side, _MAX_CELLS / source_size.max())
    size = np.maximum(np.rint(source_size * scale), 1).astype(int)
    if cells is None:
        return np.zeros((1, size[1], size[0]), np.uint8)

    in_crop = cv2.resize(cells, crop.mask.shape, interpolation=cv2.INTER_CUBIC) * crop.mask
    to_field = _build_scale_matrix(np.full(2, FIELD_PX / field.square.side))
    to_square = np.array([[1, 0, -field.square.left], [0, 1, -field.square.top], [0, 0, 1]])
    to_crop = crop.from_field @ to_field @ to_square @ _build_scale_matrix(source_size / size)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    projected = cv2.warpAffine(in_crop, to_crop, size.tolist(), flags=flags)
    return np.asarray(projected.clip(0, 255).round(), np.uint8)[None]


def _build_scale_matrix(factors: CvArray) -> CvArray:
    """Return the 3x3 matrix that scales coordinates whose origin is the first pixel's centre."""
    (scale_x, scale_y), (shift_x, shift_y) = factors, (factors - 1) / 2
    return np.array([[scale_x, 0, shift_x], [0, scale_y, shift_y], [0, 0, 1]])
