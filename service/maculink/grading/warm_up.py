"""Sample images for the first inference of a model, available in every installation."""

from pathlib import Path

import numpy as np

from maculink_models.arrays import Pixels
from maculink_models.images.files import read_image_file

_PHOTOGRAPH_PATH = Path(__file__).with_name("retina.jpg")


def load_sample_photograph() -> Pixels:
    """Return a normal left eye, photographed by Mikael Häggström (CC0), as (1411, 1411, 3)."""
    photograph: Pixels = read_image_file(_PHOTOGRAPH_PATH)[0]
    return photograph


def generate_warmup_bscan() -> Pixels:
    """Return flat layers that pass the quality checks and reach the network, as (1, 496, 512)."""
    rows = (190, 194, 225, 250, 262, 275, 330)
    brightness = np.interp(np.arange(496), rows, (20, 150, 100, 60, 220, 90, 20))
    return np.tile(brightness.astype(np.uint8)[:, np.newaxis], (1, 1, 512))
