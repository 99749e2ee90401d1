"""What an alert says, whichever way it travels."""

from dataclasses import dataclass
from datetime import datetime

from maculink.domain.identity import StudyIdentity
from maculink.domain.summary import StudySummary

_HEADLINES = {
    "urgent": "Urgent finding: this study needs a clinician within one working day.",
    "raised": "A re-grade has raised the urgency of this study. It is now {urgency}.",
    "overdue": "Overdue: nobody has acknowledged this study. Its urgency is {urgency}.",
    "corrected": "Correction: this replaces the study's earlier alerts. Its urgency is {urgency}.",
    "decision": "A clinician has verified this study. Its urgency is {urgency}.",
    "result": "A result is available for this study. Its urgency is {urgency}.",
    "withdrawn": "This study is withdrawn. Do not act on its earlier alerts or results.",
}


@dataclass(frozen=True)
class AlertMessage:
    id: str
    """The same in every retry, so that a receiver can drop repeats."""
    cause: str
    """An `AlertCause` value."""
    created_at: datetime
    study_id: int
    identity: StudyIdentity
    summary: StudySummary
    follows_decision: bool = False
    """An earlier message about the study was a final result."""

    @property
    def is_final(self) -> bool:
        return self.cause == "decision"

    @property
    def is_correction(self) -> bool:
        return self.cause == "corrected"

    @property
    def is_withdrawal(self) -> bool:
        return self.cause == "withdrawn"

    @property
    def headline(self) -> str:
        return _HEADLINES[self.cause].format(urgency=self.summary.urgency)
