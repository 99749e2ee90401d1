"""The ETDRS grid and the table of fluid measurements of one OCT scan."""

import math

from maculink.domain.findings import FLUID_DEFINITIONS
from maculink.domain.formatting import format_area, format_volume
from maculink.domain.results import Eye
from maculink.reports.rendering.canvas import Canvas
from maculink.reports.rendering.fonts import BODY, LABEL, SMALL, STRONG
from maculink_models.types import EtdrsThickness, Measurements

# Not to scale: the rings are widened so that three digits fit in each.
_CENTRAL_RADIUS, _INNER_RADIUS, _OUTER_RADIUS = 20, 51, 82
_ROW_HEIGHT = 28
_NO_VALUE = "\N{EN DASH}"


def draw_measurements(
    canvas: Canvas, x: int, y: int, width: int, measurements: Measurements, eye: Eye | None
) -> int:
    """Draw the grid, if any subfield has a thickness, and the table. Returns the y below them."""
    if not _has_thickness(measurements):
        return _draw_fluid_table(canvas, x, y, width, measurements)
    bottom = _draw_etdrs_grid(canvas, x, y, measurements.thickness_um, eye)
    offset = 2 * _OUTER_RADIUS + width // 24
    return max(bottom, _draw_fluid_table(canvas, x + offset, y + 6, width - offset, measurements))


def _has_thickness(measurements: Measurements) -> bool:
    return any(vars(measurements.thickness_um).values())


def _draw_etdrs_grid(
    canvas: Canvas, x: int, y: int, thickness: EtdrsThickness, eye: Eye | None
) -> int:
    """The orientation is the fundus view: nasal is on the right in a right eye."""
    theme = canvas.theme
    centre_x, centre_y = x + _OUTER_RADIUS, y + _OUTER_RADIUS
    for radius in (_CENTRAL_RADIUS, _INNER_RADIUS, _OUTER_RADIUS):
        canvas.draw_circle((centre_x, centre_y), radius, theme.text_muted, is_filled=False)
    lengths = _CENTRAL_RADIUS / math.sqrt(2), _OUTER_RADIUS / math.sqrt(2)
    for dx, dy in ((1, 1), (1, -1), (-1, 1), (-1, -1)):
        spoke = [(centre_x + dx * length, centre_y + dy * length) for length in lengths]
        canvas.draw_line(spoke, theme.text_muted)

    def draw_value(value: int | None, dx: int, dy: int) -> None:
        font = SMALL if dx or dy else LABEL
        text = _NO_VALUE if value is None else str(value)
        canvas.draw_text(centre_x + dx, centre_y + dy - 9, text, font, alignment="centre")

    nasal = -1 if eye is Eye.LEFT else 1
    directions = {
        "superior": (0, -1),
        "inferior": (0, 1),
        "nasal": (nasal, 0),
        "temporal": (-nasal, 0),
    }
    rings = {
        "inner": (_CENTRAL_RADIUS + _INNER_RADIUS) // 2,
        "outer": (_INNER_RADIUS + _OUTER_RADIUS) // 2,
    }
    draw_value(thickness.central, 0, 0)
    for ring, radius in rings.items():
        for sector, (dx, dy) in directions.items():
            draw_value(getattr(thickness, f"{ring}_{sector}"), dx * radius, dy * radius)
    y += 2 * _OUTER_RADIUS + 2
    canvas.draw_text(centre_x, y, "ETDRS, µm", SMALL, theme.text_muted, alignment="centre")
    if eye:
        for letter, side in (("N", nasal), ("T", -nasal)):
            letter_x = centre_x + side * (_OUTER_RADIUS - 6)
            canvas.draw_text(letter_x, y - 22, letter, LABEL, theme.text_muted, alignment="centre")
    return y + SMALL.line_height


def _draw_fluid_table(
    canvas: Canvas, x: int, y: int, width: int, measurements: Measurements
) -> int:
    theme, right = canvas.theme, x + width
    columns, has_grid = _list_fluid_columns(measurements), _has_thickness(measurements)
    has_full_names = len(columns) == 1 and not has_grid
    column_width = min((width - 52) // len(columns), 140)
    edges = [right - column_width * index for index in reversed(range(len(columns)))]
    for edge, (heading, _) in zip(edges, columns, strict=True):
        canvas.draw_text(edge, y, heading, SMALL, theme.text_muted, alignment="right")
    y += SMALL.line_height + 2
    for row_index, fluid in enumerate(FLUID_DEFINITIONS):
        canvas.draw_box(x, y + 9, 10, 10, theme.adapt_colour(fluid.colour))
        name = f"{fluid.name} ({fluid.abbreviation})" if has_full_names else fluid.abbreviation
        canvas.draw_text(x + 16, y + 3, name, BODY)
        cells = [values[row_index] for _, values in columns]
        canvas.draw_text(edges[0], y + 3, cells[0], STRONG, alignment="right")
        for edge, cell in zip(edges[1:], cells[1:], strict=True):
            canvas.draw_text(edge, y + 6, cell, SMALL, theme.text_secondary, alignment="right")
        y += _ROW_HEIGHT
        canvas.draw_box(x, y - 1, width, 1, theme.rule)
    if has_grid:
        central = measurements.thickness_um.central
        text, font = ("not measured", SMALL) if central is None else (f"{central} µm", STRONG)
        canvas.draw_text(x, y + 3, "Central thickness", BODY)
        canvas.draw_text(right, y + 20 - font.baseline, text, font, alignment="right")
        y += _ROW_HEIGHT
    if has_full_names:
        return y
    key = "IRF intraretinal, SRF subretinal fluid; PED pigment epithelial detachment."
    return canvas.draw_paragraph(x, y + 6, key, SMALL, theme.text_muted, width=width)


def _list_fluid_columns(measurements: Measurements) -> list[tuple[str, list[str]]]:
    """Return each column's heading, and its text for IRF, SRF and PED."""
    keys = [fluid.key for fluid in FLUID_DEFINITIONS]
    volumes = {"Volume": measurements, "In 1 mm": measurements.within_1mm}
    columns = [
        (heading, [format_volume(getattr(region, f"{key}_nl")) for key in keys])
        for heading, region in volumes.items()
        if region and region.irf_nl is not None
    ]
    areas = [format_area(getattr(measurements, f"{key}_mm2")) for key in keys]
    return [*columns, ("Max. area", areas)]
