"""Assembly of a study's instance results into acquisitions. Pure, and imports no decoder."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

from maculink.acquisitions.grouping import (
    InstanceGroup,
    get_fluid_score,
    group_by,
    group_into_scans,
)
from maculink.domain.results import (
    Acquisition,
    BScan,
    GradeStatus,
    InstanceMetadata,
    InstanceResult,
)
from maculink.domain.scan_coverage import (
    ScanLayout,
    find_incomplete_reason,
    find_off_macula_reason,
    is_concatenation_part,
)
from maculink.domain.scan_geometry import (
    classify_scan_pattern,
    compute_positions,
    convert_lines_to_mm,
)
from maculink_models.oct.aggregation import aggregate_bscan_grades
from maculink_models.types import Kind, ScanPattern


def assemble_acquisitions(results: Sequence[InstanceResult]) -> tuple[Acquisition, ...]:
    """Return the acquisitions of `results`, ordered by their first instances.

    Duplicates are dropped. Every other instance is in exactly one acquisition.
    """
    distinct, reused_uid_keys = _remove_duplicate_instances(results)
    without_bscans = [result for result in distinct if not result.bscans]
    acquisitions = [
        Acquisition(tuple(group), group[0].status, group[0].reason, group[0].photograph)
        for group in group_by(without_bscans, _get_failure_group_key)
    ]
    acquisitions += map(_build_oct_acquisition, _list_scan_layouts(distinct))
    indices = {result.key: index for index, result in enumerate(results)}
    acquisitions.sort(key=lambda item: min(indices[result.key] for result in item.instances))
    return tuple(
        replace(
            item, has_reused_uid=any(result.key in reused_uid_keys for result in item.instances)
        )
        for item in acquisitions
    )


def _remove_duplicate_instances(
    results: Sequence[InstanceResult],
) -> tuple[InstanceGroup, set[str]]:
    """Return the distinct instances, and the keys of those that share a UID with other content."""
    kept: InstanceGroup = []
    reused_uid_keys: set[str] = set()
    for same_uid in group_by(results, lambda item: item.source.sop_instance_uid or (item.key,)):
        # Identical pixels can grade differently, for example with a corrected pixel spacing.
        distinct = [max(copies, key=_rank_copy) for copies in group_by(same_uid, _get_content_key)]
        kept += distinct
        if len(distinct) > 1:
            reused_uid_keys.update(result.key for result in distinct)
    return kept, reused_uid_keys


def _get_content_key(result: InstanceResult) -> Hashable:
    return result.source.pixel_digest or (result.reason,), result.source.eye


def _rank_copy(result: InstanceResult) -> tuple[bool, tuple[bool, float]]:
    return result.status is GradeStatus.GRADED, get_fluid_score(result)


def _get_failure_group_key(result: InstanceResult) -> Hashable:
    """Group the B-scans of one series that failed for one reason, so that they are listed once."""
    metadata = result.source
    if result.status is GradeStatus.FAILED and metadata.kind is Kind.OCT and metadata.frames == 1:
        return metadata.series_instance_uid or result.key, metadata.eye, result.reason
    return result.key


def _list_scan_layouts(results: InstanceGroup) -> list[ScanLayout]:
    metadata_by_uid = {result.source.sop_instance_uid: result.source for result in results}
    parts = [result for result in results if _is_possible_scan_part(result.source)]
    part_counts = Counter((part.source.series_instance_uid, part.source.eye) for part in parts)
    unreadable_counts = Counter(
        (part.source.series_instance_uid, part.source.eye)
        for part in parts
        if not part.bscans and part.status is not GradeStatus.SKIPPED
    )
    layouts = []
    for group in group_into_scans([result for result in results if result.bscans]):
        metadata = group[0].source
        series = metadata.series_instance_uid
        layouts.append(
            replace(
                _order_bscans(group),
                localizer=metadata_by_uid.get(metadata.localizer_uid or "?"),
                unreadable_count=sum(
                    unreadable_counts[series, eye] for eye in {metadata.eye, None}
                ),
                shares_series=part_counts[series, metadata.eye] > len(group),
            )
        )
    return layouts


def _is_possible_scan_part(metadata: InstanceMetadata) -> bool:
    return (
        metadata.kind is Kind.OCT
        and bool(metadata.series_instance_uid)
        and (metadata.frames == 1 or is_concatenation_part(metadata))
    )


def _order_bscans(group: InstanceGroup) -> ScanLayout:
    metadata = group[0].source
    if is_concatenation_part(metadata):
        group = sorted(group, key=lambda result: result.source.stack_position or 0)
    bscans = [BScan(result, frame) for result in group for frame in range(len(result.bscans))]
    located = [(bscan.line, bscan.instance.source) for bscan in bscans if bscan.line]
    if len(located) < len(bscans):
        pattern = metadata.declared_pattern or ScanPattern.RASTER
        return ScanLayout(bscans, (), pattern if len(bscans) > 1 else ScanPattern.LINE)
    lines = convert_lines_to_mm(located)
    pattern = classify_scan_pattern(lines)
    order = sorted(range(len(bscans)), key=compute_positions(lines, pattern).__getitem__)
    return ScanLayout(
        [bscans[index] for index in order], [lines[index] for index in order], pattern
    )


def _build_oct_acquisition(scan: ScanLayout) -> Acquisition:
    has_positions = scan.lines and scan.pattern is ScanPattern.RASTER
    positions_mm = compute_positions(scan.lines, scan.pattern) if has_positions else None
    incomplete_reason = find_incomplete_reason(scan)
    grade = aggregate_bscan_grades(
        [bscan.grade for bscan in scan.bscans],
        scan.pattern,
        positions_mm,
        lines_mm=[line.endpoints for line in scan.lines] or None,
        eye=scan.metadata.eye,
        is_complete=incomplete_reason is None,
        is_scale_assumed=scan.metadata.scale_assumed,
    )
    return Acquisition(
        instances=tuple({bscan.instance.key: bscan.instance for bscan in scan.bscans}.values()),
        status=GradeStatus.UNGRADABLE if grade.unusable else GradeStatus.GRADED,
        reason=grade.unusable,
        oct=replace(grade, off_macula=find_off_macula_reason(scan) or grade.off_macula),
        pattern=scan.pattern,
        bscans=tuple(scan.bscans),
        incomplete_reason=incomplete_reason,
    )
