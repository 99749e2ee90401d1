"""Draw canvases as an A4 PDF, with real text and vector shapes."""

import io
import re
import struct
from collections.abc import Sequence
from functools import cache

import simplejpeg
from reportlab import rl_config
from reportlab.lib.pagesizes import A4
from reportlab.lib.utils import ImageReader
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.cidfonts import UnicodeCIDFont
from reportlab.pdfbase.ttfonts import TTFont
from reportlab.pdfgen.canvas import Canvas as PdfDocument

from maculink.dicom.equipment import MANUFACTURER
from maculink.domain.findings import Colour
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
from maculink.reports.rendering.theme import Theme
from maculink_models.arrays import Pixels

# Write binary streams. The default, ASCII85, makes each image 25% larger.
rl_config.useA85 = 0

_JPEG_QUALITY = 92
_FOOTER_CLEARANCE = 24
_INVISIBLE_TEXT_MODE, _INVISIBLE_TEXT_SIZE = 3, 4
_RIGHT_TO_LEFT_RUN = re.compile("[\u0590-\u08ff]+(?:[ ,]+[\u0590-\u08ff]+)*")
# The standard CJK fonts, which a PDF viewer supplies, by the character set that each one covers.
_CJK_FONTS = {"shift_jis": "HeiseiKakuGo-W5", "euc_kr": "HYGothic-Medium", "gbk": "STSong-Light"}


def paginate_sections(
    header: Canvas, sections: Sequence[Canvas], footer: Canvas
) -> list[list[Canvas]]:
    """Distribute `sections` over A4 pages. A section is never split."""
    available = _get_page_height(header.theme) - header.height - footer.height - _FOOTER_CLEARANCE
    pages: list[list[Canvas]] = [[]]
    for section in sections:
        if pages[-1] and sum(s.height for s in pages[-1]) + section.height > available:
            pages.append([])
        pages[-1].append(section)
    return pages


def render_pdf(title: str, header: Canvas, sections: Sequence[Canvas], footer: Canvas) -> bytes:
    """Return a PDF of `sections`, with `header`, `footer` and a page number on every page."""
    theme, output = header.theme, io.BytesIO()
    document = PdfDocument(
        output, A4, lang="en", initialFontName=fonts.load_pdf_font(False).fontName
    )
    document.setTitle(title)
    document.setAuthor(MANUFACTURER)
    document.setCreator(MANUFACTURER)
    document.setSubject("")
    pages = paginate_sections(header, sections, footer)
    for number, page in enumerate(pages, start=1):
        # From here on, the unit is one canvas pixel, and y is negative downwards from the top.
        document.translate(0, A4[1])
        document.scale(A4[0] / theme.width, A4[0] / theme.width)
        top = 0
        for section in (header, *page):
            _draw_section(document, section, top)
            top += section.height
        top = _get_page_height(theme) - footer.height
        _draw_section(document, footer, top)
        page_number = Canvas(theme)
        text = f"Page {number} of {len(pages)}"
        page_number.draw_text(theme.right, 0, text, fonts.SMALL, alignment="right")
        _draw_section(document, page_number, top - _FOOTER_CLEARANCE)
        document.showPage()
    document.save()
    return output.getvalue()


def _get_page_height(theme: Theme) -> int:
    return int(theme.width * A4[1] / A4[0])


def _draw_section(document: PdfDocument, section: Canvas, top: int) -> None:
    for shape in section.shapes:
        _draw_shape(document, shape, top)


def _draw_shape(document: PdfDocument, shape: Shape, top: int) -> None:
    match shape:
        case TextShape():
            _draw_text(document, shape, top)
        case BoxShape((x, y, width, height), colour, radius):
            document.setFillColor(_normalize_colour(colour))
            bounds = x, -top - y - height, width, height
            if radius:
                document.roundRect(*bounds, radius, stroke=0, fill=1)
            else:
                document.rect(*bounds, stroke=0, fill=1)
        case ImageShape((x, y, width, height), pixels):
            document.drawImage(_encode_image(pixels), x, -top - y - height, width, height)
        case CircleShape((x, y), radius, colour, is_filled):
            document.setFillColor(_normalize_colour(colour))
            document.setStrokeColor(_normalize_colour(colour))
            document.setLineWidth(1)
            document.circle(x, -top - y, radius, stroke=not is_filled, fill=is_filled)
        case LineShape(points, colour, width):
            document.setStrokeColor(_normalize_colour(colour))
            document.setLineWidth(width)
            document.setLineJoin(1)
            path = document.beginPath()
            for index, (x, y) in enumerate(points):
                (path.lineTo if index else path.moveTo)(x, -top - y)
            document.drawPath(path)


