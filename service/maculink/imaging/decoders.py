"""Strict decoders for the compressed transfer syntaxes.

By default the JPEG and JPEG 2000 libraries fill in the missing part of a corrupt stream. A
partly filled B-scan could hide fluid, so these decoders raise an error instead.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass

import imagecodecs
import numpy as np
import simplejpeg
from pydicom import uid

from maculink_models.images.errors import UnreadableImageError
from maculink_models.images.jpeg import ZERO_RUN, decode_8bit_jpeg, has_end_marker
from maculink_models.images.samples import Samples

CORRUPT_PIXEL_DATA = "the compressed pixels are cut short or damaged"

_ADOBE_NO_TRANSFORM = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
_APP0, _APP14, _LOSSLESS = 0xE0, 0xEE, 0xC3
_FRAME_MARKERS = (0xC0, 0xC1, 0xC2, _LOSSLESS, 0xF7)


@dataclass(frozen=True)
class FrameLayout:
    """The declared dimensions and encoding of one frame."""

    rows: int
    columns: int
    samples_per_pixel: int
    bits_allocated: int
    photometric: str

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.rows, self.columns, self.samples_per_pixel


def decode_frame(
    stream: bytes, transfer_syntax_uid: str, layout: FrameLayout
) -> tuple[Samples, str]:
    """Return the samples as `layout.shape`, and their photometric interpretation after decoding.

    Raises:
        UnreadableImageError: The stream is truncated or corrupt, or does not match `layout`.
    """
    try:
        samples, photometric = DECODERS[transfer_syntax_uid](stream, layout)
        return samples.reshape(layout.shape), photometric
    except ValueError, RuntimeError, IndexError, struct.error:
        raise UnreadableImageError(CORRUPT_PIXEL_DATA) from None


def _decode_jpeg(stream: bytes, layout: FrameLayout) -> tuple[Samples, str]:
    segments = _find_segment_offsets(stream)
    precision = _check_frame_header(stream, segments, layout)
    lossless = _LOSSLESS in segments
    if precision != 8:
        return _decode_high_precision_jpeg(stream, precision, layout, lossless)
    if layout.samples_per_pixel == 1:
        return decode_8bit_jpeg(stream, 1, lossless), layout.photometric
    # libjpeg assumes YCbCr without a marker, and cannot convert a lossless stream.
    if lossless or (layout.photometric == "RGB" and _lacks_color_space_marker(stream, segments)):
        without_jfif = stream[:2] + stream[2:].replace(b"JFIF\0", b"none\0", _APP0 in segments)
        as_stored = without_jfif[:2] + _ADOBE_NO_TRANSFORM + without_jfif[2:]
        return decode_8bit_jpeg(as_stored, 3, lossless), layout.photometric
    return decode_8bit_jpeg(stream, 3), "RGB"


def _decode_high_precision_jpeg(
    stream: bytes, precision: int, layout: FrameLayout, lossless: bool
) -> tuple[Samples, str]:
    color_space = "RGB" if lossless and layout.samples_per_pixel == 3 else None
    samples = imagecodecs.jpeg8_decode(stream, colorspace=color_space, outcolorspace=color_space)
    # This decoder suppresses warnings, but it fills missing rows with mid-gray.
    if not has_end_marker(stream) or (samples[-1] == 1 << precision - 1).all():
        raise UnreadableImageError(CORRUPT_PIXEL_DATA)
    return samples, layout.photometric if lossless or layout.samples_per_pixel == 1 else "RGB"


def _decode_jpeg_ls(stream: bytes, layout: FrameLayout) -> tuple[Samples, str]:
    _check_frame_header(stream, _find_segment_offsets(stream), layout)
    # CharLS takes seconds to detect a missing end marker.
    if not has_end_marker(stream):
        raise UnreadableImageError(CORRUPT_PIXEL_DATA)
    return _to_channels_last(imagecodecs.jpegls_decode(stream), layout), layout.photometric


def _decode_jpeg_2000(stream: bytes, layout: FrameLayout) -> tuple[Samples, str]:
    size_offset = stream.index(b"\xff\x4f\xff\x51") + 8
    right, bottom, left, top, components = struct.unpack_from(">4L16xH", stream, size_offset)
    _check_shape((bottom - top, right - left, components), layout)
    # A stream with precincts can hold a valid run of zeros: one for each empty packet.
    has_precincts = stream[stream.index(b"\xff\x52", size_offset + 34) + 4] & 1
    if not has_precincts and ZERO_RUN in stream.rstrip(b"\0"):
        raise UnreadableImageError(CORRUPT_PIXEL_DATA)
    samples = imagecodecs.jpeg2k_decode(stream, planar=False)
    # A valid constant frame compresses to a few bytes.
    if len(stream) > 1024 and samples.min() == samples.max():
        raise UnreadableImageError(CORRUPT_PIXEL_DATA)
    is_converted = layout.photometric in ("YBR_RCT", "YBR_ICT")
    return samples, "RGB" if is_converted else layout.photometric


def _decode_rle(stream: bytes, layout: FrameLayout) -> tuple[Samples, str]:
    dtype = np.dtype(f"u{layout.bits_allocated // 8}")
    size = layout.rows * layout.columns * layout.samples_per_pixel * dtype.itemsize
    samples = np.frombuffer(imagecodecs.dicomrle_decode(stream, dtype, out=size), dtype)
    planes = samples.reshape(layout.samples_per_pixel, layout.rows, layout.columns)
    return np.moveaxis(planes, 0, -1), layout.photometric


def _find_segment_offsets(stream: bytes) -> dict[int, int]:
    """Return the offset of the content of each marker segment that precedes SOS."""
    offsets: dict[int, int] = {}
    offset = 2
    for _ in range(1024):
        offset = stream.index(b"\xff", offset)
        marker, length = struct.unpack_from(">xBH", stream, offset)
        if marker == 0xDA:
            break
        offsets.setdefault(marker, offset + 4)
        offset += 1 if marker == 0xFF else 2 + length
    return offsets


def _check_frame_header(stream: bytes, segments: dict[int, int], layout: FrameLayout) -> int:
    """Check the SOF dimensions against `layout`, and return the precision in bits."""
    [offset] = [segments[marker] for marker in _FRAME_MARKERS if marker in segments]
    precision, *shape = struct.unpack_from(">BHHB", stream, offset)
    _check_shape(tuple(shape), layout)
    return int(precision)


def _check_shape(shape: tuple[int, ...], layout: FrameLayout) -> None:
    if shape != layout.shape:
        raise UnreadableImageError(
            f"the compressed pixels have shape {shape}, not (Rows, Columns, Samples per Pixel) "
            f"= {layout.shape}"
        )


def _lacks_color_space_marker(stream: bytes, segments: dict[int, int]) -> bool:
    is_unmarked = _APP0 not in segments and _APP14 not in segments
    return is_unmarked and simplejpeg.decode_jpeg_header(stream)[3] == "444"


def _to_channels_last(samples: Samples, layout: FrameLayout) -> Samples:
    is_planar = samples.ndim == 3 and samples.shape != layout.shape
    return np.moveaxis(samples, 0, -1) if is_planar else samples


DECODERS: dict[str, Callable[[bytes, FrameLayout], tuple[Samples, str]]] = {
    uid.JPEGBaseline8Bit: _decode_jpeg,
    uid.JPEGExtended12Bit: _decode_jpeg,
    uid.JPEGLossless: _decode_jpeg,
    uid.JPEGLosslessSV1: _decode_jpeg,
    uid.JPEGLSLossless: _decode_jpeg_ls,
    uid.JPEGLSNearLossless: _decode_jpeg_ls,
    uid.JPEG2000Lossless: _decode_jpeg_2000,
    uid.JPEG2000: _decode_jpeg_2000,
    uid.RLELossless: _decode_rle,
}
