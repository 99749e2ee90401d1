"""Augmentations that simulate other cameras, and other acquisition conditions.

Images are uint8 RGB of shape (size, size, 3).
"""

from dataclasses import replace

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from maculink_models.arrays import Pixels
from maculink_models.fundus.field_of_view import CvArray
from maculink_models.fundus.preprocessing import FundusCrop
from maculink_models.fundus.training.textures import (
    blur_image,
    generate_gaussian_blob,
    generate_noise,
    sample_log_uniform,
    tint_layer,
    to_pixels,
)


def sample_affine_matrix(
    rng: Generator, max_degrees: float, zoom: float = 1, stretch: float = 1
) -> NDArray[np.float64]:
    """Return a 2x2 rotation and flip, with zoom and stretch of up to the given factors."""
    angle = np.radians(rng.uniform(-max_degrees, max_degrees))
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    aspect = sample_log_uniform(rng, 1 / stretch, stretch)
    axes = np.diag([aspect * rng.choice((-1, 1)), 1 / aspect])
    matrix: NDArray[np.float64] = sample_log_uniform(rng, 1 / zoom, zoom) * rotation @ axes
    return matrix


def augment_camera(crop: FundusCrop, rng: Generator) -> FundusCrop:
    """Apply the differences between cameras, so that none of them predicts a label."""
    if rng.random() < 0.3:
        crop = add_optical_artefacts(crop, rng)
    pixels = augment_colour(crop.pixels, rng)
    if rng.random() < 0.2:
        pixels = _equalise_contrast(pixels, rng)
    mask = _cut_aperture(crop.mask, rng) if rng.random() < 0.25 else crop.mask
    return replace(crop, pixels=augment_sharpness(pixels, rng), mask=mask)


def augment_colour(pixels: Pixels, rng: Generator) -> CvArray:
    """Randomise exposure, white balance, gamma, haze and saturation."""
    levels = np.linspace(0, 1, 256)[:, None] ** sample_log_uniform(rng, 0.75, 1.3)
    gain = sample_log_uniform(rng, 0.6, 1.2) * np.exp(rng.normal(0, (0.07, 0.07, 0.2)))
    haze = rng.uniform(0, 0.3) * (rng.random() < 0.3)
    table = (levels * (1 - haze) + haze * rng.uniform(0.3, 0.5)) * gain * 255
    exposed = cv2.LUT(pixels, table.clip(0, 255).round().astype(np.uint8)[None])
    saturation = rng.uniform(0.7, 1.25)
    return cv2.transform(exposed, saturation * np.eye(3) + (1 - saturation) / 3)


def augment_sharpness(pixels: Pixels, rng: Generator) -> CvArray:
    """Randomise focus, sensor noise and JPEG compression."""
    result: CvArray = pixels
    selector = rng.random()
    if selector < 0.25:
        result = blur_image(result, rng.uniform(0.4, 1.1))
    elif selector < 0.5:
        amount = rng.uniform(0.3, 1.2)
        result = cv2.addWeighted(result, 1 + amount, blur_image(result, 1), -amount, 0)
    if rng.random() < 0.4:
        noise = generate_noise(rng, len(result), rng.uniform(1, 1.8)) * rng.uniform(0.4, 1.8)
        result = cv2.add(result, cv2.merge([noise] * 3), dtype=cv2.CV_8U)
    if rng.random() < 0.4:
        quality = (cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(70, 98)))
        decoded = cv2.imdecode(cv2.imencode(".jpg", result, quality)[1], cv2.IMREAD_COLOR)
        assert decoded is not None
        result = decoded
    return result


