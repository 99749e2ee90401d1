"""Grouping of instances into scans, for converters that write one instance per B-scan.

Ambiguous instances stay separate. A line scan is graded alone, so fluid on it cannot be suppressed
by the neighbor consensus of a raster.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence

from maculink.domain.results import InstanceResult
from maculink.domain.scan_coverage import is_concatenation_part
from maculink.domain.scan_geometry import POSITION_TOLERANCE_MM, ScanLineMm, convert_lines_to_mm

type InstanceGroup = list[InstanceResult]
type LocatedInstances = list[tuple[InstanceResult, ScanLineMm]]

MIN_VOLUME_BSCANS = 5
"""Fewer instances than this, with only a series in common, are separate line scans."""
_PROXIMITY_MM = 0.3


def group_by[T](items: Iterable[T], get_key: Callable[[T], Hashable]) -> list[list[T]]:
    """Return the groups of `items` with equal keys, in order of first occurrence."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(get_key(item), []).append(item)
    return list(groups.values())


def get_fluid_score(result: InstanceResult) -> tuple[bool, float]:
    """Return the presence and probability of the strongest fluid finding, as a sort key."""
    findings = (bscan.fluid for bscan in result.bscans if bscan.fluid)
    return max(((fluid.present, fluid.probability) for fluid in findings), default=(False, 0.0))


def group_into_scans(results: Sequence[InstanceResult]) -> Iterator[InstanceGroup]:
    """Yield the instances of each scan. Every result is in exactly one group."""
    for series in group_by(results, _get_series_key):
        if len(series) == 1 or is_concatenation_part(series[0].source):
            yield series
            continue
        for group in _split_by_identifier(series):
            is_located = bool(group[0].source.lines)
            yield from _split_by_position(group) if is_located else _split_by_number(group)


def _get_series_key(result: InstanceResult) -> Hashable:
    metadata = result.source
    if is_concatenation_part(metadata):
        return metadata.concatenation_uid, metadata.eye
    if metadata.frames > 1 or not metadata.series_instance_uid:
        return result.key
    width_mm = metadata.spacing and round(metadata.columns * metadata.spacing.lateral_mm, 1)
    dimensions = metadata.rows, metadata.columns, width_mm
    return metadata.series_instance_uid, metadata.eye, dimensions, bool(metadata.lines)


def _split_by_identifier(series: InstanceGroup) -> list[InstanceGroup]:
    """Split by localizer and scan ID, unless a converter generated a unique one per B-scan."""
    groups = [series]
    identifier_getters: tuple[Callable[[InstanceResult], Hashable], ...] = (
        lambda result: result.source.localizer_uid,
        lambda result: result.source.scan_id,
    )
    for get_identifier in identifier_getters:
        splits = [(group, group_by(group, get_identifier)) for group in groups]
        groups = [
            part
            for group, parts in splits
            for part in ([group] if len(parts) == len(group) >= MIN_VOLUME_BSCANS else parts)
        ]
    return groups


def _split_by_number(group: InstanceGroup) -> Iterator[InstanceGroup]:
    is_stack = len({result.source.stack_position for result in group}) > 1

    def get_number(result: InstanceResult) -> int | None:
        return result.source.stack_position if is_stack else result.source.instance_number

    repeats: dict[str, set[str]] = {}
    for same_number in group_by(group, get_number):
        keys = {result.key for result in same_number}
        repeats |= dict.fromkeys(keys, keys)
    for scan in _split_repeated_scans(group, repeats):
        if is_stack or len(scan) >= MIN_VOLUME_BSCANS:
            yield sorted(scan, key=lambda result: get_number(result) or 0)
        else:
            yield from ([result] for result in scan)


def _split_by_position(group: InstanceGroup) -> Iterator[InstanceGroup]:
    converted = convert_lines_to_mm([(result.source.lines[0], result.source) for result in group])
    lines = {result.key: line for result, line in zip(group, converted, strict=True)}
    for scan in _split_repeated_scans(group, _find_coincident_lines(lines)):
        remaining: LocatedInstances = []
        for stack in _cluster_lines([(item, lines[item.key]) for item in scan], _is_same_stack):
            if _is_raster(stack):
                yield [result for result, _ in stack]
            else:
                remaining += stack
        for radial in _cluster_lines(remaining, _has_same_midpoint):
            if len(radial) > 2:
                yield [result for result, _ in radial]
            else:
                yield from ([result] for result, _ in radial)


def _find_coincident_lines(lines: Mapping[str, ScanLineMm]) -> dict[str, set[str]]:
    """Return, for each instance key, the keys of the instances at the same position."""
    cells: defaultdict[tuple[int, int], list[str]] = defaultdict(list)
    repeats: dict[str, set[str]] = {key: set() for key in lines}
    for key, line in lines.items():
        scaled = line.midpoint / POSITION_TOLERANCE_MM
        column, row = round(scaled.real), round(scaled.imag)
        adjacent = [(column + dx, row + dy) for dx in (-1, 0, 1) for dy in (-1, 0, 1)]
        for other in (other for cell in adjacent for other in cells[cell]):
            if line.coincides_with(lines[other]):
                repeats[key].add(other)
                repeats[other].add(key)
        cells[column, row].append(key)
    return repeats


def _split_repeated_scans(
    group: InstanceGroup, repeats: Mapping[str, set[str]]
) -> list[InstanceGroup]:
    """Split `group` so that no scan holds two instances that `repeats` pairs."""
    is_numbered = len({result.source.instance_number for result in group}) == len(group)
    if is_numbered:
        ordered = sorted(group, key=lambda result: result.source.instance_number or 0)
    else:
        # The assignment is ambiguous, so B-scans with fluid go together and support each other.
        ordered = sorted(group, key=get_fluid_score, reverse=True)
    scans: list[dict[str, InstanceResult]] = []
    for result in ordered:
        candidates = scans[-1:] if is_numbered else scans
        scan = next(
            (item for item in candidates if item.keys().isdisjoint(repeats[result.key])), {}
        )
        if not scan:
            scans.append(scan)
        scan[result.key] = result
    return [list(scan.values()) for scan in scans]


def _cluster_lines(
    located: LocatedInstances, is_same_cluster: Callable[[ScanLineMm, ScanLineMm], bool]
) -> list[LocatedInstances]:
    clusters: list[LocatedInstances] = []
    for result, line in located:
        if cluster := next((item for item in clusters if is_same_cluster(item[0][1], line)), None):
            cluster.append((result, line))
        else:
            clusters.append([(result, line)])
    return clusters


def _is_same_stack(first: ScanLineMm, second: ScanLineMm) -> bool:
    offset_mm = first.compute_parallel_offset(second.midpoint)
    return first.is_parallel_to(second) and abs(offset_mm) < _PROXIMITY_MM


def _has_same_midpoint(first: ScanLineMm, second: ScanLineMm) -> bool:
    return abs(first.midpoint - second.midpoint) < _PROXIMITY_MM


def _is_raster(stack: LocatedInstances) -> bool:
    if len(stack) == 2:
        (_, first), (_, second) = stack
        return abs(first.compute_perpendicular_offset(second.midpoint)) <= _PROXIMITY_MM
    return len(stack) > 2
