"""Vitreoretinal disease, normal anatomy and unreadable scans, drawn into real traced B-scans.

Public data shows membranes and holes on two makes of scanner only, and has no disc scans and no
outer slices of a volume. Units and conventions are those of `synthetic_lesions`.
"""

import torch
from torch import Tensor
from torch.nn import functional

from maculink_models.oct.anatomy import CHANNELS, Surface
from maculink_models.oct.training.bscan_batch import BScanBatch, smooth_profile
from maculink_models.oct.training.synthetic_lesions import draw_cysts, swell_retina


def draw_epiretinal_membrane(batch: BScanBatch) -> None:
    """Draw a bright membrane that flattens the pit and bridges folds of the inner retina."""
    centre = batch.fovea_column + batch.sample_uniform(-40, 40)
    extent = (2.5 * batch.compute_dome(centre, batch.sample_uniform(50, 150))).clamp(max=1)
    ilm = batch.get_surface(Surface.ILM)
    pit = (ilm - smooth_profile(ilm, 28)).clamp(min=0) * batch.sample_uniform(0.5, 1.5)
    thickening = batch.compute_dome(centre, 130) ** 2 * batch.sample_uniform(0, 24)
    swell_retina(batch, pit * extent + thickening)

    membrane = smooth_profile(batch.get_surface(Surface.ILM), 4)
    patches = (batch.sample_profile(35) + 0.4).clamp(0, 1)
    folds = batch.sample_profile(5).abs() * patches * extent * batch.sample_uniform(1, 6)
    depth = batch.rows - batch.get_surface(Surface.ILM)
    batch.shift_rows(-folds * (1 - depth / 22).clamp(0, 1))
    batch.surfaces[:, Surface.ILM, None] += folds
    line = batch.compute_coverage(membrane - batch.sample_uniform(0.8, 2), membrane + 0.8, 1.4)
    level = batch.sample_uniform(0.6, 1) + 0.1 * batch.sample_profile(3)
    batch.image = torch.lerp(batch.image, level, line * extent)
    batch.add_finding("other_disease", extent > 0.7)


def draw_macular_hole(batch: BScanBatch) -> None:
    """Draw a full-thickness or lamellar hole with raised, often cystic edges."""
    centre, radius = batch.fovea_column, batch.sample_uniform(5, 20)
    is_full = batch.sample_bernoulli(0.65)
    height = batch.sample_uniform(12, 38) * (0.4 + 0.6 * is_full)
    swell_retina(batch, height * batch.compute_dome(centre, radius + 55) ** 2)
    draw_cysts(
        batch, centre, radius + 28, batch.sample_uniform(0.1, 0.5), batch.sample_bernoulli(0.75)
    )

    ilm, base = batch.get_surface(Surface.ILM), batch.get_surface(Surface.RETINA_BASE)
    floor = torch.lerp(base - 17, batch.get_surface(Surface.RPE_TOP), is_full)
    depth = (batch.rows - ilm) / (floor - ilm).clamp(min=5)
    waist = batch.sample_uniform(0.3, 0.6)
    half_width = radius * (1 + batch.sample_uniform(1, 4) * (depth.clamp(0, 1) - waist) ** 2)
    hole = (half_width - (batch.columns - centre).abs() + batch.sample_noise(8, 8)).clamp(0, 1)
    hole = hole * batch.compute_coverage(ilm - 3, floor)
    batch.image = torch.lerp(batch.image, batch.tile_texture(ilm - 16), hole)
    batch.fluid = batch.fluid * (1 - hole)
    distance = (batch.columns - centre).abs()
    batch.surfaces[:, Surface.ILM, None] = torch.where(distance < radius, floor.minimum(base), ilm)
    # The undercut edges have no single ILM row.
    batch.traced = batch.traced * ((distance < radius - 1) | (distance > 2 * radius))
    batch.add_finding("other_disease", distance < radius + 15)


