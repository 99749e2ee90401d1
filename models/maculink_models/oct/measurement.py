"""Measurements of an acquisition, from the stored profiles of its B-scans.

It imports no NumPy, because every process that assembles a study imports it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import pairwise

from maculink_models.types import (
    BScanGrade,
    BScanProfile,
    EtdrsThickness,
    FluidVolumes,
    FoveaPosition,
    Measurements,
)

type Point = tuple[float, float]
type Line = tuple[Point, Point]
"""A B-scan's first and last column, in mm on the fundus: x to the right and y downwards."""

NEIGHBOURS_DISAGREE = "the segmentation disagrees with that of the adjacent B-scans"
TOO_FEW_USABLE = "too many B-scans are unusable"

MAX_GAP_MM = 0.55
"""Volumes and thickness are not interpolated between B-scans that are further apart."""
_ROW_STEP_MM = 0.07
_MIN_COVERAGE = 0.8
_MAX_DOUBTFUL_SHARE = 1 / 3
_NEGLIGIBLE_AREA_MM2 = 0.02
_MAX_FOVEA_OFFSET_MM, _PIT_RADIUS_MM, _PIT_DEPTH_UM = 1.5, 0.45, 30
_RADII_MM = (0.5, 1.5, 3.0)
_SUBFIELD_AREAS_MM2 = {"central": math.pi / 4, "inner": math.pi / 2, "outer": math.pi * 6.75 / 4}


@dataclass(frozen=True)
class _Slice:
    index: int
    line: Line
    position_mm: float
    profile: BScanProfile
    areas_mm2: tuple[float, ...]
    shows_fovea: bool


def find_doubt(bscans: Sequence[BScanGrade], positions_mm: Sequence[float] | None) -> str | None:
    """Return why the segmentation of an acquisition cannot be trusted, or None if it can.

    `positions_mm` is given for a raster. A few doubtful B-scans are tolerated, if they are a small
    share both of the B-scans and of each compartment's total area.
    """
    doubts = [bscan.profile.doubt if bscan.profile else TOO_FEW_USABLE for bscan in bscans]
    areas = [astuple(bscan.areas) if bscan.areas else (0.0, 0.0, 0.0) for bscan in bscans]
    if positions_mm:
        for index in _iter_outliers(bscans, positions_mm):
            doubts[index] = doubts[index] or NEIGHBOURS_DISAGREE
    if not any(doubts):
        return None
    for weights in ([1.0] * len(bscans), *zip(*areas, strict=True)):
        totals: Counter[str] = Counter()
        for doubt, weight in zip(doubts, weights, strict=True):
            if doubt:
                totals[doubt] += weight
        if totals.total() > max(_MAX_DOUBTFUL_SHARE * sum(weights), 2 * _NEGLIGIBLE_AREA_MM2):
            return totals.most_common(1)[0][0]
    return None


def measure_areas(bscans: Sequence[BScanGrade]) -> Measurements:
    """Return the largest area of each compartment in one B-scan. Some B-scan must have areas."""
    areas = [astuple(bscan.areas) for bscan in bscans if bscan.areas]
    irf, srf, ped = (round(max(values), 4) for values in zip(*areas, strict=True))
    candidates = [
        (bscan.profile.fovea_logit, FoveaPosition(index, bscan.profile.fovea_fraction))
        for index, bscan in enumerate(bscans)
        if bscan.profile and bscan.shows_fovea
    ]
    fovea = max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None
    return Measurements(irf_mm2=irf, srf_mm2=srf, ped_mm2=ped, fovea=fovea)


