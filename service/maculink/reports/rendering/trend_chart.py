"""An eye's history as stacked panels on one time axis, with its injections."""

from maculink.reports.chart_layout import ChartPanel, HistoryChart
from maculink.reports.rendering import fonts
from maculink.reports.rendering.canvas import Canvas, Rectangle
from maculink.reports.rendering.fonts import LABEL, SMALL

_LABEL_WIDTH, _AXIS_WIDTH = 80, 38
_PANEL_HEIGHT, _PANEL_GAP, _PADDING = 46, 4, 7
_INJECTION_ROW_HEIGHT = 20


def draw_history_chart(canvas: Canvas, x: int, y: int, width: int, chart: HistoryChart) -> int:
    """Draw `chart` with its top left at (`x`, `y`). Returns the y below it."""
    theme = canvas.theme
    plot_x, plot_width = x + _LABEL_WIDTH, width - _LABEL_WIDTH - _AXIS_WIDTH

    def scale_x(fraction: float) -> int:
        return round(plot_x + _PADDING + fraction * (plot_width - 2 * _PADDING))

    injection_xs = [scale_x(fraction) for fraction, _ in chart.injections]
    if injection_xs:
        canvas.draw_text(x, y, "Injections", SMALL, theme.text_secondary)
        for injection_x in injection_xs:
            canvas.draw_text(injection_x, y, "▼", SMALL, alignment="centre")
        y += _INJECTION_ROW_HEIGHT
    for panel in chart.panels:
        canvas.draw_box(plot_x, y, plot_width, _PANEL_HEIGHT, theme.panel)
        for injection_x in injection_xs:
            canvas.draw_box(injection_x, y, 1, _PANEL_HEIGHT, theme.rule)
        _draw_panel_labels(canvas, x, y, plot_x + plot_width + 5, panel)
        bounds = Rectangle(plot_x, y, plot_width, _PANEL_HEIGHT)
        _draw_series(canvas, bounds, panel)
        y += _PANEL_HEIGHT + _PANEL_GAP
    for fraction, text in chart.date_labels:
        half_width = fonts.measure_text_width(text, SMALL) // 2
        centre = min(scale_x(fraction), x + width - half_width)
        canvas.draw_box(scale_x(fraction), y - _PANEL_GAP, 1, 5, theme.text_muted)
        canvas.draw_text(centre, y + 1, text, SMALL, theme.text_muted, alignment="centre")
    y += SMALL.line_height + 1
    if any(not point.visit.is_comparable for panel in chart.panels for point in panel.points):
        note = "Hollow: not comparable with the latest scan."
        y = canvas.draw_paragraph(x, y, note, SMALL, theme.text_muted, width=width)
    return y


def _draw_panel_labels(canvas: Canvas, x: int, y: int, axis_x: int, panel: ChartPanel) -> None:
    """The title and the unit are on the left, and the axis limits on the right."""
    theme = canvas.theme
    title = "Thickness" if panel.key == "thickness" else panel.title
    unit = f"central, {panel.unit}" if panel.key == "thickness" else panel.unit
    canvas.draw_text(x, y + 5, title, LABEL, theme.text_secondary)
    canvas.draw_text(x, y + 22, unit, SMALL, theme.text_muted)
    for limit, limit_y in ((panel.maximum, y - 1), (panel.minimum, y + _PANEL_HEIGHT - 17)):
        canvas.draw_text(axis_x, limit_y, f"{limit:g}", SMALL, theme.text_muted)


def _draw_series(canvas: Canvas, bounds: Rectangle, panel: ChartPanel) -> None:
    colour = canvas.theme.adapt_colour(panel.colour)
    width, height = bounds.width - 2 * _PADDING, bounds.height - 2 * _PADDING
    markers = [
        (
            (
                round(bounds.x + _PADDING + point.x * width),
                round(bounds.y + _PADDING + (1 - point.y) * height),
            ),
            point.visit.is_comparable,
        )
        for point in panel.points
    ]
    path = [centre for centre, is_comparable in markers if is_comparable]
    if len(path) > 1:
        canvas.draw_line(path, colour, 2)
    for centre, is_comparable in markers:
        canvas.draw_circle(centre, 3.5, colour, is_filled=is_comparable)
