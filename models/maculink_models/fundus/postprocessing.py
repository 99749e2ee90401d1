"""Converts the network's outputs to findings, and decides whether an AREDS step is issued."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np

from maculink_models.arrays import Floats, Outputs
from maculink_models.calibration import calibrate_logit
from maculink_models.fundus import areds
from maculink_models.fundus.config import (
    ABNORMAL,
    AMD,
    CENTRAL_ATROPHY,
    LATE_AMD,
    OTHER_DISEASE,
    UNGRADABLE,
    WET_AMD,
    FundusThresholds,
    StepCheck,
)
from maculink_models.fundus.preprocessing import FundusCrop
from maculink_models.types import MIN_AMD_AREDS_STEP, AredsGrade, Finding, FundusGrade

MAX_STEP_RANGE_LENGTH = 3
_MAX_AMD_LOG_ODDS = 3.0


class StepWithheldReason(StrEnum):
    """The values of `FundusGrade.no_step`."""

    NOT_SUPPORTED = "this model issues no step"
    CENTRAL_ATROPHY = "atrophy is suspected at the fovea"
    WET_AMD = "wet AMD is suspected"
    WET_AMD_AND_CENTRAL_ATROPHY = "wet AMD is suspected, and so is atrophy at the fovea"
    LATE_AMD = "late AMD is suspected (atrophy, exudation or a scar)"
    OTHER_DISEASE = "another disease is suspected"
    CONTRADICTS_AMD = "the lesions that were measured do not account for the AMD finding"
    UNCERTAIN = "the estimate spans more than three steps"


@dataclass(frozen=True)
class Decision:
    """A finding's distance from its threshold, in raw logits. From 0 up it is present."""

    margin: float
    output: str
    """The binary output that gave `margin`, and whose evidence the heatmap shows."""


def compute_margins(outputs: Outputs, thresholds: FundusThresholds) -> dict[str, float]:
    """Return each binary output's logit minus its threshold, where it has one."""
    return {
        name: outputs[name].item() - point.logit
        for name, point in thresholds.operating_points.items()
    }


def is_ungradable(outputs: Outputs, thresholds: FundusThresholds) -> bool:
    """Return whether the learnt quality gate rejects the image.

    Signs of wet AMD take precedence: a rejection would lower an urgent result to a review.
    """
    margins = compute_margins(outputs, thresholds)
    return margins.get(UNGRADABLE, -1) >= 0 > margins.get(WET_AMD, -1)


def decide_findings(outputs: Outputs, thresholds: FundusThresholds) -> dict[str, Decision]:
    """Return a decision for each finding that `thresholds` assesses.

    Wet or late AMD implies `amd`, and an abnormal image without AMD is `other_disease`. An
    implied finding takes the margin of the output that implies it. A step of 4 or more with no
    other finding is `amd` at its threshold.
    """
    margins = compute_margins(outputs, thresholds)

    def decide_finding(name: str, implied_by: tuple[str, ...] = ()) -> Decision:
        positive = [output for output in implied_by if margins.get(output, -1) >= 0]
        output = max([name, *positive], key=margins.__getitem__)
        return Decision(margins[output], output)

    decisions = {name: decide_finding(name) for name in thresholds.findings}
    decisions[AMD] = decide_finding(AMD, (WET_AMD, LATE_AMD, CENTRAL_ATROPHY))
    if all(decision.margin < 0 for decision in decisions.values()):
        areds_grade = _estimate_areds_grade(outputs, thresholds)
        if areds_grade and areds_grade.step >= MIN_AMD_AREDS_STEP:
            decisions[AMD] = Decision(0.0, AMD)
    if decisions[AMD].margin < 0 and OTHER_DISEASE in decisions:
        decisions[OTHER_DISEASE] = decide_finding(OTHER_DISEASE, (ABNORMAL,))
    return decisions


