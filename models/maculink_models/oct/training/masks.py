"""The ground-truth masks that a manifest names in its column `mask`."""

import numpy as np
from PIL import Image

from maculink_models.arrays import Pixels
from maculink_models.training.manifest import ManifestRow
from maculink_models.types import FluidLabel

UNTYPED_FLUID, NO_FLUID = 4, 5
"""The values of a binary mask, which says neither which fluid it is nor where a PED lies."""
FLUID_VALUES = (FluidLabel.IRF, FluidLabel.SRF, UNTYPED_FLUID)
UNKNOWN_PIXEL = 255


def load_mask(row: ManifestRow, shape: tuple[int, ...]) -> Pixels | None:
    """Return the row's mask, or None if its cell is blank.

    A file with values from 0 to 3 holds `FluidLabel` values. Any other is binary, with fluid above
    127. In a file with several pages, the column `frame` selects one.

    Raises:
        ManifestError: If the file is unreadable, or its size differs from the B-scan's `shape`.
    """
    if (path := row.mask_path) is None:
        return None
    try:
        with Image.open(path) as image:
            if getattr(image, "n_frames", 1) > 1:
                image.seek(int(row.get_number("frame") or 1) - 1)
            # The indices of a palette image are its labels; its colours are only for display.
            has_labels = image.mode == "P" and np.asarray(image).max() <= max(FluidLabel)
            mask = np.asarray(image if has_labels else image.convert("L"))
    except (OSError, EOFError, Image.DecompressionBombError) as error:
        raise row.build_error(f"cannot read the mask {path.name}: {error}") from error
    if mask.shape != shape:
        raise row.build_error(
            f"the mask {path.name} has {mask.shape} rows and columns, and its B-scan has {shape}."
        )
    if mask.max() <= max(FluidLabel):
        return mask
    if mask.max() <= 127:
        raise row.build_error(
            f"the mask {path.name} has the value {mask.max()}. Use 0 for background with 1 for "
            "IRF, 2 for SRF and 3 for PED, or with 255 for any fluid."
        )
    return np.where(mask > 127, UNTYPED_FLUID, NO_FLUID).astype(np.uint8)
