"""The clinical record: patients, studies, instances, grades, reports, and deliveries."""

from datetime import datetime
from enum import StrEnum

from sqlalchemy import BigInteger, ForeignKey, Index, UniqueConstraint, false
from sqlalchemy.orm import Mapped, mapped_column, relationship, validates

from maculink.db.models.base import Base
from maculink.db.search_text import build_search_id, build_search_text
from maculink.db.types import PydanticJson, get_utc_now
from maculink.domain.decisions import convert_released_decision
from maculink.domain.identity import StudyIdentity
from maculink.domain.results import GradeStatus, InstanceResult, Urgency
from maculink.domain.review import StudyDecision
from maculink.domain.stored_result import StoredAcquisition
from maculink.domain.summary import StudySummary
from maculink.domain.worklist import WorklistRank
from maculink_models.types import Kind


class StudyState(StrEnum):
    GRADING = "grading"
    DELIVERING = "delivering"
    DONE = "done"
    FAILED = "failed"


def _build_substring_index(column_name: str) -> Index:
    """Return an index that serves LIKE '%text%' on PostgreSQL, and is a B-tree elsewhere."""
    operators = {column_name: "gin_trgm_ops"}
    return Index(None, column_name, postgresql_using="gin", postgresql_ops=operators)


class Patient(Base):
    """Links the studies of one patient. Demographics stay with each study, as received."""

    __tablename__ = "patients"

    identity_digest: Mapped[str | None] = mapped_column("link", unique=True)
    """A digest of ID, issuer and birth date; null where the ID is blank."""


class Study(Base):
    __tablename__ = "studies"
    __table_args__ = (
        # The worklist's two sort orders. The columns after `id` cover its filters.
        Index("ix_studies_by_rank", "open", "place", "waiting_since", "id", "state", "search_text"),
        Index("ix_studies_by_visit", "visited_at", "id", "place", "search_text"),
        Index(None, "is_treated", "open", "place", "waiting_since", "id"),
        Index(None, "is_awaiting_read", "open", "waiting_since", "id"),
        _build_substring_index("search_text"),
    )

    key: Mapped[str | None] = mapped_column(unique=True)
    """A digest of the UID and the patient; null once withdrawn, so that it can be sent again."""
    patient_id: Mapped[int] = mapped_column(ForeignKey("patients.id"), index=True)
    matched_patient_id: Mapped[int | None]
    """The patient that `identity` matches, if a merge has moved the study to another."""
    study_instance_uid: Mapped[str] = mapped_column(index=True)
    identity: Mapped[StudyIdentity] = mapped_column(PydanticJson(StudyIdentity))
    search_text: Mapped[str]
    search_id: Mapped[str] = mapped_column(index=True, server_default="")
    """Derived from `identity` whenever that is assigned, like `search_text`."""
    visited_at: Mapped[datetime]
    """Study Date and Study Time, or the arrival time if those are invalid."""
    received_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    last_arrival_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    backfilled: Mapped[bool] = mapped_column(default=False)
    is_silent: Mapped[bool] = mapped_column(default=False, server_default=false())
    """An instance arrived in silent mode. Nothing is sent until `released_at` is set."""
    released_at: Mapped[datetime | None]
    is_awaiting_read: Mapped[bool] = mapped_column(default=False, server_default=false())
    """It arrived in silent mode, and nobody has recorded a blind read or revealed the result."""
    conflict: Mapped[str | None]
    """How its UIDs conflict with those of another study."""
    withdrawn_at: Mapped[datetime | None]
    withdrawal_reason: Mapped[str | None]

    revision: Mapped[int] = mapped_column(default=0)
    """Incremented by every change that a report must reflect."""
    reported_revision: Mapped[int] = mapped_column(default=0)
    unreported_since: Mapped[datetime | None]
    """The time of the first arrival that no report reflects yet."""
    report_scheduled_at: Mapped[datetime | None]
    """When the queued report job will run, so that further arrivals queue no duplicate."""
    state: Mapped[StudyState] = mapped_column(default=StudyState.GRADING, index=True)
    failure: Mapped[str | None]
    """Why no report could be built."""
    failure_count: Mapped[int] = mapped_column("strikes", default=0)

    summary: Mapped[StudySummary | None]
    """The machine's result so far; null until something is graded."""
    acquisitions: Mapped[tuple[StoredAcquisition, ...] | None] = mapped_column(
        PydanticJson(tuple[StoredAcquisition, ...]), deferred=True
    )
    """The acquisitions that `summary` was computed from; null if release 0.1 computed it."""
    triage_version: Mapped[str | None]
    """The version of the code that computed `summary`; null for release 0.1."""
    is_triage_pending: Mapped[bool] = mapped_column(default=False, server_default=false())
    """`summary` lacks some graded B-scans; the report job will triage them."""
    decision_count: Mapped[int] = mapped_column(default=0, server_default="0")
    """Part of the findings token, so that a decision invalidates pages opened before it."""
    retained_urgent_reason: Mapped[str | None] = mapped_column("held")
    """Why it was urgent before a re-grade lowered it, until a clinician reviews it."""
    urgency: Mapped[Urgency] = mapped_column(default=Urgency.REVIEW)
    """The effective urgency: the machine's, with clinicians' decisions applied."""
    reason: Mapped[str] = mapped_column(default="Waiting to be graded.")
    new_fluid: Mapped[bool] = mapped_column(default=False)
    is_treated: Mapped[bool] = mapped_column(default=False, server_default=false())
    """A follow-up of an eye under treatment, with no other eye to refer."""
    is_open: Mapped[bool] = mapped_column("open", default=True)
    worklist_rank: Mapped[int] = mapped_column("place", default=WorklistRank.TECHNICAL.value)
    """A `WorklistRank` value."""
    waiting_since: Mapped[datetime] = mapped_column(default=get_utc_now)

    instances: Mapped[list[Instance]] = relationship(order_by="Instance.id", viewonly=True)
    reports: Mapped[list[Report]] = relationship(order_by="Report.version", viewonly=True)
    decisions: Mapped[list[Decision]] = relationship(order_by="Decision.id", viewonly=True)

    @validates("identity")
    def _update_search_columns(self, _: str, identity: StudyIdentity) -> StudyIdentity:
        self.search_text = build_search_text(identity)
        self.search_id = build_search_id(identity.patient.id)
        return identity


