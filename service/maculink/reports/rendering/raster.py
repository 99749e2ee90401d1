"""Draw canvases as one RGB image."""

import math
from collections.abc import Sequence
from functools import lru_cache

import cv2
import numpy as np
from PIL import Image, ImageDraw

from maculink.reports.rendering import fonts
from maculink.reports.rendering.canvas import (
    BoxShape,
    Canvas,
    CircleShape,
    ImageShape,
    LineShape,
    Shape,
    TextShape,
)
from maculink.reports.rendering.overlay import SUBPIXEL_BITS, resize_image, to_fixed_point

_SUPERSAMPLING = 4


def render_raster(sections: Sequence[Canvas]) -> Image.Image:
    """Stack `sections`, which share one theme, from top to bottom."""
    theme = sections[0].theme
    page = Image.new("RGB", (theme.width, sum(s.height for s in sections)), theme.background)
    top = 0
    for section in sections:
        for shape in section.shapes:
            _draw_shape(page, shape, top)
        top += section.height
    return page


def _draw_shape(page: Image.Image, shape: Shape, top: int) -> None:
    match shape:
        case TextShape(bounds, text, font, colour):
            page.paste(colour, (bounds.x, top + bounds.y), fonts.render_text_mask(text, font))
        case BoxShape((x, y, width, height), colour, radius):
            mask = _render_rounded_mask(width, height, radius) if radius else None
            page.paste(colour, (x, top + y, x + width, top + y + height), mask)
        case ImageShape((x, y, width, height), pixels):
            page.paste(Image.fromarray(resize_image(pixels, width, height)), (x, top + y))
        case CircleShape((x, y), radius, colour, is_filled):
            mask = _render_circle_mask(radius, is_filled)
            corner = round(x - mask.width / 2), round(top + y - mask.height / 2)
            page.paste(colour, corner, mask)
        case LineShape(points, colour, width):
            vertices = np.array(points)
            left, upper = np.floor(vertices.min(axis=0)).astype(int) - width
            columns, rows = np.ceil(np.ptp(vertices, axis=0)).astype(int) + 2 * width + 2
            coverage = np.zeros((rows, columns), np.uint8)
            # OpenCV puts integer coordinates at pixel centres; a canvas puts them at corners.
            path = to_fixed_point(vertices - (left + 0.5, upper + 0.5))
            cv2.polylines(coverage, [path], False, 255, width, cv2.LINE_AA, SUBPIXEL_BITS)
            page.paste(colour, (int(left), top + int(upper)), Image.fromarray(coverage))


@lru_cache(maxsize=128)
def _render_rounded_mask(width: int, height: int, radius: int) -> Image.Image:
    """Supersampled, because Pillow does not antialias shapes."""
    mask = Image.new("L", (width * _SUPERSAMPLING, height * _SUPERSAMPLING))
    bounds = 0, 0, mask.width - 1, mask.height - 1
    ImageDraw.Draw(mask).rounded_rectangle(bounds, radius * _SUPERSAMPLING, 255)
    return mask.reduce(_SUPERSAMPLING)


@lru_cache(maxsize=32)
def _render_circle_mask(radius: float, is_filled: bool) -> Image.Image:
    size = 2 * math.ceil(radius + 1) * _SUPERSAMPLING
    mask = Image.new("L", (size, size))
    ImageDraw.Draw(mask).circle(
        ((size - 1) / 2, (size - 1) / 2),
        radius * _SUPERSAMPLING,
        fill=255 if is_filled else None,
        outline=255,
        width=_SUPERSAMPLING + 1,
    )
    return mask.reduce(_SUPERSAMPLING)