def measure_raster(
    bscans: Sequence[BScanGrade],
    positions_mm: Sequence[float],
    lines: Sequence[Line],
    eye: str | None,
) -> Measurements:
    """Add volumes and the ETDRS grid to the areas of a complete raster, where it is dense enough.

    Args:
        bscans: The grades in spatial order.
        positions_mm: Each B-scan's distance across the raster, ascending.
        lines: Each B-scan's end points.
        eye: "R" or "L". Without it, the nasal and temporal subfields are None.
    """
    measurements = measure_areas(bscans)
    slices = [
        _Slice(
            index,
            lines[index],
            positions_mm[index],
            bscan.profile,
            astuple(bscan.areas),
            bool(bscan.shows_fovea),
        )
        for index, bscan in enumerate(bscans)
        if bscan.profile and bscan.areas
    ]
    gaps_mm = [second.position_mm - first.position_mm for first, second in pairwise(slices)]
    if not gaps_mm or not 0 < max(gaps_mm) <= MAX_GAP_MM:
        return measurements

    # The trapezoidal rule; 1 mm³ is 1000 nL.
    widths_mm = [(before + after) / 2 for before, after in pairwise([0.0, *gaps_mm, 0.0])]
    totals = [
        round(1000 * math.sumprod(areas, widths_mm), 1)
        for areas in zip(*(bscan.areas_mm2 for bscan in slices), strict=True)
    ]
    middle = _compute_centroid([(point, 1.0) for point in (*lines[0], *lines[-1])])
    fovea = _locate_fovea(slices, middle)
    within = _measure_central_volumes(slices, fovea or middle, totals)
    outliers = set(_iter_outliers(bscans, positions_mm))
    reliable = [
        bscan for bscan in slices if not bscan.profile.doubt and bscan.index not in outliers
    ]
    unmeasured_mm = max(
        slices[0].position_mm - positions_mm[0], positions_mm[-1] - slices[-1].position_mm
    )
    irf, srf, ped = totals if unmeasured_mm <= MAX_GAP_MM else [None] * len(totals)
    return replace(
        measurements,
        irf_nl=irf,
        srf_nl=srf,
        ped_nl=ped,
        thickness_um=_measure_thickness(reliable, fovea or middle, eye),
        within_1mm=within[0],
        within_3mm=within[1],
        within_6mm=within[2],
        fovea=_to_fovea_position(slices, fovea) if fovea else None,
    )


def _iter_outliers(bscans: Sequence[BScanGrade], positions_mm: Sequence[float]) -> Iterator[int]:
    """Yield the B-scans whose thickness lies far outside the range of both adjacent ones."""
    for index in range(1, len(bscans) - 1):
        before, own, after = (bscan.profile for bscan in bscans[index - 1 : index + 2])
        span_mm = abs(positions_mm[index + 1] - positions_mm[index - 1])
        if before and own and after and span_mm <= 2 * MAX_GAP_MM:
            tolerance_um = 40 + 150 * span_mm
            outlier_count = sum(
                not min(a, b) - tolerance_um <= value <= max(a, b) + tolerance_um
                for a, value, b in zip(
                    before.thickness_um, own.thickness_um, after.thickness_um, strict=True
                )
                if a and value and b
            )
            if outlier_count > len(own.thickness_um) / 10:
                yield index


def _locate_fovea(slices: Sequence[_Slice], middle: Point) -> Point | None:
    """Take the centroid of the network's detections, then that of the pit if it is not cystic."""
    detections = [
        (point, 1 / (1 + math.exp(-bscan.profile.fovea_logit)))
        for bscan in slices
        if bscan.shows_fovea
        and math.dist(
            point := _interpolate_point(*bscan.line, bscan.profile.fovea_fraction), middle
        )
        <= _MAX_FOVEA_OFFSET_MM
    ]
    if not detections:
        return None
    medoid = min(
        detections, key=lambda a: sum(weight * math.dist(a[0], b) for b, weight in detections)
    )[0]
    estimate = _compute_centroid(
        [pair for pair in detections if math.dist(pair[0], medoid) <= 2 * _PIT_RADIUS_MM]
    )
    position_mm = min(slices, key=lambda bscan: _project_point(bscan.line, estimate)[1]).position_mm
    pit = []
    for bscan in slices:
        if abs(bscan.position_mm - position_mm) > 2 * _PIT_RADIUS_MM:
            continue
        profile = bscan.profile
        for index, thickness in enumerate(profile.thickness_um):
            point = _interpolate_point(*bscan.line, (index + 0.5) / len(profile.thickness_um))
            if math.dist(point, estimate) <= _PIT_RADIUS_MM:
                irf, srf, ped = (
                    heights[index] if heights else 0 for heights in _get_heights(profile)
                )
                if irf or not thickness:
                    return estimate
                pit.append((point, thickness - srf - ped))
    rim_um = min((thickness for _, thickness in pit), default=0) + _PIT_DEPTH_UM
    floor = [(point, float(rim_um - thickness)) for point, thickness in pit if thickness < rim_um]
    return _compute_centroid(floor) if floor else estimate


def _measure_thickness(slices: Sequence[_Slice], centre: Point, eye: str | None) -> EtdrsThickness:
    # On a fundus image the nose is to the right of a right eye's fovea.
    left, right = {"R": ("temporal", "nasal"), "L": ("nasal", "temporal")}.get(eye or "", ("", ""))
    volumes: dict[tuple[str, str], float] = defaultdict(float)
    areas: dict[tuple[str, str], float] = defaultdict(float)
    for first, second, fraction, cell_mm2, offsets in _iter_rows(slices, centre):
        for (x, y), a, b in zip(offsets, first.thickness_um, second.thickness_um, strict=True):
            radius = math.hypot(x, y)
            if not (a and b) or radius > _RADII_MM[2]:
                continue
            if radius <= _RADII_MM[0]:
                key = ("central", "central")
            else:
                side = (
                    (right if x > 0 else left)
                    if abs(x) > abs(y)
                    else ("inferior" if y > 0 else "superior")
                )
                key = ("inner" if radius <= _RADII_MM[1] else "outer", side)
            volumes[key] += (a + (b - a) * fraction) * cell_mm2
            areas[key] += cell_mm2
    return EtdrsThickness(
        **{
            ring if ring == side else f"{ring}_{side}": round(volumes[ring, side] / area)
            for (ring, side), area in areas.items()
            if side and area >= _MIN_COVERAGE * _SUBFIELD_AREAS_MM2[ring]
        }
    )


