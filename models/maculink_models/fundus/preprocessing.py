"""Crops a field of view for the grading network, and normalises its colour."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from maculink_models.arrays import Pixels
from maculink_models.fundus.field_of_view import FIELD_PX, CvArray, FieldOfView

_BLUR_DOWNSAMPLING = 8
_TARGET_BRIGHTNESS = 150
_BRIGHTNESS_OFFSET = 15


@dataclass(frozen=True)
class Landmarks:
    """The fovea's position (x, y) in an image's pixels, and the image's scale."""

    fovea: tuple[float, float]
    um_per_px: float


@dataclass(frozen=True)
class PreprocessingConfig:
    """The manifest's `preprocessing`. Its field names are stored."""

    size_px: int
    um_per_px: float | None
    """The crop is centred on the fovea at this scale. None takes the whole field."""
    sigma_px: float
    even_exposure: bool
    """Whether local contrast is divided by local brightness."""
    mirrors: int
    """The number of flips of the crop whose outputs are averaged: 1, 2 or 4."""


PAPER_PREPROCESSING = PreprocessingConfig(
    FIELD_PX, None, FIELD_PX / 30, even_exposure=False, mirrors=1
)
MACULA_PREPROCESSING = PreprocessingConfig(384, 27.0, 24.0, even_exposure=True, mirrors=1)


@dataclass(frozen=True)
class FundusCrop:
    pixels: Pixels
    mask: Pixels
    landmarks: Landmarks
    from_field: NDArray[np.float64]
    """The 2x3 affine map from the field's pixels to this crop's."""


def crop_field(
    field: FieldOfView,
    landmarks: Landmarks,
    config: PreprocessingConfig,
    transform: NDArray[np.float64] | None = None,
) -> FundusCrop:
    """Return the crop that `config` describes. `transform` is a 2x2 map about its centre."""
    if config.um_per_px is None:
        centre, zoom = np.full(2, (FIELD_PX - 1) / 2), config.size_px / FIELD_PX
    else:
        centre, zoom = np.array(landmarks.fovea), landmarks.um_per_px / config.um_per_px
    linear = zoom * (np.eye(2) if transform is None else transform)
    affine = np.column_stack([linear, (config.size_px - 1) / 2 - linear @ centre])

    pixels: CvArray = field.pixels
    if zoom < 0.75:
        # A narrow field is downsampled strongly, and needs an anti-aliasing filter.
        pixels = cv2.GaussianBlur(pixels, (0, 0), 0.4 / zoom)
    size = (config.size_px, config.size_px)
    warped: CvArray = cv2.warpAffine(pixels, affine, size, flags=cv2.INTER_LINEAR)
    mask: CvArray = cv2.warpAffine(field.mask, affine, size, flags=cv2.INTER_NEAREST)
    x, y = affine @ (*landmarks.fovea, 1)
    um_per_px = landmarks.um_per_px / float(np.sqrt(abs(np.linalg.det(linear))))
    return FundusCrop(warped, mask, Landmarks((float(x), float(y)), um_per_px), affine)


def normalise_colour(pixels: Pixels, mask: Pixels, config: PreprocessingConfig) -> Pixels:
    """Return the paper's 4 * (image - its Gaussian blur) + 128, and 128 outside `mask`."""
    blur = compute_local_mean(pixels, mask, config.sigma_px)
    size = pixels.shape[1::-1]
    detail = cv2.subtract(pixels, cv2.resize(blur, size), dtype=cv2.CV_32F)
    if config.even_exposure:
        brightness = blur[..., :2].mean(axis=2) + _BRIGHTNESS_OFFSET
        gain = cv2.merge([_TARGET_BRIGHTNESS / brightness] * 3)
        detail = cv2.multiply(detail, cv2.resize(gain, size))
    normalised = cv2.addWeighted(detail, 4, detail, 0, 128, dtype=cv2.CV_8U)
    result: CvArray = cv2.copyTo(normalised, mask, np.full_like(pixels, 128))
    return result


def compute_local_mean(pixels: Pixels, mask: Pixels, sigma_px: float) -> CvArray:
    """Return the Gaussian blur of the pixels inside `mask`, at an eighth of their resolution."""

    def downsample_and_blur(image: CvArray) -> CvArray:
        coarse = cv2.resize(
            image,
            None,
            fx=1 / _BLUR_DOWNSAMPLING,
            fy=1 / _BLUR_DOWNSAMPLING,
            interpolation=cv2.INTER_AREA,
        )
        return cv2.GaussianBlur(coarse.astype(np.float32), (0, 0), sigma_px / _BLUR_DOWNSAMPLING)

    weight = downsample_and_blur(mask)[..., None] / 255
    mean: CvArray = downsample_and_blur(cv2.copyTo(pixels, mask)) / np.maximum(weight, 1e-3)
    return mean


def compute_fovea_distance_um(landmarks: Landmarks, size_px: int) -> NDArray[np.float32]:
    """Return each pixel's distance from the fovea, as (size_px, size_px)."""
    x, y = (np.arange(size_px, dtype=np.float32) - np.float32(origin) for origin in landmarks.fovea)
    distance: NDArray[np.float32] = np.sqrt(x**2 + y[:, None] ** 2)
    return distance * np.float32(landmarks.um_per_px)
