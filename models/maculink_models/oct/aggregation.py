"""One grade for an acquisition, from the grades of its B-scans.

A volume has dozens of chances of a false positive, so a finding in a dense raster needs the
agreement of an adjacent B-scan.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from maculink_models.oct.measurement import Line, find_doubt, measure_areas, measure_raster
from maculink_models.types import BScanGrade, Finding, OctGrade, ScanPattern, get_findings

NEIGHBOUR_MM = 0.3
"""B-scans this close cut the same lesion. A 25-line, 20 degree raster has a step of 0.25 mm."""
CONFIDENT_PROBABILITY = 0.9
ASSUMED_RASTER_MM = 6.0

CENTRED_ON_DISC = "the scan is centred on the optic disc"
NO_FOVEA = "the scan shows no fovea"
SCALE_ASSUMED = "the file gives no pixel spacing"

_CENTRAL_RADIUS_MM, _FOVEAL_RADIUS_MM = 1.5, 0.5
_MAX_KEY_BSCANS, _MIN_KEY_GAP_MM = 3, 0.35
_KEY_FINDING_ORDER = ("fluid", "wet_amd", "other_disease", "amd")


@dataclass(frozen=True)
class _Consensus:
    finding: Finding | None
    isolated: Finding | None
    """The most probable confident B-scan that no adjacent one confirms."""


def aggregate_bscan_grades(
    bscans: Sequence[BScanGrade],
    pattern: ScanPattern,
    positions_mm: Sequence[float] | None,
    *,
    lines_mm: Sequence[Line] | None = None,
    eye: str | None = None,
    is_complete: bool = True,
    is_scale_assumed: bool = False,
) -> OctGrade:
    """Grade and measure one acquisition.

    Args:
        bscans: The grades in spatial order.
        pattern: How the B-scans are arranged.
        positions_mm: For a raster, each B-scan's distance across it, ascending.
        lines_mm: Each B-scan's end points. Volumes and thickness need these and `positions_mm`.
        eye: "R" or "L", which tells the nasal subfields from the temporal ones.
        is_complete: False if B-scans are missing. Only areas are measured then.
        is_scale_assumed: True if the pixel spacing is a guess. Nothing is measured then.

    Raises:
        ValueError: If `positions_mm` and `bscans` differ in length.
    """
    if not bscans:
        return OctGrade(unusable="the scan holds no B-scan")
    is_raster = pattern == ScanPattern.RASTER and len(bscans) > 1
    offsets = _compute_offsets_mm(len(bscans), positions_mm) if is_raster else [0.0] * len(bscans)
    grade = _aggregate_findings(bscans, offsets, is_raster)
    if grade.unusable or not any(bscan.profile for bscan in bscans):
        return grade
    if not (_is_present(grade.fluid) or grade.lone_fluid):
        bscans = [_remove_fluid(bscan) for bscan in bscans]
    positions_mm = positions_mm if is_raster else None
    if reason := SCALE_ASSUMED if is_scale_assumed else find_doubt(bscans, positions_mm):
        return replace(grade, measurement_withheld_reason=reason)
    if not (positions_mm and lines_mm and is_complete):
        return replace(grade, measurements=measure_areas(bscans))
    profiles = [bscan.profile.thickness_um if bscan.profile else () for bscan in bscans]
    unknown = (0,) * max(map(len, profiles))
    return replace(
        grade,
        measurements=measure_raster(bscans, positions_mm, lines_mm, eye),
        thickness_map=tuple(profile or unknown for profile in profiles),
    )


def _aggregate_findings(
    bscans: Sequence[BScanGrade], offsets: list[float], is_raster: bool
) -> OctGrade:
    usable = {
        index: get_findings(bscan) for index, bscan in enumerate(bscans) if not bscan.unusable
    }
    neighbours = {
        index: [
            other
            for other in usable
            if is_raster and other != index and abs(offsets[other] - offsets[index]) <= NEIGHBOUR_MM
        ]
        for index in usable
    }
    keys = dict.fromkeys(
        [*_KEY_FINDING_ORDER, *(key for found in usable.values() for key in found)]
    )
    by_key = {key: {index: found.get(key) for index, found in usable.items()} for key in keys}
    consensus = {key: _apply_neighbour_consensus(by_key[key], neighbours) for key in keys}
    findings = {key: result.finding for key, result in consensus.items()}

    # Fluid that was found stands, however few B-scans are usable.
    reason = _check_usable_count(bscans, offsets, is_raster)
    if reason and not _is_present(findings["fluid"]):
        return OctGrade(unusable=reason, off_macula=_check_disc(bscans, offsets))
    # A small druse fits between two B-scans, and a false positive costs only a routine referral.
    if not _is_present(findings["amd"]):
        findings["amd"] = consensus["amd"].isolated or findings["amd"]
    # A neovascular lesion is AMD, whatever the two outputs say separately.
    if _is_present(findings["wet_amd"]) and not _is_present(findings["amd"]):
        findings["amd"] = findings["wet_amd"]
    lone_fluid = bool(consensus["fluid"].isolated) and not _is_present(findings["fluid"])
    shown = [key for key in keys if _is_present(findings[key]) or (key == "fluid" and lone_fluid)]
    # Disease can efface the fovea, and a scan with a finding does not clear the eye anyway.
    lacks_fovea = not shown and all(bscans[index].shows_fovea is False for index in usable)
    return OctGrade(
        lone_fluid=lone_fluid,
        off_macula=_check_disc(bscans, offsets) or (NO_FOVEA if lacks_fovea else None),
        key_bscans=_select_key_bscans(by_key[shown[0]], offsets, is_raster)
        if shown
        else (min(usable, key=lambda index: abs(offsets[index])),),
        **findings,  # type: ignore[arg-type]
    )


def _is_present(finding: Finding | None) -> bool:
    return finding is not None and finding.present


def _remove_fluid(bscan: BScanGrade) -> BScanGrade:
    """Discard IRF and SRF that the adjacent B-scans overruled."""
    if not (bscan.areas and bscan.profile and _is_present(bscan.fluid)):
        return bscan
    areas = replace(bscan.areas, irf_mm2=0.0, srf_mm2=0.0)
    return replace(bscan, areas=areas, profile=replace(bscan.profile, irf_um=(), srf_um=()))


def _compute_offsets_mm(count: int, positions_mm: Sequence[float] | None) -> list[float]:
    """Return each B-scan's signed distance from the middle of the raster."""
    if positions_mm is None:
        positions_mm = [ASSUMED_RASTER_MM * index / (count - 1) for index in range(count)]
    if len(positions_mm) != count:
        raise ValueError(f"positions_mm has {len(positions_mm)} values for {count} B-scans")
    middle = (min(positions_mm) + max(positions_mm)) / 2
    return [position - middle for position in positions_mm]


