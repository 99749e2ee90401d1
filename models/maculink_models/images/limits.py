"""Limits on image input. The largest real scans are 512x496x512 and 128x1024x512."""

from maculink_models.images.errors import ImageTooLargeError

MAX_OBJECT_BYTES = 1 << 30
MAX_FRAMES = 1024
MAX_FRAME_PIXELS = 64_000_000
MAX_SAMPLES = 300_000_000
"""Decoded samples: frames x rows x columns x samples per pixel."""


def check_file_size(size_bytes: int) -> None:
    """Raise `ImageTooLargeError` if `size_bytes` exceeds `MAX_OBJECT_BYTES`."""
    if size_bytes > MAX_OBJECT_BYTES:
        raise ImageTooLargeError(f"the file is over the limit of {MAX_OBJECT_BYTES >> 20} MiB")


def check_dimensions(frames: int, rows: int, columns: int, samples_per_pixel: int) -> None:
    """Raise `ImageTooLargeError` if an image of these dimensions exceeds a limit."""
    for count, limit, unit in (
        (frames, MAX_FRAMES, "frames"),
        (rows * columns, MAX_FRAME_PIXELS, "pixels in a frame"),
        (frames * rows * columns * samples_per_pixel, MAX_SAMPLES, "decoded samples"),
    ):
        if count > limit:
            raise ImageTooLargeError(f"the image has {count:,} {unit}, over the limit of {limit:,}")
