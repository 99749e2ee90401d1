"""Random shapes and textures for synthetic images."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.random import Generator

from maculink_models.fundus.field_of_view import CvArray


def choose_item[Item](rng: Generator, items: Sequence[Item]) -> Item:
    return items[int(rng.integers(len(items)))]


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def generate_noise(rng: Generator, size_px: int, grain_px: float) -> CvArray:
    """Return smooth noise of about unit variance, whose blobs are about `grain_px` profile_x."""
    cells = max(2, round(size_px / max(grain_px, 1)))
    coarse = rng.standard_normal((cells, cells), dtype=np.float32)
    return cv2.resize(coarse, (size_px, size_px), interpolation=cv2.INTER_CUBIC)


def generate_gaussian_blob(
    size_px: int, centre: CvArray, width_px: float, height_px: float
) -> CvArray:
    """Return a Gaussian of height 1 at `centre` (x, y), with the given standard deviations."""
    coordinates = np.arange(size_px, dtype=np.float32)
    profile_x = np.exp(-0.5 * ((coordinates - float(centre[0])) / float(width_px)) ** 2)
    profile_y = np.exp(-0.5 * ((coordinates - float(centre[1])) / float(height_px)) ** 2)
    return np.outer(profile_y, profile_x)


def blur_image(image: CvArray, sigma_px: float) -> CvArray:
    return cv2.GaussianBlur(image, (0, 0), max(sigma_px, 0.3))


def tint_layer(layer: CvArray, rgb: tuple[float, float, float] | CvArray) -> CvArray:
    return cv2.merge([layer * float(channel) for channel in rgb])


def to_pixels(image: CvArray) -> CvArray:
    return cv2.add(image, 0.0, dtype=cv2.CV_8U)