class Instance(Base):
    __tablename__ = "instances"
    __table_args__ = (UniqueConstraint("study_id", "digest"), Index(None, "study_id", "grade_id"))

    study_id: Mapped[int] = mapped_column(ForeignKey("studies.id"))
    sop_class_uid: Mapped[str]
    sop_instance_uid: Mapped[str] = mapped_column(index=True)
    digest: Mapped[str]
    """SHA-256 of the data set in `file`, without the file meta information."""
    file: Mapped[str | None] = mapped_column(index=True)
    """Relative to the data directory; null once retention has removed it."""
    size_bytes: Mapped[int] = mapped_column(BigInteger)
    sender: Mapped[str]
    secondary_capture: Mapped[bool] = mapped_column(default=False)
    """Whether its sender is one whose Secondary Captures are photographs."""
    received_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    grade_id: Mapped[int | None] = mapped_column(index=True)
    """The current grade; null while the instance waits to be graded."""
    failure_count: Mapped[int] = mapped_column("strikes", default=0)
    """The number of times that grading it crashed or hung a worker."""

    grade: Mapped[Grade | None] = relationship(
        primaryjoin="foreign(Instance.grade_id) == Grade.id", viewonly=True
    )


class Grade(Base):
    """Written once and never changed. `result.key` is the instance's id, as text."""

    __tablename__ = "grades"

    instance_id: Mapped[int] = mapped_column(ForeignKey("instances.id"), index=True)
    graded_at: Mapped[datetime] = mapped_column(default=get_utc_now, index=True)
    status: Mapped[GradeStatus]
    kind: Mapped[Kind | None]
    bundle: Mapped[str | None]
    bundle_version: Mapped[str | None]
    code_version: Mapped[str | None]
    """The version of the grading code; null for release 0.1."""
    device: Mapped[str] = mapped_column(default="")
    seconds: Mapped[float] = mapped_column(default=0)
    result: Mapped[InstanceResult] = mapped_column(PydanticJson(InstanceResult))
    heatmaps: Mapped[bytes | None] = mapped_column(deferred=True)


class Report(Base):
    """Built once; every retry sends the same files."""

    __tablename__ = "reports"
    __table_args__ = (UniqueConstraint("study_id", "version"),)

    study_id: Mapped[int] = mapped_column(ForeignKey("studies.id"))
    version: Mapped[int]
    """Counts from 1. The highest is current, and replaces the one before it."""
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now, index=True)
    retraction: Mapped[bool] = mapped_column(default=False)
    summary: Mapped[StudySummary]
    """With clinicians' decisions applied."""
    instance_count: Mapped[int]
    seconds: Mapped[float] = mapped_column(default=0)

    files: Mapped[list[ReportFile]] = relationship(order_by="ReportFile.id")
    deliveries: Mapped[list[Delivery]] = relationship(order_by="Delivery.id", viewonly=True)


