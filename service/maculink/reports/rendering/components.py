"""The parts that pages share. A function that takes up rows returns the y below them."""

from collections.abc import Sequence

from maculink.domain import formatting
from maculink.domain.findings import FLUID_DEFINITIONS, THRESHOLD_SCORE, Colour, FindingRow
from maculink.domain.identity import StudyIdentity
from maculink.domain.results import ModelVersion, Urgency
from maculink.reports.rendering import fonts
from maculink.reports.rendering.canvas import Canvas, Rectangle
from maculink.reports.rendering.fonts import BODY, DISPLAY, LABEL, LEAD, SMALL, STRONG
from maculink.reports.rendering.scan_map import THICKNESS_COLOURS, render_thickness_legend
from maculink.reports.rendering.theme import BLACK, URGENCY_COLOURS, Theme
from maculink_models.arrays import Pixels
from maculink_models.types import AredsGrade

_FINDING_ROW_HEIGHT = 28
_MIN_BANNER_HEIGHT = 112


def format_renderable_name(name: str) -> str:
    """Return the first component group of a DICOM name that the font can draw completely.

    A partly drawn name could be read as another patient's.
    """
    groups = _list_name_groups(name)
    fallback = "Name not shown (script not in this font)" if groups else "No name"
    return next(filter(fonts.is_renderable, groups), fallback)


def format_full_name(name: str) -> str:
    """Return every component group of a DICOM name, whatever its script."""
    return " / ".join(_list_name_groups(name))


def _list_name_groups(name: str) -> list[str]:
    return [group for group in map(formatting.format_person_name, name.split("=")) if group]


def format_patient_details(identity: StudyIdentity) -> list[tuple[str, str]]:
    """Return the label and the value of the patient's ID, the birth date and the study date."""
    patient = identity.patient
    details = {
        "ID": patient.id.strip() if fonts.is_renderable(patient.id) else "not shown",
        "Born": formatting.format_dicom_date(patient.birth_date),
        "Study": formatting.format_dicom_date(identity.date),
    }
    return [(label, value or "not given") for label, value in details.items()]


def build_patient_header(theme: Theme, identity: StudyIdentity) -> Canvas:
    canvas, patient = Canvas(theme, 48 + theme.edge_padding), identity.patient
    y = 13 + theme.edge_padding
    end = canvas.draw_text(theme.right, y, "Maculink", STRONG, theme.text_muted, alignment="right")
    max_value_width = theme.width // 4
    details = format_patient_details(identity)
    details_width = sum(
        29
        + fonts.measure_text_width(label, SMALL)
        + min(fonts.measure_text_width(value, BODY), max_value_width)
        for label, value in details
    )
    x = canvas.draw_text(
        theme.margin,
        y,
        format_renderable_name(patient.name),
        STRONG,
        max_width=end - 24 - details_width - theme.margin,
        source_text=format_full_name(patient.name),
    )
    for (label, value), source_text in zip(details, (patient.id.strip(), "", ""), strict=True):
        x = canvas.draw_text(x + 24, y + 3, label, SMALL, theme.text_muted) + 5
        x = canvas.draw_text(
            x,
            y,
            value,
            BODY,
            theme.text_secondary,
            max_width=max_value_width,
            source_text=source_text,
        )
    return canvas


def build_banner(
    theme: Theme, title: str, advice: str, reasons: Sequence[str], urgency: Urgency
) -> Canvas:
    """Return a band in the colour of `urgency`: `title` over `advice`, and `reasons` beside."""
    fill, text_colour = URGENCY_COLOURS[urgency]
    title_width = fonts.measure_text_width(title, DISPLAY)
    x = theme.margin + max(title_width, fonts.measure_text_width(advice, BODY)) + 32
    lines = [
        line for text in reasons for line in fonts.wrap_text(text, LEAD, theme.right - x - 28, 3)
    ]
    height = max(_MIN_BANNER_HEIGHT, 36 + len(lines) * LEAD.line_height)
    canvas = Canvas(theme, height)
    canvas.draw_box(0, 0, theme.width, height, fill)
    top = (height - _MIN_BANNER_HEIGHT) // 2
    canvas.draw_text(theme.margin, top + 9, title, DISPLAY, text_colour)
    canvas.draw_text(theme.margin, top + 72, advice, BODY, text_colour)
    canvas.draw_box(x, 20, 1, height - 40, _blend_colours(fill, text_colour))
    top = (height - len(lines) * LEAD.line_height) // 2
    for index, line in enumerate(lines):
        canvas.draw_text(x + 28, top + index * LEAD.line_height, line, LEAD, text_colour)
    return canvas


