"""Strict JPEG decoding. By default libjpeg fills a truncated stream with gray and only warns."""

import re

import numpy as np
import simplejpeg

from maculink_models.arrays import Pixels

ZERO_RUN = bytes(256)
"""An entropy coder never writes this many zeros in a row; a failed disk or copy does."""

_END_OF_IMAGE = b"\xff\xd9"
_HARMLESS_WARNINGS = re.compile(r"\b[0-2]?\d extraneous bytes|Invalid SOS parameters|JFIF revision")


def decode_8bit_jpeg(stream: bytes, samples_per_pixel: int, lossless: bool = False) -> Pixels:
    """Decode `stream` to gray or RGB, as (rows, columns, `samples_per_pixel`).

    Raises:
        ValueError: The stream is truncated or corrupt.
    """
    color_space = "GRAY" if samples_per_pixel == 1 else "RGB"
    try:
        return np.asarray(simplejpeg.decode_jpeg(stream, color_space, strict=True))
    except ValueError as warning:
        # Strict mode reports only the first warning, so check the rest of the stream here.
        has_zero_run = ZERO_RUN in stream[len(stream) // 8 :].rstrip(b"\0")
        is_complete = has_end_marker(stream) and not has_zero_run
        if lossless or not is_complete or not _HARMLESS_WARNINGS.search(str(warning)):
            raise
    return np.asarray(simplejpeg.decode_jpeg(stream, color_space, strict=False))


def has_end_marker(stream: bytes) -> bool:
    """Return whether `stream` ends in EOI, allowing for one padding byte of any value."""
    return _END_OF_IMAGE in stream.rstrip(b"\0\xff")[-3:]