class ReportFile(Base):
    __tablename__ = "report_files"

    report_id: Mapped[int] = mapped_column(ForeignKey("reports.id"), index=True)
    role: Mapped[str]
    """`sr`, `summary`, `pdf`, `heatmap` or `segmentation`."""
    sop_class_uid: Mapped[str]
    sop_instance_uid: Mapped[str] = mapped_column(index=True)
    series_instance_uid: Mapped[str]
    file: Mapped[str | None] = mapped_column(index=True)
    """Null once retention has removed a delivered image. Rows of a reused image share a file."""
    content_key: Mapped[str | None]
    """Equal for images with the same content, so that a later report can reuse this one."""


class AlertCause(StrEnum):
    URGENT = "urgent"
    RAISED = "raised"
    OVERDUE = "overdue"
    WITHDRAWN = "withdrawn"
    CORRECTED = "corrected"
    DECISION = "decision"
    RESULT = "result"


class Alert(Base):
    __tablename__ = "alerts"

    study_id: Mapped[int] = mapped_column(ForeignKey("studies.id"), index=True)
    uuid: Mapped[str] = mapped_column(unique=True)
    """The same in every retry, so that a receiver can deduplicate."""
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    cause: Mapped[AlertCause]
    summary: Mapped[StudySummary]


class DeliveryState(StrEnum):
    PENDING = "pending"
    SENT = "sent"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Delivery(Base):
    """One report or one alert, to one destination."""

    __tablename__ = "deliveries"
    __table_args__ = (Index(None, "state", "destination", "next_attempt_at"),)

    study_id: Mapped[int] = mapped_column(ForeignKey("studies.id"), index=True)
    report_id: Mapped[int | None] = mapped_column(ForeignKey("reports.id"), index=True)
    alert_id: Mapped[int | None] = mapped_column(ForeignKey("alerts.id"))
    destination: Mapped[str]
    priority: Mapped[int] = mapped_column(default=0)
    """Lower values are sent first."""
    state: Mapped[DeliveryState] = mapped_column(default=DeliveryState.PENDING)
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    attempts: Mapped[int] = mapped_column(default=0)
    next_attempt_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    last_error: Mapped[str | None]
    sent_at: Mapped[datetime | None]
    commitment_uid: Mapped[str | None] = mapped_column(index=True)
    """The Storage Commitment transaction whose response is pending."""
    commitment_references: Mapped[tuple[tuple[str, str], ...] | None] = mapped_column(
        "stored", PydanticJson(tuple[tuple[str, str], ...])
    )
    """The SOP Class and SOP Instance UIDs in that transaction."""


class Decision(Base):
    """One submission by a clinician: an acknowledgement, an override, or decisions for eyes."""

    __tablename__ = "decisions"

    study_id: Mapped[int] = mapped_column(ForeignKey("studies.id"), index=True)
    decided_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    username: Mapped[str]
    urgency: Mapped[Urgency]
    """The study's effective urgency after the decision."""
    override_reason: Mapped[str | None]
    """Null for a plain acknowledgement."""
    reviewed_summary: Mapped[StudySummary] = mapped_column("seen")
    stored_details: Mapped[StudyDecision | None] = mapped_column(
        "details", PydanticJson(StudyDecision)
    )
    """Null in rows of release 0.1. Read `details`."""
    request_digest: Mapped[str | None]
    """Digest of the submitted token and values, which identifies a repeated submission."""

    @property
    def details(self) -> StudyDecision:
        """What was decided for each eye."""
        return self.stored_details or convert_released_decision(
            self.reviewed_summary,
            self.username,
            self.decided_at,
            self.urgency,
            self.override_reason,
        )


class AuditEntry(Base):
    __tablename__ = "audit"
    __table_args__ = (_build_substring_index("actor"),)

    at: Mapped[datetime] = mapped_column(default=get_utc_now, index=True)
    actor: Mapped[str]
    action: Mapped[str]
    study_id: Mapped[int | None] = mapped_column(ForeignKey("studies.id"), index=True)
    detail: Mapped[str] = mapped_column(default="")
