"""Running a network that is being trained over stored examples."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from maculink_models.oct.training.dataset import MARGIN_ROWS, Example

_BATCH_SIZE = 16


def iter_band_batches(
    examples: Sequence[Example], device: str
) -> Iterator[tuple[list[int], Tensor]]:
    """Yield indices into `examples` with their (n, 1, rows, columns) bands, one width at a time."""
    widths = np.array([example.band.shape[1] for example in examples])
    for width in np.unique(widths):
        indices: list[int] = np.flatnonzero(widths == width).tolist()
        for start in range(0, len(indices), _BATCH_SIZE):
            chunk = indices[start : start + _BATCH_SIZE]
            bands = np.stack([examples[index].band[MARGIN_ROWS:-MARGIN_ROWS] for index in chunk])
            yield chunk, torch.from_numpy(bands[:, None]).to(device).float()
