"""An acquisition's frames, sized for a page, with and without their overlays."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from maculink.reports.key_images import AcquisitionImages, KeyImage
from maculink.reports.rendering.overlay import (
    FrameOverlay,
    outline_fluid,
    overlay_heatmaps,
    resize_image,
)
from maculink_models.arrays import Pixels
from maculink_models.types import Kind

_MIN_RETINA_INTENSITY = 20
_MIN_FIELD_FRACTION = 0.2


@dataclass(frozen=True)
class Panel:
    """One frame at its display size. Each `render_*` returns None if it lacks its input."""

    pixels: Pixels | None
    """The whole frame."""
    overlay: FrameOverlay | None
    crop: tuple[slice, slice] = np.s_[:, :]
    """The part to display: all but a camera's black margins."""

    def render_plain(self) -> Pixels | None:
        return None if self.pixels is None else self.pixels[self.crop]

    def render_heatmaps(self) -> Pixels | None:
        if self.pixels is None or self.overlay is None:
            return None
        return overlay_heatmaps(self.pixels, self.overlay.heatmaps)[self.crop]

    def render_outlines(self) -> Pixels | None:
        if self.pixels is None or self.overlay is None or self.overlay.mask is None:
            return None
        return outline_fluid(self.pixels, self.overlay.mask)[self.crop]

    def render_evidence(self) -> Pixels | None:
        """Return the fluid outlines if there are any, or else the heatmaps."""
        return self.render_outlines() if self.has_outlines else self.render_heatmaps()

    @property
    def has_outlines(self) -> bool:
        return self.overlay is not None and self.overlay.has_outlines


def load_panel(
    images: AcquisitionImages,
    key_image: KeyImage,
    size: tuple[int, int],
    flagged_keys: Collection[str] | None,
) -> Panel:
    """Load `key_image` to fit `size` (width, height). With `flagged_keys=None`, load no overlay."""
    (pixels,) = images.load_frames([key_image])
    overlay = None if flagged_keys is None else images.load_overlay(key_image, flagged_keys)
    if pixels is None:
        return Panel(None, overlay)
    if key_image.instance.source.kind is Kind.OCT:
        return Panel(resize_image(pixels, *size), overlay)
    return fit_photograph(pixels, overlay, size)


def fit_photograph(pixels: Pixels, overlay: FrameOverlay | None, size: tuple[int, int]) -> Panel:
    """Scale a photograph so that its whole field fits `size`, keeping its aspect ratio."""
    rows, columns = pixels.shape[:2]
    top, bottom, left, right = _find_field_bounds(pixels)
    scale = min(size[0] / (right - left), size[1] / (bottom - top))

    def scale_length(length: int) -> int:
        return max(round(length * scale), 1)

    y, x = int(top * scale), int(left * scale)
    crop = np.s_[y : y + scale_length(bottom - top), x : x + scale_length(right - left)]
    return Panel(resize_image(pixels, scale_length(columns), scale_length(rows)), overlay, crop)


def _find_field_bounds(photograph: Pixels) -> tuple[int, int, int, int]:
    """Return the top, bottom, left and right of the region inside the camera's black margins."""
    rows, columns = photograph.shape[:2]
    step = max(min(rows, columns) // 96, 1)
    is_field = np.atleast_3d(photograph[::step, ::step]).max(axis=2) > _MIN_RETINA_INTENSITY
    if is_field.mean() < _MIN_FIELD_FRACTION:
        return 0, rows, 0, columns
    ys, xs = (np.flatnonzero(is_field.any(axis=axis)) * step for axis in (1, 0))
    return (
        max(int(ys[0]) - step, 0),
        min(int(ys[-1]) + step, rows),
        max(int(xs[0]) - step, 0),
        min(int(xs[-1]) + step, columns),
    )
