"""Loading a Heidelberg export as the images that the same scan would give as DICOM."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from maculink.dicom.metadata import has_retinal_scale
from maculink.domain.identity import StudyIdentity
from maculink.domain.results import GradeStatus, InstanceMetadata, ScanLine
from maculink.imaging.eligibility import (
    ANTERIOR_SCALE_SKIP_REASON,
    CIRCLE_SKIP_REASON,
    find_region_skip_reason,
)
from maculink.imaging.heidelberg.series import HeidelbergSeries
from maculink.imaging.heidelberg.xml_export import list_xml_series
from maculink.imaging.loader import (
    SPECTRALIS_METADATA,
    LoadedImage,
    RejectedImage,
    add_pixel_metadata,
    build_failure,
    prepare_bscans,
)
from maculink_models.extras import MissingExtraError, require_extra
from maculink_models.images.errors import UnreadableImageError
from maculink_models.images.limits import check_dimensions, check_file_size

_LOCALIZER_UID = "2.25.0"
"""Links a scan to its localizer within one `ExportedScan`. It names no DICOM instance."""


@dataclass(frozen=True)
class ExportedScan:
    """One scan of an export, or the failure of the whole file."""

    image: LoadedImage | RejectedImage
    series_id: str | None = None
    identity: StudyIdentity | None = None
    localizer: LoadedImage | None = None


def detect_export_format(path: Path) -> str | None:
    """Return "e2e", "vol" or "xml" if `path` is a Heidelberg export, or else None."""
    suffix = path.suffix.lower()[1:]
    if suffix in ("e2e", "vol") and not path.name.startswith("."):
        return suffix
    try:
        with path.open("rb") as file:
            start = file.read(1024)
    except OSError:
        return None
    if start.startswith((b"CMDb", b"HSF-OCT")):
        return "e2e" if start.startswith(b"CMDb") else "vol"
    return "xml" if suffix == "xml" and b"<HEDX" in start else None


def iter_exported_scans(path: Path, export_format: str) -> Iterator[ExportedScan]:
    """Yield each OCT scan in `path`, or one rejection. An invalid file raises nothing."""
    try:
        check_file_size(path.stat().st_size)
        all_series = _list_series(path, export_format)
    except MissingExtraError as error:
        yield ExportedScan(RejectedImage(SPECTRALIS_METADATA, GradeStatus.FAILED, str(error)))
        return
    except Exception as error:
        yield ExportedScan(build_failure(SPECTRALIS_METADATA, error))
        return
    if not all_series:
        reason = "the export holds no OCT scan"
        yield ExportedScan(RejectedImage(InstanceMetadata(), GradeStatus.SKIPPED, reason))
    for series in all_series:
        localizer = _load_localizer(series)
        image = _load_bscans(series, has_localizer=localizer is not None)
        yield ExportedScan(image, series.series_id, series.identity, localizer)


def _list_series(path: Path, export_format: str) -> list[HeidelbergSeries]:
    if export_format == "xml":
        return list_xml_series(path)
    require_extra("heidelberg", f"Reading {export_format.upper()} files")
    if export_format == "vol":
        from maculink.imaging.heidelberg.vol import list_vol_series

        return list_vol_series(path)
    from maculink.imaging.heidelberg.e2e import list_e2e_series

    return list_e2e_series(path)


def _load_bscans(series: HeidelbergSeries, has_localizer: bool) -> LoadedImage | RejectedImage:
    spacing = series.spacing
    has_spacing = all(0 < value < math.inf for value in (spacing.axial_mm, spacing.lateral_mm))
    metadata = replace(
        SPECTRALIS_METADATA,
        eye=series.eye,
        spacing=spacing if has_spacing else None,
        lines=tuple(series.lines) if all(map(_is_valid_line, series.lines)) else (),
        localizer_uid=_LOCALIZER_UID if has_localizer else None,
    )
    reason = CIRCLE_SKIP_REASON if series.is_circle else None
    reason = reason or find_region_skip_reason(series.region_description)
    if has_spacing and not has_retinal_scale(spacing, series.shape[1]):
        reason = reason or ANTERIOR_SCALE_SKIP_REASON
    if reason:
        return RejectedImage(replace(metadata, lines=()), GradeStatus.SKIPPED, reason)
    try:
        check_dimensions(*series.shape, 1)
        if min(series.shape) < 1:
            raise UnreadableImageError(f"the export declares B-scans of shape {series.shape}")
        return prepare_bscans(metadata, series.read_bscans())
    except Exception as error:
        return build_failure(replace(metadata, lines=()), error)


def _load_localizer(series: HeidelbergSeries) -> LoadedImage | None:
    if series.localizer is None or series.localizer.size == 0:
        return None
    pixels = series.localizer[np.newaxis]
    metadata = replace(
        SPECTRALIS_METADATA, kind=None, eye=series.eye, sop_instance_uid=_LOCALIZER_UID
    )
    return LoadedImage(add_pixel_metadata(metadata, pixels), pixels)


def _is_valid_line(line: ScanLine) -> bool:
    return line.start != line.end and all(map(math.isfinite, (*line.start, *line.end)))
