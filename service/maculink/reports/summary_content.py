"""What the summary image and the PDF both show. Images are loaded and drawn once, for both."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from maculink.domain import formatting
from maculink.domain.findings import FindingRow
from maculink.domain.history import EyeHistory, PreviousAcquisition
from maculink.domain.results import Acquisition, Eye, EyeResult, GradeStatus, StudyResult
from maculink.reports.bscan_matching import match_bscans
from maculink.reports.chart_layout import HistoryChart, build_history_chart
from maculink.reports.key_images import (
    MAP_SIZE,
    AcquisitionImages,
    find_primary_scan,
    get_bscan_image,
    rank_acquisitions,
    select_heatmap_acquisitions,
    select_key_bscans,
    select_key_images,
)
from maculink.reports.rendering.panels import load_panel
from maculink.reports.rendering.scan_map import has_thickness_map
from maculink.reports.rendering.theme import GAP, SCREEN_THEME
from maculink_models.arrays import Pixels
from maculink_models.types import Kind

type ImageLoaderFactory = Callable[[Acquisition], AcquisitionImages]

PHOTOGRAPH_SIZE = (184, 184)
MAX_CHART_VISITS = 24

_BSCAN_SIZE = (SCREEN_THEME.column_width - GAP - MAP_SIZE, MAP_SIZE)
_HALF_COLUMN_SIZE = ((SCREEN_THEME.column_width - GAP) // 2, 190)


@dataclass(frozen=True)
class Figure:
    """An image in a box of `size` (width, height) pixels, as on the summary image."""

    pixels: Pixels | None
    """None if it could not be read."""
    size: tuple[int, int]
    caption: str = ""
    name: str = "Picture"
    """Completes "... missing"."""
    shows_outlines: bool = False
    shows_thickness: bool = False


@dataclass(frozen=True)
class ModalityContent:
    """One eye's acquisitions of one modality: the most informative, and the strongest findings."""

    acquisition: Acquisition
    acquisition_count: int
    figures: tuple[Figure, ...]
    rows: tuple[FindingRow, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class EyeContent:
    result: EyeResult
    modalities: Mapping[Kind, ModalityContent]
    primary_scan: Acquisition | None
    chart: HistoryChart | None
    comparison: tuple[Figure, ...]
    """The previous visit's B-scan and today's, or nothing."""


@dataclass(frozen=True)
class SummaryContent:
    result: StudyResult
    eyes: Mapping[Eye | None, EyeContent]


def build_summary_content(
    result: StudyResult, histories: Mapping[Eye, EyeHistory], get_images: ImageLoaderFactory
) -> SummaryContent:
    """Collect the content of a study's summary. `get_images` gives an acquisition's loader."""
    eyes = {}
    for eye in result.eyes:
        history = histories.get(eye.eye) if eye.eye else None
        modalities = {
            kind: _build_modality(eye, ranked, get_images(ranked[0]))
            for kind in Kind
            if (ranked := rank_acquisitions(eye, kind))
        }
        scan = find_primary_scan(eye)
        previous = history.previous if history else None
        eyes[eye.eye] = EyeContent(
            eye,
            modalities,
            scan,
            build_history_chart(history, MAX_CHART_VISITS) if history else None,
            _build_comparison(eye, scan, previous, get_images) if scan and previous else (),
        )
    return SummaryContent(result, eyes)


def _build_modality(
    eye: EyeResult, ranked: list[Acquisition], images: AcquisitionImages
) -> ModalityContent:
    shown = ranked[0]
    if shown.status is not GradeStatus.GRADED:
        # The ungraded image is shown, so that the operator can see what to repeat.
        figures = tuple(
            Figure(load_panel(images, image, PHOTOGRAPH_SIZE, None).render_plain(), PHOTOGRAPH_SIZE)
            for image in select_key_images(shown)
        )
        return ModalityContent(shown, len(ranked), figures, (), ())
    flagged_keys = formatting.list_flagged_keys(shown, eye.decision)
    return ModalityContent(
        shown,
        len(ranked),
        _build_figures(images, flagged_keys),
        tuple(formatting.build_finding_rows(ranked, eye.decision)),
        _list_notes(eye, ranked),
    )


def _build_figures(images: AcquisitionImages, flagged_keys: list[str]) -> tuple[Figure, Figure]:
    """Return a map and the key B-scan, or else the plain image and the same with its overlay."""
    acquisition = images.acquisition
    key_image = select_key_images(acquisition)[0]
    index = key_image.bscan_index
    # The schematic of a single line carries no information.
    if index is None or (len(acquisition.bscans) == 1 and images.base_map.is_schematic):
        size = _HALF_COLUMN_SIZE if acquisition.kind is Kind.OCT else PHOTOGRAPH_SIZE
        panel = load_panel(images, key_image, size, flagged_keys)
        return (
            Figure(panel.render_plain(), size),
            Figure(panel.render_evidence(), size, "", "Heatmap", panel.has_outlines),
        )
    shows_thickness = has_thickness_map(acquisition)
    scan_map = (
        images.base_map.draw_thickness(acquisition)
        if shows_thickness
        else images.build_findings_map(flagged_keys)
    )
    map_figure = Figure(
        scan_map.render_image(index),
        (MAP_SIZE, MAP_SIZE),
        scan_map.caption,
        shows_thickness=shows_thickness,
    )
    panel = load_panel(images, key_image, _BSCAN_SIZE, flagged_keys)
    caption = formatting.format_bscan_name(acquisition, index)
    if panel.overlay is None:
        return map_figure, Figure(panel.render_plain(), _BSCAN_SIZE, f"{caption}, heatmap missing")
    evidence = panel.render_evidence()
    return map_figure, Figure(evidence, _BSCAN_SIZE, caption, shows_outlines=panel.has_outlines)


def _list_notes(eye: EyeResult, ranked: list[Acquisition]) -> tuple[str, ...]:
    shown = ranked[0]
    assert shown.kind
    notes = [f"Not looked for: {formatting.get_unassessed_signs(shown.kind)}."]
    if limitations := formatting.list_limitations(shown):
        notes.append(f"Limits: {'; '.join(limitations)}.")
    has_atrophy = [bool(a.photograph and a.photograph.suspects_central_atrophy) for a in ranked]
    if any(has_atrophy) and not has_atrophy[0]:
        notes.insert(0, "On another photograph, atrophy is suspected at the fovea.")
    graded_count = sum(a.status is GradeStatus.GRADED for a in ranked)
    if graded_count < len(ranked):
        notes.append(f"{len(ranked) - graded_count} of {len(ranked)} could not be graded.")
    if graded_count > 1:
        heatmap_count = sum(a.kind is shown.kind for a in select_heatmap_acquisitions(eye))
        if heatmap_count < graded_count:
            notes.append(f"{graded_count} were graded; {heatmap_count} have a heatmap series.")
    return tuple(notes)


def _build_comparison(
    eye: EyeResult,
    scan: Acquisition,
    previous: PreviousAcquisition,
    get_images: ImageLoaderFactory,
) -> tuple[Figure, ...]:
    """Pair the first of today's key B-scans that has a match. If fluid resolved, show where."""
    earlier = previous.acquisition
    matches = match_bscans(scan, earlier)
    indices = list(select_key_bscans(scan))
    if earlier.has_finding("fluid") and not scan.has_finding("fluid"):
        indices[:0] = [matches.index(i) for i in select_key_bscans(earlier) if i in matches]
    for index in indices:
        if (earlier_index := matches[index]) is not None:
            earlier_keys = formatting.list_flagged_keys(earlier)
            flagged_keys = formatting.list_flagged_keys(scan, eye.decision)
            earlier_date = formatting.format_date(previous.visit_date)
            return (
                _build_visit_figure(get_images(earlier), earlier_index, earlier_keys, earlier_date),
                _build_visit_figure(get_images(scan), index, flagged_keys, "This visit"),
            )
    return ()


def _build_visit_figure(
    images: AcquisitionImages, bscan_index: int, flagged_keys: list[str], visit_name: str
) -> Figure:
    scan = images.acquisition
    panel = load_panel(images, get_bscan_image(scan, bscan_index), _HALF_COLUMN_SIZE, flagged_keys)
    pixels = panel.render_outlines() if panel.has_outlines else panel.render_plain()
    caption = f"{visit_name}, {formatting.format_bscan_name(scan, bscan_index)}"
    return Figure(pixels, _HALF_COLUMN_SIZE, caption)
