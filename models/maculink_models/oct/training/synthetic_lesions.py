"""Lesions of the outer retina and oedema, drawn into real traced B-scans with exact ground truth.

Each `draw_*` function changes a batch in place. Lengths are in band pixels: 6.4 µm per row and
20 µm per column.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from maculink_models.oct.anatomy import Surface
from maculink_models.oct.training.bscan_batch import BScanBatch, compute_slope, smooth_profile

_PHOTORECEPTOR_ROWS = 10
"""From the external limiting membrane to the top of the RPE."""


@dataclass(frozen=True)
class OuterLesion:
    """Per-column heights in rows, stacked upwards from Bruch's membrane, and two 0-1 weights."""

    sub_rpe: Tensor
    material: Tensor
    """Subretinal hyperreflective material: fibrin, blood or a scar."""
    srf: Tensor
    sub_rpe_level: Tensor
    """Grey level under the RPE."""
    rpe_loss: Tensor
    photoreceptor_loss: Tensor


def draw_drusen(batch: BScanBatch) -> None:
    """Draw dry AMD: drusen, and in some images atrophy."""
    drusen = _sample_drusen(batch)
    centre, radius = _sample_centre(batch), batch.sample_uniform(8, 60)
    atrophy = (4 * batch.compute_dome(centre, radius)).clamp(max=1) * batch.sample_bernoulli(0.2)
    drusen = drusen * (1 - atrophy)
    thinning = (drusen / 12).clamp(max=1) * batch.sample_uniform(0, 0.9)
    level, zero = batch.sample_uniform(0.32, 0.68), torch.zeros_like(drusen)
    lesion = OuterLesion(drusen, zero, zero, level, atrophy, torch.maximum(atrophy, thinning))
    _render_outer_lesion(batch, lesion)
    batch.discard_label("wet_amd", drusen > 14)
    batch.add_finding("amd", (drusen > 1.5) | (atrophy > 0.5))


def draw_neovascular_lesion(batch: BScanBatch) -> None:
    """Draw a PED, subretinal material or a scar, with SRF beside or above it in about half."""
    size, centre = batch.sample_uniform(0, 1) ** 1.15, _sample_centre(batch)
    radius = (14 + 85 * size) * batch.sample_uniform(0.7, 1.3)
    serous = batch.sample_bernoulli(0.25)
    roughness = (1 - 0.85 * serous) * batch.sample_uniform(0.2, 1)
    flatness = torch.maximum(batch.sample_uniform(0.2, 1), serous * batch.sample_uniform(0.6, 1.3))
    ped = _sample_mound(batch, centre, radius, (14 + 70 * size) * flatness, roughness)
    ped = ped * batch.sample_bernoulli(0.85)
    drusen = _sample_drusen(batch) * batch.sample_bernoulli(0.35)

    has_material = torch.maximum(batch.sample_bernoulli(0.45), 1 - ped.amax(3, True).sign())
    material = has_material * _sample_mound(
        batch,
        centre + radius * batch.sample_uniform(-0.6, 0.6),
        radius * batch.sample_uniform(0.5, 1.3),
        (8 + 46 * size) * batch.sample_uniform(0.3, 1),
        batch.sample_uniform(0.2, 1),
    )
    sub_rpe = torch.maximum(ped, drusen)
    srf = _sample_srf(batch, sub_rpe + material, centre, radius) * batch.sample_bernoulli(0.55)

    scar = batch.sample_bernoulli(0.5) * (material / 5).clamp(max=1)
    breaks = (batch.sample_profile(14) - 0.6).clamp(0, 1) * (ped > 4) * batch.sample_bernoulli(0.4)
    damage = smooth_profile(((ped + 2 * material + srf) / 8).clamp(max=1), 5)
    photoreceptor_loss = torch.maximum(damage * batch.sample_uniform(0.2, 1.4), scar).clamp(0, 1)
    level = torch.lerp(batch.sample_uniform(0.3, 0.72), batch.sample_uniform(0.05, 0.2), serous)
    rpe_loss = torch.maximum(scar * batch.sample_uniform(0.5, 1), breaks)
    _render_outer_lesion(
        batch, OuterLesion(sub_rpe, material, srf, level, rpe_loss, photoreceptor_loss)
    )
    extent = ped + material > 2
    batch.discard_label("wet_amd", extent | (srf > 1))
    batch.discard_label("amd", srf > 1)
    batch.add_finding("amd", extent | (drusen > 1.5))
    batch.add_finding("wet_amd", extent & ((material + srf).amax(3, True) > 8))


