"""The layout of the summary: who, how urgent and why, then the two eyes side by side.

The summary image and the PDF are this one layout in two themes.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from maculink.domain import formatting
from maculink.domain.results import (
    OVERRIDE_CODE,
    Acquisition,
    Eye,
    GradeStatus,
    ReviewKind,
    StudyResult,
    Urgency,
    format_eye_name,
)
from maculink.reports.rendering import components
from maculink.reports.rendering.canvas import Canvas, Rectangle
from maculink.reports.rendering.fonts import BODY, DISPLAY, LABEL, SMALL, STRONG, TITLE
from maculink.reports.rendering.measurements import draw_measurements
from maculink.reports.rendering.theme import GAP, SCREEN_THEME, Theme
from maculink.reports.rendering.trend_chart import draw_history_chart
from maculink.reports.summary_content import EyeContent, Figure, ModalityContent, SummaryContent
from maculink.reports.types import ReportContext, SopReference
from maculink_models.types import Kind

type _ColumnDrawer = Callable[[Canvas, int, int, EyeContent], int]
"""Draws one eye's part of a section at (x, y), and returns the y below it."""

_SECTION_SPACING = 18
_MAX_LISTED_SERIES = 24
_REVIEW_ADVICE = {
    ReviewKind.SUSPECTED_DISEASE: "Suspected disease: check the images",
    ReviewKind.TECHNICAL: "Technical reason: check the images",
}


@dataclass(frozen=True)
class PageLayout:
    header: Canvas
    sections: Sequence[Canvas]
    footer: Canvas