def draw_traction(batch: BScanBatch) -> None:
    """Draw a posterior hyaloid that pulls the fovea up into a peak."""
    centre, radius = batch.fovea_column, batch.sample_uniform(5, 18)
    distance = ((batch.columns - centre).abs() - radius).clamp(min=0)
    swell_retina(
        batch, batch.sample_uniform(18, 45) * torch.exp(-distance / batch.sample_uniform(10, 25))
    )
    draw_cysts(
        batch, centre, radius + 6, batch.sample_uniform(0.1, 0.6), batch.sample_bernoulli(0.6)
    )
    ilm = batch.get_surface(Surface.ILM)
    peak = torch.where(distance == 0, ilm, ilm.amax(3, True)).amin(3, True)
    rise = batch.sample_uniform(5, 35) * (1 - torch.exp(-distance / 45))
    _draw_hyaloid(batch, peak - rise, batch.sample_uniform(0.35, 0.7))
    batch.add_finding("other_disease", distance < 15)


def draw_optic_disc(batch: BScanBatch) -> None:
    """Draw a gap in the outer layers under a rim of nerve fibres, with or without a cup."""
    columns, rows = batch.columns, batch.rows
    centre = len(columns) / 2 + batch.sample_uniform(-1, 1) * 150
    radius = batch.sample_uniform(25, 52)
    asymmetry = 1 + batch.sample_uniform(-0.6, 0.6) * torch.tanh((columns - centre) / 20)
    rim = batch.compute_dome(centre, radius * batch.sample_uniform(2, 4)) ** 2
    fibres = _thicken_nerve_fibres(batch, batch.sample_uniform(4, 35) * asymmetry * rim)

    cup = batch.compute_dome(
        centre + batch.sample_uniform(-8, 8), radius * batch.sample_uniform(0.4, 1.1)
    )
    ilm = batch.get_surface(Surface.ILM)
    depth = rows - ilm - batch.sample_uniform(0, 115) * cup ** batch.sample_uniform(0.7, 2.5)
    streaks = (1 + batch.sample_uniform(0.05, 0.35) * batch.sample_profile(6)).clamp(0.2, 1.3)
    fading = torch.exp(-depth.clamp(min=0) / batch.sample_uniform(20, 85))
    nerve = 0.1 + (fibres * batch.sample_uniform(0.6, 1) - 0.1) * fading * streaks
    nerve = nerve + 0.025 * batch.sample_noise(1.5, 1)
    head = torch.lerp(batch.tile_texture(ilm - 16), nerve, torch.sigmoid(depth))
    # The canal's wall slopes: the inner layers end further from its centre than the RPE does.
    height = (batch.get_surface(Surface.RPE_TOP) - rows).clamp(0, 47)
    distance = (columns - centre).abs()
    wall = radius + height * batch.sample_uniform(0, 0.5)
    canal = torch.sigmoid((wall - distance) / batch.sample_uniform(0.7, 4))
    batch.image = torch.lerp(batch.image, head, canal)
    batch.traced = batch.traced * (distance > radius + 20)
    batch.discard_label("disc", distance < radius + 20)
    batch.add_finding("disc", distance < radius - 5)
    batch.extents[:, CHANNELS.index("fovea"), None].masked_fill_(distance < radius + 25, 0)
    batch.labels[:, CHANNELS.index("fovea")] = torch.nan