def add_optical_artefacts(crop: FundusCrop, rng: Generator) -> FundusCrop:
    """Add dust, lens reflexes and a shadow, none of which may count as a lesion."""
    size, light = len(crop.mask), crop.pixels.astype(np.float32)
    fovea, px_per_mm = np.array(crop.landmarks.fovea), 1000 / crop.landmarks.um_per_px
    stray_light = np.zeros((size, size), np.float32)
    for _ in range(rng.integers(0, 5)):
        x, y = (fovea + rng.normal(0, 2 * px_per_mm, 2)).astype(int).tolist()
        radius = round(rng.uniform(0.08, 0.35) * px_per_mm)
        cv2.circle(stray_light, (x, y), radius, rng.uniform(0.03, 0.15), -1)
    if rng.random() < 0.35:
        x, y = (fovea + rng.normal(0, px_per_mm, 2)).astype(int).tolist()
        radius, thickness = (rng.uniform((0.2, 0.15), (0.4, 0.3)) * px_per_mm).astype(int).tolist()
        cv2.circle(stray_light, (x, y), radius, rng.uniform(0.1, 0.45), thickness)
    stray_light = blur_image(stray_light, rng.uniform(0.8, 2.5))
    if rng.random() < 0.5:
        sigmas = rng.uniform(0.1, 0.6) * px_per_mm * rng.uniform(0.7, 1.4, 2)
        centre = fovea + rng.normal(0, px_per_mm, 2)
        stray_light += rng.uniform(0.05, 0.4) * generate_gaussian_blob(size, centre, *sigmas)
    brightness = cv2.mean(crop.pixels, crop.mask)[0]
    light += tint_layer(stray_light, brightness * np.array([0.6, 0.75, rng.uniform(0.75, 1.2)]))
    if rng.random() < 0.4:
        sigmas = rng.uniform(0.8, 2.5, 2) * px_per_mm
        centre = fovea + rng.normal(0, px_per_mm, 2)
        shadow = rng.uniform(0.2, 0.7) * generate_gaussian_blob(size, centre, *sigmas)
        light *= 1 - tint_layer(shadow, (1, 0.95, 0.8))
    return replace(crop, pixels=to_pixels(light))


def degrade_to_ungradable(crop: FundusCrop, rng: Generator) -> FundusCrop:
    """Add enough defocus or haze to hide drusen."""
    is_defocused = rng.random() < 0.35
    sigma_px = rng.uniform(3, 6) if is_defocused else rng.uniform(1, 2.5)
    haze = rng.uniform(0, 0.4) if is_defocused else rng.uniform(0.7, 0.9)
    colour = np.array(cv2.mean(crop.pixels, crop.mask)[:3]) * rng.uniform(0.9, 1.3)
    surround = np.full_like(crop.pixels, colour.clip(0, 255))
    blurred = blur_image(cv2.copyTo(crop.pixels, crop.mask, surround.copy()), sigma_px)
    hazy = cv2.addWeighted(blurred, 1 - haze, surround, haze, 0)
    return replace(crop, pixels=np.asarray(hazy, np.uint8))


def _equalise_contrast(pixels: Pixels, rng: Generator) -> CvArray:
    """Apply CLAHE to the luma, as some cameras' and data sets' enhancement does."""
    luma, *chroma = cv2.split(cv2.cvtColor(pixels, cv2.COLOR_RGB2YCrCb))
    equalised = cv2.createCLAHE(rng.uniform(1, 2.5), (6, 6)).apply(luma)
    return cv2.cvtColor(cv2.merge([equalised, *chroma]), cv2.COLOR_YCrCb2RGB)


def _cut_aperture(mask: Pixels, rng: Generator) -> CvArray:
    """Intersect `mask` with a random rotated rectangle that keeps the AREDS grid."""
    centre = (len(mask) / 2,) * 2
    size = tuple(len(mask) * rng.uniform((0.7, 0.9), (1.0, 1.4)))
    corners = cv2.boxPoints((centre, size, rng.uniform(0, 180))).astype(np.int32)
    return cv2.bitwise_and(mask, cv2.fillConvexPoly(np.zeros_like(mask), corners, 255))
