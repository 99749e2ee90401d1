"""Operational tables: processes, clock readings, bundle activations, re-grades and backfills."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import Double, ForeignKey, Index, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column

from maculink.db.models.base import Base
from maculink.db.types import PydanticJson, get_utc_now
from maculink.domain.summary import StudySummary
from maculink_models.types import Kind

HEARTBEAT_TIMEOUT = timedelta(seconds=15)


class ProcessHeartbeat(Base):
    """A supervised process. Its supervisor deletes the row when the process exits."""

    __tablename__ = "processes"

    name: Mapped[str] = mapped_column(unique=True)
    """Unique for each start."""
    role: Mapped[str]
    """`listener`, `grader`, `courier` or `web`."""
    host: Mapped[str]
    pid: Mapped[int]
    ready: Mapped[bool] = mapped_column(default=False)
    started_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    seen_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    """Older than `HEARTBEAT_TIMEOUT` if its supervisor or host has died."""


@dataclass(frozen=True)
class ClockJump:
    seconds: float
    """Positive if the system clock was set forward."""
    age_seconds: float
    """The time since the jump was detected, by uptime."""


class ClockReading(Base):
    """The latest comparison of the system clock with uptime, for one boot of one host."""

    __tablename__ = "clock_readings"

    boot_id: Mapped[str] = mapped_column(unique=True)
    read_at: Mapped[datetime]
    uptime_seconds: Mapped[float] = mapped_column(Double)
    jumps: Mapped[tuple[ClockJump, ...]] = mapped_column(PydanticJson(tuple[ClockJump, ...]))
    """Oldest first."""


class ReservedStudyId(Base):
    """After a restore, one row whose id is that of the next study."""

    __tablename__ = "reserved_study_ids"


class BundleActivation(Base):
    """The latest row of each kind names the bundle that the site grades with."""

    __tablename__ = "activations"

    kind: Mapped[Kind]
    bundle: Mapped[str]
    version: Mapped[str]
    activated_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    actor: Mapped[str]


@dataclass(frozen=True)
class RegradeCounts:
    outcomes: dict[str, int]
    """The number of studies by outcome."""
    alerted_count: int


class RegradeRun(Base):
    __tablename__ = "regrade_runs"

    slot: Mapped[str] = mapped_column(unique=True)
    """Identifies the scheduled run, so that only one of several hosts starts it."""
    started_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    deadline: Mapped[datetime | None]
    finished_at: Mapped[datetime | None]
    cursor: Mapped[int] = mapped_column(default=0)
    """Studies are taken newest first; those from this id up have been queued."""
    remaining: Mapped[int] = mapped_column(default=0)
    """Studies still out of date when it finished."""
    counts: Mapped[RegradeCounts | None] = mapped_column(PydanticJson(RegradeCounts))
    """Set when it finishes. Null in runs of release 0.1."""


@dataclass(frozen=True)
class SummaryChange:
    before: StudySummary
    after: StudySummary


class RegradeItem(Base):
    """One study in one run."""

    __tablename__ = "regrade_items"
    __table_args__ = (UniqueConstraint("run_id", "study_id"), Index(None, "run_id", "outcome"))

    run_id: Mapped[int] = mapped_column(ForeignKey("regrade_runs.id"))
    study_id: Mapped[int] = mapped_column(ForeignKey("studies.id"))
    outcome: Mapped[str | None] = mapped_column(index=True)
    """A `RegradeOutcome` value; null while its job is pending."""
    change: Mapped[SummaryChange | None] = mapped_column(PydanticJson(SummaryChange))
    detail: Mapped[str | None]
    """Why an instance could not be graded again."""
    is_reopened: Mapped[bool] = mapped_column(default=False)
    is_alerted: Mapped[bool] = mapped_column(default=False)
    """Whether an alert was queued for at least one channel."""


class BackfilledStudy(Base):
    """A study that a backfill has retrieved completely, and need not query again."""

    __tablename__ = "backfilled"

    study_instance_uid: Mapped[str] = mapped_column(index=True)
    instance_count: Mapped[int | None]
    """As the archive reported it. If that changes, the study is queried again."""
