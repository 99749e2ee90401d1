"""Text measurement and rasterisation in the bundled DejaVu Sans, identical on every host."""

import unicodedata
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.ttfonts import TTFont

ELLIPSIS = "…"
MISSING_GLYPH = "\N{REPLACEMENT CHARACTER}"

_FONT_DIRECTORY = Path(__file__).with_name("font_files")
_MIN_GLYPH_WIDTH = 3


class FontSpec(NamedTuple):
    size: int
    """In pixels."""
    is_bold: bool = False

    @property
    def line_height(self) -> int:
        return round(self.size * 1.4)

    @property
    def baseline(self) -> int:
        """The distance from the top of a line to its baseline."""
        return round(self.size * 1.05)


DISPLAY, TITLE, LEAD = FontSpec(44, True), FontSpec(22, True), FontSpec(22)
STRONG, BODY = FontSpec(16, True), FontSpec(16)
LABEL, SMALL = FontSpec(13, True), FontSpec(13)


def get_font_path(is_bold: bool) -> Path:
    """Return the path of the regular or the bold TrueType file."""
    return _FONT_DIRECTORY / ("DejaVuSans-Bold.ttf" if is_bold else "DejaVuSans.ttf")


@cache
def load_pdf_font(is_bold: bool) -> TTFont:
    """Register the font with ReportLab, and return it. Its `fontName` selects it in a PDF."""
    path = get_font_path(is_bold)
    font = TTFont(path.stem, str(path), asciiReadable=False)
    pdfmetrics.registerFont(font)
    return font


def is_renderable(text: str) -> bool:
    """Return whether every character of `text` has a glyph and needs no shaping."""
    return all(map(_has_glyph, unicodedata.normalize("NFC", text)))


@lru_cache(maxsize=1024)
def replace_missing_glyphs(text: str) -> str:
    """Return `text` in NFC, with `MISSING_GLYPH` for each character that cannot be drawn."""
    return "".join(
        character if _has_glyph(character) else " " if character.isspace() else MISSING_GLYPH
        for character in unicodedata.normalize("NFC", text)
    )


@lru_cache(maxsize=2048)
def measure_text_width(text: str, font: FontSpec) -> int:
    """Return the width of one line, in pixels."""
    return sum(_load_glyph(character, font).advance for character in replace_missing_glyphs(text))


def truncate_text(text: str, font: FontSpec, max_width: int) -> str:
    """Return `text`, cut with an ellipsis if it is wider than `max_width` pixels."""
    if measure_text_width(text, font) <= max_width:
        return text
    text = text[: max_width // _MIN_GLYPH_WIDTH]
    while text and measure_text_width(text + ELLIPSIS, font) > max_width:
        text = text[:-1]
    return text.rstrip() + ELLIPSIS


def wrap_text(text: str, font: FontSpec, max_width: int, max_lines: int) -> list[str]:
    """Break `text` at spaces into at most `max_lines` lines. Any overflow ends in an ellipsis."""
    lines: list[list[str]] = []
    space_width, line_width = measure_text_width(" ", font), 0
    for word in text.split():
        word_width = measure_text_width(word, font)
        line_width += space_width + word_width
        if not lines or (line_width > max_width and len(lines) < max_lines):
            lines.append([])
            line_width = word_width
        lines[-1].append(word)
    return [truncate_text(" ".join(words), font, max_width) for words in lines]


@lru_cache(maxsize=512)
def render_text_mask(text: str, font: FontSpec) -> Image.Image:
    """Return one line as an 8-bit coverage mask, `font.line_height` high."""
    mask = Image.new("L", (measure_text_width(text, font) + 2, font.line_height))
    x = 0
    for character in replace_missing_glyphs(text):
        glyph = _load_glyph(character, font)
        mask.paste(255, (x - glyph.padding, 0), glyph.mask)
        x += glyph.advance
    return mask


class _Glyph(NamedTuple):
    mask: Image.Image
    advance: int
    padding: int
    """Columns on each side of `advance`, for a glyph that overhangs it."""


@cache
def _load_glyph(character: str, font: FontSpec) -> _Glyph:
    """FreeType hints each glyph again on every call, so Pillow's text calls are cached here."""
    typeface = _load_raster_font(font)
    advance, padding = round(typeface.getlength(character)), font.size // 4
    mask = Image.new("L", (advance + 2 * padding, font.line_height))
    ImageDraw.Draw(mask).text((padding, font.baseline), character, 255, typeface, anchor="ls")
    return _Glyph(mask, advance, padding)


@cache
def _has_glyph(character: str) -> bool:
    """Basic layout does not join or reorder letters, and does not position combining marks."""
    return (
        unicodedata.bidirectional(character) not in ("R", "AL", "AN", "NSM")
        and character.isprintable()
        and all(ord(character) in load_pdf_font(bold).face.charToGlyph for bold in (False, True))
    )


@cache
def _load_raster_font(font: FontSpec) -> ImageFont.FreeTypeFont:
    path = get_font_path(font.is_bold)
    return ImageFont.truetype(path, font.size, layout_engine=ImageFont.Layout.BASIC)
