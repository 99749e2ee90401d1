"""Finds the field of view in a camera's frame, whatever its resolution and margins."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from maculink_models.arrays import Pixels

type CvArray = NDArray[Any]
"""An array as OpenCV returns it: its stubs do not carry the element type."""

FIELD_PX = 512
_SEARCH_PX = 384
_MIN_CHROMA = 4
_RIM_PX = 4


@dataclass(frozen=True)
class Square:
    """A square in the frame's pixels. It extends past a frame that truncates the circle."""

    left: int
    top: int
    side: int


@dataclass(frozen=True)
class FieldOfView:
    pixels: Pixels
    """The square around the field of view, at FIELD_PX."""
    mask: Pixels
    """255 on the retina and 0 on the surround and the rim."""
    square: Square
    clutter: float
    """The area of text and graphics beside the field, as a fraction of the field's area."""


def find_field_of_view(rgb: Pixels) -> FieldOfView | None:
    """Return the largest coloured region of uint8 RGB (rows, columns, 3), or None if it is grey."""
    stride = max(1, min(rgb.shape[:2]) // _SEARCH_PX)
    small = np.ascontiguousarray(rgb[stride // 2 :: stride, stride // 2 :: stride])
    outline = _find_outline(small)
    if outline is None:
        return None
    (x, y), radius = cv2.minEnclosingCircle(outline)
    in_small = Square(round(x - radius), round(y - radius), round(2 * radius) + 1)
    square = Square(in_small.left * stride, in_small.top * stride, in_small.side * stride)

    mask = np.zeros((FIELD_PX, FIELD_PX), np.uint8)
    corners = (outline - (in_small.left, in_small.top) + 0.5) * (FIELD_PX / in_small.side) - 0.5
    cv2.fillConvexPoly(mask, np.rint(corners).astype(np.int32), 255)
    inner: CvArray = cv2.erode(mask, np.ones((3, 3), np.uint8), iterations=_RIM_PX, borderValue=0)
    pixels: CvArray = cv2.copyTo(_crop_and_resize(rgb, square), mask)
    return FieldOfView(
        pixels, inner, square, _count_clutter_pixels(small, in_small) / cv2.contourArea(outline)
    )


def _find_outline(rgb: Pixels) -> CvArray | None:
    red, green, blue = cv2.split(cv2.blur(rgb, (3, 3)))
    brightest = cv2.max(cv2.max(red, green), blue)
    chroma = brightest - cv2.min(cv2.min(red, green), blue)
    # A camera's surround is never quite black, and is brighter in a brighter image.
    floor = np.clip(int(brightest.max()) // 10, 6, 20)
    coloured = ((brightest > floor) & (chroma >= _MIN_CHROMA)).astype(np.uint8)
    # The opening removes text, and its larger erosion undoes the spread of the blur.
    coloured_areas = cv2.dilate(cv2.erode(coloured, np.ones((11, 11))), np.ones((9, 9)))
    contours, _ = cv2.findContours(coloured_areas, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    largest = max(contours, key=cv2.contourArea, default=None)
    if largest is None or cv2.contourArea(largest) == 0:
        return None
    return cv2.convexHull(largest)


def _crop_and_resize(rgb: Pixels, square: Square) -> CvArray:
    top, left = max(square.top, 0), max(square.left, 0)
    visible = rgb[top : square.top + square.side, left : square.left + square.side]
    pad_top, pad_left = top - square.top, left - square.left
    pad_bottom, pad_right = (
        square.side - pad_top - visible.shape[0],
        square.side - pad_left - visible.shape[1],
    )
    padded = cv2.copyMakeBorder(
        visible, pad_top, pad_bottom, pad_left, pad_right, cv2.BORDER_CONSTANT
    )
    # Area interpolation would blur an image that is already near FIELD_PX.
    method = cv2.INTER_AREA if square.side > 1.25 * FIELD_PX else cv2.INTER_CUBIC
    return cv2.resize(padded, (FIELD_PX, FIELD_PX), interpolation=method)


def _count_clutter_pixels(rgb: Pixels, square: Square) -> int:
    """Count the pixels that differ from the surround, in components apart from `square`."""
    inside = np.zeros(rgb.shape[:2], bool)
    rows = slice(max(square.top, 0), square.top + square.side)
    inside[rows, max(square.left, 0) : square.left + square.side] = True
    grey = np.asarray(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), np.uint8)
    surround = int(np.bincount(grey[~inside], minlength=1).argmax())
    is_foreground = (np.abs(grey.astype(np.int16) - surround) > 40) | inside
    _, components = cv2.connectedComponents(is_foreground.astype(np.uint8))
    return int((is_foreground & (components != components[inside][0])).sum())
