"""Batches for the default network: real B-scans, about half of them with a synthetic lesion."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from maculink_models.arrays import Floats
from maculink_models.oct.anatomy import (
    CELL_STRIDE,
    CHANNELS,
    FLUID_CHANNELS,
    OUTPUT_STRIDE,
    Surface,
)
from maculink_models.oct.training import synthetic_anatomy, synthetic_lesions
from maculink_models.oct.training.bscan_batch import BScanBatch, interpolate_pixels
from maculink_models.oct.training.dataset import BAND_CONFIG, MARGIN_ROWS, Example
from maculink_models.oct.training.masks import NO_FLUID, UNKNOWN_PIXEL, UNTYPED_FLUID
from maculink_models.oct.training.transforms import Window, degrade_images, sample_window

_MIN_FLUID_PIXELS = 20
"""Synthetic fluid under this area (0.0026 mm²) leaves the scan's label unknown."""
_FOVEA_COLUMNS, _FOVEA_MARGIN_COLUMNS = 7, 28
_DISC_FREE_COLUMNS = 90
"""A macular scan has no disc within 1.8 mm of its centre. Further out it is unlabelled."""

_SYNTHESES: tuple[tuple[float, tuple[Callable[[BScanBatch], None], ...]], ...] = (
    (0.06, (synthetic_lesions.draw_drusen,)),
    (0.13, (synthetic_lesions.draw_neovascular_lesion,)),
    (0.06, (synthetic_lesions.draw_neovascular_lesion, synthetic_lesions.draw_oedema)),
    (0.07, (synthetic_lesions.draw_oedema,)),
    (0.02, (synthetic_lesions.draw_serous_detachment,)),
    (0.015, (synthetic_lesions.draw_serous_detachment, synthetic_lesions.draw_oedema)),
    (0.02, (synthetic_anatomy.draw_epiretinal_membrane,)),
    (0.008, (synthetic_anatomy.draw_macular_hole,)),
    (0.005, (synthetic_anatomy.draw_traction,)),
    (0.022, (synthetic_anatomy.draw_optic_disc,)),
    (0.025, (synthetic_anatomy.draw_unreadable_scan,)),
)
"""Each synthesis with its share of a batch. The remainder is real scans."""
_STEP_ORDER = sorted(
    dict.fromkeys(step for _, steps in _SYNTHESES for step in steps),
    key=lambda step: step is synthetic_lesions.draw_oedema,
)


@dataclass(frozen=True)
class TrainingBatch:
    """In every target, NaN is unknown."""

    bands: Tensor
    """(n, 1, rows, columns), from 0 to 255."""
    labels: Tensor
    """(n, CHANNELS)."""
    cells: Tensor
    """(n, CHANNELS, rows / 16, columns / 16)."""
    surfaces: Tensor
    """(n, Surface, 1, columns / 2) band rows."""
    lesions: Tensor
    """(n, 3, rows / 2, columns / 2) coverage by IRF, SRF and PED."""
    untyped_fluid: Tensor
    """(n, 1, rows / 2, columns / 2): true where a binary mask shows fluid of unknown type."""


