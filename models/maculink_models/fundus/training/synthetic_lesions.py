"""Composites AMD lesions of known area onto a normal eye, so that its AREDS grades are exact.

Lesions lie under the retina, so each is a multiplicative gain: vessels, shadows and the camera's
colour balance stay visible through it.
"""

from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.random import Generator

from maculink_models.fundus import areds
from maculink_models.fundus.field_of_view import CvArray
from maculink_models.fundus.preprocessing import FundusCrop, compute_fovea_distance_um
from maculink_models.fundus.training.textures import (
    blur_image,
    generate_gaussian_blob,
    generate_noise,
    sample_log_uniform,
    tint_layer,
    to_pixels,
)

_DRUSEN_EDGES_UM2 = (areds.C1 / 4, *areds.DRUSEN_BOUNDS_UM2, 8 * areds.HALF_DISC)
_DEPIGMENTATION_EDGES_UM2 = (areds.C2 / 2, *areds.DEPIGMENTATION_BOUNDS_UM2, 5 * areds.HALF_DISC)
_SUPERSAMPLING = 2
"""Drusen are rendered at this multiple of the resolution: the smallest span two pixels."""


@dataclass(frozen=True)
class Composite:
    crop: FundusCrop
    coverage: CvArray
    """(4, rows, columns): the fraction of each pixel that each characteristic's lesion covers."""
    grades: tuple[int, int, int, int]


@dataclass(frozen=True)
class _Lesion:
    coverage: CvArray
    gain: CvArray
    """The relative change in brightness, for each pixel and channel."""


def generate_composite(crop: FundusCrop, rng: Generator) -> Composite:
    """Return `crop`, which must show a normal eye, with random lesions and their grades."""
    renderer = _LesionRenderer(crop, rng)
    drusen_grade = rng.choice(6, p=(0.12, 0.1, 0.12, 0.16, 0.18, 0.32))
    depigmentation = rng.choice(4, p=(0.72, 0.06, 0.11, 0.11))
    lesions = {0: renderer.render_drusen(_sample_area_um2(rng, _DRUSEN_EDGES_UM2, drusen_grade))}
    if rng.random() < 0.1:
        lesions[1] = renderer.render_atrophy(
            sample_log_uniform(rng, 1.5 * areds.I2, 10 * areds.HALF_DISC)
        )
    if rng.random() < (0.5 if depigmentation else 0.2):
        lesions[2] = renderer.render_pigment(sample_log_uniform(rng, 1.5 * areds.C1, areds.O2))
    if depigmentation:
        area_um2 = _sample_area_um2(rng, _DEPIGMENTATION_EDGES_UM2, depigmentation - 1)
        lesions[3] = renderer.render_depigmentation(area_um2)

    coverage = np.zeros((4, *crop.mask.shape), np.float32)
    radiance = crop.pixels.astype(np.float32)
    for index, lesion in lesions.items():
        coverage[index] = lesion.coverage * (crop.mask > 0)
        radiance *= 1 + lesion.gain
    in_grid = renderer.distance_um <= areds.GRID_RADIUS_UM
    areas_um2 = (coverage * in_grid).sum(axis=(1, 2)) * crop.landmarks.um_per_px**2
    return Composite(
        replace(crop, pixels=to_pixels(radiance)), coverage, areds.grade_lesion_areas(*areas_um2)
    )


def _sample_area_um2(rng: Generator, edges: tuple[float, ...], grade: int) -> float:
    return sample_log_uniform(rng, edges[grade], edges[grade + 1])


