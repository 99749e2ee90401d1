"""Random geometric and photometric variation between scanners, operators and exports."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from maculink_models.oct.anatomy import Surface
from maculink_models.oct.training.bscan_batch import BScanBatch
from maculink_models.oct.training.dataset import BAND_CONFIG, MARGIN_ROWS

TRAINING_COLUMNS = 288
_PERIFOVEAL_COLUMNS = 40


@dataclass(frozen=True)
class Window:
    """A mapping from training pixels to pixels of the stored band."""

    columns: Tensor
    """(n, 1, 1, TRAINING_COLUMNS) stored columns."""
    first_rows: Tensor
    """(n, 1, 1, TRAINING_COLUMNS) stored row of each column's first pixel."""
    row_step: Tensor
    """(n, 1, 1, 1) stored rows per training row."""

    @property
    def rows(self) -> Tensor:
        indices = torch.arange(BAND_CONFIG.band_rows, device=self.columns.device)[:, None]
        return self.first_rows + indices * self.row_step


def sample_window(widths: Tensor, is_normal: Tensor, fovea_columns: Tensor) -> Window:
    """Sample a mirrored, scaled, tilted and bent window. Each argument is (n, 1, 1, 1)."""

    def sample_uniform(low: float, high: float) -> Tensor:
        return torch.empty_like(widths).uniform_(low, high)

    offsets = torch.arange(TRAINING_COLUMNS, device=widths.device) - (TRAINING_COLUMNS - 1) / 2
    # A lesion can be anywhere in a wide scan, so a diseased scan is compressed and stays centred.
    compression = (widths / TRAINING_COLUMNS) ** (sample_uniform(0, 0.7) * ~is_normal)
    scale = sample_uniform(-0.25, 0.25).exp() * compression
    slack = ((widths - TRAINING_COLUMNS * scale) / 2).clamp(min=0)
    shift = (slack * torch.where(is_normal, 1, 0.3) + 24) * sample_uniform(-1, 1)
    positions = offsets * scale * sample_uniform(-1, 1).sign() + shift

    # Reflecting one side of a normal scan back and forth imitates a scan that misses the fovea.
    is_eccentric = is_normal & ~fovea_columns.isnan() & (sample_uniform(0, 1) < 0.22)
    is_left = fovea_columns + sample_uniform(-30, 30) > widths / 2
    gap = _PERIFOVEAL_COLUMNS + sample_uniform(0, 35)
    first = torch.where(is_eccentric & ~is_left, fovea_columns + gap, 0)
    last = torch.where(is_eccentric & is_left, fovea_columns - gap, widths - 1)
    span = (last - first).clamp(min=8)
    positions = torch.where(is_eccentric, positions * sample_uniform(0.4, 1), positions)
    columns = first + span - ((positions + span / 2) % (2 * span) - span).abs()

    x = offsets / TRAINING_COLUMNS * 2
    bend = (
        sample_uniform(-12, 12)
        + sample_uniform(-1, 1) ** 3 * 22 * x
        + sample_uniform(-1, 1) ** 3 * 22 * (x**2 - 0.33)
        + sample_uniform(-1, 1) ** 3
        * 5
        * torch.sin(x * sample_uniform(2, 6) + sample_uniform(0, 6.3))
    )
    row_step = sample_uniform(-0.2, 0.2).exp()
    first_rows = MARGIN_ROWS + bend + (1 - row_step) * BAND_CONFIG.band_rows / 2
    return Window(columns, first_rows, row_step)


def degrade_images(batch: BScanBatch) -> Tensor:
    """Vary sharpness, shading, contrast, speckle and borders. Returns values from 0 to 255."""
    uniform, bernoulli = batch.sample_uniform, batch.sample_bernoulli
    ilm, bruch = batch.get_surface(Surface.ILM), batch.get_surface(Surface.BRUCH_MEMBRANE)
    shading = uniform(0, 0.16) * batch.sample_profile(70) + uniform(0, 0.14) * batch.sample_noise(
        45, 400
    )
    image = ((batch.image - 0.09) * shading.exp() + 0.09).clamp(min=1e-3)
    image = image ** uniform(-0.4, 0.4).exp() * uniform(0.8, 1.2) + uniform(-0.06, 0.06)

    grain = torch.lerp(torch.randn_like(image), batch.sample_noise(2, 1.5), uniform(0, 1) ** 2)
    # Single frames are noisiest in the vitreous on some scanners, and in tissue on others.
    weight = (1 + uniform(-1, 1) * (2 * image - 0.8)).clamp(min=0.1)
    image = image + grain * weight * uniform(0, 1) ** 2 * 0.12 * bernoulli(0.7)
    blurred = functional.avg_pool2d(image, 3, 1, 1, count_include_pad=False)
    image = torch.lerp(image, blurred, uniform(-0.6, 1.2).clamp(max=1) * bernoulli(0.6))

    half_width = len(batch.columns) / 2
    x = batch.columns - half_width
    tilt = uniform(-0.15, 0.15) * x
    top = (ilm.amin(3, True) - uniform(12, 55) + tilt) * bernoulli(0.2)
    bottom = bruch.amax(3, True) + uniform(20, 65) + tilt + 1000 * bernoulli(0.8)
    side = x * uniform(-1, 1).sign() < half_width - uniform(0, 25) * bernoulli(0.15)
    return image.clamp(0, 1) * ((batch.rows >= top) & (batch.rows <= bottom) & side) * 255
