"""Synthetic OCT images. None is derived from a real scan.

A seed fixes one macula in three dimensions, so the B-scans of a volume are consistent with each
other. Depths are in rows of 3.87 µm, and lateral positions in millimetres from the fovea.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from maculink.demo.scan_patterns import (
    LOCALIZER_CENTER,
    LOCALIZER_PIXELS,
    MM_PER_PIXEL,
    build_raster_lines,
)
from maculink.domain.results import ScanLine
from maculink_models.arrays import Pixels

type Condition = Literal["normal", "drusen", "fluid"]
type Floats = NDArray[np.floating]

ROWS = 496
_DEPTH = np.arange(ROWS, dtype=np.float32)[:, np.newaxis]


def generate_bscan(condition: Condition = "normal", seed: int = 0, columns: int = 512) -> Pixels:
    """Return one B-scan through the fovea, as (496, columns)."""
    return np.asarray(generate_volume(condition, 1, seed, columns)[0])


def generate_volume(
    condition: Condition = "normal",
    frames: int = 49,
    seed: int = 0,
    columns: int = 512,
    *,
    lines: Sequence[ScanLine] | None = None,
    fluid_scale: float = 1,
) -> Pixels:
    """Return B-scans along `lines`, or else along a raster of `frames`, as (n, 496, columns).

    For the condition "fluid", `fluid_scale` scales the fluid from 0 (a dry lesion) to 1.
    """
    macula = _Macula.from_seed(condition, seed, fluid_scale)
    rng = np.random.default_rng([seed, 1])
    return np.stack(
        [_render_bscan(macula, line, columns, rng) for line in lines or build_raster_lines(frames)]
    )


def generate_localizer(seed: int = 0, *, is_left: bool = False) -> Pixels:
    """Return an infrared localizer of 30 degrees, as (768, 768)."""
    rng, size = np.random.default_rng(seed), LOCALIZER_PIXELS
    y, x = (np.indices((size, size), dtype=np.float32) - LOCALIZER_CENTER) * MM_PER_PIXEL
    radius, from_disc = np.hypot(x, y), np.hypot(x - 4.2, (y + 0.3) / 1.1)
    image: Floats = (
        150
        - 1.6 * radius**2
        - 45 * _compute_gaussian(radius, 0.7)
        - 85 * np.exp(-((from_disc / 0.8) ** 6))
    )
    image += 6 * _generate_texture(rng, x.shape, 9, 9) + 4 * _generate_texture(rng, x.shape, 1, 1)
    vessels = np.zeros((size, size), np.uint8)
    along = np.linspace(0, 1, 60)
    for side in (-1, 1):
        for height, width in ((3.3, 8), (2.7, 5), (5.5, 5), (9.0, 4)):
            tortuosity = 0.09 * np.sin(along * rng.uniform(15, 30)) * np.sqrt(along)
            arcade = np.column_stack(
                [4.2 - 9 * along**1.8, side * height * np.sin(1.9 * along) + tortuosity - 0.3]
            )
            _draw_polyline(vessels, arcade, width)
            for branch_point in arcade[rng.integers(22, 55, 3 if height < 3 else 0)]:
                branch = branch_point * (1 - 0.7 * along[:, np.newaxis]) + tortuosity[:, np.newaxis]
                _draw_polyline(vessels, branch, 2)
    image *= 1 - cv2.GaussianBlur(vessels, (0, 0), 1.6) / 700
    return np.ascontiguousarray(image.clip(0, 255)[:, :: -1 if is_left else 1], dtype=np.uint8)


@dataclass(frozen=True)
class _Macula:
    """Each lesion is a row of x, y, radius and height."""

    depth: float
    tilt: float
    vessels: Floats
    drusen: Floats
    membrane: Floats
    subretinal_fluid: Floats
    cysts: Floats
    swelling_rows: float

    @classmethod
    def from_seed(cls, condition: Condition, seed: int, fluid_scale: float) -> Self:
        rng = np.random.default_rng(seed)

        def sample_lesions(count: int, spread: float, radius: float, height: float) -> Floats:
            sizes = np.outer(rng.uniform(0.65, 1.25, count), (radius, height))
            return np.column_stack([rng.normal(0, spread, (count, 2)), sizes])

        depth, tilt = rng.uniform(250, 290), rng.uniform(-5, 5)
        vessels = rng.uniform(-3, 3, (7, 2))
        no_lesions: Floats = np.empty((0, 4))
        drusen = membrane = subretinal_fluid = cysts = no_lesions
        swelling_rows = 0.0
        if condition == "drusen":
            midline_drusen = sample_lesions(4, 0.04, 0.24, 21)
            midline_drusen[:, 0] += (-1.05, -0.4, 0.2, 0.85)
            drusen = np.vstack([midline_drusen, sample_lesions(70, 0.95, 0.19, 15)])
        if condition == "fluid":
            drusen = sample_lesions(20, 1.2, 0.17, 10)
            membrane = np.vstack([[-0.2, 0, 1.25, 44], sample_lesions(9, 0.45, 0.5, 48)])
            subretinal_fluid = np.array([[0.55, 0, 1.55, 58], [-0.9, 0.1, 0.95, 34]])
            subretinal_fluid[:, 2:] *= math.sqrt(fluid_scale)
            cysts = sample_lesions(70, 0.55, 0.14, 13)[: round(70 * fluid_scale**2)]
            subretinal_fluid, swelling_rows = (
                subretinal_fluid if fluid_scale else no_lesions,
                38 * fluid_scale,
            )
        return cls(depth, tilt, vessels, drusen, membrane, subretinal_fluid, cysts, swelling_rows)


def _render_bscan(
    macula: _Macula, line: ScanLine, columns: int, rng: np.random.Generator
) -> Pixels:
    y, x = ((np.linspace(line.start, line.end, columns) - LOCALIZER_CENTER) * MM_PER_PIXEL).T
    radius = np.hypot(x, y)
    scale = columns / 512

    def sample_variation(amount: float, length: float = 4) -> Floats:
        return np.asarray(amount * _generate_texture(rng, (1, columns), 1, length * scale)[0])

    bruch = macula.depth + macula.tilt * x - 1.3 * radius**2 + sample_variation(0.4, 12)
    membrane = _compute_dome_heights(macula.membrane, x, y) * (1 + sample_variation(0.06, 6))
    elevation = np.maximum(_compute_dome_heights(macula.drusen, x, y), membrane)
    rpe = bruch - elevation
    subretinal_fluid = np.maximum(
        _compute_dome_heights(macula.subretinal_fluid, x, y) - elevation, 0
    )
    tips = rpe - 7 - subretinal_fluid
    ellipsoid = tips - 7 - 3 * _compute_gaussian(radius, 0.35)
    # The inner retina follows a smoothed elevation, and has zero thickness in the foveal pit.
    smoothed_base = bruch - _blur_image((elevation + subretinal_fluid)[np.newaxis], 1, 22 * scale)[
        0
    ] * (0.95 if len(macula.membrane) else 0.45)
    swelling = macula.swelling_rows * _compute_gaussian(radius, 1.2)
    inner = (1 - _compute_gaussian(radius, 0.52)) * (
        0.72 + 0.42 * _compute_gaussian(radius - 1.1, 1.1)
    )
    plexiform = smoothed_base - 41 - 14 * _compute_gaussian(radius, 0.6) - swelling
    plexiform = np.minimum(plexiform, ellipsoid - 12)
    nuclear = plexiform - 7 * inner
    ganglion = nuclear - 10 * inner - swelling * 0.3
    fibres = ganglion - 23 * inner
    surface = fibres - 1.5 - inner * (2.5 + 0.8 * np.maximum(x, 0) ** 2 + 1.1 * y**2)
    disruption = np.minimum((membrane + subretinal_fluid) / 25, 1)

    image = _render_layers(
        (surface, 165 + sample_variation(10, 1.5) - 50 * _compute_gaussian(radius, 0.6)),
        (fibres + inner * sample_variation(0.4), 98),
        (ganglion - 11 * inner, 118),
        (ganglion + inner * sample_variation(0.7), 80),
        (nuclear + inner * sample_variation(0.7), 105),
        (plexiform + inner * sample_variation(0.8), 62 + 14 * disruption),
        (ellipsoid - 8, 112),
        (ellipsoid - 6, 74 + 20 * disruption),
        (
            ellipsoid - 1.5,
            215 - 95 * disruption - 2.5 * np.minimum(elevation, 20) + sample_variation(9, 1.5),
        ),
        (ellipsoid + 2.5, 125),
        (tips - 1, 190 - 70 * disruption),
        (tips + 1, np.where(subretinal_fluid > 1.5, 28, 170)),
        (rpe - 6, 212 - 25 * disruption + sample_variation(8, 1.5)),
        (rpe, 112 - 0.45 * elevation),
        (bruch - 1, 175 - 2 * np.minimum(elevation, 25)),
        (bruch + 1, 0),
    )
    below = _DEPTH - bruch.astype(np.float32)
    lumens = np.clip(_generate_texture(rng, image.shape, 3.2, 3.6 * scale), -1.4, 1)
    choroid = 14 + 100 * np.exp(-np.maximum(below, 0) / 85)
    choroid *= 1 + 0.24 * lumens * _compute_gaussian(below - 34, 27)
    image += choroid * np.clip(below, 0, 1)
    under_rpe = (below < -1) & (rpe < _DEPTH)
    image *= 1 + 0.14 * under_rpe * _generate_texture(rng, image.shape, 1.5, 5 * scale)

    for index, (center_x, along, lesion_radius, height) in enumerate(macula.cysts):
        inside = 1 - ((x - center_x) ** 2 + (y - along) ** 2) / lesion_radius**2
        if (is_inside := inside > 0).any():
            middle = (plexiform + 16 if index % 3 else nuclear - 7)[is_inside]
            # A cyst that broke the inner surface would depict a lamellar hole.
            middle = np.maximum(middle, surface[is_inside] + height + 6)
            cyst_mask = np.clip(height * np.sqrt(inside[is_inside]) - np.abs(_DEPTH - middle), 0, 1)
            image[:, is_inside] += (30 - image[:, is_inside]) * cyst_mask

    shadow = sum(
        _compute_gaussian(x - vessel_x - 0.3 * vessel_slope * y, 0.035)
        for vessel_x, vessel_slope in macula.vessels
    )
    shadow = np.minimum(shadow, 1) * np.clip(radius - 0.9, 0, 1)
    image *= 1 + (0.3 * shadow * _compute_gaussian(_DEPTH - fibres - 4, 5))
    image *= 1 - (0.25 * shadow + sample_variation(0.025, 1.2)) * (nuclear < _DEPTH)
    image *= 1 - np.minimum(membrane / 170, 0.4) * (below > -4)
    return _add_speckle(_blur_image(image, 0.9, 0.7 * scale), rng)


def _add_speckle(image: Floats, rng: np.random.Generator) -> Pixels:
    """Add noise to the linear intensity, whose fourth root the device displays."""
    tissue = image / 255 * (1 + 0.075 * _generate_texture(rng, image.shape, 0.7, 0.55))
    floor = 0.0016 * np.exp(-_DEPTH / 125)
    intensity = np.square(np.square(tissue))
    intensity += floor * (0.3 + rng.standard_normal(image.shape, dtype=np.float32))
    displayed = 255 * np.sqrt(np.sqrt(intensity.clip(0, 1)))
    return np.asarray(cv2.GaussianBlur(displayed, (3, 3), 0.42), dtype=np.uint8)


def _render_layers(*layers: tuple[Floats, Floats | float]) -> Floats:
    """Render (boundary row, brightness) pairs, each extending down to the next boundary."""
    columns = np.arange(len(layers[0][0]))
    steps = np.zeros((ROWS + 1, len(columns)), np.float32)
    previous_brightness: Floats | float = 0.0
    for boundary, brightness in layers:
        fraction, row = np.modf(boundary.clip(0, ROWS - 1))
        steps[row.astype(int), columns] += (brightness - previous_brightness) * (1 - fraction)
        steps[row.astype(int) + 1, columns] += (brightness - previous_brightness) * fraction
        previous_brightness = brightness
    return np.cumsum(steps[:ROWS], axis=0)


def _compute_dome_heights(lesions: Floats, x: Floats, y: Floats) -> Floats:
    center_x, along, lesion_radius, height = lesions.T[:, :, np.newaxis]
    inside = np.maximum(1 - ((x - center_x) ** 2 + (y - along) ** 2) / lesion_radius**2, 0)
    return np.asarray((height * inside**1.3).max(axis=0, initial=0))


def _compute_gaussian(distance: Floats, width: float) -> Floats:
    return np.asarray(np.exp(-np.minimum(np.square(distance / width), 30)))


def _blur_image(image: Floats, rows: float, columns: float) -> Floats:
    return np.asarray(cv2.GaussianBlur(image, (0, 0), columns, sigmaY=rows))


def _generate_texture(
    rng: np.random.Generator, shape: tuple[int, ...], rows: float, columns: float
) -> Floats:
    """Return unit-variance noise with correlation lengths of `rows` and `columns`."""
    white = rng.random(shape, dtype=np.float32) - 0.5
    texture = _blur_image(white, rows, columns)
    return np.asarray(texture / texture.std())


def _draw_polyline(canvas: Pixels, path_mm: Floats, width: int) -> None:
    points = (path_mm / MM_PER_PIXEL + LOCALIZER_CENTER).astype(np.int32)
    cv2.polylines(canvas, [points], False, 255, width, cv2.LINE_AA)
