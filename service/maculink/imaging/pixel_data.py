"""Decoding Pixel Data to uint8 frames: gray (n, rows, columns) or RGB (n, rows, columns, 3)."""

import os
import struct
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path

import numpy as np
from pydicom import uid
from pydicom.encaps import generate_frames
from pydicom.pixels.processing import apply_color_lut, convert_color_space

from maculink.dicom.attributes import get_code_strings, get_integer, get_uid_name
from maculink.dicom.limits import check_dataset_dimensions
from maculink.dicom.parser import DicomFile, is_dicom, parse_file
from maculink.dicom.transfer_syntaxes import TRANSFER_SYNTAXES
from maculink.imaging.color_space import correct_color_space
from maculink.imaging.decoders import CORRUPT_PIXEL_DATA, DECODERS, FrameLayout, decode_frame
from maculink_models.arrays import Pixels
from maculink_models.images.errors import UnreadableImageError
from maculink_models.images.files import read_image_file
from maculink_models.images.limits import check_file_size
from maculink_models.images.samples import Samples, collapse_gray_channels, convert_to_8bit

_SAMPLES_PER_PIXEL = {"MONOCHROME1": 1, "MONOCHROME2": 1, "PALETTE COLOR": 1} | dict.fromkeys(
    ("RGB", "YBR_FULL", "YBR_FULL_422", "YBR_RCT", "YBR_ICT"), 3
)
_MAX_DECODER_THREADS = 4


def read_frames(path: Path, frames: Sequence[int] | None = None) -> Pixels:
    """Return `frames` (counted from 0; default all) of a DICOM or image file.

    Gray stored as RGB is returned as gray.

    Raises:
        UnreadableImageError: The file is corrupt, unsupported or over a limit, or lacks a frame.
    """
    check_file_size(path.stat().st_size)
    if is_dicom(path):
        return decode_frames(parse_file(path), frames)
    pages = normalize_color(read_image_file(path))
    return pages if frames is None else pages[_validate_frame_indices(frames, len(pages))]


def decode_frames(file: DicomFile, frames: Sequence[int] | None = None) -> Pixels:
    """Decode `frames` of a parsed file. The result and the errors are those of `read_frames`."""
    if file.error:
        raise file.error
    check_dataset_dimensions(file.dataset)
    layout = _get_frame_layout(file)
    frame_count = get_integer(file.dataset, "NumberOfFrames") or 1
    frame_indices = _validate_frame_indices(
        range(frame_count) if frames is None else frames, frame_count
    )
    # The sample range and the test for gray depend on all frames.
    if frame_indices != list(range(frame_count)) and (
        layout.bits_allocated > 8 or layout.samples_per_pixel > 1
    ):
        return decode_frames(file)[frame_indices]
    samples, photometric = _decode_samples(file, layout, frame_count, frame_indices)
    return normalize_color(_convert_for_display(file, layout, samples, photometric))


def normalize_color(frames: Pixels) -> Pixels:
    """Correct the color space of a photograph, and return gray stored as RGB as gray."""
    if frames.ndim == 4 and len(frames) == 1:
        frames = correct_color_space(frames[0])[np.newaxis]
    return collapse_gray_channels(frames)


def _validate_frame_indices(frames: Sequence[int], frame_count: int) -> list[int]:
    if not frames or not all(0 <= frame < frame_count for frame in frames):
        raise UnreadableImageError(f"the image has no such frame: its frame count is {frame_count}")
    return list(frames)


def _get_frame_layout(file: DicomFile) -> FrameLayout:
    rows, columns, samples_per_pixel, bits = (
        get_integer(file.dataset, keyword) or 0
        for keyword in ("Rows", "Columns", "SamplesPerPixel", "BitsAllocated")
    )
    photometric = "".join(get_code_strings(file.dataset, "PhotometricInterpretation"))
    if file.transfer_syntax_uid not in TRANSFER_SYNTAXES:
        raise UnreadableImageError(
            f"the transfer syntax is not supported ({get_uid_name(file.transfer_syntax_uid)})"
        )
    if not file.pixel_data:
        raise UnreadableImageError("the file has no pixels")
    if min(rows, columns, get_integer(file.dataset, "NumberOfFrames") or 1) < 1:
        raise UnreadableImageError("Rows, Columns or Number of Frames is missing or invalid")
    if bits not in (8, 16):
        raise UnreadableImageError(f"samples of {bits} bits are not supported")
    if _SAMPLES_PER_PIXEL.get(photometric) != samples_per_pixel:
        raise UnreadableImageError(
            "the photometric interpretation is unknown, or does not fit the samples"
        )
    return FrameLayout(rows, columns, samples_per_pixel, bits, photometric)


