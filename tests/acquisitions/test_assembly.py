import itertools
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from maculink.acquisitions.assembly import assemble_acquisitions
from maculink.demo.scan_patterns import build_radial_lines, build_raster_lines
from maculink.domain.results import (
    Eye,
    GradeStatus,
    InstanceMetadata,
    InstanceResult,
    ScanLine,
    Urgency,
)
from maculink.domain.triage import triage_study
from maculink_models.types import BScanGrade, Finding, Kind, PixelSpacing, ScanPattern

ABSENT, PRESENT = Finding(False, 0.01), Finding(True, 0.99)
SCAN = InstanceMetadata(
    sop_class_uid="opt",
    series_instance_uid="series",
    kind=Kind.OCT,
    eye=Eye.RIGHT,
    spacing=PixelSpacing(0.00387, 5.9 / 512),
    rows=496,
    columns=512,
    localizer_uid="localizer",
)
LOCALIZER = InstanceResult(
    "localizer",
    InstanceMetadata(sop_instance_uid="localizer", eye=Eye.RIGHT, rows=768, columns=768),
    GradeStatus.SKIPPED,
    "a localizer",
)
_keys = map(str, itertools.count())


def make_multiframe(lines, wet=(), fovea_index=None, **overrides):
    """A line of None is a frame with no location. By default the middle frame shows the fovea."""
    key = next(_keys)
    identifiers = {
        "sop_instance_uid": key,
        "pixel_digest": key,
        "lines": tuple(filter(None, lines)),
    }
    fovea_index = len(lines) // 2 if fovea_index is None else fovea_index
    grades = tuple(
        BScanGrade(
            None, ABSENT, PRESENT if index in wet else ABSENT, shows_fovea=index == fovea_index
        )
        for index in range(len(lines))
    )
    metadata = replace(SCAN, frames=len(lines), **identifiers | overrides)
    return InstanceResult(key, metadata, GradeStatus.GRADED, bscans=grades)


def make_singles(lines, wet=(), first=1, **overrides):
    return [
        make_multiframe(
            [line],
            [0] * (index in wet),
            fovea_index=len(lines) // 2 - index,
            instance_number=first + index,
            **overrides,
        )
        for index, line in enumerate(lines)
    ]


def copy_result(result, **overrides):
    return replace(result, key=next(_keys), source=replace(result.source, **overrides))


def compute_urgency(results):
    return triage_study(assemble_acquisitions(results)).urgency


def transpose_lines(lines):
    return tuple(ScanLine(line.start[::-1], line.end[::-1]) for line in lines)


def round_lines(lines):
    return tuple(
        ScanLine(*(tuple(map(round, point)) for point in (line.start, line.end))) for line in lines
    )


PATTERNS = {
    "raster": (build_raster_lines(49), ScanPattern.RASTER),
    "20 by 15 degrees": (build_raster_lines(37, height_mm=4.4), ScanPattern.RASTER),
    "seven lines": (build_raster_lines(7, height_mm=1.5), ScanPattern.RASTER),
    "vertical raster": (transpose_lines(build_raster_lines(25))[::-1], ScanPattern.RASTER),
    "whole pixels": (round_lines(build_raster_lines(193)), ScanPattern.RASTER),
    "radial": (build_radial_lines(6), ScanPattern.RADIAL),
    "dense radial": (round_lines(build_radial_lines(48)), ScanPattern.RADIAL),
    "line": (build_raster_lines(1), ScanPattern.LINE),
    "no locations": ((None,) * 25, ScanPattern.RASTER),
}


@pytest.mark.parametrize(("lines", "pattern"), PATTERNS.values(), ids=PATTERNS)
@pytest.mark.parametrize("wet", [(), (0,), (3, 4)])
def test_single_instances_match_multiframe_scan(lines, pattern, wet):
    [multiframe] = assemble_acquisitions([make_multiframe(lines, wet)])
    [joined] = assemble_acquisitions(make_singles(lines, wet)[::-1])
    assert (
        (multiframe.pattern, multiframe.incomplete_reason)
        == (joined.pattern, joined.incomplete_reason)
        == (pattern, None)
    )
    assert multiframe.oct == joined.oct
    assert [bscan.line for bscan in joined.bscans] == list(lines)


