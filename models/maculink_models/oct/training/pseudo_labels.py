"""Self-training: the network's own segmentations of real diseased scans, where they pass checks.

Unchecked self-training amplifies errors. A column is kept only if the scan and its mirror image
give the same surfaces with low uncertainty, and a scan only if its masks agree with its labels.
"""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
import torch
from torch import nn

from maculink_models.arrays import Floats
from maculink_models.oct.anatomy import CHANNELS, FLUID_CHANNELS, OUTPUT_STRIDE, Surface
from maculink_models.oct.bruch_membrane import find_disc_columns, interpolate_bruch_membrane
from maculink_models.oct.training.dataset import MARGIN_ROWS, Example
from maculink_models.oct.training.inference import iter_band_batches
from maculink_models.oct.training.masks import UNKNOWN_PIXEL

_MAX_DISAGREEMENT_ROWS, _MAX_UNCERTAINTY_ROWS = 3.0, 6.0
_MIN_RELIABLE_SHARE = 0.6
_MIN_FLUID_PIXELS = 5
_MAX_CPU_CANDIDATES = 2000


@torch.no_grad()
def add_pseudo_labels(
    network: nn.Module, examples: Sequence[Example], weights: Floats, device: str
) -> list[Example]:
    """Return `examples`, with surfaces and a mask added to each diseased one that passes.

    On a CPU, only the diseased examples with the highest sampling `weights` are tried.
    """
    labelled = list(examples)
    candidates = [
        index
        for index, example in enumerate(examples)
        if not example.is_normal and example.mask is None
    ]
    if device == "cpu":
        candidates = sorted(candidates, key=lambda index: -weights[index])[:_MAX_CPU_CANDIDATES]
    for chunk, bands in iter_band_batches([examples[index] for index in candidates], device):
        outputs = [
            torch.stack([direct, mirrored.flip(-1)], dim=1).cpu().numpy()
            for direct, mirrored in zip(network(bands), network(bands.flip(-1)), strict=True)
        ]
        for position, *pairs in zip(chunk, *outputs, strict=True):
            index = candidates[position]
            labelled[index] = _label_example(examples[index], *pairs)
    return labelled


def _label_example(
    example: Example, cells: Floats, surfaces: Floats, uncertainty: Floats, fluid: Floats
) -> Example:
    """Each array stacks the prediction for the band and that for its mirror image."""
    is_fluid = (fluid.min(axis=0) > 0.2) & (fluid.mean(axis=0) > 0.35)
    has_fluid = is_fluid.sum(axis=(1, 2)) >= _MIN_FLUID_PIXELS
    logits = np.logaddexp.reduce(cells, axis=(2, 3)).mean(axis=0)
    for name, is_segmented in zip(
        (*FLUID_CHANNELS, "fluid"), (*has_fluid, has_fluid.any()), strict=True
    ):
        if example.labels.get(name, logits[CHANNELS.index(name)] > 0) != is_segmented:
            return example

    is_disc = find_disc_columns(cells[0, CHANNELS.index("disc")])
    if example.labels.get("amd") and example.top_rows is not None:
        surfaces = np.stack(
            [
                interpolate_bruch_membrane(*pair, example.top_rows, is_disc)
                for pair in zip(surfaces, uncertainty, strict=True)
            ]
        )
        # The uncertainty of the last two surfaces predates the interpolation.
        uncertainty = uncertainty[:, : Surface.RPE_BASE]
    reliable = np.ptp(surfaces, axis=0).max(axis=0) < _MAX_DISAGREEMENT_ROWS
    reliable &= uncertainty.max(axis=(0, 1)) < _MAX_UNCERTAINTY_ROWS
    reliable &= ~is_disc
    mean_surfaces = surfaces.mean(axis=0)
    if example.labels.get("amd") == 0:
        reliable &= mean_surfaces[Surface.BRUCH_MEMBRANE] - mean_surfaces[Surface.RPE_BASE] < 2
    reliable = cv2.erode(reliable.astype(np.uint8)[None], np.ones((1, 3), np.uint8))[0] > 0
    if reliable.mean() < _MIN_RELIABLE_SHARE:
        return example

    rows = np.arange(fluid.shape[2])[:, None] * OUTPUT_STRIDE + 0.5
    is_sub_rpe = (rows > mean_surfaces[Surface.RPE_BASE]) & (
        rows < mean_surfaces[Surface.BRUCH_MEMBRANE]
    )
    mask = np.select([*is_fluid, is_sub_rpe], [1, 2, 3]).astype(np.uint8)
    is_doubtful = (fluid > 0.05).any(axis=(0, 1)) & ~is_fluid.any(axis=0)
    # Fluid that both passes found is kept in any column, or the labels would under-segment it.
    mask[is_doubtful | ~(reliable | is_fluid.any(axis=0))] = UNKNOWN_PIXEL
    margin = MARGIN_ROWS // OUTPUT_STRIDE
    return replace(
        example,
        surfaces=np.asarray(cv2.resize(mean_surfaces, (example.band.shape[1], len(Surface))))
        + MARGIN_ROWS,
        traced=reliable.astype(np.uint8).repeat(OUTPUT_STRIDE),
        mask=np.pad(mask, ((margin, margin), (0, 0)), constant_values=UNKNOWN_PIXEL),
    )
