"""The heatmap and the Segmentation of an acquisition, built only if no earlier version has them."""

import hashlib
from collections.abc import Mapping
from itertools import count

from maculink.domain import formatting
from maculink.domain.results import GradeStatus, StudyResult
from maculink.reports.key_images import (
    AcquisitionImages,
    ImageLoaderCache,
    select_heatmap_acquisitions,
    select_key_images,
)
from maculink.reports.rendering.heatmap_page import render_heatmap_pages
from maculink.reports.secondary_capture import build_secondary_capture
from maculink.reports.segmentation import build_segmentation
from maculink.reports.sop_instance import (
    FIRST_HEATMAP_SERIES_INDEX,
    FIRST_SEGMENTATION_SERIES_INDEX,
    SOFTWARE_VERSION,
    encode_report_file,
)
from maculink.reports.types import (
    DerivedFiles,
    EncodedReportFile,
    ReportContext,
    ReportFileRole,
    SopReference,
)


class DerivedImageBuilder:
    """Builds the derived images of one report version, in series of increasing number.

    `reusable` maps the `content_key` of each earlier file that is still valid to its reference.
    """

    def __init__(self, context: ReportContext, reusable: Mapping[str, SopReference]) -> None:
        self._context, self._reusable = context, reusable
        self._heatmap_indices = count(FIRST_HEATMAP_SERIES_INDEX)
        self._segmentation_indices = count(FIRST_SEGMENTATION_SERIES_INDEX)

    def build_files(self, result: StudyResult, loaders: ImageLoaderCache) -> DerivedFiles:
        """Return the files of every acquisition, holding the pixels of one at a time."""
        files = {}
        for eye in result.eyes:
            heatmap_ids = set(map(id, select_heatmap_acquisitions(eye)))
            for acquisition in eye.acquisitions:
                images = loaders.pop_loader(acquisition)
                heatmap = self._build_heatmap(images) if id(acquisition) in heatmap_ids else None
                segmentation = self._build_segmentation(images)
                files[id(acquisition)] = list(filter(None, (heatmap, segmentation)))
        return files

    def _build_heatmap(self, images: AcquisitionImages) -> EncodedReportFile:
        """Return the heatmap object of a graded acquisition."""
        acquisition, key = images.acquisition, self._compute_content_key("heatmap", images)
        if reference := self._reusable.get(key):
            return EncodedReportFile("heatmap", reference, b"", key)
        dataset = build_secondary_capture(
            self._context,
            next(self._heatmap_indices),
            f"heatmap, {formatting.format_acquisition_title(acquisition)}",
            render_heatmap_pages(self._context, images),
            [image.instance.source for image in select_key_images(acquisition)],
            acquisition.eye,
        )
        # A page with a missing image has no key, so that the next version tries again.
        return encode_report_file("heatmap", dataset, None if images.has_read_error else key)

    def _build_segmentation(self, images: AcquisitionImages) -> EncodedReportFile | None:
        """Return the Segmentation; None if the acquisition has no IRF, SRF or PED."""
        scan = images.acquisition
        if scan.status is not GradeStatus.GRADED or not scan.bscans:
            return None
        key = self._compute_content_key("segmentation", images)
        if reference := self._reusable.get(key):
            return EncodedReportFile("segmentation", reference, b"", key)
        masks = images.iter_masks(formatting.list_flagged_keys(scan))
        dataset = build_segmentation(self._context, next(self._segmentation_indices), scan, masks)
        if dataset is None:
            return None
        return encode_report_file("segmentation", dataset, None if images.has_read_error else key)

    def _compute_content_key(self, role: ReportFileRole, images: AcquisitionImages) -> str:
        """Digest the inputs. The pixels and the model determine the heatmaps and the masks."""
        acquisition = images.acquisition
        instances = list(acquisition.instances)
        if role == "heatmap" and images.localizer:
            instances.append(images.localizer)
        inputs = (
            role,
            SOFTWARE_VERSION,
            self._context.identity,
            [(i.key, i.source.pixel_digest, i.source.eye, i.model) for i in instances],
            acquisition.oct,
            acquisition.photograph,
            acquisition.pattern,
            formatting.list_limitations(acquisition),
        )
        return hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]