def draw_serous_detachment(batch: BScanBatch) -> None:
    """Draw SRF with no PED. Its cause is ambiguous, so the disease labels become unknown."""
    size = batch.sample_uniform(0, 1) ** 2
    radius = (10 + 70 * size) * batch.sample_uniform(0.7, 1.5)
    srf = (4 + 55 * size) * batch.sample_uniform(0.6, 1.1)
    srf = srf * batch.compute_dome(_sample_centre(batch), radius) ** batch.sample_uniform(0.7, 1.6)
    zero = torch.zeros_like(srf)
    loss = (srf / 6).clamp(max=1) * batch.sample_uniform(0, 0.8)
    _render_outer_lesion(batch, OuterLesion(zero, zero, srf, zero, zero, loss))
    for channel in ("amd", "wet_amd", "other_disease"):
        batch.discard_label(channel, srf > 1)


def draw_oedema(batch: BScanBatch) -> None:
    """Swell the retina, and add cysts to most images. The rest are hard negatives."""
    size = batch.sample_uniform(0, 1) ** 1.7
    # Oedema lies over an outer lesion if there is one.
    elevation = batch.get_surface(Surface.BRUCH_MEMBRANE) - batch.get_surface(Surface.RETINA_BASE)
    centre = torch.where(
        elevation.amax(3, True) > 12,
        elevation.argmax(3, True) + batch.sample_uniform(-30, 30),
        _sample_centre(batch),
    )
    radius = (12 + 65 * size) * batch.sample_uniform(0.7, 1.4)
    swelling = (3 + 60 * size) * batch.sample_uniform(0.5, 1.1)
    swell_retina(batch, swelling * batch.compute_dome(centre, 1.6 * radius + 15) ** 2)
    draw_cysts(batch, centre, radius, size, batch.sample_bernoulli(0.88))
    _draw_foci(batch, batch.compute_dome(centre, 2 * radius) * batch.sample_bernoulli(0.4))


def swell_retina(batch: BScanBatch, height: Tensor) -> None:
    """Raise the ILM by `height` rows, stretching the outer nuclear layer most."""
    ilm = batch.get_surface(Surface.ILM)
    height = torch.minimum(height, (ilm - 4).clamp(min=0))
    floor = torch.maximum(batch.get_surface(Surface.RETINA_BASE) - _PHOTORECEPTOR_ROWS, ilm + 2)
    span = (floor - ilm) * batch.sample_uniform(0.35, 0.9) + height
    batch.shift_rows(height * ((floor - batch.rows) / span).clamp(0, 1))
    batch.surfaces[:, Surface.ILM, None] -= height


