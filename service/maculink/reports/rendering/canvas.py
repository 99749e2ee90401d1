"""A display list in pixel coordinates, which `raster` and `pdf` both draw.

The origin is the top left. A canvas is one full-width section of a page.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from maculink.domain.findings import Colour
from maculink.reports.rendering import fonts
from maculink.reports.rendering.fonts import FontSpec
from maculink.reports.rendering.theme import Theme
from maculink_models.arrays import Pixels

type Point = tuple[float, float]
type Alignment = Literal["left", "centre", "right"]


class Rectangle(NamedTuple):
    x: int
    y: int
    width: int
    height: int


class BoxShape(NamedTuple):
    bounds: Rectangle
    colour: Colour
    radius: int


class ImageShape(NamedTuple):
    bounds: Rectangle
    pixels: Pixels


class TextShape(NamedTuple):
    bounds: Rectangle
    text: str
    font: FontSpec
    colour: Colour
    alignment: Alignment
    source_text: str | None
    """The text that this line stands for, where that could not be shown whole."""


class LineShape(NamedTuple):
    points: Sequence[Point]
    colour: Colour
    width: int


class CircleShape(NamedTuple):
    centre: Point
    radius: float
    colour: Colour
    is_filled: bool


type Shape = BoxShape | ImageShape | TextShape | LineShape | CircleShape


@dataclass
class Canvas:
    """Collects shapes in drawing order. The caller sets `height` once everything is placed."""

    theme: Theme
    height: int = 0
    shapes: list[Shape] = field(default_factory=list)

    def draw_box(
        self, x: int, y: int, width: int, height: int, colour: Colour, radius: int = 0
    ) -> None:
        self.shapes.append(BoxShape(Rectangle(x, y, width, height), colour, radius))

    def draw_image(self, bounds: Rectangle, pixels: Pixels) -> None:
        """Draw greyscale or RGB `pixels`, scaled to fill `bounds`."""
        self.shapes.append(ImageShape(bounds, pixels))

    def draw_line(self, points: Sequence[Point], colour: Colour, width: int = 1) -> None:
        self.shapes.append(LineShape(points, colour, width))

    def draw_circle(
        self, centre: Point, radius: float, colour: Colour, *, is_filled: bool = True
    ) -> None:
        self.shapes.append(CircleShape(centre, radius, colour, is_filled))

    def draw_text(
        self,
        x: int,
        y: int,
        text: str,
        font: FontSpec,
        colour: Colour | None = None,
        *,
        max_width: int | None = None,
        alignment: Alignment = "left",
        source_text: str | None = None,
    ) -> int:
        """Draw one line whose top is at `y`, anchored at `x` according to `alignment`.

        Args:
            colour: Defaults to the theme's text colour.
            max_width: Longer text is truncated with an ellipsis.
            source_text: What `text` abbreviates. A PDF keeps it as searchable text.

        Returns:
            The x of the line's other end: its left edge if right-aligned, else its right edge.
        """
        shown = fonts.truncate_text(text, font, max_width or self.theme.width)
        width = fonts.measure_text_width(shown, font)
        left = x - {"left": 0, "centre": width // 2, "right": width}[alignment]
        source_text = source_text or text
        self.shapes.append(
            TextShape(
                Rectangle(left, y, width, font.line_height),
                shown,
                font,
                colour or self.theme.text,
                alignment,
                None if source_text == shown else source_text,
            )
        )
        return left if alignment == "right" else left + width

    def draw_paragraph(
        self,
        x: int,
        y: int,
        text: str,
        font: FontSpec,
        colour: Colour | None = None,
        *,
        width: int,
        max_lines: int = 3,
    ) -> int:
        """Draw `text` wrapped to `width`. Returns the y below its last line."""
        for line in fonts.wrap_text(text, font, width, max_lines):
            self.draw_text(x, y, line, font, colour)
            y += font.line_height
        return y
