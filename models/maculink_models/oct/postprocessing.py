"""From the segmentation network's outputs for one B-scan to a mask, areas and a profile."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.typing import NDArray

from maculink_models.arrays import Floats, Pixels
from maculink_models.oct.anatomy import OUTPUT_STRIDE, Surface
from maculink_models.oct.bruch_membrane import find_disc_columns, interpolate_bruch_membrane
from maculink_models.oct.predictors.base import BScanSegmentation
from maculink_models.oct.preprocessing import BScan, Retina, get_pixel_grid
from maculink_models.types import BScanProfile, FluidAreas, FluidLabel

PROFILE_BINS = 64

LEAVES_BAND = "the retina extends beyond the analysed depth"
MIRROR_DISAGREES = "the segmentation disagrees with that of the mirror image"
FLUID_NOT_OUTLINED = "the fluid could not be outlined"

_MIN_PED_WIDTH_MM, _MIN_PED_HEIGHT_MM = 0.35, 0.04
"""A smaller elevation of the RPE is a druse. The width is the AREDS limit."""
_PED_EDGE_ROWS = 2.0
_EDGE_SPREAD_MM = 0.0035
"""The network finds the outer edge of each reflection. The ILM and Bruch's membrane each lie half
the axial resolution of a clinical scanner (about 7 µm in tissue) inside that edge."""
_MAX_UNCERTAINTY_ROWS = 6.0
"""A column's thickness is unknown if the ILM or Bruch's membrane is less certain than this."""
_MAX_DOUBTFUL_COLUMN_SHARE = 0.1
_MAX_UNCERTAIN_COLUMN_SHARE = 0.8
_MAX_CLIPPED_COLUMN_SHARE = 0.03
_MAX_DISAGREEMENT_SHARE, _NEGLIGIBLE_AREA_MM2 = 0.5, 0.03
_OUTER_SURFACES = [Surface.ILM, Surface.BRUCH_MEMBRANE]

type _Booleans = NDArray[np.bool_]


@dataclass(frozen=True)
class BandOutputs:
    """The network's outputs for one band. `SegmentationNetwork.forward` gives the shapes."""

    logits: Mapping[str, float]
    cells: Mapping[str, Floats]
    surfaces: Floats
    uncertainty: Floats
    fluid: Floats


def lacks_layers(outputs: BandOutputs) -> bool:
    """Return whether almost no column has certain surfaces, as in an image of something else."""
    return bool(
        (outputs.uncertainty.max(axis=0) > _MAX_UNCERTAINTY_ROWS).mean()
        > _MAX_UNCERTAIN_COLUMN_SHARE
    )


def is_ambiguous(outputs: BandOutputs, findings: Collection[str]) -> bool:
    """Return whether the segmentation needs to be checked against that of the mirror image."""
    uncertain = outputs.uncertainty.max(axis=0) > _MAX_UNCERTAINTY_ROWS
    if (
        uncertain & ~find_disc_columns(outputs.cells["disc"])
    ).mean() > _MAX_DOUBTFUL_COLUMN_SHARE / 2:
        return True
    if "fluid" not in findings:
        return False
    fluid = outputs.fluid
    return bool(np.minimum(fluid, 1 - fluid).sum() > 0.15 * (fluid > 0.5).sum())


