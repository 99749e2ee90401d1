"""A batch of bands with its ground truth, and the random fields that augmentation draws.

All lengths are in band pixels, and a pixel's centre has integer coordinates.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from maculink_models.oct.anatomy import CHANNELS, Surface


@dataclass
class BScanBatch:
    """Every tensor has four dimensions (n, channels, rows, columns), so that they broadcast."""

    image: Tensor
    """(n, 1, rows, columns), from 0 to 1."""
    surfaces: Tensor
    """(n, Surface, 1, columns) rows. They are estimates where `traced` is 0."""
    traced: Tensor
    """(n, 1, 1, columns): 1 where `surfaces` is ground truth."""
    fluid: Tensor
    """(n, 2, rows, columns) coverage by synthetic IRF and SRF."""
    labels: Tensor
    """(n, CHANNELS, 1, 1). NaN is unknown."""
    extents: Tensor
    """(n, CHANNELS, 1, columns): whether each column shows the channel. NaN is unknown."""
    fovea_column: Tensor
    """(n, 1, 1, 1). The centre column where the fovea is unknown."""

    @property
    def rows(self) -> Tensor:
        return torch.arange(self.image.shape[2], device=self.image.device)[:, None].float()

    @property
    def columns(self) -> Tensor:
        return torch.arange(self.image.shape[3], device=self.image.device).float()

    def get_surface(self, surface: Surface) -> Tensor:
        return self.surfaces[:, surface, None]

    def apply_to(self, indices: Tensor, transform: Callable[[Self], None]) -> None:
        """Run an in-place transform on the images at `indices` only."""
        if len(indices):
            names = [field.name for field in fields(self)]
            subset = type(self)(*(getattr(self, name)[indices] for name in names))
            transform(subset)
            for name in names:
                getattr(self, name)[indices] = getattr(subset, name)

    def add_finding(self, channel: str, extent: Tensor) -> None:
        """Label `channel` present in the columns where the boolean `extent` is true."""
        index = CHANNELS.index(channel)
        self.extents[:, index, None].masked_fill_(extent, 1)
        self.labels[:, index, None].masked_fill_(extent.any(dim=3, keepdim=True), 1)

    def discard_label(self, channel: str, extent: Tensor) -> None:
        """Make `channel` unknown in the columns of `extent`, and in any image that has some."""
        index = CHANNELS.index(channel)
        self.extents[:, index, None].masked_fill_(extent, math.nan)
        self.labels[:, index, None].masked_fill_(extent.any(dim=3, keepdim=True), math.nan)

    def sample_uniform(self, low: float, high: float, count: int = 1) -> Tensor:
        """Return (n, count, 1, 1) values."""
        shape = (len(self.image), count, 1, 1)
        return torch.empty(shape, device=self.image.device).uniform_(low, high)

    def sample_bernoulli(self, probability: float, count: int = 1) -> Tensor:
        """Return (n, count, 1, 1) values of 0.0 or 1.0."""
        return (self.sample_uniform(0, 1, count) < probability).float()

    def sample_noise(self, row_grain: float, column_grain: float) -> Tensor:
        """Return a smooth (n, 1, rows, columns) field of about unit variance."""
        count, _, rows, columns = self.image.shape
        shape = (count, 1, int(rows / row_grain) + 1, int(columns / column_grain) + 1)
        coarse = torch.randn(shape, device=self.image.device)
        return functional.interpolate(coarse, (rows, columns), mode="bilinear") * 1.4

    def sample_profile(self, column_grain: float) -> Tensor:
        """Return a smooth (n, 1, 1, columns) curve of about unit variance."""
        count, _, _, columns = self.image.shape
        coarse = torch.randn(count, 1, 1, int(columns / column_grain) + 2, device=self.image.device)
        return functional.interpolate(coarse, (1, columns), mode="bicubic") * 1.1

    def compute_dome(self, centre: Tensor, radius: Tensor | float) -> Tensor:
        """Return a parabola that is 1 at the column `centre` and 0 from `radius` outwards."""
        return (1 - ((self.columns - centre) / radius) ** 2).clamp(min=0)

    def compute_coverage(self, top: Tensor, bottom: Tensor, softness: float = 1.0) -> Tensor:
        """Return the fraction of each pixel that lies between two surfaces."""
        rows = self.rows
        below_top = ((rows - top) / softness + 0.5).clamp_(0, 1)
        return (below_top - ((rows - bottom) / softness + 0.5).clamp_(0, 1)).clamp_(min=0)

    def shift_rows(self, offsets: Tensor) -> None:
        """Replace each pixel with the one `offsets` rows below it, in `image` only."""
        self.image = interpolate_pixels(self.image, self.rows + offsets, self.columns)

    def tile_texture(self, first_rows: Tensor, row_count: int = 10) -> Tensor:
        """Tile the `row_count` rows from `first_rows` down into a whole image of real speckle."""
        offsets = torch.arange(row_count, device=self.image.device)[:, None]
        _, _, rows, columns = self.image.shape
        strip = self.image.gather(2, (first_rows.long() + offsets).clamp(0, rows - 1))
        # Each tile has a different lateral offset, so that the texture has no vertical period.
        row_indices = self.rows.long()
        column_indices = (self.columns.long() + 53 * (row_indices // row_count)) % columns
        return strip[:, :, row_indices % row_count, column_indices]


def interpolate_pixels(image: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Sample each image bilinearly at pixel coordinates, reflecting it at its edges."""
    height, width = image.shape[2:]
    x, y = torch.broadcast_tensors(  # type: ignore[no-untyped-call]
        (2 * columns + 1) / width - 1, (2 * rows + 1) / height - 1
    )
    grid = torch.stack([x[:, 0], y[:, 0]], dim=-1)
    return functional.grid_sample(image, grid, padding_mode="reflection", align_corners=False)


def smooth_profile(profile: Tensor, sigma: Tensor | float) -> Tensor:
    """Blur (n, 1, 1, columns) curves with a Gaussian. `sigma` is a scalar or (n, 1, 1, 1)."""
    columns = torch.arange(profile.shape[3], device=profile.device)
    frequencies = torch.pi * torch.arange(len(columns) + 1, device=profile.device) / len(columns)
    spectrum = torch.fft.rfft(torch.cat([profile, profile.flip(3)], dim=3))
    blurred: Tensor = torch.fft.irfft(spectrum * torch.exp(-0.5 * (frequencies * sigma) ** 2))
    return blurred[..., : len(columns)]


def compute_slope(profile: Tensor) -> Tensor:
    """Return the absolute slope of (n, 1, 1, columns) curves, in rows per column."""
    return torch.gradient(profile, dim=3)[0].abs()