def draw_cysts(
    batch: BScanBatch, centre: Tensor, radius: Tensor, size: Tensor, enabled: Tensor
) -> None:
    """Draw cysts within `radius` columns of `centre`. `size` runs from 0 to 1."""
    ilm, base = batch.get_surface(Surface.ILM), batch.get_surface(Surface.RETINA_BASE)
    top, bottom = ilm + batch.sample_uniform(2, 7), base - batch.sample_uniform(2, 10)
    depth = (batch.rows - top) / (bottom - top).clamp(min=8)
    lateral = batch.compute_dome(centre, radius)

    # Thresholding |noise| leaves thin septa along its zero crossings.
    is_coarse = batch.sample_uniform(0, 1) < 0.25 + 0.6 * size
    cells = torch.where(is_coarse, batch.sample_noise(34, 6), batch.sample_noise(13, 3.2)).abs()
    inner = 1 - ((depth - batch.sample_uniform(0.22, 0.42)) / batch.sample_uniform(0.1, 0.2)) ** 2
    outer = 1 - ((depth - batch.sample_uniform(0.55, 0.7)) / batch.sample_uniform(0.15, 0.32)) ** 2
    layer_choice = batch.sample_uniform(0, 1)
    envelope = torch.maximum(inner * (layer_choice < 0.75), outer * (layer_choice > 0.3))
    envelope = envelope.clamp(min=0) * lateral.sqrt()
    field = cells.clamp(max=1.1) * envelope - batch.sample_uniform(0.15, 0.5)
    clustered = (field * 7 + 0.5).clamp(0, 1) * batch.sample_bernoulli(0.8)

    count = 3
    half_width = (2.2 + 20 * size) * batch.sample_uniform(0.5, 1.3, count)
    x = centre + batch.sample_uniform(-1, 1, count) * (0.5 * radius + 3)
    half_height = (0.12 + 0.4 * size.sqrt()) * batch.sample_uniform(0.6, 1.1, count)
    y = 0.5 + (0.5 - half_height) * batch.sample_uniform(-0.8, 0.6, count)
    distances = ((batch.columns - x) / half_width) ** 2 + ((depth - y) / half_height) ** 2
    is_drawn = batch.sample_bernoulli(0.55, count)
    smallest = (distances + 9 * (1 - is_drawn)).topk(2, dim=1, largest=False)[0]
    nearest, second = smallest[:, :1], smallest[:, 1:]
    edge = 1 - nearest + 0.12 * batch.sample_noise(9, 5)
    septum = ((second - nearest) * (2 + 6 * size) - 0.3).clamp(0, 1)
    rounded = (edge * (2.5 + 5 * size) + 0.5).clamp(0, 1) * septum
    cysts = torch.maximum(rounded, clustered * (-3 * edge).clamp(0, 1))
    cysts = cysts * batch.compute_coverage(top, bottom, 2) * enabled

    # A cyst must be darker than the tissue that it replaces, or its label cannot be learnt.
    texture, weights = _sample_fluid_texture(batch), cysts / (cysts.sum((2, 3), True) + 1e-3)
    max_level = (batch.image * weights).sum((2, 3), True) * batch.sample_uniform(0.5, 0.72)
    texture = texture - (texture.mean((2, 3), True) - max_level).clamp(min=0)
    batch.image = torch.lerp(batch.image, texture, cysts)
    # Fluid attenuates less than tissue, so the layers under a cyst are brighter.
    batch.image = batch.image * (
        1 + (cysts.cumsum(2) / 40).clamp(max=1) * batch.sample_uniform(-0.2, 0.2)
    )
    # Graders outline a cluster of cysts together with its thin septa.
    outline = (functional.avg_pool2d(cysts, 3, 1, 1) * 2.5 - 0.25).clamp(0, 1)
    batch.fluid[:, :1] = torch.maximum(cysts, outline)


