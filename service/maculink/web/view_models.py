"""What the study page shows of each eye and of each acquisition."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import date

from maculink.db.models.care import BlindRead
from maculink.domain import formatting
from maculink.domain.findings import FINDING_LABELS, FindingRow, list_finding_definitions
from maculink.domain.history import EyeHistory, PreviousAcquisition
from maculink.domain.results import (
    Acquisition,
    BScan,
    Eye,
    EyeDecision,
    EyeResult,
    GradeStatus,
    format_eye_name,
)
from maculink.domain.trend import EyeTrend
from maculink.domain.visit_comparison import FindingChange
from maculink.reports.bscan_matching import match_bscans
from maculink.reports.chart_layout import HistoryChart
from maculink.reports.key_images import find_primary_scan, rank_acquisitions, select_key_bscans
from maculink.reports.rendering.scan_map import has_thickness_map
from maculink.web.decision_forms import FIELD_PREFIXES
from maculink.web.study_images import is_displayable
from maculink_models.types import Kind


@dataclass(frozen=True)
class ViewerFrame:
    url: str
    caption: str = ""
    marker: str = ""
    """The key of its most urgent finding, or `unusable`: its colour on the strip."""
    is_finding_stop: bool = False
    """Whether "Next finding" stops at it."""
    previous: ViewerFrame | None = None
    """The matching B-scan of the previous visit."""


@dataclass(frozen=True)
class AcquisitionViewer:
    acquisition: Acquisition
    finding_rows: Sequence[FindingRow] = ()
    frames: Sequence[ViewerFrame] = ()
    unavailable_reason: str | None = None
    """Why there are no frames."""
    initial_index: int = 0
    map_url: str | None = None
    has_thickness_map: bool = False
    has_outlines: bool = False
    has_heatmap: bool = False
    previous_date: date | None = None


@dataclass(frozen=True)
class EyeView:
    eye: Eye | None
    result: EyeResult | None = None
    """With decisions applied. None if the study has no image of this eye."""
    viewers: Sequence[AcquisitionViewer] = ()
    trend: EyeTrend | None = None
    changes: Sequence[FindingChange] = ()
    history: EyeHistory | None = None
    chart: HistoryChart | None = None
    blind_read: BlindRead | None = None

    @property
    def name(self) -> str:
        return format_eye_name(self.eye)

    @property
    def field_prefix(self) -> str:
        return FIELD_PREFIXES[self.eye]

    @property
    def has_fluid(self) -> bool:
        return any(viewer.acquisition.has_finding("fluid") for viewer in self.viewers)

    @property
    def has_comparison(self) -> bool:
        return any(viewer.previous_date for viewer in self.viewers)

    @property
    def finding_keys(self) -> list[str]:
        """The findings that a clinician can assess on this eye's images."""
        kinds = {viewer.acquisition.kind for viewer in self.viewers}
        keys = {definition.key for kind in kinds for definition in list_finding_definitions(kind)}
        return [key for key in FINDING_LABELS if key in keys or not keys]

    @property
    def finding_presence(self) -> dict[str, bool | None]:
        """The presence of each of `finding_keys` after corrections; None if not assessed."""
        presence: dict[str, bool | None] = dict.fromkeys(self.finding_keys)
        for row in (row for viewer in self.viewers for row in viewer.finding_rows):
            if row.probability is not None or row.is_corrected:
                presence[row.key] = presence[row.key] or row.status == "found"
        return presence


def build_viewers(
    eye: EyeResult,
    study_id: int,
    deleted_keys: Collection[str],
    previous: PreviousAcquisition | None,
) -> list[AcquisitionViewer]:
    """Return a viewer for each acquisition: OCT first, then the most informative first.

    `deleted_keys` holds the keys of the instances whose files retention has deleted.
    """
    primary_scan = find_primary_scan(eye)
    acquisitions = [a for kind in Kind for a in rank_acquisitions(eye, kind)]
    acquisitions += [a for a in _list_shown_acquisitions(eye) if a.kind is None]
    viewers = []
    for acquisition in acquisitions:
        viewer = _build_plain_viewer(acquisition, study_id, deleted_keys)
        viewer = _add_findings(viewer, eye.decision)
        if previous and acquisition is primary_scan and viewer.frames:
            viewer = _add_previous_visit(viewer, previous, deleted_keys)
        viewers.append(viewer)
    return viewers


def build_concealed_viewers(
    eye: EyeResult, study_id: int, deleted_keys: Collection[str]
) -> list[AcquisitionViewer]:
    """Return viewers whose order, initial frame and content do not depend on the findings."""
    acquisitions = sorted(_list_shown_acquisitions(eye), key=lambda a: a.kind is not Kind.OCT)
    return [_build_plain_viewer(a, study_id, deleted_keys) for a in acquisitions]


