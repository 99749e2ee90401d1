"""The order in which studies are seen, and how the worklist labels them."""

from enum import IntEnum

from maculink.domain.results import ReviewKind, Urgency
from maculink.domain.summary import EyeSummary, StudySummary
from maculink.domain.trend import FluidTrend


class WorklistRank(IntEnum):
    """Lower values are listed first. The values are stored."""

    URGENT = 0
    KNOWN_FLUID = 1
    SUSPECTED_DISEASE = 2
    TECHNICAL = 3
    ROUTINE = 4
    NONE = 5

    @property
    def urgency(self) -> Urgency:
        return _URGENCIES[self]

    @property
    def review_kind(self) -> ReviewKind | None:
        return _REVIEW_KINDS.get(self)


_URGENCIES = {
    WorklistRank.URGENT: Urgency.URGENT,
    WorklistRank.KNOWN_FLUID: Urgency.URGENT,
    WorklistRank.SUSPECTED_DISEASE: Urgency.REVIEW,
    WorklistRank.TECHNICAL: Urgency.REVIEW,
    WorklistRank.ROUTINE: Urgency.ROUTINE,
    WorklistRank.NONE: Urgency.NONE,
}
_REVIEW_KINDS = {
    WorklistRank.SUSPECTED_DISEASE: ReviewKind.SUSPECTED_DISEASE,
    WorklistRank.TECHNICAL: ReviewKind.TECHNICAL,
}


def compute_worklist_rank(effective: StudySummary) -> WorklistRank:
    """Return the rank of a study, from its result with decisions applied."""
    if effective.urgency is not Urgency.URGENT:
        key = effective.urgency, effective.review_kind
        return next(rank for rank in WorklistRank if (rank.urgency, rank.review_kind) == key)
    is_known = all(r.urgency is not Urgency.URGENT for r in effective.concerns) and all(
        _is_urgent_only_for_known_fluid(eye)
        for eye in effective.eyes
        if eye.urgency is Urgency.URGENT
    )
    return WorklistRank.KNOWN_FLUID if is_known else WorklistRank.URGENT


def has_new_fluid(summary: StudySummary) -> bool:
    """Return whether an eye is urgent for fluid that is not known from an earlier visit."""
    return any(
        reason.code == "fluid" and reason.urgency is Urgency.URGENT and not eye.is_fluid_known
        for eye in summary.eyes
        for reason in eye.concerns
    )


def is_treatment_follow_up(effective: StudySummary) -> bool:
    """Return whether a study has a treated eye, and no untreated eye that may need a referral."""
    return any(eye.is_under_treatment for eye in effective.eyes) and not any(
        eye.urgency is Urgency.URGENT or eye.review_kind is ReviewKind.SUSPECTED_DISEASE
        for eye in effective.eyes
        if not eye.is_under_treatment
    )


def _is_urgent_only_for_known_fluid(eye: EyeSummary) -> bool:
    is_worse = eye.trend and eye.trend.fluid in (FluidTrend.NEW, FluidTrend.INCREASED)
    urgent_codes = {reason.code for reason in eye.concerns if reason.urgency is Urgency.URGENT}
    return eye.is_fluid_known and not is_worse and urgent_codes == {"fluid"}