def test_frames_are_ordered_by_coordinates():
    order = [*range(0, 49, 2), *range(1, 49, 2)]
    shuffled = make_multiframe(
        [build_raster_lines(49)[i] for i in order], wet=[order.index(20), order.index(21)]
    )
    [scan] = assemble_acquisitions([shuffled])
    assert tuple(bscan.line for bscan in scan.bscans) == build_raster_lines(49)
    assert scan.oct.fluid.present


@pytest.mark.parametrize("zoom", [1, 2])
@pytest.mark.parametrize(("count", "expected"), [(49, Urgency.REVIEW), (7, Urgency.URGENT)])
def test_neighbor_distance_is_independent_of_localizer_size(zoom, count, expected):
    lines = [
        ScanLine(*((zoom * row, zoom * column) for row, column in (line.start, line.end)))
        for line in build_raster_lines(count)
    ]
    assert compute_urgency([make_multiframe(lines, wet=[3])]) is expected


@pytest.mark.parametrize(
    "lines",
    [
        build_raster_lines(1) * 6,
        build_radial_lines(2),
        build_raster_lines(2, height_mm=1),
        (None,) * 3,
    ],
    ids=["repeated", "cross", "parallel", "unlocated"],
)
def test_line_scans_in_one_series_stay_separate(lines):
    acquisitions = assemble_acquisitions(make_singles(lines, wet=[1]))
    assert [scan.pattern for scan in acquisitions] == [ScanPattern.LINE] * len(lines)
    assert [scan.oct.fluid.present for scan in acquisitions] == [i == 1 for i in range(len(lines))]


def test_line_scan_is_not_merged_into_raster():
    for line in (build_raster_lines(1), transpose_lines(build_raster_lines(1))):
        results = make_singles(build_raster_lines(49)) + make_singles(line, wet=[0], first=50)
        assert [len(scan.bscans) for scan in assemble_acquisitions(results)] == [49, 1]
        assert compute_urgency(results) is Urgency.URGENT


@pytest.mark.parametrize(
    "second",
    [
        {"first": 26},
        {"localizer_uid": "other"},
        {"scan_id": "2"},
        {"eye": Eye.LEFT},
        {"series_instance_uid": "2"},
    ],
    ids=str,
)
def test_two_volumes_stay_separate(second):
    dry, wet = (
        make_singles(build_raster_lines(25)),
        make_singles(build_raster_lines(25), wet=[11, 12], **second),
    )
    assert [scan.instances for scan in assemble_acquisitions(dry + wet)] == [tuple(dry), tuple(wet)]


def test_per_bscan_identifiers_do_not_split_volume():
    results = [
        copy_result(result, scan_id=result.key, localizer_uid=result.key)
        for result in make_singles(build_raster_lines(25))
    ]
    assert len(assemble_acquisitions(results)) == 1


def test_concatenation_is_one_volume():
    parts = [
        make_multiframe(lines, wet, concatenation_uid="c", scan_instances=2)
        for lines, wet in ((build_raster_lines(49)[:25], [24]), (build_raster_lines(49)[25:], [0]))
    ]
    [scan] = assemble_acquisitions(parts)
    assert (scan.oct.fluid.present, scan.incomplete_reason) == (True, None)
    assert assemble_acquisitions(parts[:1])[0].incomplete_reason == "1 of its 2 instances arrived"


@pytest.mark.parametrize(
    "lines", [build_raster_lines(49), (None,) * 49], ids=["located", "unlocated"]
)
def test_concatenation_without_total_is_checked_by_bscans(lines):
    parts = [
        make_multiframe(lines[start : start + 17], concatenation_uid="c", stack_position=start + 1)
        for start in (0, 17, 34)
    ]
    assert compute_urgency(parts) is Urgency.NONE
    for missing in range(3):
        assert compute_urgency(parts[:missing] + parts[missing + 1 :]) is Urgency.REVIEW


def test_start_of_numbered_stack_is_incomplete():
    assert (
        compute_urgency([make_multiframe([None], stack_position=n) for n in (1, 2, 3)])
        is Urgency.REVIEW
    )


