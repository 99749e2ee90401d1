"""Choose and load the few images that a report shows. An unreadable image does not stop it."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from maculink.domain.findings import FINDING_COLOURS, FLUID_DEFINITIONS, Colour
from maculink.domain.formatting import build_finding_rows, list_flagged_keys
from maculink.domain.results import (
    Acquisition,
    BScan,
    EyeResult,
    GradeStatus,
    InstanceResult,
    StudyResult,
)
from maculink.reports.rendering.overlay import FrameOverlay, filter_mask, select_frame_overlay
from maculink.reports.rendering.scan_map import MarkedColumns, ScanMap
from maculink.reports.types import ImageProvider
from maculink_models.arrays import SEGMENTATION_KEY, Heatmaps, Pixels
from maculink_models.types import Kind

MAX_KEY_BSCANS = 3
MAX_HEATMAP_PAGES_PER_EYE = 8
MAP_SIZE = 224

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class KeyImage:
    """One frame that a report shows."""

    instance: InstanceResult
    frame_index: int
    bscan_index: int | None = None
    """The spatial index in the acquisition, for a B-scan of a graded scan."""


def select_key_bscans(acquisition: Acquisition) -> tuple[int, ...]:
    """Return the spatial indices of the B-scans to show, in descending order of evidence."""
    if acquisition.status is not GradeStatus.GRADED or not (acquisition.oct and acquisition.bscans):
        return ()
    count = MAX_KEY_BSCANS if list_flagged_keys(acquisition) else 1
    return acquisition.oct.key_bscans[:count] or (len(acquisition.bscans) // 2,)


def select_key_images(acquisition: Acquisition) -> list[KeyImage]:
    """Return the key B-scans, or else the middle frame; nothing if grading failed."""
    if acquisition.status is GradeStatus.FAILED:
        return []
    if indices := select_key_bscans(acquisition):
        return [get_bscan_image(acquisition, index) for index in indices]
    instance = acquisition.instances[len(acquisition.instances) // 2]
    return [KeyImage(instance, instance.source.frames // 2 if acquisition.kind is Kind.OCT else 0)]


def get_bscan_image(scan: Acquisition, bscan_index: int) -> KeyImage:
    bscan = scan.bscans[bscan_index]
    return KeyImage(bscan.instance, bscan.frame, bscan_index)


def rank_acquisitions(eye: EyeResult, kind: Kind) -> list[Acquisition]:
    """Return the eye's acquisitions of one modality, the most informative first."""

    def get_priority(acquisition: Acquisition) -> tuple[object, ...]:
        rows = build_finding_rows([acquisition], eye.decision)
        is_primary = bool(eye.scan and eye.scan.fingerprint == acquisition.fingerprint)
        is_off_macula = acquisition.oct and acquisition.oct.off_macula
        return (
            acquisition.status is GradeStatus.GRADED,
            is_primary and any(row.key == "fluid" and row.is_flagged for row in rows),
            [row.strength[0] if row.is_flagged else -2 for row in rows],
            is_primary,
            bool(acquisition.photograph and acquisition.photograph.suspects_central_atrophy),
            acquisition.areds_step or 0,
            not acquisition.incomplete_reason and not is_off_macula,
            len(acquisition.bscans),
            len(acquisition.findings),
        )

    candidates = [
        a for a in eye.acquisitions if a.kind is kind and a.status is not GradeStatus.SKIPPED
    ]
    return sorted(candidates, key=get_priority, reverse=True)


def find_primary_scan(eye: EyeResult) -> Acquisition | None:
    """Return the graded OCT scan that the eye's measurements and trend refer to."""
    scans = [a for a in rank_acquisitions(eye, Kind.OCT) if a.status is GradeStatus.GRADED]
    primary = (a for a in scans if eye.scan and eye.scan.fingerprint == a.fingerprint)
    return next(primary, scans[0] if scans else None)


def select_heatmap_acquisitions(eye: EyeResult) -> list[Acquisition]:
    """Return the graded acquisitions that fit in `MAX_HEATMAP_PAGES_PER_EYE`, in study order.

    The modalities take turns, each with its most informative acquisition first.
    """
    ranked = [pair for kind in Kind for pair in enumerate(rank_acquisitions(eye, kind))]
    selected_ids, remaining_pages = set(), MAX_HEATMAP_PAGES_PER_EYE
    for _, acquisition in sorted(ranked, key=lambda pair: pair[0]):
        if acquisition.status is GradeStatus.GRADED:
            page_count = len(select_key_images(acquisition))
            if page_count <= remaining_pages:
                selected_ids.add(id(acquisition))
                remaining_pages -= page_count
    return [acquisition for acquisition in eye.acquisitions if id(acquisition) in selected_ids]


def index_instances(result: StudyResult) -> dict[str | None, list[InstanceResult]]:
    """Return the study's instances by SOP Instance UID, which a device can reuse."""
    instances: dict[str | None, list[InstanceResult]] = {}
    for instance in (i for acquisition in result.acquisitions for i in acquisition.instances):
        instances.setdefault(instance.source.sop_instance_uid, []).append(instance)
    return instances


def find_localizer(
    scan: Acquisition, instances_by_uid: Mapping[str | None, Sequence[InstanceResult]]
) -> InstanceResult | None:
    """Return the scan's localizer. None if it is absent, or if several images share its UID."""
    named = instances_by_uid.get(scan.metadata.localizer_uid or None, ())
    candidates = [instance for instance in named if instance.source.eye in (scan.eye, None)]
    is_unique = len({instance.source.pixel_digest or instance.key for instance in candidates}) == 1
    return candidates[0] if is_unique else None


