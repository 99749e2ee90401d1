"""Vector plots. One drawing serves both the page, as SVG, and the PDF."""

import math
from collections.abc import Mapping, Sequence

from reportlab.graphics import renderSVG
from reportlab.graphics.shapes import Circle, Drawing, Line, PolyLine, Rect, String
from reportlab.lib.colors import HexColor, white

from maculink.quality.statistics import Proportion
from maculink.reports.rendering.fonts import (
    FontSpec,
    load_pdf_font,
    replace_missing_glyphs,
    truncate_text,
)

PLOT_WIDTH = 250
"""In points. Two plots fit across an A4 page."""

_TEXT, _MUTED, _GRID, _ACCENT = map(HexColor, ("#18232e", "#8592a0", "#dce1e7", "#15607c"))
_FONT_SIZE, _ROW_HEIGHT, _MAX_ROWS = 7, 14, 20
_LEFT, _RIGHT, _BOTTOM, _TITLE_HEIGHT = 102, PLOT_WIDTH - 14, 16, 20
_PERCENT_TICKS = {tick / 100: f"{tick}%" for tick in range(0, 101, 25)}
_PROBABILITY_TICKS = (0.001, 0.01, 0.1, 0.5, 0.9, 0.99, 0.999)


def plot_proportions(title: str, proportions: Mapping[str, Proportion | None]) -> Drawing:
    """Plot each proportion as a dot on its confidence interval."""
    drawing, row_positions = _create_row_axes(title, list(proportions), _PERCENT_TICKS)
    for y, proportion in zip(row_positions, proportions.values(), strict=False):
        if proportion:
            low, high = _scale_x(proportion.low), _scale_x(proportion.high)
            drawing.add(Line(low, y, high, y, strokeColor=_ACCENT, strokeWidth=1.2))
            drawing.add(
                Circle(_scale_x(proportion.value), y, 2.6, fillColor=_ACCENT, strokeColor=None)
            )
    return drawing


def plot_bars(title: str, values: Mapping[str, float]) -> Drawing:
    """Plot non-negative `values` as horizontal bars."""
    axis_end = 4 * max(math.ceil(max(values.values(), default=0) / 4), 1)
    ticks = {index / 4: str(axis_end * index // 4) for index in range(5)}
    drawing, row_positions = _create_row_axes(title, list(values), ticks)
    for y, value in zip(row_positions, values.values(), strict=False):
        width = max(_scale_x(value / axis_end) - _LEFT, 1)
        drawing.add(Rect(_LEFT, y - 4, width, 8, fillColor=_ACCENT, strokeColor=None))
    return drawing


def plot_distributions(title: str, baseline: Sequence[float], recent: Sequence[float]) -> Drawing:
    """Plot the cumulative distributions of two samples of probabilities, on a logit axis."""
    left, plot_height = 30, 70
    drawing = _create_drawing(title, plot_height + _ROW_HEIGHT)
    limit = math.log(999)

    def scale_probability(probability: float) -> float:
        clipped = min(max(probability, 0.001), 0.999)
        return left + (_RIGHT - left) * (math.log(clipped / (1 - clipped)) / limit + 1) / 2

    _add_grid(drawing, {scale_probability(p): f"{p:g}" for p in _PROBABILITY_TICKS}, plot_height)
    for share in (0, 0.5, 1):
        _add_text(drawing, left - 4, _BOTTOM + share * plot_height - 2, f"{share:.0%}", "end")
    series = (("Baseline", baseline, _MUTED), ("Recent", recent, _ACCENT))
    for series_index, (name, sample, colour) in enumerate(series):
        points = [
            coordinate
            for index, probability in enumerate(sorted(sample), 1)
            for coordinate in (
                scale_probability(probability),
                _BOTTOM + plot_height * index / len(sample),
            )
        ]
        drawing.add(PolyLine(points, strokeColor=colour, strokeWidth=1.4))
        x, y = left + 60 * series_index, _BOTTOM + plot_height + 7
        drawing.add(Line(x, y + 2, x + 12, y + 2, strokeColor=colour, strokeWidth=1.4))
        _add_text(drawing, x + 15, y, name)
    return drawing


def render_svg(drawing: Drawing) -> str:
    """Return `drawing` as an SVG document."""
    svg: str = renderSVG.drawToString(drawing)
    # A browser lacks the font under its file name, and would substitute a serif.
    return svg.replace(load_pdf_font(False).fontName, "DejaVu Sans, Verdana, sans-serif")


def _create_row_axes(
    title: str, labels: Sequence[str], ticks: Mapping[float, str]
) -> tuple[Drawing, list[float]]:
    """Return a drawing with labelled rows, and the y coordinate of each row."""
    labels = labels[:_MAX_ROWS]
    plot_height = _ROW_HEIGHT * len(labels)
    drawing = _create_drawing(title, plot_height)
    _add_grid(drawing, {_scale_x(share): text for share, text in ticks.items()}, plot_height)
    row_positions = [_BOTTOM + plot_height - (i + 0.5) * _ROW_HEIGHT for i in range(len(labels))]
    for y, label in zip(row_positions, labels, strict=True):
        _add_text(drawing, _LEFT - 6, y - 2.5, _fit_text(label, _LEFT - 10), "end")
    return drawing, row_positions


def _create_drawing(title: str, plot_height: float) -> Drawing:
    height = _BOTTOM + plot_height + _TITLE_HEIGHT
    drawing = Drawing(PLOT_WIDTH, height)
    drawing.add(Rect(0, 0, PLOT_WIDTH, height, fillColor=white, strokeColor=None))
    _add_text(drawing, PLOT_WIDTH / 2, height - 12, _fit_text(title, PLOT_WIDTH - 8), "middle")
    return drawing


def _add_grid(drawing: Drawing, ticks: Mapping[float, str], plot_height: float) -> None:
    for x, text in ticks.items():
        drawing.add(Line(x, _BOTTOM, x, _BOTTOM + plot_height, strokeColor=_GRID, strokeWidth=0.5))
        _add_text(drawing, x, _BOTTOM - 10, text, "middle")


def _add_text(drawing: Drawing, x: float, y: float, text: str, anchor: str = "start") -> None:
    font_name = load_pdf_font(False).fontName
    drawing.add(
        String(
            x, y, text, fontName=font_name, fontSize=_FONT_SIZE, fillColor=_TEXT, textAnchor=anchor
        )
    )


def _fit_text(text: str, max_width: float) -> str:
    # Measured at four times the size, where rounding each glyph to a pixel does not add up.
    return truncate_text(replace_missing_glyphs(text), FontSpec(4 * _FONT_SIZE), int(4 * max_width))


def _scale_x(share: float) -> float:
    return _LEFT + share * (_RIGHT - _LEFT)
