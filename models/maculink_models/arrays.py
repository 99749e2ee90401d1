"""Arrays that graders take and return. Kept apart from `types`, which does not import NumPy."""

import numpy as np
from numpy.typing import NDArray

type Pixels = NDArray[np.uint8]
type Floats = NDArray[np.float32]
type Outputs = dict[str, Floats]
"""A network's outputs by name. The first axis of each is the image index."""

type Heatmaps = dict[str, Pixels]
"""For each finding key, an array of (images, rows, columns).

A map spans its whole source image at a lower resolution, so resizing aligns the two. The scale is
fixed, from 0 (no evidence) to 255. The entry `SEGMENTATION_KEY` holds labels instead.
"""

SEGMENTATION_KEY = "segmentation"
"""The entry of `Heatmaps` with the `FluidLabel` masks, if the bundle segments."""


def resize_mask(mask: Pixels, shape: tuple[int, int]) -> Pixels:
    """Resample the last two axes of `mask` to `shape` (rows, columns) by nearest neighbour."""
    rows, columns = (
        (2 * np.arange(target) + 1) * source // (2 * target)
        for source, target in zip(mask.shape[-2:], shape, strict=True)
    )
    # Gathering columns costs far more than copying rows, and most rows are background.
    widened, has_label = np.zeros((*mask.shape[:-1], shape[1]), mask.dtype), mask.any(axis=-1)
    widened[has_label] = mask[has_label].take(columns, axis=-1)
    resized: Pixels = widened.take(rows, axis=-2)
    return resized
