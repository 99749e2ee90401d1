"""The models' own `train` and `evaluate`, with the service's reader of DICOM files."""

from pathlib import Path
from typing import TYPE_CHECKING

from maculink_models.training.cli import build_evaluate_command, build_train_command

if TYPE_CHECKING:
    from maculink_models.training.image_loader import DicomImage


def _read_dicom(path: Path) -> DicomImage:
    from maculink.imaging.training_images import read_training_image

    return read_training_image(path)


train = build_train_command(_read_dicom)
evaluate_images = build_evaluate_command(_read_dicom)
