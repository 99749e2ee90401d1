"""Training examples: flattened bands with whatever ground truth is known for each."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.typing import NDArray

from maculink_models.arrays import Floats, Pixels
from maculink_models.oct.anatomy import OUTPUT_STRIDE, Surface
from maculink_models.oct.layer_tracing import trace_bruch_membrane, trace_ilm
from maculink_models.oct.preprocessing import BandConfig, Retina, find_retina
from maculink_models.oct.training.labels import is_normal
from maculink_models.types import PixelSpacing

BAND_CONFIG = BandConfig(axial_mm=0.0064, lateral_mm=0.02, band_rows=192, above_centre_mm=0.68)
MARGIN_ROWS = 16
"""Rows stored above and below the band, for augmentation."""

_RPE_SHARE_OF_THICKNESS = 0.095
_DISC_FREE_COLUMNS = 160
"""A macular scan has no optic disc within this many columns (3.2 mm) of the fovea."""
_MIN_PIT_ROWS, _MAX_FLAT_ROWS = 7.0, 1.5
_MIN_WIDTH_WITH_DISC_MM = 8.0


@dataclass(frozen=True)
class Example:
    band: Pixels
    """(band_rows + 2 * MARGIN_ROWS, columns)."""
    labels: Mapping[str, float]
    """0 or 1 by channel name. A missing channel is unknown."""
    surfaces: Floats | None = None
    """(Surface, columns) rows of `band`."""
    traced: Pixels | None = None
    """(columns,): 1 where `surfaces` is ground truth."""
    mask: Pixels | None = None
    """Values as in `masks.load_mask`, or `UNKNOWN_PIXEL`, spanning `band` at `OUTPUT_STRIDE`."""
    fovea_column: float = math.nan
    top_rows: Floats | None = None
    """`Retina.top_rows`, which undoes the flattening."""

    @property
    def is_normal(self) -> bool:
        return is_normal(self.labels)


def build_example(
    retina: Retina, labels: Mapping[str, float], mask: Pixels | None = None
) -> Example:
    """Extract the band, and flatten `mask`, which has the source image's shape, with it."""
    if mask is not None:
        resized = cv2.resize(mask, retina.image.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        flattened = retina.flatten_image(np.asarray(resized), MARGIN_ROWS, cv2.INTER_NEAREST)
        mask = flattened[::OUTPUT_STRIDE, ::OUTPUT_STRIDE]
    return Example(
        retina.extract_band(MARGIN_ROWS),
        {**labels, "no_retina": 0},
        mask=mask,
        top_rows=retina.top_rows,
    )


def trace_normal_example(example: Example) -> Example:
    """Add traced surfaces and the fovea to a normal scan, if the trace is plausible."""
    ilm, bruch = trace_ilm(example.band), trace_bruch_membrane(example.band)
    thickness = bruch - ilm
    median = float(np.median(thickness))
    columns = np.arange(len(ilm))
    contrast = _measure_rpe_contrast(example.band, bruch)
    curvature = np.abs(bruch - cv2.blur(bruch[None], (41, 1))[0])
    plausible = (thickness > 0.45 * median) & (thickness < 1.45 * median) & (curvature < 1.5)
    plausible &= (contrast > 0.3 * np.median(contrast)) & (np.abs(np.gradient(ilm)) < 1.5)
    traced = np.asarray(cv2.erode(plausible.astype(np.uint8)[None], np.ones((1, 9), np.uint8))[0])
    central = np.abs(columns - columns.mean()) < 100
    if not 25 < median < 85 or traced[central].mean() < 0.9:
        return example

    rpe_top = bruch - _RPE_SHARE_OF_THICKNESS * median
    surfaces = np.stack([ilm, rpe_top, rpe_top, bruch, bruch]).astype(np.float32)
    fovea_column, pit_rows = _find_pit(thickness, central)
    labels = dict(example.labels)
    if not _MAX_FLAT_ROWS < pit_rows < _MIN_PIT_ROWS:
        labels["fovea"] = float(pit_rows >= _MIN_PIT_ROWS)
    return replace(
        example,
        labels=labels,
        surfaces=surfaces,
        traced=traced,
        fovea_column=fovea_column if labels.get("fovea") else math.nan,
    )


def generate_mirrored_edges(examples: Iterable[Example], max_count: int = 150) -> Iterator[Example]:
    """Mirror wide normal scans about one end, which gives real disc-centred scans.

    A 30 degree line through the fovea often ends inside the optic disc, where the RPE stops. Ends
    with no disc are mirrored too, or the network would learn the seam. `max_count` limits each.
    """
    remaining = {True: max_count, False: max_count}
    spacing = PixelSpacing(BAND_CONFIG.axial_mm, BAND_CONFIG.lateral_mm)
    for example in examples:
        width_mm = example.band.shape[1] * spacing.lateral_mm
        if example.surfaces is None or width_mm < _MIN_WIDTH_WITH_DISC_MM:
            continue
        contrast = _measure_rpe_contrast(example.band, example.surfaces[Surface.BRUCH_MEMBRANE])
        for step in (1, -1):
            band = example.band[:, ::step]
            ratio = contrast[::step][6:30].mean() / max(float(contrast[::step][60:200].mean()), 1)
            has_disc = bool(ratio <= 0.2)
            is_ambiguous = band[:, 6:30].mean(axis=0).min() < 15 or 0.2 < ratio < 0.75
            if remaining[has_disc] and not is_ambiguous:
                remaining[has_disc] -= 1
                half = band[:, 3 : 3 + _DISC_FREE_COLUMNS]
                retina = find_retina(np.hstack([half[:, ::-1], half]), spacing, BAND_CONFIG)
                yield build_example(retina, {**example.labels, "disc": has_disc, "fovea": 0})


def _measure_rpe_contrast(band: Pixels, bruch: Floats) -> Floats:
    """Return, per column, the RPE's grey level minus the mean of those 70 µm above and below."""
    smoothed = cv2.blur(band, (9, 3)).astype(np.float32)
    rows, columns = (bruch - 2).round().astype(int).clip(14, len(band) - 15), np.arange(len(bruch))
    surround = (smoothed[rows + 11, columns] + smoothed[rows - 14, columns]) / 2
    return np.asarray(smoothed[rows, columns] - surround)


def _find_pit(thickness: Floats, searched: NDArray[np.bool_]) -> tuple[float, float]:
    """Return the column and depth, in rows, of the deepest dip between two shoulders."""
    smoothed = cv2.blur(thickness[None], (7, 1))[0]
    padded = np.pad(smoothed, 40, "edge")
    depth = np.where(searched, np.minimum(padded[:-80], padded[80:]) - smoothed, -np.inf)
    nearby = np.abs(np.arange(len(depth)) - depth.argmax()) < 15
    return float(np.where(nearby, smoothed, np.inf).argmin()), float(depth.max())
