"""The paper's preprocessing: the central 6 mm at 496 x 496, and three crops centred on the RPE."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from maculink_models.arrays import Floats, Pixels
from maculink_models.oct.layer_tracing import trace_rpe
from maculink_models.oct.preprocessing import BandConfig, BScan, remove_white_border, resize_image

CASCADE_STAGES = ("amd", "fluid")
TRACING_BAND = BandConfig(axial_mm=0.005, lateral_mm=0.02, band_rows=192)
"""The band in which the RPE is traced. The networks do not see it."""

_DEPTH_MM, _SIDE_PIXELS = 1.92, 496


@dataclass(frozen=True)
class CropConfig:
    """The field names are the keys of a manifest's `preprocessing`."""

    width_mm: float = 6.0
    crop: int = 224
    """Side of each crop in pixels."""
    centres: Sequence[int] = (112, 247, 384)
    """Columns. The paper's third centre, 399, would put 15 columns of its crop off the image."""


PAPER_CROPS = CropConfig()


@dataclass(frozen=True)
class Crops:
    pixels: Pixels
    """(crops, side, side)."""
    corners: tuple[tuple[int, int], ...]
    """Each crop's first row and column in the whole B-scan at the paper's scale."""
    bscan_shape: tuple[int, int]
    """Rows and columns of the whole B-scan at the paper's scale."""

    def restore_maps(self, maps: Floats, shape: tuple[int, int]) -> Floats:
        """Combine one map per crop, by maximum, into a map of `shape` over the whole B-scan."""
        restored = np.zeros(shape, np.float32)
        row_scale, column_scale = shape[0] / self.bscan_shape[0], shape[1] / self.bscan_shape[1]
        for crop_map, (top, left) in zip(maps, self.corners, strict=True):
            matrix = [
                [column_scale, 0, (left + 0.5) * column_scale - 0.5],
                [0, row_scale, (top + 0.5) * row_scale - 0.5],
            ]
            resized = cv2.resize(crop_map, (self.pixels.shape[2], self.pixels.shape[1]))
            restored = np.maximum(restored, cv2.warpAffine(resized, np.array(matrix), shape[::-1]))
        return restored


def extract_crops(bscan: BScan, config: CropConfig = PAPER_CROPS) -> Crops:
    """Crop a B-scan that was preprocessed with `TRACING_BAND`. Pixels outside the scan are 0."""
    rows = round(bscan.pixels.shape[0] * bscan.spacing.axial_mm * _SIDE_PIXELS / _DEPTH_MM)
    columns = round(
        bscan.pixels.shape[1] * bscan.spacing.lateral_mm * _SIDE_PIXELS / config.width_mm
    )
    image = resize_image(remove_white_border(bscan.pixels), rows, columns)
    rpe = (bscan.retina.top_rows + trace_rpe(bscan.band)) * rows / len(bscan.retina.image)
    corners = []
    for centre in config.centres:
        column = centre + (columns - _SIDE_PIXELS) // 2
        row = np.interp(column * len(rpe) / columns, np.arange(len(rpe)), rpe)
        corners.append((round(row) - config.crop // 2, column - config.crop // 2))
    crops = [
        cv2.warpAffine(image, np.array([[1.0, 0, -left], [0, 1, -top]]), (config.crop, config.crop))
        for top, left in corners
    ]
    return Crops(np.stack(crops), tuple(corners), (rows, columns))