PARTS = {
    "first half": lambda scan: scan[:25],
    "second half": lambda scan: scan[24:],
    "first two": lambda scan: scan[:2],
    "gap": lambda scan: scan[:20] + scan[28:],
    "one missing": lambda scan: scan[:24] + scan[25:],
}


@pytest.mark.parametrize("part", PARTS.values(), ids=PARTS)
@pytest.mark.parametrize(
    "lines",
    [build_raster_lines(49), transpose_lines(build_raster_lines(49))],
    ids=["horizontal", "vertical"],
)
def test_partial_volume_does_not_clear_eye(part, lines):
    [scan] = assemble_acquisitions(part(make_singles(lines)))
    assert scan.incomplete_reason
    assert triage_study([scan]).urgency is Urgency.REVIEW


def test_counts_and_angles_reveal_partial_scan():
    middle = make_singles(build_raster_lines(49))[12:37]
    assert not assemble_acquisitions(middle)[0].incomplete_reason
    for results in (
        [copy_result(result, stack_position=result.source.instance_number) for result in middle],
        make_singles(build_raster_lines(49), scan_instances=49)[:48],
        make_singles(build_radial_lines(12))[:6],
        make_singles((None,) * 49)[:30],
    ):
        [scan] = assemble_acquisitions(results)
        assert scan.incomplete_reason


def test_off_center_line_does_not_clear_eye():
    slices = make_singles(build_raster_lines(49))
    assert compute_urgency([LOCALIZER, slices[0]]) is Urgency.REVIEW
    assert compute_urgency([LOCALIZER, slices[24]]) is Urgency.NONE
    assert compute_urgency([LOCALIZER, *slices]) is Urgency.NONE


def test_assumed_scale_detects_fluid_but_cannot_clear():
    assert (
        compute_urgency([make_multiframe(build_raster_lines(1), scale_assumed=True)])
        is Urgency.REVIEW
    )
    assert (
        compute_urgency([make_multiframe(build_raster_lines(1), [0], scale_assumed=True)])
        is Urgency.URGENT
    )


def test_failed_bscans_are_grouped_and_mark_volume_incomplete():
    results = make_singles(build_raster_lines(25), wet=[11, 12])
    for index in (23, 24):
        results[index] = replace(results[index], status=GradeStatus.FAILED, reason="cut", bscans=())
    volume, failed = assemble_acquisitions(results)
    assert volume.incomplete_reason == "2 of its B-scans could not be read"
    assert (failed.status, failed.reason, len(failed.instances)) == (GradeStatus.FAILED, "cut", 2)
    assert compute_urgency(results) is Urgency.URGENT


def test_unusable_bscan_stays_in_volume():
    results = make_singles(build_raster_lines(49))
    results[3] = replace(results[3], status=GradeStatus.UNGRADABLE, bscans=(BScanGrade("blank"),))
    [scan] = assemble_acquisitions(results)
    assert (scan.status, len(scan.bscans), scan.incomplete_reason) == (GradeStatus.GRADED, 49, None)


def test_resent_instances_are_ignored():
    results = [LOCALIZER, *make_singles(build_raster_lines(25))]
    assert assemble_acquisitions(
        results + [copy_result(result) for result in results]
    ) == assemble_acquisitions(results)


@pytest.mark.parametrize("change", [{"pixel_digest": "other"}, {"eye": Eye.LEFT}], ids=str)
def test_reused_uid_is_flagged(change):
    first = make_multiframe(build_raster_lines(25))
    acquisitions = assemble_acquisitions([first, copy_result(first, **change)])
    assert [scan.has_reused_uid for scan in acquisitions] == [True, True]
    assert triage_study(acquisitions).urgency is Urgency.REVIEW


def test_duplicate_with_fluid_is_kept():
    dry = make_multiframe(build_raster_lines(1))
    wet = replace(make_multiframe(build_raster_lines(1), wet=[0]), source=dry.source)
    assert compute_urgency([dry, wet]) is compute_urgency([wet, dry]) is Urgency.URGENT