def _render_outer_lesion(batch: BScanBatch, lesion: OuterLesion) -> None:
    fluid_texture, speckle = _sample_fluid_texture(batch), _extract_speckle(batch)
    ilm, base, rpe_top, rpe_base, bruch = batch.surfaces.split(1, dim=1)  # type: ignore[no-untyped-call]
    rpe_rows = ((rpe_top + rpe_base) / 2).round().long().clamp(0, len(batch.rows) - 1)
    rpe_level = batch.image.gather(2, rpe_rows).mean(3, keepdim=True)

    # The inner retina drapes over the lesion, and flattening lowers the whole column.
    subretinal = lesion.material + lesion.srf
    lift = lesion.sub_rpe + subretinal
    thickness = (base - ilm).clamp(min=8)
    drape = smooth_profile(lift, batch.sample_uniform(5, 18)) * batch.sample_uniform(0.75, 1.15)
    drape = drape - 12 * smooth_profile(lesion.rpe_loss, 6) * batch.sample_uniform(0, 1)
    drape = drape + functional.softplus(lift - 0.45 * thickness - drape, beta=0.3)
    sink = smooth_profile(lift, 40) * batch.sample_uniform(0.55, 1)
    ilm, base = ilm - drape + sink, base - lift + sink
    rpe_top, rpe_base = rpe_top - lesion.sub_rpe + sink, rpe_base - lesion.sub_rpe + sink
    bruch = bruch + sink
    rows, floor = batch.rows, base - _PHOTORECEPTOR_ROWS / 2
    inner_weight = ((floor - rows) / ((floor - ilm) * 0.75).clamp(min=2)).clamp(0, 1)
    batch.shift_rows(
        lesion.sub_rpe * (rows < bruch - lesion.sub_rpe / 2)
        + subretinal * (rows < rpe_top - subretinal / 2)
        + (drape - lift) * inner_weight
        - sink
    )

    mottle, streaks = batch.sample_noise(3, 3), batch.sample_profile(3)
    lamellae = batch.sample_noise(4, 16) * batch.sample_uniform(0, 0.09)
    outer_level = batch.sample_uniform(0.2, 0.46) + speckle + 0.03 * mottle
    photoreceptors = batch.compute_coverage(base - _PHOTORECEPTOR_ROWS - 2, base, 3)
    image = torch.lerp(batch.image, outer_level, photoreceptors * lesion.photoreceptor_loss)

    # Detached outer segments elongate, which gives SRF a ragged roof.
    fringe = (batch.sample_uniform(0, 5) + batch.sample_uniform(0, 1.8) * streaks).clamp(min=0)
    roof = base + torch.minimum(fringe, 0.3 * lesion.srf)
    material_top = rpe_top - lesion.material
    fringe_level = batch.sample_uniform(0.35, 0.75) + speckle + 0.08 * mottle
    image = torch.lerp(
        image, fringe_level, batch.compute_coverage(base - 1, roof + 1) * (lesion.srf > 1)
    )
    srf = batch.compute_coverage(roof, material_top, 1.8) * (lesion.srf > 0.01)
    image = torch.lerp(image, fluid_texture, srf)

    material_level = batch.sample_uniform(0.36, 0.85) + speckle + lamellae
    material_level = material_level + batch.sample_uniform(0.01, 0.07) * batch.sample_noise(12, 9)
    material = batch.compute_coverage(material_top, rpe_top, 2) * (lesion.material > 0.01)
    image = torch.lerp(image, material_level, material)

    fading = torch.exp((rpe_base - rows).clamp(max=0) * batch.sample_uniform(0, 0.3) ** 3)
    solid = (lesion.sub_rpe_level + speckle + lamellae) * fading
    cleft = batch.sample_uniform(0.3, 0.8) * lesion.sub_rpe * batch.sample_bernoulli(0.15)
    solid = solid * (1 - 0.7 * batch.compute_coverage(bruch - cleft + 4, bruch, 3))
    sub_rpe = batch.compute_coverage(bruch - lesion.sub_rpe, bruch, 1.5)
    image = torch.lerp(image, torch.maximum(solid, fluid_texture), sub_rpe)

    # On a steep wall the RPE spans more rows; over a PED it is also irregular.
    detached = (lesion.sub_rpe / 6).clamp(max=1)
    widening = compute_slope(lesion.sub_rpe) + detached * batch.sample_profile(
        3
    ).abs() * batch.sample_uniform(0, 1.5)
    rpe_base = torch.minimum(rpe_base + widening, bruch)
    rpe = batch.compute_coverage(rpe_top, rpe_base, 1.8)
    rpe_texture = rpe_level * batch.sample_uniform(0.8, 1.05) + speckle + 0.07 * mottle
    image = torch.lerp(image, rpe_texture, rpe * detached * 0.8)
    remnant = torch.lerp(outer_level, material_level, (lesion.material / 3).clamp(max=1))
    image = torch.lerp(image, remnant, rpe * lesion.rpe_loss)
    visibility = batch.sample_uniform(0.2, 1) * torch.exp(-lift / batch.sample_uniform(15, 90))
    membrane = batch.compute_coverage(bruch - 1.6, bruch, 1.4) * torch.maximum(
        detached, lesion.rpe_loss
    )
    image = torch.lerp(image, 0.8 * rpe_level + speckle, membrane * visibility)

    # Lesions shadow the choroid, RPE loss brightens it, and oblique tissue reflects less.
    shadow = (lesion.sub_rpe + lesion.material) * batch.sample_uniform(0, 0.33) ** 3
    gain = torch.exp(lesion.rpe_loss * batch.sample_uniform(0, 0.8) - shadow)
    gain = gain * (1 + streaks * (lift / 10).clamp(max=1) * batch.sample_uniform(0, 0.2))
    onset = ((rows - bruch) / (0.7 * (bruch - rpe_base) + 2) + 1).clamp(0, 1)
    obliquity = (compute_slope(smooth_profile(lift, 4)) / 2).clamp(max=1) * batch.sample_uniform(
        0, 0.4
    )
    gain = torch.lerp(1 - obliquity * batch.compute_coverage(ilm, base, 4), gain, onset)
    attenuated = torch.lerp(fluid_texture.clamp(max=0.3), image, gain.clamp(0, 1))
    batch.image = attenuated + (image - 0.1).clamp(min=0) * (gain - 1).clamp(min=0)

    batch.surfaces = torch.cat([ilm, roof, rpe_top, rpe_base, bruch], dim=1).cummax(dim=1)[0]
    batch.fluid[:, 1:] = srf
    _draw_foci(batch, (lift / 15).clamp(max=1) * batch.sample_bernoulli(0.35))


