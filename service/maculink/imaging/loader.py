"""Loading a DICOM or image file as an image to grade, or as a rejection with its reason."""

import hashlib
import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from maculink.dicom.metadata import extract_metadata, is_spectralis
from maculink.dicom.parser import is_dicom, parse_file
from maculink.domain.results import Eye, GradeStatus, InstanceMetadata
from maculink.imaging.bscan_export import (
    Region,
    correct_polarity,
    estimate_spacing,
    find_bscan_region,
    has_stale_spacing,
    is_native_size,
)
from maculink.imaging.eligibility import GRAYSCALE_SKIP_REASON, classify_instance
from maculink.imaging.pixel_data import decode_frames, normalize_color
from maculink_models.arrays import Pixels
from maculink_models.images.errors import UnreadableImageError
from maculink_models.images.files import is_image_file, read_image_file
from maculink_models.images.limits import check_file_size
from maculink_models.types import Kind

log = logging.getLogger(__name__)

SPECTRALIS_METADATA = InstanceMetadata(
    kind=Kind.OCT, manufacturer="Heidelberg Engineering", model="Spectralis"
)
"""What a Spectralis export implies without stating it."""

_IMAGE_SUFFIXES = ("dcm", "dicom", "dic", "ima", "jpg", "jpeg", "png", "tif", "tiff", "webp", "bmp")
_UNSUPPORTED_FORMAT_REASONS = {
    **dict.fromkeys(
        ("gif", "avif", "heic", "heif", "jxl", "jp2", "j2k", "pgm", "ppm", "pnm", "psd"),
        "this image format is not supported: export it as PNG",
    ),
    **dict.fromkeys(
        ("sdb", "fda", "fds", "oct", "img"),
        "this manufacturer's format is not supported: export it as DICOM",
    ),
}


@dataclass(frozen=True)
class ImageFileOptions:
    """Metadata that the user supplies for JPEG, PNG and TIFF files."""

    kind: Kind
    eye: Eye | None = None
    scan_width_mm: float | None = None


@dataclass(frozen=True)
class LoadedImage:
    """An image that is ready to grade."""

    metadata: InstanceMetadata
    pixels: Pixels
    """B-scans as (n, rows, columns), or one photograph as (1, rows, columns, 3)."""
    region: Region | None = None
    """The part of an exported image file that `pixels` were cropped from."""


@dataclass(frozen=True)
class RejectedImage:
    """A file that is skipped, ungradable or failed before any model sees it."""

    metadata: InstanceMetadata
    status: GradeStatus
    reason: str


def load_image(
    path: Path, *, secondary_capture: bool = False, file_options: ImageFileOptions | None = None
) -> LoadedImage | RejectedImage:
    """Load the file at `path`. An invalid file is returned as a rejection; nothing is raised.

    Args:
        path: A DICOM, JPEG, PNG, TIFF, WebP or BMP file.
        secondary_capture: Whether to treat a Secondary Capture as a fundus photograph.
        file_options: Required for a file that is not DICOM, and ignored for one that is.
    """
    try:
        if is_dicom(path):
            return _load_dicom(path, secondary_capture)
        if not is_image_file(path) and (rejection := _reject_by_file_name(path)):
            return rejection
        if file_options is None:
            hint = ": say what it shows with --as oct or --as fundus" * is_image_file(path)
            raise UnreadableImageError(f"the file is not DICOM{hint}")
        return _load_image_file(path, file_options)
    except Exception as error:
        return build_failure(InstanceMetadata(), error)


def build_failure(metadata: InstanceMetadata, error: Exception) -> RejectedImage:
    """Return the failed result for `error`, with a reason that cannot quote the file."""
    if isinstance(error, UnreadableImageError):
        reason = str(error)
    elif isinstance(error, OSError):
        reason = f"the file cannot be read ({error.strerror})"
    else:
        log.warning("Reading a file raised %s", type(error).__name__)
        reason = f"the file is malformed ({type(error).__name__})"
    return RejectedImage(metadata, GradeStatus.FAILED, reason)


def add_pixel_metadata(metadata: InstanceMetadata, pixels: Pixels) -> InstanceMetadata:
    """Return `metadata` with the dimensions and the digest of `pixels` (n, rows, columns, ...)."""
    digest = hashlib.sha256(repr(pixels.shape).encode())
    digest.update(pixels.data if pixels.flags.c_contiguous else pixels.tobytes())
    frames, rows, columns = pixels.shape[:3]
    return replace(
        metadata, frames=frames, rows=rows, columns=columns, pixel_digest=digest.hexdigest()
    )


