"""The DICOM reader for training, so that a model is trained on the pixels that it will grade."""

from pathlib import Path

from maculink.imaging.loader import RejectedImage, load_image
from maculink_models.images.errors import UnreadableImageError
from maculink_models.training.image_loader import DicomImage
from maculink_models.types import Kind


def read_training_image(path: Path) -> DicomImage:
    """Load `path` as the service does. Raises `UnreadableImageError` if it would not be graded."""
    image = load_image(path, secondary_capture=True)
    if isinstance(image, RejectedImage):
        raise UnreadableImageError(
            f"{path.name} is not an image that Maculink grades: {image.reason}."
        )
    if image.metadata.kind is Kind.OCT:
        return DicomImage(Kind.OCT, image.pixels, image.metadata.spacing)
    return DicomImage(Kind.FUNDUS, image.pixels[0])
