"""Whether an OCT acquisition is complete and covers the macula. Only then can it clear an eye."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from maculink.domain.results import BScan, InstanceMetadata
from maculink.domain.scan_geometry import ScanLineMm, compute_positions, find_localizer_center
from maculink_models.types import ScanPattern

STANDARD_BSCAN_COUNTS = frozenset(
    (7, 13, 19, 25, 31, 37, 49, 61, 73, 97, 121, 128, 145, 193, 200, 241, 256, 384, 512)
)
"""The numbers of B-scans in the devices' preset rasters."""
MACULA_RADIUS_MM = 2.0
FOVEA_RADIUS_MM = 0.5
MAX_RASTER_ASYMMETRY_MM = 0.7
"""The accepted difference between a raster's extents on the two sides of the fixation point."""


@dataclass(frozen=True)
class ScanLayout:
    """The B-scans of one acquisition, and what is known about their positions."""

    bscans: Sequence[BScan]
    """In spatial order."""
    lines: Sequence[ScanLineMm]
    """One for each B-scan, or empty if the positions are unknown."""
    pattern: ScanPattern
    localizer: InstanceMetadata | None = None
    unreadable_count: int = 0
    """Instances of this scan that could not be decoded."""
    shares_series: bool = False
    """Other single B-scans of this eye and series were not joined to it."""

    @property
    def metadata(self) -> InstanceMetadata:
        return self.bscans[0].instance.source


def is_concatenation_part(metadata: InstanceMetadata) -> bool:
    """Return whether the instance is one of several parts of a multi-frame image.

    PS3.3 C.8.17.7 makes every OPT instance a concatenation of one, which says nothing about
    whether the scan is complete.
    """
    return bool(metadata.concatenation_uid) and metadata.scan_instances != 1


def find_incomplete_reason(scan: ScanLayout) -> str | None:
    """Return why `scan` may have arrived only in part, or None if it is complete."""
    metadata = scan.metadata
    if metadata.frames > 1 and not is_concatenation_part(metadata):
        return next(_iter_multiframe_defects(scan), None)
    return next(_iter_joined_scan_defects(scan), None)


def find_off_macula_reason(scan: ScanLayout) -> str | None:
    """Return why the scale and position of `scan` do not show that it covers the macula."""
    if scan.metadata.scale_assumed:
        return "its scale is unknown: the image has no pixel spacing, or was resized or cropped"
    shows_fovea = any(bscan.grade.shows_fovea for bscan in scan.bscans)
    if not scan.lines:
        is_possible_fragment = scan.shares_series and len(scan.bscans) == 1 and not shows_fovea
        return "it may be the start of a volume" if is_possible_fragment else None
    center = find_localizer_center(scan.lines, scan.localizer)
    # A scan that is off-center lengthwise too was aimed by the operator; only its pixels can tell.
    if min(abs(line.compute_parallel_offset(center)) for line in scan.lines) > 1:
        return None
    distance_mm = min(abs(line.compute_perpendicular_offset(center)) for line in scan.lines)
    is_unconfirmed_line = scan.pattern is ScanPattern.LINE and not shows_fovea
    if distance_mm > (FOVEA_RADIUS_MM if is_unconfirmed_line else MACULA_RADIUS_MM):
        return f"it passes {distance_mm:.1f} mm from the centre of the localizer"
    return None


def _iter_multiframe_defects(scan: ScanLayout) -> Iterator[str]:
    """One instance is a whole scan, unless a converter dropped frames or split it."""
    if not scan.lines or scan.pattern is not ScanPattern.RASTER:
        return
    if _has_gap(compute_positions(scan.lines, scan.pattern)):
        yield f"there are gaps among its {len(scan.bscans)} B-scans"
    if _is_one_sided(scan) and not _is_fovea_central(scan, tolerance=0.25):
        yield f"its {len(scan.bscans)} B-scans lie to one side"


