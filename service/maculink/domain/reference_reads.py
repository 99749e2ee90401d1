"""A clinician's labels for an eye, and when they show that the machine missed disease."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

from maculink.domain.results import EyeDecision, ReviewKind, Urgency, get_review_kind


class LabelSource(StrEnum):
    BLIND_READ = "blind_read"
    """Recorded before the machine's result was shown."""
    DECISION = "decision"
    """Recorded with the machine's result in view, so biased towards it."""
    FILE = "file"
    """Given in a label file."""


@dataclass(frozen=True)
class ReferenceRead:
    """The labels against which the machine's result for one eye is scored."""

    source: LabelSource
    urgency: Urgency | None
    """None if it is unknown, or only says that the images were unusable."""
    findings: Mapping[str, bool]
    """The presence of each labelled finding, by key."""

    @classmethod
    def from_decision(cls, decision: EyeDecision) -> Self:
        is_technical = get_review_kind(decision.reasons) is ReviewKind.TECHNICAL
        urgency = None if is_technical else decision.urgency
        return cls(LabelSource.DECISION, urgency, decision.findings)

    @property
    def is_urgent(self) -> bool | None:
        """Whether the eye is urgent; None if the labels do not say."""
        return self.urgency is Urgency.URGENT if self.urgency else None

    @property
    def has_disease(self) -> bool | None:
        """Whether the eye must not be cleared; None if there are no labels."""
        if any(self.findings.values()):
            return True
        if self.urgency:
            return self.urgency is not Urgency.NONE
        return False if self.findings else None

    def list_missed_findings(self, machine_findings: Mapping[str, bool]) -> list[str]:
        """Return the keys that are present here, and that the machine assessed as absent."""
        return [
            key
            for key, is_present in self.findings.items()
            if is_present and machine_findings.get(key) is False
        ]

    def is_undertriaged(self, machine_urgency: Urgency) -> bool:
        """Return whether the machine ranked the eye lower, or cleared it despite a finding."""
        if self.urgency and self.urgency.rank > machine_urgency.rank:
            return True
        return machine_urgency is Urgency.NONE and bool(self.has_disease)
