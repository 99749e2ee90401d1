"""The evidence for one acquisition: each key image, and beside it the same with its overlay."""

from collections.abc import Iterator

from PIL.Image import Image

from maculink.domain import formatting
from maculink.domain.findings import FINDING_LABELS
from maculink.domain.results import Acquisition, format_eye_name
from maculink.reports.key_images import MAP_SIZE, AcquisitionImages, KeyImage, select_key_images
from maculink.reports.rendering import components
from maculink.reports.rendering.canvas import Canvas, Rectangle
from maculink.reports.rendering.fonts import BODY, LABEL, SMALL, TITLE
from maculink.reports.rendering.overlay import render_heat_legend
from maculink.reports.rendering.panels import Panel, load_panel
from maculink.reports.rendering.raster import render_raster
from maculink.reports.rendering.scan_map import ScanMap
from maculink.reports.rendering.theme import GAP
from maculink.reports.rendering.theme import SCREEN_THEME as THEME
from maculink.reports.types import ReportContext
from maculink_models.types import Kind

_BSCAN_X = THEME.margin + MAP_SIZE + 2 * GAP
_BSCAN_SIZE = ((THEME.right - _BSCAN_X - GAP) // 2, 320)
_PHOTOGRAPH_SIZE = (400, 400)
_IMAGE_Y = 40
_LEGEND_SIZE = (56, 11)


def render_heatmap_pages(context: ReportContext, images: AcquisitionImages) -> Iterator[Image]:
    """Yield one page for each key image of a graded acquisition. All have the same size."""
    acquisition = images.acquisition
    key_images, flagged_keys = (
        select_key_images(acquisition),
        formatting.list_flagged_keys(acquisition),
    )
    images.load_frames(key_images)
    scan_map = images.build_findings_map(flagged_keys) if acquisition.bscans else None
    header = components.build_patient_header(THEME, context.identity)
    for key_image in key_images:
        canvas = Canvas(THEME)
        if acquisition.kind is Kind.OCT:
            panel = load_panel(images, key_image, _BSCAN_SIZE, flagged_keys)
            canvas.height = _draw_bscan(canvas, acquisition, key_image, panel, scan_map) + 12
        else:
            panel = load_panel(images, key_image, _PHOTOGRAPH_SIZE, flagged_keys)
            canvas.height = _draw_photograph(canvas, acquisition, panel) + 12
        model = key_image.instance.model
        footer = components.build_footer(
            THEME,
            formatting.DISCLAIMER,
            context.report_version.description,
            [model] if model else [],
        )
        yield render_raster([header, canvas, footer])


def _draw_heading(canvas: Canvas, acquisition: Acquisition, name: str, notes: list[str]) -> None:
    title = f"{format_eye_name(acquisition.eye)}  ·  {name}"
    x = canvas.draw_text(THEME.margin, 0, title, TITLE) + 20
    text = "; ".join([*notes, *formatting.list_limitations(acquisition)])
    canvas.draw_text(x, 6, text, BODY, THEME.text_secondary, max_width=THEME.right - x)


def _draw_bscan(
    canvas: Canvas, scan: Acquisition, key_image: KeyImage, panel: Panel, scan_map: ScanMap | None
) -> int:
    x, index = THEME.margin, key_image.bscan_index
    name = "OCT" if index is None else formatting.format_bscan_name(scan, index)
    notes = [formatting.format_acquisition_name(scan)]
    if scan.oct and scan.oct.measurement_withheld_reason:
        notes.append("measurements withheld")
    _draw_heading(canvas, scan, name, notes)
    if scan_map:
        canvas.draw_image(Rectangle(x, _IMAGE_Y, MAP_SIZE, MAP_SIZE), scan_map.render_image(index))
        canvas.draw_text(x, _IMAGE_Y + MAP_SIZE + 4, scan_map.caption, SMALL, THEME.text_muted)
    y = _IMAGE_Y + MAP_SIZE + 30
    canvas.draw_text(x, y, "In the whole scan", LABEL, THEME.text_secondary)
    for row in formatting.build_finding_rows([scan]):
        y += SMALL.line_height
        colour = THEME.text if row.is_flagged else THEME.text_muted
        canvas.draw_text(x, y, f"{row.label}: {row.status}", SMALL, colour)
    bottom = _draw_image_pair(canvas, _BSCAN_X, _BSCAN_SIZE, panel, Kind.OCT)
    return max(bottom, y + SMALL.line_height)


def _draw_photograph(canvas: Canvas, photograph: Acquisition, panel: Panel) -> int:
    _draw_heading(canvas, photograph, "Photograph", [])
    bottom = _draw_image_pair(canvas, THEME.margin, _PHOTOGRAPH_SIZE, panel, Kind.FUNDUS)
    x = THEME.margin + 2 * _PHOTOGRAPH_SIZE[0] + GAP + 20
    width, rows = THEME.right - x, formatting.build_finding_rows([photograph])
    y = components.draw_finding_rows(canvas, x, _IMAGE_Y - 6, width, rows) + 6
    canvas.draw_text(x, y, components.format_score_note(rows), SMALL, THEME.text_muted)
    y += 36
    if not (areds := photograph.areds):
        text = f"AREDS step: {formatting.format_missing_step_reason(photograph)}."
        canvas.draw_paragraph(x, y, text, BODY, width=width, max_lines=8)
        return bottom
    canvas.draw_text(x, y, formatting.format_areds_title(areds), LABEL, THEME.text_secondary)
    step_range = f"Plausible: {formatting.format_areds_range(areds)}"
    canvas.draw_text(THEME.right, y, step_range, SMALL, THEME.text_muted, alignment="right")
    y = components.draw_areds_scale(canvas, x, y + 24, width, areds) + 16
    for name, description in formatting.list_areds_characteristics(areds):
        canvas.draw_text(x, y, name, SMALL, THEME.text_muted)
        text = formatting.capitalize_first(description)
        y = canvas.draw_paragraph(x, y + 18, text, BODY, THEME.text_secondary, width=width) + 10
    return bottom


def _draw_image_pair(
    canvas: Canvas, x: int, size: tuple[int, int], panel: Panel, kind: Kind
) -> int:
    """Draw the plain image and its overlay; or, if there are both, the outlines and the heat."""
    heat_keys = list(panel.overlay.heatmaps) if panel.overlay else []
    left, right = Rectangle(x, _IMAGE_Y, *size), Rectangle(x + size[0] + GAP, _IMAGE_Y, *size)
    has_both = panel.has_outlines and bool(heat_keys)
    left_pixels = panel.render_outlines() if has_both else panel.render_plain()
    right_pixels = panel.render_heatmaps() if has_both else panel.render_evidence()
    components.draw_image_box(canvas, left, left_pixels)
    components.draw_image_box(canvas, right, right_pixels, "Heatmap")
    y = _IMAGE_Y + size[1] + 6
    if panel.has_outlines:
        outlined = left if has_both else right
        start = components.draw_fluid_legend(canvas, outlined.x + outlined.width, y)
        canvas.draw_text(start, y, "Outlined:", SMALL, THEME.text_muted, alignment="right")
    if heat_keys:
        _draw_heat_legend(canvas, right.x + right.width, y, heat_keys)
    y += SMALL.line_height
    text = f"Not looked for: {formatting.get_unassessed_signs(kind)}."
    canvas.draw_text(x, y, text, SMALL, THEME.text_muted)
    if heat_keys:
        text = "Evidence, weak to strong"
        canvas.draw_text(right.x + right.width, y, text, SMALL, THEME.text_muted, alignment="right")
    return y + SMALL.line_height


def _draw_heat_legend(canvas: Canvas, right: int, y: int, keys: list[str]) -> None:
    for key in reversed(keys):
        right -= _LEGEND_SIZE[0]
        legend = render_heat_legend(key, *_LEGEND_SIZE)
        canvas.draw_image(Rectangle(right, y + 4, *_LEGEND_SIZE), legend)
        label, colour = FINDING_LABELS[key], THEME.text_secondary
        right = canvas.draw_text(right - 6, y, label, SMALL, colour, alignment="right") - 16