def _iter_joined_scan_defects(scan: ScanLayout) -> Iterator[str]:
    metadata, bscan_count = scan.metadata, len(scan.bscans)
    instance_count = len({bscan.instance.key for bscan in scan.bscans})
    declared_count = metadata.scan_instances or 1
    if scan.unreadable_count:
        yield f"{scan.unreadable_count} of its B-scans could not be read"
    if instance_count < declared_count:
        yield f"{instance_count} of its {declared_count} instances arrived"
    if is_concatenation_part(metadata) and declared_count > 1:
        return
    last_position = max(
        (bscan.instance.source.stack_position or 1) + bscan.frame for bscan in scan.bscans
    )
    if last_position > bscan_count:
        yield f"{bscan_count} of at least {last_position} B-scans arrived"
    if bscan_count == 1:
        if metadata.declared_pattern in (ScanPattern.RASTER, ScanPattern.RADIAL):
            yield f"1 B-scan of a {metadata.declared_pattern} scan arrived"
    elif scan.lines:
        yield from _iter_position_defects(scan, has_declared_count=declared_count > 1)
    elif declared_count == 1 and not _is_whole_stack(scan):
        yield f"{bscan_count} B-scans arrived, with no positions to show that they are all"


def _iter_position_defects(scan: ScanLayout, has_declared_count: bool) -> Iterator[str]:
    count, positions = len(scan.bscans), compute_positions(scan.lines, scan.pattern)
    is_raster = scan.pattern is ScanPattern.RASTER
    if _has_gap(positions if is_raster else [*positions, positions[0] + math.pi]):
        yield f"there are gaps among the {count} B-scans that arrived"
    if not is_raster:
        return
    # Losing the last B-scans leaves an unusual count, and one step of asymmetry for each.
    step_mm = positions[-1] / (count - 1)
    is_usual_count = has_declared_count or count in STANDARD_BSCAN_COUNTS
    if _is_one_sided(scan) or (not is_usual_count and _compute_asymmetry_mm(scan) > step_mm / 2):
        yield f"the {count} B-scans that arrived lie to one side"


def _is_whole_stack(scan: ScanLayout) -> bool:
    """Return whether B-scans without positions are a whole volume.

    The start of one preset volume has the count of a smaller preset, but its fovea is not central.
    """
    numbers = [bscan.instance.source.instance_number or 0 for bscan in scan.bscans]
    return (
        len(numbers) in STANDARD_BSCAN_COUNTS
        and max(numbers) - min(numbers) < len(numbers)
        and _is_fovea_central(scan, tolerance=0.08)
    )


def _is_fovea_central(scan: ScanLayout, tolerance: float) -> bool:
    """Return whether the fovea is at the middle B-scan, within `tolerance` times the count."""
    indices = [index for index, bscan in enumerate(scan.bscans) if bscan.grade.shows_fovea]
    return bool(indices) and abs(median(indices) / (len(scan.bscans) - 1) - 0.5) <= tolerance


def _is_one_sided(scan: ScanLayout) -> bool:
    """An operator may move a raster, and a square one covers the macula even so."""
    first, last = scan.lines[0], scan.lines[-1]
    is_square = first.compute_perpendicular_offset(last.midpoint) >= 0.9 * first.length_mm
    return not is_square and _compute_asymmetry_mm(scan) > MAX_RASTER_ASYMMETRY_MM


def _compute_asymmetry_mm(scan: ScanLayout) -> float:
    center = find_localizer_center(scan.lines, scan.localizer)
    first, last = scan.lines[0], scan.lines[-1]
    return abs(
        first.compute_perpendicular_offset(center) + last.compute_perpendicular_offset(center)
    )


def _has_gap(ordered_positions: Sequence[float]) -> bool:
    steps = [after - before for before, after in pairwise(ordered_positions)]
    # Coordinates may be rounded to whole pixels, so equal steps can differ by up to 50%.
    return bool(steps) and max(steps) > 1.7 * sorted(steps)[len(steps) // 4] + 0.012
