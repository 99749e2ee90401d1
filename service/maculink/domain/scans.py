"""Which OCT acquisitions can exclude fluid, and how they are summarised for later visits."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from maculink.domain.results import Acquisition, GradeStatus
from maculink.domain.trend import ScanProtocol, ScanSummary
from maculink_models.types import Kind


def explain_inconclusive(scan: Acquisition) -> str | None:
    """Return why a graded OCT acquisition cannot exclude fluid, or None if it can."""
    if not scan.device_checked:
        return "the model was not checked on this OCT device"
    if scan.incomplete_reason:
        return f"the OCT volume is incomplete ({scan.incomplete_reason})"
    if scan.oct and scan.oct.off_macula:
        return f"the OCT does not cover the macula ({scan.oct.off_macula})"
    if "fluid" not in scan.findings:
        return "fluid was not assessed on the OCT"
    return None


def is_conclusive_oct(acquisition: Acquisition) -> bool:
    """Return whether this is an OCT acquisition whose result on fluid holds for the eye."""
    is_graded_oct = acquisition.kind is Kind.OCT and acquisition.status is GradeStatus.GRADED
    return is_graded_oct and not explain_inconclusive(acquisition)


def mark_if_interrupted(acquisition: Acquisition, series_uids: Collection[str]) -> Acquisition:
    """Mark a scan as incomplete if it came in parts, and its series is among `series_uids`.

    The first B-scans of an interrupted volume can look like a line scan or a smaller volume.
    """
    metadata = acquisition.metadata
    is_self_contained = metadata.frames > 1 and len(acquisition.instances) == 1
    if not acquisition.oct or is_self_contained or metadata.series_instance_uid not in series_uids:
        return acquisition
    reason = acquisition.incomplete_reason or "part of its series did not arrive"
    grade = acquisition.oct
    if grade.measurements:
        grade = replace(grade, measurements=None, measurement_withheld_reason=reason)
    return replace(acquisition, oct=grade, incomplete_reason=reason)


def summarize_scans(acquisitions: Iterable[Acquisition]) -> Iterator[ScanSummary]:
    """Yield a summary of each OCT acquisition in which fluid was assessed."""
    for scan in acquisitions:
        if scan.oct and "fluid" in scan.findings:
            yield ScanSummary(
                scan.fingerprint,
                has_fluid=scan.has_finding("fluid"),
                is_conclusive=is_conclusive_oct(scan) and not scan.oct.lone_fluid,
                protocol=_get_protocol(scan),
                measurements=scan.oct.measurements,
            )


def _get_protocol(scan: Acquisition) -> ScanProtocol:
    metadata, model = scan.metadata, scan.instances[0].model
    angle_degrees = None
    if scan.bscans and (line := scan.bscans[0].line):
        rise, run = line.end[0] - line.start[0], line.end[1] - line.start[1]
        angle_degrees = round(math.degrees(math.atan2(rise, run)) % 180, 1)
    return ScanProtocol(
        device=" ".join(f"{metadata.manufacturer} {metadata.model}".casefold().split()),
        bundle=model.bundle if model else "",
        pattern=scan.pattern,
        bscan_count=len(scan.bscans),
        width_mm=round(metadata.columns * metadata.spacing.lateral_mm, 2)
        if metadata.spacing
        else 0,
        angle_degrees=angle_degrees,
    )