def build_segmentation(
    bscan: BScan, outputs: BandOutputs, mirrored: BandOutputs | None, findings: Collection[str]
) -> BScanSegmentation:
    """Build the mask and its measurements.

    Args:
        bscan: The preprocessed B-scan.
        outputs: The outputs for its band.
        mirrored: The outputs for the mirrored band, flipped back. They are averaged with `outputs`.
        findings: The findings that are present. IRF and SRF are outlined only with `fluid`, and
            a PED only with some finding, so that a mask never contradicts the grade.
    """
    retina = bscan.retina
    row_mm = bscan.pixels.shape[0] * bscan.spacing.axial_mm / retina.image.shape[0]
    column_mm = bscan.pixels.shape[1] * bscan.spacing.lateral_mm / retina.image.shape[1]
    is_retina = ~find_disc_columns(outputs.cells["disc"])
    is_known = is_retina & (outputs.uncertainty[Surface.ILM] < _MAX_UNCERTAINTY_ROWS)
    if "amd" in findings or "wet_amd" in findings:
        outputs = _correct_surfaces(outputs, retina)
        mirrored = mirrored and _correct_surfaces(mirrored, retina)
    else:
        is_known &= outputs.uncertainty[Surface.BRUCH_MEMBRANE] < _MAX_UNCERTAINTY_ROWS
    doubt = None
    if mirrored:
        differences = np.abs(outputs.surfaces - mirrored.surfaces)[_OUTER_SURFACES].max(axis=0)
        is_known &= differences < _MAX_UNCERTAINTY_ROWS
        is_displaced = is_retina & (differences >= _MAX_UNCERTAINTY_ROWS)
        if is_displaced.mean() > _MAX_DOUBTFUL_COLUMN_SHARE or _has_lesion_disagreement(
            outputs, mirrored, "fluid" in findings, row_mm * column_mm
        ):
            doubt = MIRROR_DISAGREES
        outputs = replace(
            outputs,
            surfaces=(outputs.surfaces + mirrored.surfaces) / 2,
            fluid=(outputs.fluid + mirrored.fluid) / 2,
        )
    is_clipped = is_retina & _find_clipped_columns(retina, outputs.surfaces)
    if (
        is_clipped[len(is_clipped) // 10 : -len(is_clipped) // 10].mean()
        > _MAX_CLIPPED_COLUMN_SHARE
    ):
        doubt = LEAVES_BAND

    mask = np.zeros(retina.image.shape, np.uint8)
    heights_mm = np.zeros((len(FluidLabel), retina.image.shape[1]), np.float32)
    if findings:
        _draw_ped(mask, retina, outputs.surfaces)
        if "fluid" in findings:
            _draw_fluid(mask, retina, outputs.surfaces, outputs.fluid)
        mask[:, ~is_retina.repeat(OUTPUT_STRIDE)] = 0
        if mask.any():
            heights_mm[:] = [
                np.count_nonzero(mask == label, axis=0) * row_mm for label in FluidLabel
            ]
    areas = FluidAreas(*(round(float(area), 5) for area in heights_mm.sum(axis=1) * column_mm))
    if "fluid" in findings and not areas.irf_mm2 + areas.srf_mm2:
        doubt = doubt or FLUID_NOT_OUTLINED

    thickness_rows = outputs.surfaces[Surface.BRUCH_MEMBRANE] - outputs.surfaces[Surface.ILM]
    thickness_mm = (thickness_rows * row_mm - 2 * _EDGE_SPREAD_MM).clip(0)
    is_unknown = _bin_profile((is_clipped | ~is_known).astype(np.float32)) > 0
    irf, srf, ped = (
        _to_micrometres(_bin_profile(height)) if height.any() else () for height in heights_mm
    )
    profile = BScanProfile(
        thickness_um=_to_micrometres(_bin_profile(thickness_mm) * ~is_unknown),
        irf_um=irf,
        srf_um=srf,
        ped_um=ped,
        fovea_logit=round(outputs.logits["fovea"], 2),
        fovea_fraction=_locate_fovea(outputs.cells["fovea"]),
        doubt=doubt,
    )
    return BScanSegmentation(mask, areas, profile)


def _correct_surfaces(outputs: BandOutputs, retina: Retina) -> BandOutputs:
    surfaces = interpolate_bruch_membrane(
        outputs.surfaces,
        outputs.uncertainty,
        retina.top_rows,
        find_disc_columns(outputs.cells["disc"]),
    )
    return replace(outputs, surfaces=surfaces)


def _find_clipped_columns(retina: Retina, surfaces: Floats) -> _Booleans:
    """Find the columns whose retina touches the edge of the band or of the image."""
    top_rows = retina.top_rows[::OUTPUT_STRIDE]
    first_rows = np.maximum(0, -top_rows)
    last_rows = np.minimum(retina.config.band_rows, len(retina.image) - top_rows) - 1
    return np.asarray(
        (surfaces[Surface.ILM] < first_rows + 1.5)
        | (surfaces[Surface.BRUCH_MEMBRANE] > last_rows - 1.5)
    )


def _has_lesion_disagreement(
    first: BandOutputs, second: BandOutputs, has_fluid: bool, pixel_mm2: float
) -> bool:
    """Return whether any compartment differs by over half its mean area, and not negligibly."""
    ped_heights = [
        outputs.surfaces[Surface.BRUCH_MEMBRANE] - outputs.surfaces[Surface.RPE_BASE]
        for outputs in (first, second)
    ]
    pairs = [(ped_heights[0] * OUTPUT_STRIDE, ped_heights[1] * OUTPUT_STRIDE)]
    if has_fluid:
        pairs += zip(
            *((outputs.fluid > 0.5) * np.float32(OUTPUT_STRIDE**2) for outputs in (first, second)),
            strict=True,
        )
    return any(
        np.abs(a - b).sum()
        > max(_MAX_DISAGREEMENT_SHARE * (a + b).sum() / 2, _NEGLIGIBLE_AREA_MM2 / pixel_mm2)
        for a, b in pairs
    )


def _draw_ped(mask: Pixels, retina: Retina, surfaces: Floats) -> None:
    top, bottom = _to_image_rows(retina, surfaces)[Surface.RPE_BASE :]
    is_elevated = np.pad(bottom - top > _PED_EDGE_ROWS, 1)
    rows = np.arange(len(mask), dtype=np.float32)[:, None]
    for start, stop in np.flatnonzero(np.diff(is_elevated)).reshape(-1, 2):
        span = slice(start, stop)
        is_wide = (stop - start) * retina.config.lateral_mm >= _MIN_PED_WIDTH_MM
        if is_wide and (bottom - top)[span].max() * retina.config.axial_mm >= _MIN_PED_HEIGHT_MM:
            mask[:, span][(rows > top[span]) & (rows <= bottom[span])] = FluidLabel.PED


def _draw_fluid(mask: Pixels, retina: Retina, surfaces: Floats, fluid: Floats) -> None:
    """Draw IRF inside the retina only, and SRF between the retina and the RPE only."""
    columns, rows = get_pixel_grid(*mask.shape)
    map_columns, map_rows = (
        (positions + 0.5) / OUTPUT_STRIDE - 0.5 for positions in (columns, rows - retina.top_rows)
    )
    boundaries = _to_image_rows(retina, surfaces)
    for index, label in enumerate((FluidLabel.IRF, FluidLabel.SRF)):
        if fluid[index].max() > 0.5:
            probability = cv2.remap(fluid[index], map_columns, map_rows, cv2.INTER_LINEAR)
            is_inside = (rows > boundaries[index]) & (rows <= boundaries[index + 1])
            mask[is_inside & (probability > 0.5)] = label


def _to_image_rows(retina: Retina, surfaces: Floats) -> Floats:
    return np.asarray(
        cv2.resize(surfaces, (retina.image.shape[1], len(surfaces))) + retina.top_rows
    )


def _bin_profile(values: Floats) -> Floats:
    return np.asarray(cv2.resize(values[None], (PROFILE_BINS, 1), interpolation=cv2.INTER_AREA)[0])


def _to_micrometres(values_mm: Floats) -> tuple[int, ...]:
    return tuple(np.rint(values_mm * 1000).astype(int).tolist())


def _locate_fovea(cells: Floats) -> float:
    """Return the centroid of the fovea's odds, as a fraction of the B-scan's width."""
    odds = np.exp((cells.max(axis=0) - cells.max()) / 2)
    peak = int(odds.argmax())
    indices = np.arange(max(peak - 2, 0), min(peak + 3, len(odds)))
    return round(float(np.average(indices + 0.5, weights=odds[indices])) / len(odds), 4)
