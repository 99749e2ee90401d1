"""`preprocessing` for a whole batch on a torch device, where the CPU would limit a GPU's rate.

Each step mirrors the function of the same name there, and the tests compare the two.
"""

from functools import lru_cache

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from maculink_models.arrays import Pixels
from maculink_models.oct.preprocessing import (
    BACKGROUND_LEVEL,
    BRIGHT_LEVEL,
    COARSE_FACTOR,
    TISSUE_DEPTH_MM,
    WHITE_LEVEL,
    BandConfig,
    BScan,
    Retina,
    choose_interpolation,
    get_regression_kernels,
)
from maculink_models.types import PixelSpacing


@torch.inference_mode()
def preprocess_batch(
    bscans: Pixels, spacing: PixelSpacing, config: BandConfig, device: str
) -> list[BScan]:
    """Preprocess (n, rows, columns) B-scans on `device`, and return host arrays."""
    rows, columns = config.compute_resampled_shape(bscans.shape, spacing)
    images = _resize_images(
        _remove_white_border(torch.tensor(bscans, device=device)), rows, columns
    )
    coarse = _resize_images(images, rows // COARSE_FACTOR, columns // COARSE_FACTOR)
    background, bright = _estimate_grey_range(coarse, config)
    contrast = (bright - background).clamp(min=1)
    tissue = ((coarse - background) / contrast).clamp(min=0)
    coarse_centre = functional.interpolate(_fit_centre_line(tissue, config), columns, mode="linear")
    centre_rows = coarse_centre * COARSE_FACTOR + (COARSE_FACTOR - 1) / 2

    band_rows = torch.arange(config.band_rows, device=device)[:, None]
    flattened = _interpolate_rows(
        images, band_rows + centre_rows - config.above_centre_mm / config.axial_mm
    )
    bands = (flattened - background) * (
        (BRIGHT_LEVEL - BACKGROUND_LEVEL) / contrast
    ) + BACKGROUND_LEVEL
    tensors = (
        images.byte(),
        tissue,
        background,
        bright,
        centre_rows,
        bands.clamp(0, 255).round().byte(),
    )
    return [
        BScan(
            pixels, spacing, Retina(config, image, scaled, low.item(), high.item(), centre[0]), band
        )
        for pixels, image, scaled, low, high, centre, band in zip(
            bscans, *(tensor.cpu().numpy() for tensor in tensors), strict=True
        )
    ]


def _remove_white_border(bscans: Tensor) -> Tensor:
    is_dark = (bscans < WHITE_LEVEL).int()
    is_inside = (is_dark.cumsum(1) > 0) & (is_dark.flip(1).cumsum(1).flip(1) > 0)
    has_border = ~is_dark[:, [0, -1]].bool().flatten(1).all(dim=1)
    return bscans * (_erode_mask(is_inside, 5) | ~has_border[:, None, None]).float()


def _erode_mask(mask: Tensor, size: int) -> Tensor:
    return functional.max_pool2d((~mask).float(), size, 1, size // 2) == 0


def _resize_images(images: Tensor, rows: int, columns: int) -> Tensor:
    _, source_rows, source_columns = images.shape
    interpolation = choose_interpolation((source_rows, source_columns), rows, columns)
    row_matrix = _get_resize_matrix(source_rows, rows, interpolation, images.device)
    column_matrix = _get_resize_matrix(source_columns, columns, interpolation, images.device)
    return (row_matrix @ images @ column_matrix.T).round()


@lru_cache(maxsize=32)
def _get_resize_matrix(
    source_size: int, size: int, interpolation: int, device: torch.device
) -> Tensor:
    """Return OpenCV's own (size, source_size) resampling weights, by resizing an identity."""
    identity = np.eye(source_size, dtype=np.float32)
    return torch.tensor(
        cv2.resize(identity, (source_size, size), interpolation=interpolation), device=device
    )


def _estimate_grey_range(coarse: Tensor, config: BandConfig) -> tuple[Tensor, Tensor]:
    scanned = _erode_mask(coarse > 0, 3).flatten(1).float()
    counts = (
        coarse.new_zeros(len(coarse), 256)
        .scatter_add_(1, coarse.flatten(1).long(), scanned)
        .cumsum(1)
    )
    tissue_pixels = round(TISSUE_DEPTH_MM / config.coarse_axial_mm) * coarse.shape[2]
    bright = torch.searchsorted(counts, counts[:, -1:] - coarse.shape[2])
    background = torch.searchsorted(counts, (0.4 * (counts[:, -1:] - tissue_pixels)).clamp(min=1))
    return background.clamp(max=255).float()[:, None], bright.float()[:, None]


def _fit_centre_line(tissue: Tensor, config: BandConfig) -> Tensor:
    """Return (n, 1, columns) coarse rows."""
    row_mm = config.coarse_axial_mm
    signal = (tissue - 0.2).clamp(0, 0.5)
    rows = torch.arange(tissue.shape[1], device=tissue.device)[:, None]
    padded = functional.pad(signal, (2, 2, 8, 8))
    peak_rows = functional.avg_pool2d(padded, (17, 5), 1).argmax(dim=1, keepdim=True)
    windowed = signal * ((rows - peak_rows).abs() <= 0.5 / row_mm)
    mass = windowed.sum(dim=1) + 1e-4
    centroids = (windowed * rows).sum(dim=1) / mass
    weights = (mass / mass.quantile(0.5, dim=1, keepdim=True)).clamp(max=1) ** 2
    kernels = torch.tensor(
        get_regression_kernels(tissue.shape[2], config.coarse_lateral_mm), device=tissue.device
    )
    residuals_mm = (centroids - _fit_local_lines(centroids, weights, kernels)) * row_mm
    return _fit_local_lines(centroids, weights / (1 + (residuals_mm / 0.1) ** 4), kernels)[:, None]


def _fit_local_lines(values: Tensor, weights: Tensor, kernels: Tensor) -> Tensor:
    w0, w1, w2 = (weights + 1e-6) @ kernels.mT
    v0, v1 = ((weights + 1e-6) * values) @ kernels[:2].mT
    w2 = w2 + 1e-3 * w0
    return (w2 * v0 - w1 * v1) / (w0 * w2 - w1**2)  # type: ignore[no-any-return]


def _interpolate_rows(images: Tensor, rows: Tensor) -> Tensor:
    """Sample each column linearly at fractional `rows`. Outside the image the value is 0."""
    padded = functional.pad(images, (0, 0, 1, 2))
    positions = (rows + 1).clamp(0, images.shape[1] + 1)
    lower = positions.long()
    return torch.lerp(
        padded.gather(1, lower), padded.gather(1, lower + 1), positions - lower
    ).round()