def prepare_bscans(metadata: InstanceMetadata, pixels: Pixels) -> LoadedImage | RejectedImage:
    """Validate B-scans (n, rows, columns), correct their polarity, and fill in a missing scale."""
    metadata = add_pixel_metadata(metadata, pixels)
    if pixels.ndim == 4:
        reason = "the image is in colour, and B-scans are grey"
        return RejectedImage(metadata, GradeStatus.UNGRADABLE, reason)
    shape, spacing = (metadata.rows, metadata.columns), metadata.spacing
    if spacing is None or (is_spectralis(metadata) and has_stale_spacing(shape, spacing)):
        metadata = replace(metadata, spacing=estimate_spacing(shape), scale_assumed=True)
    return LoadedImage(metadata, correct_polarity(pixels))


def _load_dicom(path: Path, secondary_capture: bool) -> LoadedImage | RejectedImage:
    file = parse_file(path)
    metadata = extract_metadata(file)
    kind, skip_reason = classify_instance(file.dataset, metadata, secondary_capture)
    metadata = replace(metadata, kind=kind, spacing=metadata.spacing if kind is Kind.OCT else None)
    # The remainder of a corrupt file may be too short to show that it was not a scan.
    is_classified = metadata.sop_class_uid and (metadata.series_instance_uid or not file.error)
    try:
        if skip_reason and is_classified:
            if skip_reason == GRAYSCALE_SKIP_REASON and metadata.frames == 1:
                # Reports draw a localizer only if it has a digest, which shows that it decodes.
                with suppress(UnreadableImageError):
                    metadata = add_pixel_metadata(metadata, decode_frames(file))
            return RejectedImage(metadata, GradeStatus.SKIPPED, skip_reason)
        check_file_size(path.stat().st_size)
        pixels = decode_frames(file)
        if kind is None or skip_reason:
            raise UnreadableImageError("the file has no SOP Class UID")
        return (prepare_bscans if kind is Kind.OCT else _prepare_photograph)(metadata, pixels)
    except Exception as error:
        return build_failure(metadata, error)


def _load_image_file(path: Path, options: ImageFileOptions) -> LoadedImage | RejectedImage:
    is_oct = options.kind is Kind.OCT
    metadata = SPECTRALIS_METADATA if is_oct else InstanceMetadata(kind=options.kind)
    metadata = replace(metadata, eye=options.eye)
    try:
        check_file_size(path.stat().st_size)
        pages = read_image_file(path)
    except Exception as error:
        return build_failure(metadata, error)
    if not is_oct:
        return _prepare_photograph(metadata, normalize_color(pages))
    region = find_bscan_region(pages[0])
    bscans = normalize_color(region.crop(pages))
    shape, width_mm = bscans.shape[1:3], options.scan_width_mm
    metadata = replace(
        metadata,
        spacing=estimate_spacing(shape, width_mm),
        scale_assumed=not is_native_size(shape, is_width_known=bool(width_mm)),
    )
    image = prepare_bscans(metadata, bscans)
    return replace(image, region=region) if isinstance(image, LoadedImage) else image


def _prepare_photograph(metadata: InstanceMetadata, pixels: Pixels) -> LoadedImage | RejectedImage:
    metadata, is_gray = add_pixel_metadata(metadata, pixels), pixels.ndim == 3
    if is_gray and metadata.sop_class_uid:
        metadata = replace(metadata, kind=None)
        return RejectedImage(metadata, GradeStatus.SKIPPED, GRAYSCALE_SKIP_REASON)
    if is_gray:
        reason = "the image is grey, not a colour photograph"
        return RejectedImage(metadata, GradeStatus.UNGRADABLE, reason)
    if len(pixels) > 1:
        return RejectedImage(metadata, GradeStatus.UNGRADABLE, "several photographs in one file")
    return LoadedImage(metadata, pixels)


def _reject_by_file_name(path: Path) -> RejectedImage | None:
    """Skip notes and thumbnail caches, but never a file that might have been a scan."""
    suffix, is_hidden = path.suffix.lower()[1:], path.name.startswith(".")
    if suffix in _UNSUPPORTED_FORMAT_REASONS and not is_hidden:
        reason = _UNSUPPORTED_FORMAT_REASONS[suffix]
        return RejectedImage(InstanceMetadata(), GradeStatus.FAILED, reason)
    if is_hidden or (suffix.isalpha() and suffix not in _IMAGE_SUFFIXES):
        return RejectedImage(InstanceMetadata(), GradeStatus.SKIPPED, "neither DICOM nor an image")
    return None