def draw_unreadable_scan(batch: BScanBatch) -> None:
    """Draw what the quality rules can miss: a retina inverted, truncated, blurred or absent."""
    rows, image = batch.rows, batch.image
    middle = batch.surfaces[:, :: len(Surface) - 1].mean(1, True) + batch.sample_uniform(-6, 6)
    truncated = image * ((rows - middle) * batch.sample_uniform(-1, 1) > 0)
    texture = sum(
        batch.sample_uniform(0, 0.5) ** 2 * batch.sample_noise(*grain)
        for grain in ((1, 1), (5, 5), (24, 24), (70, 70), (40, 3))
    )
    slab = ((rows - middle).abs() < batch.sample_uniform(2, 13) ** 2).float()
    unlayered = torch.lerp(
        batch.sample_uniform(0, 0.2), batch.sample_uniform(0.4, 0.9) + texture, slab
    )
    rotated = image.transpose(2, 3)[:, :, : len(rows)].repeat(1, 1, 1, 2)[..., : image.shape[3]]
    noise = batch.sample_uniform(0.2, 0.3) * batch.sample_noise(1, 1)
    noisy = image * batch.sample_uniform(0.15, 0.4) + 0.2 + noise
    blurred = functional.interpolate(
        functional.avg_pool2d(image, (24, 12)), image.shape[2:], mode="bicubic"
    )
    choice, batch.image = batch.sample_uniform(0, 1), image.flip(2)
    variants = {0.3: truncated, 0.5: unlayered, 0.75: noisy, 0.85: blurred, 0.94: rotated}
    for lower_bound, variant in variants.items():
        batch.image = torch.where(choice > lower_bound, variant, batch.image)
    batch.traced = torch.zeros_like(batch.traced)
    batch.labels[:], batch.extents[:] = torch.nan, torch.nan
    batch.labels[:, CHANNELS.index("no_retina")] = 1


def draw_normal_variants(batch: BScanBatch) -> None:
    """Draw vessels, the thick fibre layer of outer slices and a detached hyaloid: no finding."""
    width, count = len(batch.columns), 8
    peripheral = ((batch.columns - batch.fovea_column).abs() / 40 - 0.5).clamp(0, 1)
    has_fovea = batch.extents[:, CHANNELS.index("fovea"), None].nan_to_num(1).amax(3, True)
    peripheral = torch.maximum(peripheral, 1 - has_fovea)
    vessels = batch.compute_dome(
        batch.sample_uniform(0, width, count), batch.sample_uniform(1.5, 6, count)
    )
    vessels = (vessels * batch.sample_bernoulli(0.55, count)).amax(1, True) * peripheral
    bundles = (
        batch.compute_dome(batch.sample_uniform(0, width, 2), batch.sample_uniform(30, 200, 2)) ** 2
    )
    bundles = (bundles * batch.sample_uniform(0, 22, 2)).amax(1, True) * batch.sample_bernoulli(0.6)
    _thicken_nerve_fibres(batch, bundles * peripheral + vessels * batch.sample_uniform(0, 5))
    ilm = batch.get_surface(Surface.ILM)
    below = torch.sigmoid((batch.rows - ilm - batch.sample_uniform(5, 14)) / 2.5)
    shadow = 1 - vessels * below * batch.sample_uniform(0.2, 0.85)
    batch.image = (batch.image - 0.09) * shadow + 0.09
    gap = batch.sample_uniform(0, 40) + batch.sample_profile(110) * 10
    level = batch.sample_uniform(0.15, 0.4) * batch.sample_bernoulli(0.3)
    _draw_hyaloid(batch, smooth_profile(ilm, 30) - gap, level)


def _draw_hyaloid(batch: BScanBatch, centre_rows: Tensor, level: Tensor) -> None:
    half_thickness = batch.sample_uniform(0.6, 1.6)
    line = batch.compute_coverage(centre_rows - half_thickness, centre_rows + half_thickness, 2)
    line = line * (batch.rows < batch.get_surface(Surface.ILM))
    batch.image = torch.maximum(batch.image, line * level * (1 + 0.2 * batch.sample_profile(5)))


def _thicken_nerve_fibres(batch: BScanBatch, height: Tensor) -> Tensor:
    """Raise the ILM by `height` rows of nerve fibres, and return their texture."""
    texture = batch.sample_uniform(0.55, 0.88) + batch.sample_uniform(
        0.02, 0.07
    ) * batch.sample_noise(2, 2)
    floor = batch.get_surface(Surface.ILM) + 2
    batch.shift_rows(height * (batch.rows < floor - height / 2))
    batch.image = torch.lerp(
        batch.image, texture, batch.compute_coverage(floor - height, floor, 1.5)
    )
    batch.surfaces[:, Surface.ILM, None] -= height
    return texture