@given(st.data())
def test_adjacent_fluid_survives_loss_reordering_and_other_scans(data):
    wet_index = data.draw(st.integers(0, 23))
    wet = make_singles(build_raster_lines(25), wet=[wet_index, wet_index + 1])
    first = data.draw(st.sampled_from([1, 26]))
    other_scan = make_singles(
        data.draw(
            st.sampled_from([build_raster_lines(25), build_raster_lines(49), build_radial_lines(6)])
        ),
        first=first,
    )
    if data.draw(st.booleans()):
        uids = [result.source.sop_instance_uid for result in wet]
        other_scan = [
            copy_result(result, sop_instance_uid=uid)
            for result, uid in zip(other_scan, uids, strict=False)
        ]
    others = [*wet[:wet_index], *wet[wet_index + 2 :], *other_scan]
    missing = data.draw(st.sets(st.integers(0, len(others))))
    arrived = wet[wet_index : wet_index + 2] + [
        result for index, result in enumerate(others) if index not in missing
    ]
    data.draw(st.randoms(use_true_random=False)).shuffle(arrived)
    acquisitions = assemble_acquisitions(arrived)
    assert triage_study(acquisitions).urgency is Urgency.URGENT
    assert sorted(result.key for scan in acquisitions for result in scan.instances) == sorted(
        result.key for result in arrived
    )


def test_assembly_imports_no_decoder():
    script = "import sys, maculink.acquisitions.assembly; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"pydicom", "cv2", "torch", "onnxruntime"} & set(loaded)


STORED_BY_FIRST_RELEASE = {"concatenation_uid": "series", "scan_instances": 1}


@pytest.mark.parametrize("header", [{}, STORED_BY_FIRST_RELEASE], ids=["current", "stored"])
@pytest.mark.parametrize("part", PARTS.values(), ids=PARTS)
def test_concatenation_of_one_does_not_disable_checks(part, header):
    results = make_singles(build_raster_lines(49), **header)
    assert compute_urgency(results) is Urgency.NONE
    assert compute_urgency(part(results)) is Urgency.REVIEW


def test_multiframe_instances_of_one_series_stay_separate():
    scans = [make_multiframe(build_raster_lines(25), **STORED_BY_FIRST_RELEASE) for _ in range(2)]
    assert [len(scan.bscans) for scan in assemble_acquisitions(scans)] == [25, 25]


@pytest.mark.parametrize("is_located", [True, False])
@pytest.mark.parametrize("total", [25, 49, 61])
def test_no_prefix_of_a_volume_clears_eye(total, is_located):
    results = make_singles(build_raster_lines(total) if is_located else (None,) * total)
    assert compute_urgency(results) is Urgency.NONE
    # A single B-scan without a position is left to the fovea rule of the aggregation.
    for count in range(1 if is_located else 2, total):
        assert compute_urgency(results[:count]) is Urgency.REVIEW, count


def test_unlocated_volume_is_incomplete_if_fovea_is_not_assessed():
    results = make_singles((None,) * 25)
    unassessed = [replace(item, bscans=(BScanGrade(None, ABSENT, ABSENT),)) for item in results]
    assert compute_urgency(unassessed) is Urgency.REVIEW


@pytest.mark.parametrize(
    "header", [{"declared_pattern": ScanPattern.RADIAL}, {"stack_position": 25}], ids=str
)
def test_central_bscan_of_larger_scan_is_incomplete(header):
    assert compute_urgency([make_multiframe(build_raster_lines(1), **header)]) is Urgency.REVIEW


def test_declared_radial_pattern_disables_neighbor_consensus():
    scan = make_multiframe((None,) * 48, wet=[3], declared_pattern=ScanPattern.RADIAL)
    assert compute_urgency([scan]) is Urgency.URGENT


@pytest.mark.parametrize("indices", [[*range(14), *range(34, 49)], range(20)], ids=["gap", "half"])
def test_multiframe_raster_with_missing_frames_is_incomplete(indices):
    scan = make_multiframe([build_raster_lines(49)[index] for index in indices], fovea_index=-1)
    assert assemble_acquisitions([scan])[0].incomplete_reason
