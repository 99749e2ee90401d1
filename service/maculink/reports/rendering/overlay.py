"""Heatmaps and fluid outlines on an image. Heat has a fixed scale, so no evidence is no colour."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np
from numpy.typing import NDArray

from maculink.domain.findings import FINDING_COLOURS, FLUID_DEFINITIONS, Colour
from maculink_models.arrays import SEGMENTATION_KEY, Heatmaps, Pixels
from maculink_models.types import FluidLabel

MIN_VISIBLE_HEAT = 64
"""Evidence up to this level, of 255, leaves the image unchanged."""
SUBPIXEL_BITS = 4

_MIN_OCCLUDING_HEAT = 112
_LEVELS = np.arange(256)
_OPACITY_BY_HEAT = np.interp(_LEVELS, (MIN_VISIBLE_HEAT, 208), (0, 1)).astype(np.float32)
_FILL_OPACITY = 0.22


@dataclass(frozen=True)
class FrameOverlay:
    """What may be drawn on one frame. Each array spans the whole frame, at any resolution."""

    heatmaps: Mapping[str, Pixels]
    """By finding key."""
    mask: Pixels | None = None
    """`FluidLabel` values. None if the model does not segment."""

    @property
    def has_outlines(self) -> bool:
        return self.mask is not None and bool(self.mask.any())


def select_frame_overlay(
    heatmaps: Heatmaps, frame_index: int, flagged_keys: Collection[str]
) -> FrameOverlay:
    """Select one frame's overlay from an instance's stored `heatmaps`.

    Only the findings in `flagged_keys` get colour. Where there is a mask, it replaces the heatmap
    of `fluid`.

    Raises:
        IndexError: If `heatmaps` has no frame `frame_index`.
    """
    masks = heatmaps.get(SEGMENTATION_KEY)
    selected = {
        key: heatmaps[key][frame_index]
        for key in flagged_keys
        if key in heatmaps and (key != "fluid" or masks is None)
    }
    if masks is None:
        return FrameOverlay(selected)
    return FrameOverlay(selected, filter_mask(masks[frame_index], flagged_keys))


def filter_mask(mask: Pixels, flagged_keys: Collection[str]) -> Pixels:
    """Clear IRF and SRF from `mask` unless `fluid` is flagged. A PED is not `fluid`."""
    return mask if "fluid" in flagged_keys else mask * (mask == FluidLabel.PED.value)


def overlay_heatmaps(pixels: Pixels, heatmaps: Mapping[str, Pixels]) -> Pixels:
    """Return `pixels` as RGB of the same size: in grey, so that all colour is evidence."""
    grey = to_greyscale(pixels)
    image = _to_rgb(grey)
    drawn_heat = np.zeros_like(grey)
    # The most urgent finding is drawn last, and covers the others unless its heat is low.
    for key, colour in reversed(FINDING_COLOURS.items()):
        if key not in heatmaps or heatmaps[key].max() <= MIN_VISIBLE_HEAT:
            continue
        heat = cv2.resize(heatmaps[key], grey.shape[::-1], interpolation=cv2.INTER_CUBIC)
        # One colour a pixel: blue mixed with amber is grey, which would read as no evidence.
        is_drawn = cv2.compare(
            heat, drawn_heat.clip(MIN_VISIBLE_HEAT, _MIN_OCCLUDING_HEAT), cv2.CMP_GT
        )
        x, y, width, height = cv2.boundingRect(is_drawn)
        if not width:
            continue
        region = np.s_[y : y + height, x : x + width]
        plain, opacity = _to_rgb(grey[region]), cv2.LUT(heat[region], _OPACITY_BY_HEAT)
        layer = cv2.blendLinear(cv2.LUT(plain, _build_palette(colour)), plain, opacity, 1 - opacity)
        cv2.copyTo(layer, is_drawn[region], image[region])
        cv2.copyTo(heat[region], is_drawn[region], drawn_heat[region])
    return image


def outline_fluid(pixels: Pixels, mask: Pixels) -> Pixels:
    """Return `pixels` as RGB, with each region of `mask` outlined and tinted in its colour."""
    image = _to_rgb(pixels) if pixels.ndim == 2 else pixels.copy()
    scale = np.divide(image.shape[1::-1], mask.shape[::-1])
    outlines = {}
    for fluid in reversed(FLUID_DEFINITIONS):
        region = (mask == fluid.mask_label.value).view(np.uint8)
        contours, _ = cv2.findContours(region, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        if contours:
            outlines[fluid.colour] = [to_fixed_point((c + 0.5) * scale - 0.5) for c in contours]
    if not outlines:
        return image
    filled = image.copy()
    for colour, paths in outlines.items():
        cv2.fillPoly(filled, paths, colour, cv2.LINE_8, SUBPIXEL_BITS)
    cv2.addWeighted(filled, _FILL_OPACITY, image, 1 - _FILL_OPACITY, 0, dst=image)
    thickness = 1 + image.shape[1] // 900
    for colour, paths in outlines.items():
        cv2.polylines(image, paths, True, colour, thickness, cv2.LINE_AA, SUBPIXEL_BITS)
    return image


@cache
def render_heat_legend(key: str, width: int, height: int) -> Pixels:
    """Return one finding's heat scale, from no evidence to the most, on mid-grey."""
    ramp = np.linspace(0, 255, width).astype(np.uint8)[np.newaxis]
    return overlay_heatmaps(np.full((height, width), 110, np.uint8), {key: ramp})


def resize_image(pixels: Pixels, width: int, height: int) -> Pixels:
    """Resize greyscale or RGB `pixels`. Repeated halving is fast and avoids aliasing."""
    while pixels.shape[1] >= 2 * width and pixels.shape[0] >= 2 * height:
        pixels = _resize_linear(pixels, pixels.shape[1] // 2, pixels.shape[0] // 2)
    if pixels.shape[:2] == (height, width):
        return pixels
    return _resize_linear(pixels, width, height)


def to_greyscale(pixels: Pixels) -> Pixels:
    return pixels if pixels.ndim == 2 else np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY))


def to_fixed_point(points: NDArray[np.floating]) -> NDArray[np.int32]:
    """Convert coordinates for OpenCV's drawing functions, whose `shift` is `SUBPIXEL_BITS`."""
    return np.ascontiguousarray(np.round(points * 2**SUBPIXEL_BITS), dtype=np.int32)


def _to_rgb(grey: Pixels) -> Pixels:
    return np.asarray(cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB))


def _resize_linear(pixels: Pixels, width: int, height: int) -> Pixels:
    return np.asarray(cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR))


@cache
def _build_palette(colour: Colour) -> Pixels:
    """A (256, 1, 3) table from dark to light in one hue, so that the lesion stays visible."""
    shades = [np.interp(_LEVELS, (0, 150, 255), (0.4 * c, c, 0.3 * c + 178)) for c in colour]
    return np.column_stack(shades).astype(np.uint8)[:, np.newaxis]