def _list_shown_acquisitions(eye: EyeResult) -> list[Acquisition]:
    return [a for a in eye.acquisitions if a.status is not GradeStatus.SKIPPED]


def _build_plain_viewer(
    acquisition: Acquisition, study_id: int, deleted_keys: Collection[str]
) -> AcquisitionViewer:
    if not all(map(is_displayable, acquisition.instances)):
        reason = "This image cannot be shown here. Open it in the PACS."
        return AcquisitionViewer(acquisition, unavailable_reason=reason)
    if any(instance.key in deleted_keys for instance in acquisition.instances):
        reason = "This image is no longer kept. Open it in the PACS."
        return AcquisitionViewer(acquisition, unavailable_reason=reason)
    images_url, map_url = f"/studies/{study_id}/images", None
    if bscans := acquisition.bscans:
        urls = [f"{images_url}/{bscan.instance.key}/{bscan.frame}" for bscan in bscans]
        captions = [formatting.format_bscan_name(acquisition, i) for i in range(len(bscans))]
        # The schematic of a single line carries no information.
        if len(bscans) > 1 or acquisition.metadata.localizer_uid:
            map_url = f"/studies/{study_id}/maps/{acquisition.instances[0].key}"
    else:
        urls = [
            f"{images_url}/{instance.key}/{frame}"
            for instance in acquisition.instances
            for frame in range(instance.source.frames if acquisition.kind is Kind.OCT else 1)
        ]
        captions = [f"Image {index + 1} of {len(urls)}" for index in range(len(urls))]
    frames = list(map(ViewerFrame, urls, captions if len(urls) > 1 else [""], strict=True))
    return AcquisitionViewer(
        acquisition, frames=frames, initial_index=len(frames) // 2, map_url=map_url
    )


def _add_findings(viewer: AcquisitionViewer, decision: EyeDecision | None) -> AcquisitionViewer:
    scan = viewer.acquisition
    rows = formatting.build_finding_rows([scan], decision)
    flagged = [row for row in rows if row.is_flagged and not row.is_corrected]
    is_segmented = any(bscan.grade.areas for bscan in scan.bscans)
    viewer = replace(
        viewer,
        finding_rows=rows,
        has_outlines=is_segmented and scan.status is GradeStatus.GRADED,
        has_heatmap=any(row.key != "fluid" or not is_segmented for row in flagged),
        has_thickness_map=has_thickness_map(scan),
    )
    if not (viewer.frames and scan.bscans):
        return viewer
    frames = [
        _annotate_frame(frame, bscan, flagged)
        for frame, bscan in zip(viewer.frames, scan.bscans, strict=True)
    ]
    # Other findings often span the whole scan, and would hide the few B-scans with fluid.
    markers = {frame.marker for frame in frames}
    stop_markers = {"fluid"} if "fluid" in markers else markers & FINDING_LABELS.keys()
    frames = [replace(frame, is_finding_stop=frame.marker in stop_markers) for frame in frames]
    initial_index = next(iter(select_key_bscans(scan)), viewer.initial_index)
    return replace(viewer, frames=frames, initial_index=initial_index)


def _annotate_frame(frame: ViewerFrame, bscan: BScan, flagged: Sequence[FindingRow]) -> ViewerFrame:
    """Mark only findings that are flagged for the whole scan, as the scan map does."""
    if bscan.grade.unusable:
        marker, note = "unusable", f"unusable: {bscan.grade.unusable}"
    else:
        rows = [row for row in flagged if (f := getattr(bscan.grade, row.key)) and f.present]
        marker, note = rows[0].key if rows else "", ", ".join(row.label for row in rows)
    return replace(frame, caption=" · ".join(filter(None, (frame.caption, note))), marker=marker)


def _add_previous_visit(
    viewer: AcquisitionViewer, previous: PreviousAcquisition, deleted_keys: Collection[str]
) -> AcquisitionViewer:
    earlier = _build_plain_viewer(previous.acquisition, previous.study_id, deleted_keys)
    if not (earlier.frames and previous.acquisition.bscans and viewer.acquisition.bscans):
        return viewer
    matches = match_bscans(viewer.acquisition, previous.acquisition)
    if all(index is None for index in matches):
        return viewer
    frames = [
        replace(frame, previous=None if index is None else earlier.frames[index])
        for frame, index in zip(viewer.frames, matches, strict=True)
    ]
    return replace(viewer, frames=frames, previous_date=previous.visit_date)
