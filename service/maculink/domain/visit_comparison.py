"""The findings of an eye that have changed since the patient's earlier visits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

from maculink.domain.findings import FINDING_LABELS
from maculink.domain.summary import EyeSummary, StudySummary

type _History = Sequence[tuple[datetime, EyeSummary]]


class EarlierStudy(Protocol):
    @property
    def visited_at(self) -> datetime: ...

    @property
    def summary(self) -> StudySummary | None: ...


@dataclass(frozen=True)
class FindingChange:
    title: str
    detail: str
    """The date of `since` completes it."""
    since: datetime | None = None
    worse: bool = False


def compare_with_earlier_visits(
    eye: EyeSummary, earlier: Sequence[EarlierStudy]
) -> list[FindingChange]:
    """Compare each finding with the last visit that assessed it. `earlier` is newest first."""
    history = [
        (study.visited_at, before)
        for study in earlier
        if eye.eye and study.summary and (before := study.summary.get_eye(eye.eye))
    ]
    return [*_iter_finding_changes(eye, history), *_iter_step_changes(eye, history)]


def _iter_finding_changes(eye: EyeSummary, history: _History) -> Iterator[FindingChange]:
    for key, label in FINDING_LABELS.items():
        assessed = [(time, before) for time, before in history if key in before.findings]
        since = assessed[0][0] if assessed else None
        # The studies of one visit lie within hours of each other, and visits days apart.
        was_present = any(
            before.has_finding(key) for time, before in assessed if not (assessed[0][0] - time).days
        )
        if key == "fluid" and eye.has_finding(key):
            yield _describe_fluid(since, was_present, eye.is_fluid_known)
        elif since and key in eye.findings and eye.has_finding(key) != was_present:
            if was_present:
                yield FindingChange(f"{label} not found now", "it was found on", since)
            else:
                yield FindingChange(f"{label} newly found", "none was found on", since, worse=True)


def _describe_fluid(since: datetime | None, was_present: bool, is_known: bool) -> FindingChange:
    if is_known:
        return FindingChange("Known fluid", "also found on", since)
    if since is None:
        return FindingChange("New fluid", "no earlier OCT of this eye to compare", worse=True)
    if was_present:
        detail = "no clinician has recently confirmed the fluid found on"
        return FindingChange("Unconfirmed fluid", detail, since, worse=True)
    return FindingChange("New fluid", "none was found on", since, worse=True)


def _iter_step_changes(eye: EyeSummary, history: _History) -> Iterator[FindingChange]:
    steps = ((time, before.areds_step) for time, before in history if before.areds_step)
    since, step = next(steps, (None, None))
    if eye.areds_step and step and step != eye.areds_step:
        title = f"AREDS step {eye.areds_step}"
        yield FindingChange(title, f"it was {step} on", since, worse=eye.areds_step > step)