def _blend_colours(background: Colour, foreground: Colour) -> Colour:
    red, green, blue = ((2 * a + b) // 3 for a, b in zip(background, foreground, strict=True))
    return red, green, blue


def build_footer(
    theme: Theme, notice: str, version_text: str, models: Sequence[ModelVersion] = ()
) -> Canvas:
    """Return the band that ends every page. `notice` says whether the result is verified."""
    canvas = Canvas(theme, 52 + theme.edge_padding)
    canvas.draw_box(0, 0, theme.width, canvas.height, theme.panel)
    colour = theme.text_secondary
    canvas.draw_text(theme.margin, 8, notice, LABEL, colour, max_width=theme.content_width)
    end = canvas.draw_text(theme.margin, 27, version_text, SMALL, colour)
    if models:
        canvas.draw_text(
            theme.right,
            27,
            f"Model: {formatting.format_model_versions(models)}",
            SMALL,
            theme.text_muted,
            max_width=theme.right - end - 24,
            alignment="right",
        )
    return canvas


def draw_badge(canvas: Canvas, right: int, y: int, urgency: Urgency) -> int:
    """Draw the urgency as a pill that ends at `right`. Returns its left edge."""
    fill, text_colour = URGENCY_COLOURS[urgency]
    title = formatting.URGENCY_TITLES[urgency]
    width = fonts.measure_text_width(title, STRONG) + 28
    canvas.draw_box(right - width, y, width, 30, fill, radius=15)
    canvas.draw_text(right - width // 2, y + 4, title, STRONG, text_colour, alignment="centre")
    return right - width


def draw_finding_rows(
    canvas: Canvas, x: int, y: int, width: int, rows: Sequence[FindingRow]
) -> int:
    """Draw each finding's status and score. Its dot has the colour of its heatmap."""
    theme, right = canvas.theme, x + width
    status_x = x + min(220, width - 208)
    bar_x = status_x + 116
    for row in rows:
        font, colour = (STRONG, theme.text) if row.is_flagged else (BODY, theme.text_secondary)
        accent = theme.adapt_colour(row.definition.colour) if row.is_flagged else theme.text_muted
        canvas.draw_circle((x + 6, y + 14), 5.5, accent, is_filled=row.is_flagged)
        canvas.draw_text(x + 20, y + 3, row.label, font, colour)
        canvas.draw_text(status_x, y + 3, formatting.capitalize_first(row.status), font, colour)
        if row.is_corrected:
            canvas.draw_text(right, y + 6, "by the clinician", SMALL, colour, alignment="right")
        elif row.score is not None:
            _draw_score_bar(canvas, bar_x, y + 11, right - 32 - bar_x, row.score, accent)
            canvas.draw_text(right, y + 3, str(row.score), font, colour, alignment="right")
        y += _FINDING_ROW_HEIGHT
        canvas.draw_box(x, y - 1, width, 1, theme.rule)
    return y


def format_score_note(rows: Sequence[FindingRow]) -> str:
    """Return the sentence that explains the score bars, or "" if no row has a score."""
    has_score = any(row.score is not None for row in rows)
    return f"Score threshold: {THRESHOLD_SCORE}." if has_score else ""


def _draw_score_bar(canvas: Canvas, x: int, y: int, width: int, score: int, colour: Colour) -> None:
    canvas.draw_box(x, y, width, 6, canvas.theme.rule)
    canvas.draw_box(x, y, max(width * score // 100, 1), 6, colour)
    canvas.draw_box(x + width * THRESHOLD_SCORE // 100 - 1, y - 4, 2, 14, canvas.theme.text)


def draw_areds_scale(canvas: Canvas, x: int, y: int, width: int, areds: AredsGrade) -> int:
    """Draw the nine steps, with the step highlighted and its plausible range shaded."""
    theme, (low, high) = canvas.theme, areds.step_range
    cell_width = (width + 2) // 9
    for step in range(1, 10):
        if step == areds.step:
            fill, colour = theme.text, theme.background
        elif low <= step <= high:
            fill, colour = theme.rule, theme.text
        else:
            fill, colour = theme.panel, theme.text_muted
        left = x + (step - 1) * cell_width
        canvas.draw_box(left, y, cell_width - 2, 26, fill, radius=3)
        centre = left + cell_width // 2 - 1
        canvas.draw_text(centre, y + 4, str(step), LABEL, colour, alignment="centre")
    return y + 26


def draw_image_box(
    canvas: Canvas,
    bounds: Rectangle,
    pixels: Pixels | None,
    name: str = "Picture",
    scale: float = 1.0,
) -> None:
    """Draw `pixels`, magnified by `scale`, centred in `bounds`; or "<name> missing" for None."""
    x, y, width, height = bounds
    if pixels is None:
        canvas.draw_box(*bounds, canvas.theme.panel)
        centre, text = (x + width // 2, y + height // 2 - 11), f"{name} missing"
        canvas.draw_text(*centre, text, BODY, canvas.theme.text_secondary, alignment="centre")
        return
    rows, columns = (max(round(length * scale), 1) for length in pixels.shape[:2])
    if (columns, rows) != (width, height):
        canvas.draw_box(*bounds, BLACK)
    left, top = x + (width - columns) // 2, y + (height - rows) // 2
    canvas.draw_image(Rectangle(left, top, columns, rows), pixels)


def draw_fluid_legend(canvas: Canvas, right: int, y: int) -> int:
    """Draw the outline colours of IRF, SRF and PED, ending at `right`. Returns the left edge."""
    theme = canvas.theme
    for fluid in reversed(FLUID_DEFINITIONS):
        right = canvas.draw_text(
            right, y, fluid.abbreviation, SMALL, theme.text_secondary, alignment="right"
        )
        canvas.draw_box(right - 13, y + 4, 10, 10, theme.adapt_colour(fluid.colour))
        right -= 21
    return right


def draw_thickness_legend(canvas: Canvas, x: int, y: int, width: int) -> None:
    """Draw the thickness colour scale, between its lowest and its highest value."""
    colour = canvas.theme.text_muted
    left = canvas.draw_text(x, y, str(min(THICKNESS_COLOURS)), SMALL, colour) + 5
    highest = f"{max(THICKNESS_COLOURS)} µm"
    bar_width = canvas.draw_text(x + width, y, highest, SMALL, colour, alignment="right") - 5 - left
    canvas.draw_image(Rectangle(left, y + 4, bar_width, 10), render_thickness_legend(bar_width, 10))
