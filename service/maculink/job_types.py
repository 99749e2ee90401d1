"""Job definitions. A job carries only an id: its state is in the application's tables."""

from dataclasses import dataclass
from enum import IntEnum, StrEnum


class JobType(StrEnum):
    GRADE = "grade"
    """The subject is an instance's id."""
    REPORT = "report"
    """The subject is a study's id."""
    REGRADE = "regrade"
    """The subject is a re-grade item's id."""
    DELIVER = "deliver"
    """The subject is a destination's name. At most one runs per destination, across all hosts."""


class JobPriority(IntEnum):
    """Lower values run first."""

    REPORT = 1
    LIVE = 2
    NIGHTLY_REPORT = 3
    NIGHTLY = 4


@dataclass(frozen=True)
class Job:
    task: JobType
    subject: str
    priority: JobPriority = JobPriority.LIVE
    delay_seconds: float = 0
