"""The Quality report as a PDF with a sign-off block."""

import io
from collections.abc import Iterator, Sequence
from itertools import batched
from xml.sax.saxutils import escape

from reportlab.lib.colors import HexColor
from reportlab.lib.pagesizes import A4
from reportlab.lib.styles import ParagraphStyle
from reportlab.pdfgen.canvas import Canvas
from reportlab.platypus import (
    CondPageBreak,
    Flowable,
    KeepTogether,
    Paragraph,
    SimpleDocTemplate,
    Spacer,
    Table,
)

from maculink.quality.plots import PLOT_WIDTH
from maculink.quality.report import QualityReport
from maculink.quality.sections import Section, build_sections, format_scope
from maculink.reports.rendering.fonts import load_pdf_font, replace_missing_glyphs

_TITLE = "Maculink quality report"
_MARGIN = 40
_RULE, _TINT = HexColor("#dce1e7"), HexColor("#f3f5f7")
_SIGN_OFF_FIELDS = ("Name and role", "Decision: go live, continue the trial, or stop", "Signature")


def build_quality_pdf(report: QualityReport) -> bytes:
    """Return the A4 PDF of `report`."""
    story: list[Flowable] = [
        _build_paragraph(_TITLE, 16, is_bold=True, space_after=6),
        _build_paragraph(format_scope(report), space_after=4),
    ]
    if report.drift.warning:
        story.append(_build_paragraph(report.drift.warning, is_bold=True))
    for section in build_sections(report):
        story += _iter_section_flowables(section)
    sign_off = Table(
        [[_build_paragraph(label), ""] for label in (*_SIGN_OFF_FIELDS, "Date")],
        colWidths=("40%", "60%"),
        rowHeights=30,
        style=[("LINEBELOW", (1, 0), (1, -1), 0.5, HexColor("#18232e"))],
    )
    story.append(KeepTogether([_build_heading("Sign-off"), sign_off]))

    def draw_footer(canvas: Canvas, _: object) -> None:
        canvas.setFont(load_pdf_font(False).fontName, 7)
        canvas.drawString(
            _MARGIN + 6,
            _MARGIN / 2,
            f"{_TITLE}, {report.created_at:%Y-%m-%d %H:%M}, page {canvas.getPageNumber()}. "
            "Contains patient IDs. Maculink is not a certified medical device.",
        )

    output = io.BytesIO()
    margins = dict.fromkeys(("leftMargin", "rightMargin", "topMargin", "bottomMargin"), _MARGIN)
    document = SimpleDocTemplate(output, pagesize=A4, title=_TITLE, author="Maculink", **margins)
    document.build(story, draw_footer, draw_footer)
    return output.getvalue()


def _iter_section_flowables(section: Section) -> Iterator[Flowable]:
    yield CondPageBreak(120)
    yield _build_heading(section.title)
    yield _build_paragraph(section.description, space_after=4)
    if not section.rows:
        yield _build_paragraph(section.empty_text)
        return
    for pair in batched(section.plots, 2, strict=False):
        style = [("LEFTPADDING", (0, 0), (-1, -1), 0), ("VALIGN", (0, 0), (-1, -1), "TOP")]
        yield Table([list(pair)], colWidths=PLOT_WIDTH, style=style, hAlign="LEFT")
    yield Spacer(0, 4)
    yield _build_table(section.header, section.rows)


def _build_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    lengths = [min(max(map(len, column)), 30) + 6 for column in zip(header, *rows, strict=True)]
    cells = [[_build_paragraph(text, 7, is_bold=True) for text in header]]
    cells += [[_build_paragraph(text[:200], 7) for text in row] for row in rows]
    return Table(
        cells,
        colWidths=[f"{100 * length / sum(lengths)}%" for length in lengths],
        repeatRows=1,
        style=[
            ("BACKGROUND", (0, 0), (-1, 0), _TINT),
            ("LINEBELOW", (0, 0), (-1, -1), 0.5, _RULE),
            ("VALIGN", (0, 0), (-1, -1), "TOP"),
        ],
    )


def _build_heading(text: str) -> Paragraph:
    return _build_paragraph(text, 11, is_bold=True, space_before=14, space_after=3)


def _build_paragraph(
    text: str, size: int = 8, *, is_bold: bool = False, space_before: int = 0, space_after: int = 0
) -> Paragraph:
    style = ParagraphStyle(
        "text",
        fontName=load_pdf_font(is_bold).fontName,
        fontSize=size,
        leading=1.3 * size,
        spaceBefore=space_before,
        spaceAfter=space_after,
    )
    # Paragraph parses its text as XML markup.
    return Paragraph(escape(replace_missing_glyphs(text)), style)
