"""A study's result as DICOM files. Each call generates new UIDs: build once and store the bytes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from maculink.dicom.equipment import MANUFACTURER
from maculink.domain.formatting import URGENCY_TITLES
from maculink.domain.history import EyeHistory
from maculink.domain.identity import StudyIdentity
from maculink.domain.results import Eye, InstanceMetadata, StudyResult
from maculink.reports.derived_images import DerivedImageBuilder
from maculink.reports.encapsulated_pdf import build_encapsulated_pdf
from maculink.reports.key_images import ImageLoaderCache, select_key_images
from maculink.reports.rendering.components import format_full_name
from maculink.reports.rendering.pdf import paginate_sections, render_pdf
from maculink.reports.rendering.raster import render_raster
from maculink.reports.rendering.summary_page import (
    PageLayout,
    build_retraction_layout,
    build_summary_layout,
)
from maculink.reports.rendering.theme import PRINT_THEME, SCREEN_THEME, Theme
from maculink.reports.secondary_capture import build_secondary_capture
from maculink.reports.sop_instance import (
    PDF_SERIES_INDEX,
    SUMMARY_SERIES_INDEX,
    encode_report_file,
    generate_uid,
)
from maculink.reports.structured_report import build_structured_report, build_structured_retraction
from maculink.reports.summary_content import build_summary_content
from maculink.reports.types import (
    EncodedReportFile,
    ImageProvider,
    ReportContext,
    ReportVersion,
    SopReference,
)

_MAX_PDF_PAGES = 2
# A wider layout prints smaller. The wider ones are for a summary that overflows two pages.
_PRINT_THEMES = tuple(replace(PRINT_THEME, width=w) for w in (PRINT_THEME.width, 1360, 1700, 2200))


def build_report(
    identity: StudyIdentity,
    result: StudyResult,
    images: ImageProvider,
    report_version: ReportVersion,
    *,
    histories: Mapping[Eye, EyeHistory] | None = None,
    reusable: Mapping[str, SopReference] | None = None,
) -> tuple[EncodedReportFile, ...]:
    """Return a report's files, in the order sr, summary, pdf, heatmaps, segmentations.

    Args:
        result: With any decisions applied.
        images: Must also serve the previous acquisitions in `histories`.
        histories: For the chart and for the previous visit's B-scan.
        reusable: The references of the study's earlier files, by `content_key`. A file whose key
            is among them is not built again: it is returned with that reference and no content.
    """
    context = _build_context(identity, report_version)
    loaders = ImageLoaderCache(result, images)
    content = build_summary_content(result, histories or {}, loaders.get_loader)
    derived = DerivedImageBuilder(context, reusable or {}).build_files(result, loaders)
    shown = [m.acquisition for eye in content.eyes.values() for m in eye.modalities.values()]
    sources = [image.instance.source for a in shown for image in select_key_images(a)[:1]]
    derived_files = [file for files in derived.values() for file in files]
    return (
        encode_report_file("sr", build_structured_report(context, result, derived)),
        *_iter_documents(
            context,
            URGENCY_TITLES[result.urgency],
            partial(build_summary_layout, context, content),
            sources,
            result.is_verified,
        ),
        *sorted(derived_files, key=lambda file: file.role != "heatmap"),
    )


def build_retraction(
    identity: StudyIdentity,
    report_version: ReportVersion,
    retracted: Sequence[SopReference],
    reason: str,
) -> tuple[EncodedReportFile, ...]:
    """Return the SR, the summary image and the PDF that withdraw the objects `retracted`."""
    context = _build_context(identity, report_version)
    build_layout = partial(build_retraction_layout, context, retracted, reason)
    return (
        encode_report_file("sr", build_structured_retraction(context, retracted, reason)),
        *_iter_documents(context, "Retracted", build_layout),
    )


def preload_report_resources() -> None:
    """Load the fonts and the DICOM dictionaries, so that the first study does not wait for them."""
    build_retraction(StudyIdentity(""), ReportVersion(1, datetime.now(UTC)), (), "")


def _build_context(identity: StudyIdentity, report_version: ReportVersion) -> ReportContext:
    """An image file has no study UID, so one is generated for its results to share."""
    study_uid = identity.study_instance_uid or generate_uid()
    return ReportContext(replace(identity, study_instance_uid=study_uid), report_version)


def _iter_documents(
    context: ReportContext,
    title: str,
    build_layout: Callable[[Theme], PageLayout],
    sources: Sequence[InstanceMetadata] = (),
    is_verified: bool = False,
) -> Iterator[EncodedReportFile]:
    """Yield one layout as the summary image, and then as the PDF."""
    layout = build_layout(SCREEN_THEME)
    page = render_raster([layout.header, *layout.sections, layout.footer])
    capture = build_secondary_capture(
        context, SUMMARY_SERIES_INDEX, f"summary: {title}", [page], sources
    )
    yield encode_report_file("summary", capture)
    for theme in _PRINT_THEMES:
        layout = build_layout(theme)
        if len(paginate_sections(layout.header, layout.sections, layout.footer)) <= _MAX_PDF_PAGES:
            break
    pdf_title = f"{MANUFACTURER} report {format_full_name(context.identity.patient.name)}"
    pdf = render_pdf(pdf_title.strip(), layout.header, layout.sections, layout.footer)
    document = build_encapsulated_pdf(
        context, PDF_SERIES_INDEX, title, pdf, sources, is_verified=is_verified
    )
    yield encode_report_file("pdf", document)