def _draw_text(document: PdfDocument, shape: TextShape, top: int) -> None:
    """Draw a line. What it cannot show is added as invisible text, to be searched and copied."""
    bounds, size = shape.bounds, shape.font.size
    text, source_text = fonts.replace_missing_glyphs(shape.text), shape.source_text or shape.text
    font_name = fonts.load_pdf_font(shape.font.is_bold).fontName
    baseline = -top - bounds.y - shape.font.baseline
    if shape.source_text or not fonts.is_renderable(source_text):
        _draw_invisible_text(document, bounds.x, baseline, source_text)
        if cjk_font_name := _find_cjk_font(source_text, size, bounds.width):
            text, font_name = source_text, cjk_font_name
    x: float = bounds.x
    if shape.alignment != "left":
        # Layout uses hinted widths, which differ from the PDF's by up to a few per cent.
        excess = bounds.width - pdfmetrics.stringWidth(text, font_name, size)
        x += excess if shape.alignment == "right" else excess / 2
    line = document.beginText(x, baseline)
    line.setFont(font_name, size)
    line.setFillColor(_normalize_colour(shape.colour))
    line.textLine(text)
    document.drawText(line)


def _draw_invisible_text(document: PdfDocument, x: int, baseline: int, text: str) -> None:
    # A content stream holds text in visual order.
    encoded = _RIGHT_TO_LEFT_RUN.sub(lambda run: run[0][::-1], text).encode("utf-16-be", "replace")
    code_units = struct.unpack(f">{len(encoded) // 2}H", encoded)
    line = document.beginText(x, baseline + fonts.SMALL.size)
    line.setFont(_load_invisible_font().fontName, _INVISIBLE_TEXT_SIZE)
    line.setTextRenderMode(_INVISIBLE_TEXT_MODE)
    line.textLine("".join(map(chr, code_units)))
    line.setTextRenderMode(0)
    # ReportLab's ToUnicode map cannot hold a surrogate pair, so ActualText gives such text.
    actual_text = f"/ActualText <FEFF{encoded.hex()}>" if len(code_units) > len(text) else ""
    document.addLiteral(f"/Span <<{actual_text}>> BDC")
    document.drawText(line)
    document.addLiteral("EMC")


@cache
def _load_invisible_font() -> TTFont:
    """A font that accepts every UTF-16 code unit, so that each one gets a ToUnicode entry."""
    font = TTFont("Invisible", str(fonts.get_font_path(False)), asciiReadable=False)
    font.face.name = b"Invisible"
    space_glyph = font.face.charToGlyph[ord(" ")]
    font.face.charToGlyph = dict.fromkeys(range(0x10000), space_glyph)
    pdfmetrics.registerFont(font)
    return font


def _find_cjk_font(text: str, size: int, max_width: int) -> str | None:
    """Return a standard CJK font that shows all of `text` within `max_width`, if it needs one."""
    if fonts.is_renderable(text):
        return None
    for encoding, font_name in _CJK_FONTS.items():
        if text.encode(encoding, "ignore").decode(encoding) == text:
            pdfmetrics.registerFont(UnicodeCIDFont(font_name))
            fits = pdfmetrics.stringWidth(text, font_name, size) <= max_width
            return font_name if fits else None
    return None


class _JpegReader(ImageReader):  # type: ignore[misc]
    """ReportLab embeds a JPEG unchanged, and would decode it only to hash its pixels."""

    _dataA = None  # noqa: N815

    def getRGBData(self) -> bytes:  # noqa: N802
        return bytes(self.fp.getvalue())


def _encode_image(pixels: Pixels) -> ImageReader:
    channels = pixels.reshape(*pixels.shape[:2], -1).copy()
    colorspace = "RGB" if channels.shape[2] == 3 else "GRAY"
    return _JpegReader(io.BytesIO(simplejpeg.encode_jpeg(channels, _JPEG_QUALITY, colorspace)))


def _normalize_colour(colour: Colour) -> tuple[float, float, float]:
    red, green, blue = colour
    return red / 255, green / 255, blue / 255