def build_fundus_grade(
    outputs: Outputs, crop: FundusCrop, thresholds: FundusThresholds
) -> FundusGrade:
    """Return the findings of one photograph, with its step or the reason that it has none."""
    decisions, findings = decide_findings(outputs, thresholds), {}
    for name, decision in decisions.items():
        point = thresholds.findings[name]
        findings[name] = calibrate_logit(point.logit + decision.margin, point)
    if (wet_amd := findings.get(WET_AMD)) and wet_amd.present:
        probability = max(findings[AMD].probability, wet_amd.probability)
        findings[AMD] = replace(findings[AMD], probability=probability)
    positive = {
        name for name, margin in compute_margins(outputs, thresholds).items() if margin >= 0
    }
    areds_grade = _estimate_areds_grade(outputs, thresholds)
    # Without AMD, atrophy belongs to the other disease that was found, such as myopia.
    has_atrophy = findings[AMD].present and areds_grade and areds_grade.geographic_atrophy
    if has_atrophy and _is_atrophy_at_fovea(outputs, crop):
        positive.add(CENTRAL_ATROPHY)
    reason = _find_step_withheld_reason(areds_grade, findings, positive)
    if areds_grade and not reason:
        if areds_grade.estimate:
            # The lesions alone agree with the AMD finding. The estimated step is trained to be 4
            # or more exactly in AMD, so the finding's calibrated margin narrows its range.
            amd_log_odds = thresholds.findings[AMD].slope * decisions[AMD].margin
            amd_log_odds = float(np.clip(amd_log_odds, -_MAX_AMD_LOG_ODDS, _MAX_AMD_LOG_ODDS))
            areds_grade = grade_characteristics(
                outputs, is_estimate=True, amd_log_odds=amd_log_odds
            )
        lowest_step, highest_step = areds_grade.step_range
        if highest_step - lowest_step >= MAX_STEP_RANGE_LENGTH:
            reason = StepWithheldReason.UNCERTAIN
    return FundusGrade(
        **findings,  # type: ignore[arg-type]
        areds=None if reason else areds_grade,
        rules_out_wet_amd=thresholds.rules_out_wet_amd,
        no_step=reason.value if reason else None,
        suspects_late_amd=bool(positive & {WET_AMD, LATE_AMD, CENTRAL_ATROPHY}),
        suspects_central_atrophy=CENTRAL_ATROPHY in positive,
    )


def grade_characteristics(
    outputs: Outputs, *, is_estimate: bool, amd_log_odds: float = 0
) -> AredsGrade:
    """Return the ordinal heads' grades and their step, whether or not it would be issued."""
    probabilities = {name: _compute_softmax(outputs[name]) for name in areds.CHARACTERISTICS}
    return areds.compute_areds_grade(
        probabilities, is_estimate=is_estimate, amd_log_odds=amd_log_odds
    )


def _estimate_areds_grade(outputs: Outputs, thresholds: FundusThresholds) -> AredsGrade | None:
    if thresholds.step_check == StepCheck.FAILED or "lesions" not in outputs:
        return None
    return grade_characteristics(outputs, is_estimate=thresholds.step_is_estimate)


def _find_step_withheld_reason(
    areds_grade: AredsGrade | None, findings: Mapping[str, Finding], positive_outputs: set[str]
) -> StepWithheldReason | None:
    if {WET_AMD, CENTRAL_ATROPHY} <= positive_outputs:
        return StepWithheldReason.WET_AMD_AND_CENTRAL_ATROPHY
    for output, reason in (
        (WET_AMD, StepWithheldReason.WET_AMD),
        (CENTRAL_ATROPHY, StepWithheldReason.CENTRAL_ATROPHY),
        (LATE_AMD, StepWithheldReason.LATE_AMD),
    ):
        if output in positive_outputs:
            return reason
    if areds_grade is None:
        return StepWithheldReason.NOT_SUPPORTED
    if OTHER_DISEASE in findings and findings[OTHER_DISEASE].present:
        return StepWithheldReason.OTHER_DISEASE
    if findings[AMD].present and areds_grade.step < MIN_AMD_AREDS_STEP:
        return StepWithheldReason.CONTRADICTS_AMD
    return None


def _compute_softmax(logits: Floats) -> Floats:
    odds: Floats = np.exp(logits - logits.max())
    return odds / np.float32(odds.sum())


def _is_atrophy_at_fovea(outputs: Outputs, crop: FundusCrop) -> bool:
    """Return whether atrophy is segmented in any of the four cells around the fovea."""
    logits = outputs["lesions"][areds.ATROPHY_INDEX]
    position = (np.array(crop.landmarks.fovea) + 0.5) * len(logits) / len(crop.mask) - 0.5
    column, row = position.clip(0, len(logits) - 2).astype(int)
    return bool(logits[row : row + 2, column : column + 2].max() > 0)