def _decode_samples(
    file: DicomFile, layout: FrameLayout, frame_count: int, frame_indices: list[int]
) -> tuple[Samples, str]:
    assert file.pixel_data
    if file.transfer_syntax_uid not in DECODERS:
        stored = _read_native_samples(file, file.pixel_data, layout, frame_count)
        return stored[frame_indices].astype(f"u{stored.itemsize}", copy=False), layout.photometric
    dtype = np.dtype(f"u{layout.bits_allocated // 8}")
    streams = _extract_frame_streams(file.pixel_data, frame_count, frame_indices)

    def decode_stream(stream: bytes) -> tuple[Samples, str]:
        frame, photometric = decode_frame(stream, file.transfer_syntax_uid, layout)
        if frame.itemsize > dtype.itemsize and frame.max() > 255:
            raise UnreadableImageError("the compressed pixels exceed Bits Allocated")
        return frame, photometric

    if len(streams) == 1:
        # A photograph has tens of megabytes, so it is copied only if necessary.
        frame, photometric = decode_stream(streams[0])
        return np.require(frame, dtype, ("C", "W"))[np.newaxis], photometric
    samples = np.empty((len(streams), *layout.shape), dtype)

    def decode_into(index: int) -> str:
        samples[index], photometric = decode_stream(streams[index])
        return photometric

    # The decoders release the GIL.
    with ThreadPoolExecutor(min(os.process_cpu_count() or 1, _MAX_DECODER_THREADS)) as pool:
        photometric, *_ = pool.map(decode_into, range(len(streams)))
    return samples, photometric


def _extract_frame_streams(
    pixel_data: memoryview, frame_count: int, frame_indices: list[int]
) -> list[bytes]:
    requested = set(frame_indices)
    try:
        all_streams = generate_frames(BytesIO(pixel_data), number_of_frames=frame_count)
        streams = [
            stream if index in requested else b"" for index, stream in enumerate(all_streams)
        ]
    except ValueError, struct.error:
        raise UnreadableImageError(CORRUPT_PIXEL_DATA) from None
    if len(streams) != frame_count or (frame_count == 1 and _contains_second_frame(streams[0])):
        raise UnreadableImageError(
            f"the pixels are not those of the {frame_count} frames that the header gives"
        )
    return [streams[index] for index in frame_indices]


def _contains_second_frame(stream: bytes) -> bool:
    """Without an offset table, pydicom joins the fragments of undeclared frames into one."""
    return any(b"\xff\xd9" + padding + stream[:16] in stream for padding in (b"", b"\0", b"\xff"))


def _read_native_samples(
    file: DicomFile, pixel_data: memoryview, layout: FrameLayout, frame_count: int
) -> Samples:
    byte_order = ">" if file.transfer_syntax_uid == uid.ExplicitVRBigEndian else "<"
    dtype = np.dtype(f"{byte_order}u{layout.bits_allocated // 8}")
    rows, columns, samples_per_pixel = layout.shape
    plane_bytes = frame_count * rows * columns * dtype.itemsize
    # Some decompressors upsample the chroma and leave the declared value at YBR_FULL_422.
    is_subsampled = layout.photometric == "YBR_FULL_422" and len(pixel_data) < plane_bytes * 3
    size = plane_bytes * (2 if is_subsampled else samples_per_pixel)
    # Surplus bytes mean undeclared frames, or a wrong Columns value that would shear the rows.
    if not 0 <= len(pixel_data) - size <= max(1, min(rows, columns) - 1) or (
        is_subsampled and columns % 2
    ):
        raise UnreadableImageError(
            f"the file has {len(pixel_data):,} bytes of pixels where the header calls for {size:,}"
        )
    samples = np.frombuffer(pixel_data[:size], dtype)
    if is_subsampled:
        samples = samples.reshape(-1, 4)[:, [0, 2, 3, 1, 2, 3]]
    elif samples_per_pixel > 1 and get_integer(file.dataset, "PlanarConfiguration"):
        return np.moveaxis(samples.reshape(frame_count, samples_per_pixel, rows, columns), 1, -1)
    return samples.reshape(frame_count, *layout.shape)


def _convert_for_display(
    file: DicomFile, layout: FrameLayout, samples: Samples, photometric: str
) -> Pixels:
    bits = get_integer(file.dataset, "BitsStored") or 0
    bits = bits if 1 < bits <= layout.bits_allocated else layout.bits_allocated
    if photometric == "PALETTE COLOR":
        try:
            samples, bits = apply_color_lut(samples[..., 0], file.dataset)[..., :3], 16
        except Exception:  # pydicom raises many exception types for an invalid table.
            raise UnreadableImageError("the colour palette is missing or damaged") from None
    elif bits < layout.bits_allocated:
        if get_integer(file.dataset, "HighBit") == layout.bits_allocated - 1:
            samples >>= layout.bits_allocated - bits
        samples &= (1 << bits) - 1
    if get_integer(file.dataset, "PixelRepresentation"):
        if samples.max() >> bits - 1:
            samples ^= 1 << bits - 1
        else:  # No sample is negative, so the sign bit is outside the range in use.
            bits -= 1
    is_gray = samples.shape[-1] == 1
    pixels = convert_to_8bit(
        samples, bits, is_gray=is_gray, is_inverted=photometric == "MONOCHROME1"
    )
    if photometric.startswith("YBR_FULL"):
        return np.asarray(convert_color_space(pixels, "YBR_FULL", "RGB", per_frame=True))
    return pixels[..., 0] if is_gray else np.ascontiguousarray(pixels)
