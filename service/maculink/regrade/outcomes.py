"""Classification and description of what a re-grade changed in a study."""

from collections.abc import Iterator
from enum import StrEnum

from maculink.db.models.operations import RegradeItem, SummaryChange
from maculink.domain.findings import FINDING_LABELS
from maculink.domain.results import Urgency, format_eye_name
from maculink.domain.summary import EyeSummary, StudySummary

_PRESENCE_TEXTS = {True: "found", False: "not found", None: "not assessed"}


class RegradeOutcome(StrEnum):
    """The values of `RegradeItem.outcome`."""

    REOPENED = "reopened"
    """It was closed, and is on the worklist again."""
    RAISED = "raised"
    """More urgent, but not reopened: it was open already, or is not a current visit."""
    LOWERED = "lowered"
    CHANGED = "changed"
    """Other findings or another AREDS step, at the same urgency."""
    FAILED = "failed"
    UNCHANGED = "unchanged"


def classify_change(change: SummaryChange) -> RegradeOutcome:
    """Return raised, lowered, changed or unchanged. A raise of either eye takes precedence."""
    if _is_more_urgent(change.after, change.before):
        return RegradeOutcome.RAISED
    if _is_more_urgent(change.before, change.after):
        return RegradeOutcome.LOWERED
    is_changed = change.before.change_key != change.after.change_key
    return RegradeOutcome.CHANGED if is_changed else RegradeOutcome.UNCHANGED


def classify_item(item: RegradeItem) -> RegradeOutcome:
    """Return the outcome of `item` from what has been recorded on it."""
    if item.is_reopened:
        return RegradeOutcome.REOPENED
    outcome = classify_change(item.change) if item.change else RegradeOutcome.UNCHANGED
    if outcome is not RegradeOutcome.UNCHANGED:
        return outcome
    return RegradeOutcome.FAILED if item.detail else outcome


def describe_change(change: SummaryChange) -> list[str]:
    """Return a sentence for each eye that differs, such as "Left eye: none -> urgent; ..."."""
    sentences = []
    for eye in dict.fromkeys(item.eye for item in (*change.after.eyes, *change.before.eyes)):
        differences = _iter_differences(change.before.get_eye(eye), change.after.get_eye(eye))
        if text := "; ".join(differences):
            sentences.append(f"{format_eye_name(eye)}: {text}.")
    return sentences


def _iter_differences(before: EyeSummary | None, after: EyeSummary | None) -> Iterator[str]:
    old, new = _list_displayed_values(before), _list_displayed_values(after)
    for label in new | old:
        default = "withheld" if label == "AREDS step" else _PRESENCE_TEXTS[None]
        if (values := (old.get(label, default), new.get(label, default)))[0] != values[1]:
            yield f"{label} {' -> '.join(values)}"


def _list_displayed_values(eye: EyeSummary | None) -> dict[str, str]:
    if eye is None:
        return {}
    values = {"urgency": eye.urgency.value}
    for key, is_present in eye.finding_presence.items():
        values[FINDING_LABELS[key]] = _PRESENCE_TEXTS[is_present]
    return values | ({"AREDS step": str(eye.areds_step)} if eye.areds_step else {})


def _is_more_urgent(summary: StudySummary, other: StudySummary) -> bool:
    if summary.urgency.rank > other.urgency.rank:
        return True
    # An image that failed may have had no laterality until it was graded again.
    pairs = ((eye, other.get_eye(eye.eye) or other.get_eye(None)) for eye in summary.eyes)
    return any(
        eye.urgency.rank > (counterpart.urgency if counterpart else Urgency.NONE).rank
        for eye, counterpart in pairs
        if eye.eye or counterpart
    )