class _LesionRenderer:
    def __init__(self, crop: FundusCrop, rng: Generator) -> None:
        self.rng = rng
        self.size = len(crop.mask)
        self.um_per_px = crop.landmarks.um_per_px
        self.fovea = np.array(crop.landmarks.fovea)
        self.distance_um = compute_fovea_distance_um(crop.landmarks, self.size)
        green = crop.pixels[..., 1].astype(np.float32)
        vesselness = 1 - (green + 1) / (cv2.blur(green, (11, 11)) + 1)
        self.vessel_attenuation = 1 - np.clip(12 * (vesselness - 0.025), 0, 0.9)

    def render_drusen(self, area_um2: float) -> _Lesion:
        """Render clusters of hard or soft drusen, and sometimes more outside the grid."""
        rng = self.rng
        strength = np.zeros((_SUPERSAMPLING * self.size,) * 2, np.uint8)
        typical_um = min(sample_log_uniform(rng, 70, 240), 0.7 * np.sqrt(area_um2))
        typical_um = max(typical_um, np.sqrt(area_um2 / 250))
        spread_um = max(sample_log_uniform(rng, 200, 1300), 0.4 * np.sqrt(area_um2))
        clusters = rng.normal(0, 600, (rng.integers(1, 4), 2))
        diameters = (typical_um * rng.lognormal(0, 0.35, 400)).clip(50, 600)
        diameters = diameters[np.cumsum(np.pi * diameters**2 / 4) <= 1.2 * area_um2]
        positions_um = rng.choice(clusters, len(diameters)) + rng.normal(
            0, spread_um, (len(diameters), 2)
        )
        self._draw_ellipses(strength, positions_um, diameters)
        if rng.random() < 0.15:
            count = rng.integers(5, 60)
            angles = rng.uniform(0, 2 * np.pi) + rng.normal(0, 1, count)
            radii = areds.GRID_RADIUS_UM + 250 + rng.exponential(700, count)
            positions_um = radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
            self._draw_ellipses(strength, positions_um, 110 * rng.lognormal(0, 0.3, count))

        def downsample(fine: CvArray) -> CvArray:
            coarse = cv2.resize(fine, (self.size, self.size), interpolation=cv2.INTER_AREA)
            return coarse.astype(np.float32) / 255

        # Real drusen have irregular outlines, and their edges soften as they grow.
        body = downsample(strength) * (
            1 + rng.uniform(0.15, 0.5) * self._generate_noise(0.4 * typical_um + 30)
        )
        body = blur_image(body, (18 + typical_um * rng.uniform(0.06, 0.24)) / self.um_per_px)
        body += rng.uniform(0, 0.7) * cv2.blur(body, (7, 7))
        body -= rng.uniform(0, 0.6) * cv2.blur(body, (21, 21))
        contrast = sample_log_uniform(rng, 0.1, 0.45)
        yellow = contrast * np.array([rng.uniform(0.4, 0.9), 1, rng.uniform(0.1, 0.7)])
        coverage = downsample(cv2.threshold(strength, 0, 255, cv2.THRESH_BINARY)[1])
        return _Lesion(coverage, tint_layer(body * self.vessel_attenuation, yellow))

    def render_atrophy(self, area_um2: float) -> _Lesion:
        """Render pale, sharply bounded lobes with visible choroidal vessels."""
        rng = self.rng
        coverage = self._generate_patch(
            area_um2, grain_um=rng.uniform(0.15, 0.4) * np.sqrt(area_um2), roughness=0.17
        )
        choroid = np.exp(-((self._generate_noise(rng.uniform(300, 600)) / 0.3) ** 2))
        floor = (
            blur_image(coverage, rng.uniform(0.9, 2.2))
            * (1 + 0.2 * self._generate_noise(120))
            * self.vessel_attenuation
        )
        rim = np.maximum(blur_image(coverage, 2.5) - coverage, 0) * rng.uniform(0, 0.25)
        pale = sample_log_uniform(rng, 0.16, 0.5) * np.array(
            [rng.uniform(0.35, 0.7), 1, rng.uniform(0.6, 1.1)]
        )
        vessels = tint_layer(floor * choroid, pale * (0.2, 0.6, 0.6) * rng.uniform(0.3, 1))
        return _Lesion(coverage, tint_layer(floor, pale) - vessels - rim[..., None])

    def render_pigment(self, area_um2: float) -> _Lesion:
        """Render grey-brown specks and clumps."""
        coverage = self._generate_patch(
            area_um2, grain_um=self.rng.uniform(80, 160), roughness=0.3, dispersion=3
        )
        dark = -self.rng.uniform(0.16, 0.42) * np.array([1, self.rng.uniform(0.65, 1), 0.5])
        return _Lesion(coverage, tint_layer(blur_image(coverage, self.rng.uniform(0.7, 1.3)), dark))

    def render_depigmentation(self, area_um2: float) -> _Lesion:
        """Render a faint, mottled pallor with no sharp border."""
        rng = self.rng
        coverage = self._generate_patch(
            area_um2, grain_um=rng.uniform(120, 300), roughness=0.2, dispersion=1.3
        )
        mottled = blur_image(coverage, rng.uniform(1.2, 2.5)) * (
            1 + 0.6 * self._generate_noise(rng.uniform(60, 120))
        )
        pale = rng.uniform(0.09, 0.22) * np.array([rng.uniform(0.7, 1.1), 1, rng.uniform(0.5, 1)])
        return _Lesion(
            coverage, tint_layer(blur_image(mottled, 0.6) * self.vessel_attenuation, pale)
        )

    def _generate_noise(self, grain_um: float) -> CvArray:
        return generate_noise(self.rng, self.size, grain_um / self.um_per_px)

    def _generate_patch(
        self, area_um2: float, *, grain_um: float, roughness: float, dispersion: float = 1
    ) -> CvArray:
        """Return a binary mask of `area_um2`, by thresholding a noisy blob near the fovea."""
        centre = self.fovea + self.rng.normal(0, 700, 2).clip(-1600, 1600) / self.um_per_px
        widths = (
            dispersion * 0.6 * np.sqrt(area_um2) / self.um_per_px * self.rng.uniform(0.75, 1.3, 2)
        )
        field = generate_gaussian_blob(self.size, centre, *widths) * (
            1 + roughness * self._generate_noise(grain_um)
        )
        count = round(area_um2 / self.um_per_px**2)
        level = np.sort(field[field > 0.1])[-count:][0]
        return np.asarray(field >= level, np.float32)

    def _draw_ellipses(
        self, strength: CvArray, positions_um: CvArray, diameters_um: CvArray
    ) -> None:
        count = len(diameters_um)
        centres = (self.fovea + 0.5 + positions_um / self.um_per_px) * _SUPERSAMPLING
        # OpenCV fills an outline's own pixels too, which adds one to each axis.
        axes = diameters_um[:, None] * self.rng.uniform(0.75, 1.3, (count, 2))
        axes = np.maximum(axes * _SUPERSAMPLING / self.um_per_px - 1, 1)
        angles, levels = self.rng.uniform(0, 180, count), self.rng.uniform(110, 255, count)
        for centre, axis, angle, level in zip(centres, axes, angles, levels, strict=True):
            cv2.ellipse(strength, (tuple(centre), tuple(axis), angle), level, -1)
