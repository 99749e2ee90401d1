"""What clinicians and administrators record about a patient, apart from decisions.

Treatment rows refer to the study on which they were recorded, not to the patient, so they follow
that study through a merge and its undoing.
"""

from datetime import date, datetime

from sqlalchemy import ForeignKey, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column

from maculink.db.models.base import Base
from maculink.db.types import PydanticJson, get_utc_now
from maculink.domain.results import Eye, Outcome, Urgency


class TreatmentMark(Base):
    """The start or the end of an eye's treatment."""

    __tablename__ = "treatment_marks"

    study_id: Mapped[int] = mapped_column(ForeignKey("studies.id"), index=True)
    eye: Mapped[Eye]
    is_under_treatment: Mapped[bool]
    effective_on: Mapped[date]
    """The first visit date to which it applies."""
    username: Mapped[str]
    recorded_at: Mapped[datetime] = mapped_column(default=get_utc_now)


class InjectionRecord(Base):
    __tablename__ = "injections"

    study_id: Mapped[int] = mapped_column(ForeignKey("studies.id"), index=True)
    eye: Mapped[Eye]
    injected_on: Mapped[date]
    drug: Mapped[str]
    username: Mapped[str]
    recorded_at: Mapped[datetime] = mapped_column(default=get_utc_now)


class BlindRead(Base):
    """A clinician's read of one eye, recorded before the machine's result was shown."""

    __tablename__ = "blind_reads"
    __table_args__ = (UniqueConstraint("study_id", "eye"),)

    study_id: Mapped[int] = mapped_column(ForeignKey("studies.id"))
    eye: Mapped[Eye | None]
    urgency: Mapped[Urgency]
    findings: Mapped[dict[str, bool]] = mapped_column(PydanticJson(dict[str, bool]))
    """The presence of each finding that the clinician assessed, by key."""
    outcome: Mapped[Outcome | None]
    username: Mapped[str]
    recorded_at: Mapped[datetime] = mapped_column(default=get_utc_now, index=True)


class PatientMerge(Base):
    """While `undone_at` is null, the source patient's studies belong to the target patient."""

    __tablename__ = "patient_merges"

    source_patient_id: Mapped[int] = mapped_column(ForeignKey("patients.id"), index=True)
    target_patient_id: Mapped[int] = mapped_column(ForeignKey("patients.id"), index=True)
    actor: Mapped[str]
    merged_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    undone_at: Mapped[datetime | None]
