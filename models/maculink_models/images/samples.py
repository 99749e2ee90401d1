"""Conversion of decoded samples to the 8-bit gray or RGB pixels that the models take."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from maculink_models.arrays import Pixels

type Samples = NDArray[np.integer[Any]]

_PERCENT_MAXIMUM = 100
_MAX_GRAY_CHANNEL_SPREAD = 3
"""The mean difference that lossy compression introduces between the channels of a gray image."""


def convert_to_8bit(
    samples: Samples, bits_stored: int, *, is_gray: bool, is_inverted: bool = False
) -> Pixels:
    """Scale `samples` (frames, ...) to uint8 from the smallest standard range that holds them.

    Converters write 8-bit values, 12-bit values, or OCT as 0 to 100 into 16 bits without declaring
    it. Scaling by the brightest sample instead would turn the noise of an empty scan into tissue.
    """
    maximum = (1 << bits_stored) - 1
    if samples.dtype == np.uint8 and bits_stored == 8:
        return np.asarray(255 - samples if is_inverted else samples, dtype=np.uint8)
    if is_inverted and samples.min() > maximum // 2:
        samples, is_inverted = maximum - samples, False
    ceilings = [_PERCENT_MAXIMUM] * is_gray + [255] + [1023, 4095] * (bits_stored >= 15)
    peak = int(samples.max())
    ceiling = min(ceiling for ceiling in (*ceilings, maximum, 65535) if ceiling >= peak)
    levels = np.arange(ceiling + 1)[:: -1 if is_inverted else 1]
    # Dropping the low bits reverses both a left shift and a scaling to the full range.
    table = levels * 256 // (ceiling + 1) if ceiling >= 255 else np.rint(levels * 255 / ceiling)
    pixels = np.empty(samples.shape, np.uint8)
    for output_frame, input_frame in zip(pixels, samples, strict=True):
        table.astype(np.uint8).take(input_frame, out=output_frame, mode="clip")
    return pixels


def collapse_gray_channels(frames: Pixels) -> Pixels:
    """Return `frames` (n, rows, columns, 3) as (n, rows, columns) if their channels are equal."""
    if frames.ndim == 3:
        return frames
    step = max(8, min(frames.shape[1:3]) // 64)
    # With the channels first, the reductions run over contiguous memory.
    subsample = np.ascontiguousarray(np.moveaxis(frames[:, ::step, ::step], -1, 0))
    # The limit scales with brightness, since an underexposed photograph has little chroma too.
    if np.ptp(subsample, axis=0).mean() >= min(_MAX_GRAY_CHANNEL_SPREAD, subsample.mean() / 10):
        return frames
    return np.ascontiguousarray(frames[..., 1])