def build_summary_layout(
    context: ReportContext, content: SummaryContent, theme: Theme
) -> PageLayout:
    """Lay out a study's summary in `theme`."""
    result = content.result
    title = formatting.URGENCY_TITLES[result.urgency].upper()
    headlines = formatting.list_headlines(result)
    sections = [
        components.build_banner(theme, title, _get_advice(result), headlines, result.urgency)
    ]
    if remarks := formatting.list_study_remarks(result):
        canvas = Canvas(theme)
        text, width = " ".join(remarks), theme.content_width
        canvas.height = canvas.draw_paragraph(
            theme.margin, _SECTION_SPACING, text, STRONG, width=width, max_lines=6
        )
        sections.append(canvas)
    # The right eye is on the left, as when the clinician faces the patient.
    columns: dict[Eye | None, int] = {
        Eye.RIGHT: theme.margin,
        Eye.LEFT: theme.right - theme.column_width,
    }
    sections += _iter_eye_sections(context, content, theme, columns)
    if None in content.eyes:
        # Centred, so that its position suggests neither eye.
        divider = Canvas(theme, _SECTION_SPACING)
        divider.draw_box(theme.margin, _SECTION_SPACING - 1, theme.content_width, 1, theme.rule)
        columns = {None: (theme.width - theme.column_width) // 2}
        sections += [divider, *_iter_eye_sections(context, content, theme, columns)]
    sections[-1].height += _SECTION_SPACING
    notice, version = formatting.format_verification(result), context.report_version.description
    return PageLayout(
        components.build_patient_header(theme, context.identity),
        sections,
        components.build_footer(theme, notice, version, result.models),
    )


def build_retraction_layout(
    context: ReportContext, retracted: Sequence[SopReference], reason: str, theme: Theme
) -> PageLayout:
    """Lay out the notice that withdraws the objects `retracted`."""
    advice, reasons = "These images have no triage", [formatting.RETRACTION_TEXT]
    banner = components.build_banner(theme, "RETRACTED", advice, reasons, Urgency.REVIEW)
    canvas, x, width = Canvas(theme), theme.margin, theme.content_width
    canvas.draw_text(x, 24, "Reason", LABEL, theme.text_muted)
    y = canvas.draw_paragraph(x, 46, reason, BODY, width=width, max_lines=8) + 20
    if series := list(dict.fromkeys(reference.series_instance_uid for reference in retracted)):
        canvas.draw_text(x, y, "Series to remove from the PACS", LABEL, theme.text_muted)
        y += 22
    if (omitted_count := len(series) - _MAX_LISTED_SERIES) > 0:
        series[_MAX_LISTED_SERIES:] = [f"and {omitted_count} more, listed in the Structured Report"]
    for line in series:
        y = canvas.draw_paragraph(x, y, line, BODY, theme.text_secondary, width=width)
    canvas.height = y + 24
    return PageLayout(
        components.build_patient_header(theme, context.identity),
        [banner, canvas],
        components.build_footer(theme, formatting.DISCLAIMER, context.report_version.description),
    )


def _get_advice(result: StudyResult) -> str:
    if result.is_verified:
        return "Verified by a clinician"
    if result.review_kind:
        return _REVIEW_ADVICE[result.review_kind]
    return formatting.URGENCY_ADVICE[result.urgency]


def _iter_eye_sections(
    context: ReportContext, content: SummaryContent, theme: Theme, columns: Mapping[Eye | None, int]
) -> Iterator[Canvas]:
    """Yield the sections for the eyes in `columns`, so that like is beside like."""
    heading = Canvas(theme)
    heading.height = max(
        _draw_eye_heading(heading, x, _SECTION_SPACING + 4, side, content, context)
        for side, x in columns.items()
    )
    yield heading
    drawers: list[_ColumnDrawer] = [
        partial(_draw_modality, kind=Kind.OCT),
        _draw_measurements,
        _draw_trend,
        _draw_comparison,
        partial(_draw_modality, kind=Kind.FUNDUS),
    ]
    for draw_column in drawers:
        canvas = Canvas(theme)
        for side, x in columns.items():
            if eye := content.eyes.get(side):
                canvas.height = max(canvas.height, draw_column(canvas, x, _SECTION_SPACING, eye))
        if canvas.shapes:
            yield canvas


def _draw_eye_heading(
    canvas: Canvas,
    x: int,
    y: int,
    side: Eye | None,
    content: SummaryContent,
    context: ReportContext,
) -> int:
    theme = canvas.theme
    width, right = theme.column_width, x + theme.column_width
    if side not in content.eyes:
        canvas.draw_text(x, y, format_eye_name(side), TITLE, theme.text_muted)
        colour = theme.text_secondary
        canvas.draw_text(right, y + 5, "Not received", STRONG, colour, alignment="right")
        text = "No image is marked as this eye, so nothing is said of it."
        return canvas.draw_paragraph(x, y + 38, text, BODY, theme.text_muted, width=width)
    eye = content.eyes[side].result
    end = canvas.draw_text(x, y, format_eye_name(side), TITLE)
    if eye.is_under_treatment:
        canvas.draw_text(end + 12, y + 7, "under treatment", BODY, theme.text_secondary)
    components.draw_badge(canvas, right, y, eye.urgency)
    y += 38
    # The reason of an override is the clinician's text, which the decision below shows in full.
    if not (eye.decision and eye.reasons[0].code == OVERRIDE_CODE):
        reason = formatting.format_sentence(eye.reason)
        y = canvas.draw_paragraph(x, y, reason, BODY, width=width, max_lines=6)
    if decision := eye.decision:
        zone = context.report_version.created_at.tzinfo
        author = formatting.format_decision_author(decision, zone)
        top = y + 8
        y = canvas.draw_paragraph(x + 12, top, author, LABEL, width=width - 12, max_lines=2)
        text = formatting.format_decision(decision)
        y = canvas.draw_paragraph(x + 12, y + 2, text, BODY, width=width - 12, max_lines=14)
        canvas.draw_box(x, top, 3, y - top, theme.text_secondary)
    return y


def _draw_section_title(canvas: Canvas, x: int, y: int, eye: EyeContent, title: str) -> int:
    """Each title names its eye, because a section can start a page of the PDF."""
    theme = canvas.theme
    eye_name = format_eye_name(eye.result.eye)
    start = canvas.draw_text(
        x + theme.column_width, y, eye_name, SMALL, theme.text_muted, alignment="right"
    )
    canvas.draw_text(x, y, title, LABEL, theme.text_secondary, max_width=start - x - 12)
    return y + 24


def _draw_modality(canvas: Canvas, x: int, y: int, eye: EyeContent, kind: Kind) -> int:
    if not (modality := eye.modalities.get(kind)):
        return 0
    theme, shown = canvas.theme, modality.acquisition
    title = formatting.format_acquisition_name(shown)
    if modality.acquisition_count > 1:
        title += f" (1 of {modality.acquisition_count} shown)"
    y = _draw_section_title(canvas, x, y, eye, title)
    right, bottom = _draw_figures(canvas, x, y, modality.figures)
    if shown.status is not GradeStatus.GRADED:
        return max(bottom, _draw_ungraded(canvas, right, y, x + theme.column_width - right, shown))
    if kind is Kind.FUNDUS:
        width = x + theme.column_width - right
        bottom = max(bottom, _draw_areds_step(canvas, right, y, width, shown))
    return _draw_findings(canvas, x, bottom + 6, modality)


def _draw_figures(canvas: Canvas, x: int, y: int, figures: Sequence[Figure]) -> tuple[int, int]:
    """Draw `figures` in a row. Returns the x for what follows them, and the y below them."""
    theme, bottom = canvas.theme, y
    scale = min((theme.column_width - GAP) / (SCREEN_THEME.column_width - GAP), 1)
    for figure in figures:
        width, height = (round(length * scale) for length in figure.size)
        bounds = Rectangle(x, y, width, height)
        components.draw_image_box(canvas, bounds, figure.pixels, figure.name, scale)
        caption_y, caption_end = y + height + 4, x + width
        if figure.shows_outlines:
            caption_end = components.draw_fluid_legend(canvas, caption_end, caption_y)
        if figure.shows_thickness:
            components.draw_thickness_legend(canvas, x, caption_y, width - 12)
        elif figure.caption:
            colour, max_width = theme.text_muted, caption_end - x
            canvas.draw_text(x, caption_y, figure.caption, SMALL, colour, max_width=max_width)
        has_caption = figure.caption or figure.shows_outlines
        bottom = max(bottom, caption_y + SMALL.line_height if has_caption else y + height)
        x += width + GAP
    return (x + 10 if figures else x), bottom


def _draw_findings(canvas: Canvas, x: int, y: int, modality: ModalityContent) -> int:
    theme = canvas.theme
    y = components.draw_finding_rows(canvas, x, y, theme.column_width, modality.rows) + 6
    notes = " ".join([*modality.notes, components.format_score_note(modality.rows)])
    return canvas.draw_paragraph(
        x, y, notes, SMALL, theme.text_muted, width=theme.column_width, max_lines=6
    )


def _draw_ungraded(canvas: Canvas, x: int, y: int, width: int, acquisition: Acquisition) -> int:
    canvas.draw_text(x, y, "Not assessed", STRONG)
    reason, colour = formatting.format_ungraded_reason(acquisition), canvas.theme.text_secondary
    return canvas.draw_paragraph(x, y + 26, reason, BODY, colour, width=width, max_lines=7)


def _draw_areds_step(canvas: Canvas, x: int, y: int, width: int, photograph: Acquisition) -> int:
    theme = canvas.theme
    title = formatting.format_areds_title(photograph.areds) if photograph.areds else "AREDS step"
    y = canvas.draw_paragraph(x, y, title, LABEL, theme.text_secondary, width=width)
    if not (areds := photograph.areds):
        reason = formatting.format_sentence(formatting.format_missing_step_reason(photograph))
        return canvas.draw_paragraph(x, y + 4, reason, SMALL, width=width, max_lines=7)
    end = canvas.draw_text(x, y - 2, str(areds.step), DISPLAY)
    canvas.draw_text(end + 6, y + 27, "of 9", BODY, theme.text_secondary)
    y = components.draw_areds_scale(canvas, x, y + 58, width, areds) + 6
    step_range = f"Plausible: {formatting.format_areds_range(areds)}"
    return canvas.draw_paragraph(x, y, step_range, SMALL, theme.text_muted, width=width)


def _qualify_title(title: str, eye: EyeContent) -> str:
    """Attribute a section to the machine if the clinician has corrected `fluid`."""
    decision = eye.result.decision
    is_disputed = decision and "fluid" in formatting.list_corrections(decision)
    return f"{title} by the machine, uncorrected" if is_disputed else title


def _draw_measurements(canvas: Canvas, x: int, y: int, eye: EyeContent) -> int:
    scan, width = eye.primary_scan, canvas.theme.column_width
    grade = scan.oct if scan else None
    if not (scan and grade and (grade.measurements or grade.measurement_withheld_reason)):
        return 0
    title = _qualify_title("Measurements", eye)
    if eye.modalities[Kind.OCT].acquisition_count > 1:
        title += f": {formatting.format_acquisition_name(scan)}"
    y = _draw_section_title(canvas, x, y, eye, title)
    if grade.measurements:
        return draw_measurements(canvas, x, y, width, grade.measurements, scan.eye)
    text = formatting.format_sentence(f"Withheld: {grade.measurement_withheld_reason}")
    y = canvas.draw_paragraph(x, y, text, BODY, width=width, max_lines=5)
    caution = "The findings still apply. The outlines may be inaccurate."
    return canvas.draw_paragraph(x, y + 2, caution, SMALL, canvas.theme.text_muted, width=width)


def _draw_trend(canvas: Canvas, x: int, y: int, eye: EyeContent) -> int:
    trend, theme = eye.result.trend, canvas.theme
    if not (trend or eye.chart):
        return 0
    y, width = (
        _draw_section_title(canvas, x, y, eye, _qualify_title("Trend", eye)),
        theme.column_width,
    )
    if trend:
        has_fluid = bool(eye.result.scan and eye.result.scan.has_fluid)
        headline = formatting.format_trend_headline(trend, has_fluid)
        y = canvas.draw_paragraph(x, y - 2, headline, STRONG, width=width)
        details = formatting.format_trend_details(trend)
        y = canvas.draw_paragraph(x, y, details, BODY, theme.text_secondary, width=width) + 10
    if not eye.chart:
        return y - 10
    y = draw_history_chart(canvas, x, y, width, eye.chart)
    note = "" if eye.result.measurements else "This study has no measurements to plot."
    return canvas.draw_paragraph(x, y, note, LABEL, theme.text_secondary, width=width)


def _draw_comparison(canvas: Canvas, x: int, y: int, eye: EyeContent) -> int:
    if not eye.comparison:
        return 0
    y = _draw_section_title(canvas, x, y, eye, "Matching B-scans")
    return _draw_figures(canvas, x, y, eye.comparison)[1]