@dataclass
class AcquisitionImages:
    """Loads one acquisition's frames and overlays on demand, each at most once."""

    acquisition: Acquisition
    provider: ImageProvider
    localizer: InstanceResult | None = None
    map_size: int = MAP_SIZE
    has_read_error: bool = False
    _frames: dict[tuple[str, int], Pixels | None] = field(default_factory=dict)
    _heatmaps: dict[str, Heatmaps | None] = field(default_factory=dict)

    def load_frames(self, images: Sequence[KeyImage]) -> list[Pixels | None]:
        """Return the pixels of `images`; None for each one that cannot be read."""
        addresses = [(image.instance.key, image.frame_index) for image in images]
        missing = [address for address in addresses if address not in self._frames]
        self._frames |= dict.fromkeys(missing)
        # One call for each instance, because each call opens and parses its file.
        for key in dict.fromkeys(key for key, _ in missing):
            indices = [index for other_key, index in missing if other_key == key]
            frames = self._call_or_none(self.provider.read_frames, key, indices)
            for index, frame in zip(indices, () if frames is None else frames, strict=False):
                self._frames[key, index] = frame
        return [self._frames[address] for address in addresses]

    def load_overlay(self, image: KeyImage, flagged_keys: Collection[str]) -> FrameOverlay | None:
        """Return what to draw on `image` for `flagged_keys`; None if it cannot be read."""
        if not (heatmaps := self._load_heatmaps(image.instance.key)):
            return None
        return self._call_or_none(select_frame_overlay, heatmaps, image.frame_index, flagged_keys)

    def iter_masks(self, flagged_keys: Collection[str]) -> Iterator[tuple[int, Pixels]]:
        """Yield the spatial index and the label mask of each B-scan that has fluid or a PED."""
        for index, bscan in enumerate(self.acquisition.bscans):
            if _has_segmented_area(bscan):
                masks = (self._load_heatmaps(bscan.instance.key) or {}).get(SEGMENTATION_KEY)
                if masks is not None and bscan.frame < len(masks):
                    mask = filter_mask(masks[bscan.frame], flagged_keys)
                    if mask.any():
                        yield index, mask

    @cached_property
    def base_map(self) -> ScanMap:
        localizer = self.load_frames([KeyImage(self.localizer, 0)])[0] if self.localizer else None
        return ScanMap.from_scan(self.acquisition, localizer, self.map_size)

    def build_findings_map(self, flagged_keys: Collection[str]) -> ScanMap:
        """Return the map of the segmented fluid by type, or if there is none, of the heat."""
        marks = self._mark_fluid(flagged_keys) or self._mark_heat(flagged_keys)
        return self.base_map.draw_findings(self.acquisition, marks)

    def _mark_fluid(self, flagged_keys: Collection[str]) -> MarkedColumns:
        masks = {index: mask[mask.any(axis=1)] for index, mask in self.iter_masks(flagged_keys)}
        return {
            fluid.colour: {i: (m == fluid.mask_label.value).any(axis=0) for i, m in masks.items()}
            for fluid in reversed(FLUID_DEFINITIONS)
            if masks
        }

    def _mark_heat(self, flagged_keys: Collection[str]) -> MarkedColumns:
        """Mark the columns with at least half of a B-scan's peak heat; all if it has no heatmap."""
        marks: dict[Colour, dict[int, NDArray[np.bool_]]] = {}
        for key in reversed([key for key in FINDING_COLOURS if key in flagged_keys]):
            for index, bscan in enumerate(self.acquisition.bscans):
                if (finding := getattr(bscan.grade, key)) and finding.present:
                    overlay = self.load_overlay(get_bscan_image(self.acquisition, index), [key])
                    heat = overlay.heatmaps.get(key) if overlay else None
                    profile = np.ones(1) if heat is None else heat.max(axis=0)
                    marks.setdefault(FINDING_COLOURS[key], {})[index] = profile >= profile.max() / 2
        return marks

    def _load_heatmaps(self, key: str) -> Heatmaps | None:
        if key not in self._heatmaps:
            self._heatmaps[key] = self._call_or_none(self.provider.read_heatmaps, key)
        return self._heatmaps[key]

    def _call_or_none[T](self, read: Callable[..., T], *arguments: object) -> T | None:
        try:
            return read(*arguments)
        except Exception as error:
            # Log the type only: the message can contain a file name with a patient's name in it.
            log.warning("An image is missing from a report (%s)", type(error).__name__)
            self.has_read_error = True
            return None


class ImageLoaderCache:
    """One `AcquisitionImages` for each acquisition, so that a report reads each image once."""

    def __init__(self, result: StudyResult, provider: ImageProvider) -> None:
        self._provider, self._instances_by_uid = provider, index_instances(result)
        self._loaders: dict[int, AcquisitionImages] = {}

    def get_loader(self, acquisition: Acquisition) -> AcquisitionImages:
        if id(acquisition) not in self._loaders:
            localizer = find_localizer(acquisition, self._instances_by_uid)
            loader = AcquisitionImages(acquisition, self._provider, localizer)
            self._loaders[id(acquisition)] = loader
        return self._loaders[id(acquisition)]

    def pop_loader(self, acquisition: Acquisition) -> AcquisitionImages:
        """Return the loader for its last use, so that its pixels can be freed afterwards."""
        self.get_loader(acquisition)
        return self._loaders.pop(id(acquisition))


def _has_segmented_area(bscan: BScan) -> bool:
    areas = bscan.grade.areas
    return areas is not None and any(vars(areas).values())