def _apply_neighbour_consensus(
    findings: Mapping[int, Finding | None], neighbours: Mapping[int, list[int]]
) -> _Consensus:
    """Limit each B-scan to its strongest neighbour's result. One with no neighbour is unchanged."""
    supported, isolated = [], []
    for index, own in findings.items():
        if own is None:
            continue
        adjacent = [
            findings[other] or Finding(False, 0.0, own.threshold) for other in neighbours[index]
        ]
        supported.append(min(own, max(adjacent, key=_get_strength, default=own), key=_get_strength))
        if own.present and own.probability >= CONFIDENT_PROBABILITY and not supported[-1].present:
            isolated.append(own)
    strongest = max(supported, key=_get_strength, default=None)
    # A finding is absent only if it was assessed in every usable B-scan.
    is_known = len(supported) == len(findings) or _is_present(strongest)
    return _Consensus(
        strongest if is_known else None, max(isolated, key=_get_strength, default=None)
    )


def _get_strength(finding: Finding) -> tuple[bool, float]:
    return finding.present, finding.probability


def _select_central(
    bscans: Sequence[BScanGrade], offsets: list[float], radius_mm: float
) -> list[BScanGrade]:
    """Return the B-scans within `radius_mm` of the middle, or else the nearest ones."""
    limit = max(radius_mm, min(map(abs, offsets)) + 1e-6)
    return [bscan for bscan, offset in zip(bscans, offsets, strict=True) if abs(offset) <= limit]


def _check_usable_count(
    bscans: Sequence[BScanGrade], offsets: list[float], is_raster: bool
) -> str | None:
    requirements = ((_CENTRAL_RADIUS_MM, 0.7 if is_raster else 0.5), (_FOVEAL_RADIUS_MM, 0.5))
    for radius_mm, min_share in requirements:
        central = _select_central(bscans, offsets, radius_mm)
        reasons = Counter(bscan.unusable for bscan in central if bscan.unusable)
        usable_count = len(central) - reasons.total()
        if usable_count < min_share * len(central):
            reason = reasons.most_common(1)[0][0]
            if len(bscans) == 1:
                return reason
            subject = "central B-scans" if is_raster else "B-scans"
            return f"{usable_count} of {len(central)} {subject} are usable: {reason}"
    return None


def _check_disc(bscans: Sequence[BScanGrade], offsets: list[float]) -> str | None:
    # A disc is about 1.7 mm tall, so it fills over a third of these B-scans even if off-centre.
    central = [
        bscan
        for bscan in _select_central(bscans, offsets, _CENTRAL_RADIUS_MM)
        if not bscan.unusable
    ]
    return (
        CENTRED_ON_DISC if 4 * sum(bscan.central_disc for bscan in central) > len(central) else None
    )


def _select_key_bscans(
    findings: Mapping[int, Finding | None], offsets: list[float], is_raster: bool
) -> tuple[int, ...]:
    """Select B-scans that show the finding and are far enough apart to differ.

    Above `CONFIDENT_PROBABILITY`, those with the most positive neighbours come first, and of
    these the most central.
    """
    positives = {index: found for index, found in findings.items() if found and found.present}

    def count_nearby(index: int, others: Iterable[int], radius_mm: float) -> int:
        return is_raster and sum(
            abs(offsets[index] - offsets[other]) <= radius_mm for other in others
        )

    def get_rank(index: int) -> tuple[float, int, float]:
        probability = min(positives[index].probability, CONFIDENT_PROBABILITY if is_raster else 1)
        return -probability, -count_nearby(index, positives, NEIGHBOUR_MM), abs(offsets[index])

    selected: list[int] = []
    for index in sorted(positives, key=get_rank):
        if not count_nearby(index, selected, _MIN_KEY_GAP_MM):
            selected.append(index)
    return tuple(selected[:_MAX_KEY_BSCANS])
