"""Synthetic images that show no retina: external eyes, screens, scenes and textures."""

from functools import cache

import cv2
import numpy as np
from numpy.random import Generator
from skimage import data
from sklearn.datasets import load_sample_images

from maculink_models.fundus.field_of_view import CvArray
from maculink_models.fundus.training.textures import (
    blur_image,
    choose_item,
    generate_gaussian_blob,
    generate_noise,
    sample_log_uniform,
    tint_layer,
    to_pixels,
)
from maculink_models.fundus.training.transforms import sample_affine_matrix

_COLOUR_SAMPLES = ("chelsea", "rocket", "immunohistochemistry", "hubble_deep_field")
_GREY_SAMPLES = ("camera", "moon", "coins", "brick", "grass", "page")


def generate_negative_sample(rng: Generator, size_px: int) -> CvArray:
    """Return a random uint8 RGB image of shape (size_px, size_px, 3)."""
    generate = choose_item(
        rng,
        (
            _generate_scene,
            _generate_scene,
            _generate_scene,
            generate_external_eye,
            generate_external_eye,
            _generate_screen,
            _generate_texture,
        ),
    )
    return generate(rng, size_px)


def generate_external_eye(rng: Generator, size_px: int) -> CvArray:
    """Draw eyelids, sclera, iris and a pupil that is black or shows the red reflex."""
    skin = np.array([230, rng.uniform(140, 190), rng.uniform(90, 165)]) * rng.uniform(0.35, 1.05)
    centre = size_px * rng.normal(0.5, 0.05, 2)
    iris_px = size_px * rng.uniform(0.12, 0.45)

    def draw_ellipse(width: float, height: float, position: CvArray = centre) -> CvArray:
        inside = generate_gaussian_blob(size_px, position, width, height) > np.exp(-0.5)
        return blur_image(inside.astype(np.float32), 0.8)[..., None]

    def blend_colour(background: CvArray, shape: CvArray, colour: CvArray) -> CvArray:
        return np.asarray(background + shape * (colour - background))

    fibres = cv2.resize(generate_noise(rng, 96, 1)[:, :6], (size_px, size_px))
    polar = cv2.WARP_INVERSE_MAP | cv2.WARP_FILL_OUTLIERS
    fibres = cv2.warpPolar(fibres, (size_px, size_px), tuple(centre), size_px, polar)
    iris = rng.uniform(20, 150, 3) if rng.random() < 0.5 else skin * rng.uniform(0.2, 0.6)
    pupil = np.array([220, 80, 30]) * rng.uniform(0.4, 1) if rng.random() < 0.4 else np.full(3, 10)
    eye = tint_layer(
        1 + 0.03 * generate_noise(rng, size_px, 6), np.array([235, 220, 210]) * rng.uniform(0.6, 1)
    )
    eye = blend_colour(
        eye, draw_ellipse(iris_px, iris_px), tint_layer(1 + rng.uniform(0, 0.25) * fibres, iris)
    )
    pupil_px = iris_px * rng.uniform(0.25, 0.8)
    eye = blend_colour(eye, draw_ellipse(pupil_px, pupil_px), pupil)
    glint = centre + rng.normal(0, iris_px / 3, 2)
    eye = blend_colour(eye, draw_ellipse(iris_px / 12, iris_px / 12, glint), np.full(3, 255))
    lids = tint_layer(
        1 + rng.uniform(0, 0.08) * generate_noise(rng, size_px, rng.uniform(3, 40)), skin
    )
    opening = draw_ellipse(iris_px * rng.uniform(1.8, 2.6), iris_px * rng.uniform(0.8, 1.4))
    return to_pixels(blend_colour(lids, opening, eye))


@cache
def _load_natural_images() -> tuple[CvArray, ...]:
    """Return samples that ship inside scikit-image and scikit-learn, so nothing is downloaded."""
    colour, grey = (
        [getattr(data, name)() for name in names] for names in (_COLOUR_SAMPLES, _GREY_SAMPLES)
    )
    return (*colour, *load_sample_images().images, *(cv2.merge([image] * 3) for image in grey))


def _generate_scene(rng: Generator, size_px: int) -> CvArray:
    """Crop a natural image, and give it a retina's colours half of the time."""
    source = choose_item(rng, _load_natural_images())
    linear = (
        sample_affine_matrix(rng, 180) * size_px / (min(source.shape[:2]) * rng.uniform(0.3, 1))
    )
    centre = np.array(source.shape[1::-1]) * rng.uniform(0.3, 0.7, 2)
    affine = np.column_stack([linear, size_px / 2 - linear @ centre])
    crop = cv2.warpAffine(source, affine, (size_px, size_px), borderMode=cv2.BORDER_REFLECT)
    tint = (1.3, 0.7, 0.35) if rng.random() < 0.5 else rng.uniform(0.6, 1.2, 3)
    return cv2.transform(crop, np.diag(tint))


def _generate_screen(rng: Generator, size_px: int) -> CvArray:
    screen = np.full((size_px, size_px, 3), rng.integers(0, 256, 3), np.uint8)
    for _ in range(rng.integers(2, 25)):
        x, y, width, height = rng.integers(0, size_px, 4).tolist()
        colour = rng.integers(0, 256, 3).tolist()
        if rng.random() < 0.3:
            cv2.rectangle(screen, (x, y, width, height // 2), colour, -1)
        elif rng.random() < 0.2:
            cv2.circle(screen, (x, y), width // 3, colour, -1)
        else:
            text = "".join(map(chr, rng.integers(48, 123, 20)))
            cv2.putText(screen, text, (x // 2, y), 0, rng.uniform(0.2, 0.6), colour)
    return screen


def _generate_texture(rng: Generator, size_px: int) -> CvArray:
    grain_px = sample_log_uniform(rng, 1, 20)
    channels = cv2.merge([generate_noise(rng, size_px, grain_px) for _ in range(3)])
    return to_pixels(channels @ rng.normal(0, 20, (3, 3)) + rng.uniform(40, 220, 3))