def _sample_drusen(batch: BScanBatch) -> Tensor:
    """Sample up to 9 mounds, 0.14 to 0.8 mm wide and 20 to 120 µm high."""
    count = 9
    size = batch.sample_uniform(0, 1, count) * batch.sample_uniform(0.1, 1)
    centres = _sample_centre(batch) + batch.sample_uniform(-1, 1, count) * batch.sample_uniform(
        10, 100
    )
    radii = (4 + 13 * size) * batch.sample_uniform(0.8, 1.3, count)
    domes = batch.compute_dome(centres.clamp(12, len(batch.columns) - 12), radii)
    is_drawn = batch.sample_uniform(0, 1, count) < batch.sample_uniform(0, 1)
    is_drawn[:, 0] = True
    return ((3.5 + 15 * size) * domes ** batch.sample_uniform(0.8, 2) * is_drawn).amax(1, True)


def _sample_mound(
    batch: BScanBatch, centre: Tensor, radius: Tensor, height: Tensor, roughness: Tensor
) -> Tensor:
    dome = batch.compute_dome(centre, radius) ** batch.sample_uniform(0.6, 1.6)
    mound = height * dome * (1 + 0.35 * roughness * batch.sample_profile(22)).clamp(min=0.15)
    ripple = 1.5 * roughness * batch.sample_profile(6) * (mound / 5).clamp(max=1)
    return (mound + ripple).clamp(0, 95)


def _sample_srf(batch: BScanBatch, floor: Tensor, centre: Tensor, radius: Tensor) -> Tensor:
    """Sample the gap between `floor` and a smooth retina that the lesion and the fluid lift."""
    size = batch.sample_uniform(0, 1) ** 2.2
    pocket_centre = centre + radius * batch.sample_uniform(-1.2, 1.2)
    dome = batch.compute_dome(pocket_centre, (12 + 70 * size) * batch.sample_uniform(0.8, 1.6))
    tent = smooth_profile(floor, batch.sample_uniform(5, 16)) * batch.sample_uniform(0.8, 1.25)
    roof = (4 + 36 * size) * dome ** batch.sample_uniform(0.7, 1.4) + tent * (3 * dome).clamp(max=1)
    gap = (roof - floor).clamp(min=0)
    return gap * (gap.amax(3, True) > 3)


def _sample_centre(batch: BScanBatch) -> Tensor:
    centre = batch.fovea_column + batch.sample_uniform(-1, 1) ** 3 * 125
    return centre.clamp(10, len(batch.columns) - 10)


def _draw_foci(batch: BScanBatch, density: Tensor) -> None:
    """Draw hyperreflective foci and exudates in the outer retina, with their shadows."""
    base = batch.get_surface(Surface.RETINA_BASE)
    region = batch.compute_coverage(base - batch.sample_uniform(8, 30), base, 4) * (density > 0.2)
    foci = ((batch.sample_noise(3, 2) - batch.sample_uniform(1.3, 2.4)) * 3).clamp(0, 1) * region
    shadow = torch.exp(-foci.cumsum(2) * batch.sample_uniform(0, 0.1))
    batch.image = torch.lerp(
        (batch.image - 0.1) * shadow + 0.1, batch.sample_uniform(0.65, 1), foci
    )


def _sample_fluid_texture(batch: BScanBatch) -> Tensor:
    """Return the image's own vitreous, made turbid in some images."""
    vitreous = batch.tile_texture(batch.get_surface(Surface.ILM) - 16)
    mean = vitreous.mean(dim=(2, 3), keepdim=True)
    turbidity = batch.sample_uniform(0, 1) ** 2.5
    deviation = (vitreous - mean).clamp(-0.12, 0.12) + 0.6 * turbidity * _extract_speckle(batch)
    return mean.clamp(0.06, 0.2) + 0.17 * turbidity + deviation


def _extract_speckle(batch: BScanBatch) -> Tensor:
    """Return zero-mean speckle from the image's own inner retina."""
    tissue = batch.tile_texture(batch.get_surface(Surface.ILM) + 9)
    return (tissue - tissue.roll(2, dims=3)) * 0.7
