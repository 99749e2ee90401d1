"""Reading JPEG, PNG, TIFF, WebP and BMP files."""

import warnings
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from maculink_models.arrays import Pixels
from maculink_models.images import limits
from maculink_models.images.errors import ImageTooLargeError, UnreadableImageError
from maculink_models.images.jpeg import decode_8bit_jpeg
from maculink_models.images.samples import Samples, convert_to_8bit

FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP")

_EXIF_TRANSFORMS = {
    2: (True, 0), 3: (False, 2), 4: (True, 2), 5: (True, 1),
    6: (False, 3), 7: (True, 3), 8: (False, 1),
}  # fmt: skip
"""For each EXIF orientation: whether to mirror, then the counterclockwise quarter turns."""

# `limits.MAX_FRAME_PIXELS` is lower than Pillow's warning threshold, and raises an error.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def is_image_file(path: Path) -> bool:
    """Return whether the content of `path` is in one of `FORMATS`."""
    try:
        with Image.open(path, formats=FORMATS):
            return True
    except Image.DecompressionBombError:
        return True
    except OSError:
        return False


def read_image_file(path: Path) -> Pixels:
    """Return every page as uint8 (pages, rows, columns) or (pages, rows, columns, 3).

    EXIF orientation is applied, and transparent pixels become black.

    Raises:
        UnreadableImageError: The file is corrupt, in another format, or over a limit.
    """
    try:
        with Image.open(path, formats=FORMATS) as image:
            pages = [_decode_page(path, image, index) for index in _list_page_indices(image)]
    except UnidentifiedImageError:
        raise UnreadableImageError(
            "the file is damaged, or is not DICOM, JPEG, PNG or TIFF"
        ) from None
    except Image.DecompressionBombError:
        raise ImageTooLargeError(
            f"the image is over the limit of {limits.MAX_FRAME_PIXELS:,} pixels"
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError):
        raise UnreadableImageError("the image is cut short or damaged") from None
    if len({(page.shape, page.dtype) for page in pages}) > 1:
        raise UnreadableImageError(
            "the pages differ in size or bit depth, so they are not a volume"
        )
    samples = np.stack(pages) if len(pages) > 1 else np.ascontiguousarray(pages[0])[np.newaxis]
    return convert_to_8bit(samples, 8 * samples.itemsize, is_gray=samples.ndim == 3)


def _list_page_indices(image: Image.Image) -> list[int]:
    """Return the pages that are not reduced-resolution previews, checking the limits."""
    indices = []
    for index in range(limits.MAX_FRAMES + 1 if image.format == "TIFF" else 1):
        try:
            image.seek(index)
        except EOFError:
            break
        if index == 0 or not image.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1:
            indices.append(index)
            limits.check_dimensions(len(indices), image.height, image.width, len(image.getbands()))
    return indices


def _decode_page(path: Path, image: ImageFile.ImageFile, index: int) -> Samples:
    image.seek(index)
    if image.format in ("JPEG", "MPO") and image.mode in ("L", "RGB"):
        pixels = decode_8bit_jpeg(path.read_bytes(), len(image.mode))
        return _apply_exif_orientation(pixels[..., 0] if image.mode == "L" else pixels, image)
    if image.mode in ("RGB", "RGBA") and ";16" in str(image.tile[:1]):
        return _apply_exif_orientation(_decode_16bit_color(path, image, index), image)
    page = ImageOps.exif_transpose(image)
    if page.mode.startswith(("I", "F")):
        samples = _convert_to_uint16(page)
        # Pillow inverts WhiteIsZero at 8 bits only.
        is_white_zero = image.getexif().get(ExifTags.Base.PhotometricInterpretation) == 0
        return ~samples if image.format == "TIFF" and is_white_zero else samples
    if page.has_transparency_data:
        page = Image.alpha_composite(Image.new("RGBA", page.size, "black"), page.convert("RGBA"))
    return np.asarray(page.convert("L" if page.mode in ("1", "L") else "RGB"))


def _decode_16bit_color(path: Path, image: Image.Image, index: int) -> Samples:
    """Pillow keeps only the high byte, which is 0 where a converter wrote 8 bits into 16."""
    import imagecodecs

    content = path.read_bytes()
    samples: Samples = (
        imagecodecs.png_decode(content)
        if image.format == "PNG"
        else imagecodecs.tiff_decode(content, index)
    )
    samples = np.moveaxis(samples, 0, -1) if samples.shape[0] < samples.shape[2] else samples
    return samples[..., :3] if samples.shape[2] > 2 else samples[..., 0]


def _convert_to_uint16(page: Image.Image) -> Samples:
    values = np.asarray(page)
    values = values * 65535 if page.mode == "F" and values.max() <= 1 else values
    if not 0 <= values.min() <= values.max() <= 65535:
        raise UnreadableImageError(
            "the samples do not fit in 16 bits: export the image with 8 or 16"
        )
    return np.asarray(values.round(), np.uint16)


def _apply_exif_orientation(samples: Samples, image: Image.Image) -> Samples:
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    is_mirrored, quarter_turns = _EXIF_TRANSFORMS.get(orientation, (False, 0))
    return np.rot90(np.fliplr(samples) if is_mirrored else samples, quarter_turns)
