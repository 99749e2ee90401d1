"""Colour appears where the evidence is, and nowhere else."""

import numpy as np
import pytest

from maculink.domain.findings import FLUID_DEFINITIONS
from maculink.reports.rendering.overlay import (
    MIN_VISIBLE_HEAT,
    FrameOverlay,
    outline_fluid,
    overlay_heatmaps,
)
from maculink.reports.rendering.panels import fit_photograph
from tests.reports.factories import make_fluid_mask, make_heat_spot
from tests.reports.image_checks import find_colour_centroid, find_coloured_pixels

GREY = np.full((160, 320), 100, np.uint8)
# Machado, Oliveira and Fernandes 2009, at full severity.
PROTANOPIA = [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]]
DEUTERANOPIA = [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]]
TRITANOPIA = [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]]


def make_uniform_heat(level):
    return np.full((4, 4), level, np.uint8)


def test_weak_evidence_is_not_rescaled():
    heat = make_heat_spot(6, 10) // (256 // MIN_VISIBLE_HEAT)
    assert (overlay_heatmaps(GREY, {"fluid": heat}) == 100).all()


def test_saturation_increases_with_evidence():
    heats = [{"amd": make_uniform_heat(level)} for level in (0, 100, 160, 255)]
    saturations = [np.ptp(overlay_heatmaps(GREY, heat)) for heat in heats]
    assert saturations == sorted(set(saturations))


def test_colour_is_aligned_with_lesion():
    image = overlay_heatmaps(GREY, {"fluid": make_heat_spot(6, 10)})
    assert find_colour_centroid(image) == pytest.approx((64.5, 104.5), abs=1)


def test_retina_stays_visible_under_maximum_heat():
    ramp = np.arange(0, 256, 16, dtype=np.uint8)[np.newaxis]
    image = overlay_heatmaps(ramp, {"fluid": make_uniform_heat(255)})
    assert (np.diff(image.sum(axis=2, dtype=int)) > 10).all()


def test_fluid_covers_amd():
    fluid = {"fluid": make_uniform_heat(255)}
    both = fluid | {"amd": make_uniform_heat(255)}
    assert np.array_equal(overlay_heatmaps(GREY, both), overlay_heatmaps(GREY, fluid))


def test_two_findings_never_blend():
    amd, fluid = {"amd": make_uniform_heat(255)}, {"fluid": make_heat_spot(6, 10)}
    both = overlay_heatmaps(GREY, amd | fluid)
    is_amd, is_fluid = ((both == overlay_heatmaps(GREY, h)).all(axis=2) for h in (amd, fluid))
    assert (is_amd | is_fluid).all()
    assert find_coloured_pixels(both).all()


def test_photograph_is_converted_to_grey():
    photograph = np.full((9, 9, 3), (230, 150, 20), np.uint8)
    assert not find_coloured_pixels(overlay_heatmaps(photograph, {})).any()


@pytest.mark.parametrize("vision", [np.eye(3), PROTANOPIA, DEUTERANOPIA, TRITANOPIA])
def test_colours_are_distinct_with_colour_vision_deficiency(vision):
    heats = [{key: make_uniform_heat(255)} for key in ("wet_amd", "amd", "other_disease")]
    heat_colours = [overlay_heatmaps(GREY, heat)[0, 0] for heat in heats]
    for colours in (heat_colours, [fluid.colour for fluid in FLUID_DEFINITIONS]):
        linear = (np.array([(100, 100, 100), *colours]) / 255) ** 2.2
        seen = 255 * (linear @ np.transpose(vision)).clip(0, 1) ** (1 / 2.2)
        assert min(np.linalg.norm(a - b) for i, a in enumerate(seen) for b in seen[:i]) > 50


def test_cropping_black_margins_keeps_heatmap_aligned():
    pixels = np.zeros((960, 1920, 3), np.uint8)
    pixels[:, 480:1440] = 100
    pixels[360:420, 600:660] = 255
    panel = fit_photograph(pixels, FrameOverlay({"amd": make_heat_spot(6, 10)}), (400, 400))
    plain = panel.render_plain()
    assert min(plain.shape[:2]) > 380
    expected = np.argwhere(plain[..., 0] > 200).mean(axis=0)
    assert find_colour_centroid(panel.render_heatmaps()) == pytest.approx(expected, abs=4)


@pytest.mark.parametrize("shape", [(496, 512), (224, 348), (496, 1536)])
@pytest.mark.parametrize("fluid", FLUID_DEFINITIONS, ids=lambda fluid: fluid.key)
def test_outline_follows_mask_in_colour_of_its_type(fluid, shape):
    mask = make_fluid_mask()
    mask[mask != fluid.mask_label] = 0
    image = outline_fluid(np.full(shape, 100, np.uint8), mask).astype(int)
    outline = np.argwhere(np.abs(image - fluid.colour).max(axis=2) < 90)
    region, scale = np.argwhere(mask), np.divide(shape, mask.shape)
    assert outline.min(axis=0) == pytest.approx(region.min(axis=0) * scale, abs=3)
    assert outline.max(axis=0) == pytest.approx((region.max(axis=0) + 1) * scale, abs=4)


def test_empty_mask_leaves_image_unchanged():
    assert (outline_fluid(GREY, np.zeros((8, 8), np.uint8)) == 100).all()