def _measure_central_volumes(
    slices: Sequence[_Slice], centre: Point, totals_nl: Sequence[float]
) -> list[FluidVolumes | None]:
    """Return the volumes within each of `_RADII_MM`, or None for a circle that is not covered."""
    areas = [0.0] * len(_RADII_MM)
    volumes = [[0.0] * len(totals_nl) for _ in _RADII_MM]
    for first, second, fraction, cell_mm2, offsets in _iter_rows(slices, centre):
        radii = [math.hypot(x, y) for x, y in offsets]
        for circle, max_radius in enumerate(_RADII_MM):
            is_inside = [radius <= max_radius for radius in radii]
            areas[circle] += cell_mm2 * sum(is_inside)
            for profile, weight in ((first, 1 - fraction), (second, fraction)):
                for compartment, heights in enumerate(_get_heights(profile)):
                    if heights:
                        # 1 µm times 1 mm² is 1 nL.
                        volumes[circle][compartment] += (
                            weight * cell_mm2 * math.sumprod(heights, is_inside)
                        )
    return [
        FluidVolumes(
            *(
                min(round(volume, 1), total)
                for volume, total in zip(circle_volumes, totals_nl, strict=True)
            )
        )
        if area >= _MIN_COVERAGE * math.pi * radius**2
        else None
        for radius, area, circle_volumes in zip(_RADII_MM, areas, volumes, strict=True)
    ]


def _iter_rows(
    slices: Sequence[_Slice], centre: Point
) -> Iterator[tuple[BScanProfile, BScanProfile, float, float, list[Point]]]:
    """Yield closely spaced rows between adjacent B-scans.

    Each row has the two profiles, its fraction of the way from the first to the second, the area
    of one bin in mm², and each bin's offset from `centre`.
    """
    for first, second in pairwise(slices):
        gap_mm = second.position_mm - first.position_mm
        row_count = math.ceil(gap_mm / _ROW_STEP_MM) if gap_mm <= MAX_GAP_MM else 0
        bin_count = len(first.profile.thickness_um)
        for row in range(row_count):
            fraction = (row + 0.5) / row_count
            start, end = (
                _interpolate_point(a, b, fraction)
                for a, b in zip(first.line, second.line, strict=True)
            )
            dx, dy = (end[0] - start[0]) / bin_count, (end[1] - start[1]) / bin_count
            x, y = start[0] - centre[0] + dx / 2, start[1] - centre[1] + dy / 2
            offsets = [(x + index * dx, y + index * dy) for index in range(bin_count)]
            yield (
                first.profile,
                second.profile,
                fraction,
                math.hypot(dx, dy) * gap_mm / row_count,
                offsets,
            )


def _get_heights(profile: BScanProfile) -> tuple[tuple[int, ...], ...]:
    return profile.irf_um, profile.srf_um, profile.ped_um


def _to_fovea_position(slices: Sequence[_Slice], fovea: Point) -> FoveaPosition:
    nearest = min(slices, key=lambda bscan: _project_point(bscan.line, fovea)[1])
    return FoveaPosition(nearest.index, round(_project_point(nearest.line, fovea)[0], 4))


def _project_point(line: Line, point: Point) -> tuple[float, float]:
    """Return the fraction along `line` that is nearest to `point`, and the distance there."""
    (x0, y0), (x1, y1) = line
    fraction = ((point[0] - x0) * (x1 - x0) + (point[1] - y0) * (y1 - y0)) / math.dist(*line) ** 2
    return fraction, math.dist(point, _interpolate_point(*line, fraction))


def _interpolate_point(start: Point, end: Point, fraction: float) -> Point:
    return start[0] + (end[0] - start[0]) * fraction, start[1] + (end[1] - start[1]) * fraction


def _compute_centroid(weighted_points: Sequence[tuple[Point, float]]) -> Point:
    total = sum(weight for _, weight in weighted_points)
    x, y = (
        sum(point[axis] * weight for point, weight in weighted_points) / total for axis in (0, 1)
    )
    return x, y