class BatchSampler:
    """Holds every example on the device, and augments batches there.

    Args:
        examples: The training examples.
        weights: The relative probability of sampling each example unchanged.
        device: A torch device name.
    """

    def __init__(self, examples: Sequence[Example], weights: Floats, device: str) -> None:
        count, width = len(examples), max(example.band.shape[1] for example in examples)
        rows = BAND_CONFIG.band_rows + 2 * MARGIN_ROWS
        bands = np.zeros((count, 1, rows, width), np.uint8)
        masks = np.full(
            (count, 1, rows // OUTPUT_STRIDE, width // OUTPUT_STRIDE), UNKNOWN_PIXEL, np.uint8
        )
        # The last curve is `traced`. An untraced scan gets surfaces that bracket any retina.
        curves = np.zeros((count, len(Surface) + 1, 1, width), np.float32)
        curves[:, 1 : len(Surface)] = rows
        for index, example in enumerate(examples):
            columns = example.band.shape[1]
            bands[index, 0, :, :columns] = example.band
            if example.mask is not None:
                masks[index, 0, :, : columns // OUTPUT_STRIDE] = example.mask
            if example.surfaces is not None and example.traced is not None:
                curves[index, :, 0, :columns] = np.vstack([example.surfaces, example.traced])
        self._bands, self._masks, self._curves = (
            torch.from_numpy(array).to(device) for array in (bands, masks, curves)
        )

        def collect_values(get_value: Callable[[Example], object]) -> Tensor:
            values = np.array([get_value(example) for example in examples], np.float32)
            return torch.from_numpy(values).view(count, -1, 1, 1).to(device)

        self._labels = collect_values(
            lambda example: [example.labels.get(name, math.nan) for name in CHANNELS]
        )
        self._widths = collect_values(lambda example: example.band.shape[1])
        self._fovea_columns = collect_values(lambda example: example.fovea_column)
        self._is_normal = collect_values(lambda example: example.is_normal).bool()
        self._has_no_ped = collect_values(
            lambda example: (
                example.labels.get("amd") == 0 and not example.labels.get("other_disease")
            )
        ).bool()
        self._weights = torch.from_numpy(weights)
        self._canvas_weights = self._weights * torch.tensor(
            [example.is_normal and example.surfaces is not None for example in examples]
        )
        shares = [share * bool(self._canvas_weights.any()) for share, _ in _SYNTHESES]
        self._cumulative_shares = torch.tensor(shares).cumsum(0)

    def sample_batch(self, size: int) -> TrainingBatch:
        """Sample `size` augmented examples, taking all randomness from torch's generators."""
        device = self._bands.device
        # Stratified sampling gives every batch nearly the same composition.
        quantiles = (torch.arange(size) + torch.rand(size)) / size
        kinds = torch.searchsorted(self._cumulative_shares, quantiles).tolist()
        synthetic_count = sum(kind < len(_SYNTHESES) for kind in kinds)
        pools = ((self._canvas_weights, synthetic_count), (self._weights, size - synthetic_count))
        indices = torch.cat(
            [torch.multinomial(pool, count, True) for pool, count in pools if count]
        ).to(device)

        window = sample_window(
            self._widths[indices], self._is_normal[indices], self._fovea_columns[indices]
        )
        batch = self._crop_examples(indices, window)
        lesions, untyped_fluid = self._crop_masks(indices, window)
        is_varied = (batch.traced.mean(dim=(1, 2, 3)) > 0.7) & self._is_normal[indices].flatten()
        is_varied &= torch.rand(size, device=device) < 0.4
        batch.apply_to(is_varied.nonzero()[:, 0], synthetic_anatomy.draw_normal_variants)
        for step in _STEP_ORDER:
            selected = [
                index for index in range(synthetic_count) if step in _SYNTHESES[kinds[index]][1]
            ]
            batch.apply_to(torch.tensor(selected, dtype=torch.long, device=device), step)

        synthetic = slice(synthetic_count)
        if synthetic_count:
            lesions[synthetic, :2] = _label_synthetic_fluid(
                batch.fluid[synthetic], batch.labels[synthetic]
            )
            lesions[synthetic, 2] = math.nan
        surfaces = batch.surfaces.masked_fill(batch.traced < 1, math.nan)
        return TrainingBatch(
            bands=degrade_images(batch),
            labels=batch.labels.flatten(1),
            cells=_build_cell_targets(batch, lesions),
            surfaces=functional.avg_pool2d(surfaces, (1, OUTPUT_STRIDE)),
            lesions=lesions,
            untyped_fluid=untyped_fluid,
        )

    def _crop_examples(self, indices: Tensor, window: Window) -> BScanBatch:
        image = interpolate_pixels(self._bands[indices] / 255, window.rows, window.columns)
        curves = interpolate_pixels(
            self._curves[indices], torch.zeros_like(window.columns), window.columns
        )
        labels = self._labels[indices]
        extents = torch.where(labels == 0, 0.0, math.nan).repeat(1, 1, 1, image.shape[3])

        disc, fovea = CHANNELS.index("disc"), CHANNELS.index("fovea")
        is_central = (window.columns - self._widths[indices] / 2).abs() < _DISC_FREE_COLUMNS
        extents[:, disc, None].masked_fill_(labels[:, disc, None].isnan() & is_central, 0)
        distance = (window.columns - self._fovea_columns[indices]).abs()
        extents[:, fovea, None].masked_fill_(distance > _FOVEA_MARGIN_COLUMNS, 0)
        extents[:, fovea, None].masked_fill_(distance < _FOVEA_COLUMNS, 1)
        nearest, fovea_column = distance.min(dim=3, keepdim=True)
        has_fovea = nearest < _FOVEA_COLUMNS
        labels[:, fovea, None] = torch.where(
            nearest.isnan(), labels[:, fovea, None], has_fovea.float()
        )
        return BScanBatch(
            image=image,
            surfaces=(curves[:, :-1] - window.first_rows) / window.row_step,
            traced=(curves[:, -1:] > 0.99).float(),
            fluid=image.new_zeros(len(image), len(FLUID_CHANNELS), *image.shape[2:]),
            labels=labels,
            extents=extents,
            fovea_column=torch.where(has_fovea, fovea_column, image.shape[3] / 2),
        )

    def _crop_masks(self, indices: Tensor, window: Window) -> tuple[Tensor, Tensor]:
        """Return `lesions` and `untyped_fluid` from the stored masks and the scan-level labels."""
        masks = self._masks[indices]
        rows, columns = (
            (functional.avg_pool2d(positions, kernel) / OUTPUT_STRIDE).long()
            for positions, kernel in (
                (window.rows, OUTPUT_STRIDE),
                (window.columns, (1, OUTPUT_STRIDE)),
            )
        )
        pixel_indices = rows.clamp(0, masks.shape[2] - 1) * masks.shape[3] + columns
        values = masks.flatten(1).gather(1, pixel_indices.flatten(1)).view_as(pixel_indices)
        lesions = (values == torch.arange(1, 4, device=masks.device).view(1, -1, 1, 1)).float()
        fluid_labels = self._labels[indices][:, [CHANNELS.index(name) for name in FLUID_CHANNELS]]
        is_absent = torch.cat([fluid_labels == 0, self._has_no_ped[indices]], dim=1)
        is_unlabelled, is_untyped = values == UNKNOWN_PIXEL, values == UNTYPED_FLUID
        is_fluid_unknown, is_ped_unknown = (
            is_unlabelled | is_untyped,
            is_unlabelled | (values == NO_FLUID),
        )
        is_unknown = torch.cat([is_fluid_unknown, is_fluid_unknown, is_ped_unknown], dim=1)
        return lesions.masked_fill(is_unknown & ~is_absent, math.nan), is_untyped


def _label_synthetic_fluid(fluid: Tensor, labels: Tensor) -> Tensor:
    """Set the fluid channels of `labels` in place, and return `fluid` at the output stride."""
    areas = fluid.sum(dim=(2, 3), keepdim=True)
    areas = torch.cat([areas, areas.sum(dim=1, keepdim=True)], dim=1)
    channels = [CHANNELS.index(name) for name in (*FLUID_CHANNELS, "fluid")]
    unless_drawn = labels[:, channels].masked_fill(areas > 1, math.nan)
    labels[:, channels] = unless_drawn.masked_fill(areas > _MIN_FLUID_PIXELS, 1)
    return functional.avg_pool2d(fluid, OUTPUT_STRIDE)


def _build_cell_targets(batch: BScanBatch, lesions: Tensor) -> Tensor:
    """Label cells 1 on a lesion, unknown next to it, and 0 where it is known to be absent."""
    ilm, base, _, _, bruch = functional.avg_pool2d(batch.surfaces, (1, CELL_STRIDE)).split(1, 1)  # type: ignore[no-untyped-call]
    centres = functional.avg_pool2d(batch.rows[None], (CELL_STRIDE, 1))
    half = CELL_STRIDE / 2
    tops = torch.cat([base if name.endswith("amd") else ilm for name in CHANNELS], dim=1)
    bottoms = torch.cat([ilm if name == "other_disease" else bruch for name in CHANNELS], dim=1)
    in_depth = (centres > tops - half) & (centres < bottoms + half)
    is_positive = (
        functional.avg_pool2d((batch.extents == 1).float(), (1, CELL_STRIDE)) > 0.2
    ) & in_depth
    is_unknown = (
        functional.max_pool2d(batch.extents.isnan().float(), (1, CELL_STRIDE))
        .expand_as(is_positive)
        .bool()
        .clone()
    )

    channels = [CHANNELS.index(name) for name in FLUID_CHANNELS]
    fluid, kernel = lesions[:, :2], CELL_STRIDE // OUTPUT_STRIDE
    coverage = functional.avg_pool2d(fluid.nan_to_num(), kernel)
    is_positive[:, channels] = coverage > (0.3 * coverage.amax(dim=(2, 3), keepdim=True)).clamp(
        min=0.04
    )
    is_unknown[:, channels] = (coverage > 0) | functional.max_pool2d(
        fluid.isnan().float(), kernel
    ).bool()
    # `fluid` is derived from IRF and SRF, so it needs no target of its own.
    is_unknown[:, CHANNELS.index("fluid")] = True
    is_unknown |= functional.max_pool2d(is_positive.float(), 3, 1, 1).bool()
    return torch.where(is_positive, 1.0, torch.where(is_unknown, math.nan, 0.0))
