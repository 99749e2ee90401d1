"""The JSON API's request and response bodies. The pages use `Entry` too.

Class and field names are public through OpenAPI; `routes.service` maps those that differ.
"""

from datetime import date, datetime
from typing import ClassVar, Self

from pydantic import AliasPath, BaseModel, ConfigDict, Field

from maculink.db.models.studies import DeliveryState, StudyState
from maculink.domain.decisions import EyeDecisionRequest
from maculink.domain.history import HistoryPoint, Injection
from maculink.domain.identity import PatientIdentity
from maculink.domain.results import (
    Acquisition,
    Eye,
    GradeStatus,
    ModelVersion,
    Outcome,
    ReviewKind,
    TriageReason,
    Urgency,
)
from maculink.domain.summary import EyeSummary
from maculink.domain.trend import EyeTrend
from maculink.worklist.filters import MAX_PAGE_SIZE, MAX_ROW_ID
from maculink_models.types import AredsGrade, Finding, FluidAreas, Kind, Measurements, ScanPattern

MAX_REASON_LENGTH = 500


class BaseSchema(BaseModel):
    model_config = ConfigDict(frozen=True, from_attributes=True)


class RequestSchema(BaseModel):
    model_config = ConfigDict(extra="forbid")


class EyeDecisionMade(BaseSchema):
    eye: Eye | None
    urgency: Urgency
    clinician: str
    decided_at: datetime
    outcome: Outcome | None
    corrected_findings: dict[str, bool] = Field(description="Those that this decision changed.")
    override_reason: str | None


class DecisionMade(BaseSchema):
    decided_at: datetime
    username: str
    urgency: Urgency
    override_reason: str | None = Field(description="Null for a plain acknowledgement.")
    eyes: tuple[EyeDecisionMade, ...] = Field(validation_alias=AliasPath("details", "eyes"))

    @property
    def action(self) -> str:
        if self.override_reason:
            return "overridden"
        return "decided" if any(eye.outcome for eye in self.eyes) else "acknowledged"


class EyeSummarySchema(BaseSchema):
    eye: Eye | None
    urgency: Urgency
    reason: str
    concerns: tuple[TriageReason, ...]
    findings: dict[str, Finding] = Field(description="One that is absent was not assessed.")
    areds_step: int | None
    areds_estimate: bool
    review_kind: ReviewKind | None
    measurements: Measurements | None
    trend: EyeTrend | None = Field(description="Against the last comparable visit.")
    under_treatment: bool = Field(
        validation_alias="is_under_treatment", description="At this visit."
    )
    decision: EyeDecisionMade | None
    effective_urgency: Urgency = Field(
        validation_alias=AliasPath("urgency"), description="With clinicians' decisions applied."
    )
    effective_reason: str = Field(validation_alias=AliasPath("reason"))

    @classmethod
    def from_summaries(cls, machine: EyeSummary, effective: EyeSummary) -> Self:
        """Return the `machine` result, with the decision and the urgency of `effective`."""
        schema = cls.model_validate(machine)
        if effective is machine:
            return schema
        decision = effective.decision and EyeDecisionMade.model_validate(effective.decision)
        return schema.model_copy(
            update={
                "decision": decision,
                "effective_urgency": effective.urgency,
                "effective_reason": effective.reason,
            }
        )


class StudySummarySchema(BaseSchema):
    urgency: Urgency
    reason: str
    eyes: tuple[EyeSummarySchema, ...]
    concerns: tuple[TriageReason, ...]
    models: tuple[ModelVersion, ...]
    verifier: str | None = Field(description="The clinician, if the report is verified.")
    verified_at: datetime | None


class Entry(BaseSchema):
    is_concealed: ClassVar[bool] = False

    id: int
    study_instance_uid: str
    accession_number: str
    description: str
    patient: PatientIdentity
    visited_at: datetime
    urgency: Urgency = Field(description="The machine's, with clinicians' decisions applied.")
    reason: str
    review_kind: ReviewKind | None = None
    machine_urgency: Urgency | None = Field(None, description="Null until something is graded.")
    new_fluid: bool = False
    known_fluid: bool = Field(False, description="Urgent only for fluid that a clinician has seen.")
    treated: bool = Field(False, description="Follows up a treated eye, with no eye to refer.")
    eyes: tuple[EyeSummarySchema, ...] = Field(
        (), description="The machine's results. An eye that is absent was not received."
    )
    concerns: tuple[TriageReason, ...] = Field((), description="Those that belong to no one eye.")
    state: StudyState
    delivery_failed: bool
    open: bool = Field(description="Whether it waits for a clinician.")
    waiting_since: datetime | None
    deadline: datetime | None = Field(description="When an open study becomes overdue.")
    overdue: bool
    withdrawn: bool
    silent: bool = Field(description="It arrived in silent mode, and has not been released.")
    awaiting_read: bool = Field(description="A blind read can still be recorded.")
    decision: DecisionMade | None = Field(None, description="The latest.")
    findings_token: str = Field(description="Send it back with a decision.")

    model_config = ConfigDict(json_schema_serialization_defaults_required=True)

    @property
    def has_laterality(self) -> bool:
        """Whether the study has a result for the right or the left eye."""
        return any(summary.eye for summary in self.eyes)

    @property
    def is_unflagged(self) -> bool:
        return self.urgency is Urgency.NONE

    def get_eye_summary(self, eye: Eye | None) -> EyeSummarySchema | None:
        return next((summary for summary in self.eyes if summary.eye is eye), None)


class ConcealedEntry(Entry):
    """A study that awaits a blind read. It holds nothing of the machine's result."""

    is_concealed: ClassVar[bool] = True

    urgency: Urgency = Urgency.REVIEW
    reason: str = ""


class Worklist(BaseSchema):
    studies: list[Entry] = Field(description="A patient's studies of one day are adjacent.")
    next: str | None = Field(description="Pass it as `after` for the next page.")
    previous: str | None = Field(description="Pass it as `before` for the page before.")


class BScanSchema(BaseSchema):
    unusable: str | None
    fluid: Finding | None
    wet_amd: Finding | None
    amd: Finding | None
    other_disease: Finding | None
    central_disc: bool
    shows_fovea: bool | None
    areas: FluidAreas | None


class AcquisitionGraded(BaseSchema):
    kind: Kind | None
    eye: Eye | None
    status: GradeStatus
    reason: str | None
    findings: dict[str, Finding] = Field(description="One that is absent was not assessed.")
    areds: AredsGrade | None
    measurements: Measurements | None
    measurement_withheld_reason: str | None
    pattern: ScanPattern | None
    bscans: list[BScanSchema] = Field(description="In spatial order.")
    sop_instance_uids: list[str]
    model: ModelVersion | None

    @classmethod
    def from_acquisition(cls, acquisition: Acquisition) -> Self:
        grade = acquisition.oct if acquisition.status is GradeStatus.GRADED else None
        return cls(
            kind=acquisition.kind,
            eye=acquisition.eye,
            status=acquisition.status,
            reason=acquisition.reason,
            findings=acquisition.findings,
            areds=acquisition.areds,
            measurements=grade.measurements if grade else None,
            measurement_withheld_reason=grade.measurement_withheld_reason if grade else None,
            pattern=acquisition.pattern,
            bscans=[BScanSchema.model_validate(bscan.grade) for bscan in acquisition.bscans],
            sop_instance_uids=[i.source.sop_instance_uid for i in acquisition.instances],
            model=acquisition.instances[0].model,
        )


class DeliveryMade(BaseSchema):
    destination: str
    state: DeliveryState
    attempts: int
    sent_at: datetime | None
    last_error: str | None


class ReportVersion(BaseSchema):
    version: int
    created_at: datetime
    retraction: bool
    summary: StudySummarySchema
    deliveries: list[DeliveryMade]


class EyeHistorySchema(BaseSchema):
    eye: Eye
    under_treatment: bool = Field(validation_alias="is_under_treatment", description="Today.")
    points: tuple[HistoryPoint, ...] = Field(description="One for each visit, oldest first.")
    injections: tuple[Injection, ...]


class BlindReadMade(BaseSchema):
    eye: Eye | None
    urgency: Urgency
    findings: dict[str, bool]
    outcome: Outcome | None
    username: str
    recorded_at: datetime


class StudyDetail(Entry):
    acquisitions: list[AcquisitionGraded]
    reports: list[ReportVersion] = Field(description="The last is current.")
    decisions: list[DecisionMade]
    reads: list[BlindReadMade]
    histories: list[EyeHistorySchema] = Field(description="Each eye, up to this visit.")
    same_day: list[Entry]
    earlier: list[Entry] = Field(description="Newest first.")
    viewer_url: str | None


class NewEyeDecision(RequestSchema):
    eye: Eye | None = Field(description="Null for images of an unknown eye.")
    urgency: Urgency | None = Field(None, description="Leave it out to go by the findings.")
    findings: dict[str, bool] = Field({}, description='Corrections, such as {"fluid": false}.')
    outcome: Outcome | None = None
    reason: str = Field("", max_length=MAX_REASON_LENGTH, description="An override needs one.")

    def to_request(self) -> EyeDecisionRequest:
        return EyeDecisionRequest(self.eye, self.urgency, self.findings, self.outcome, self.reason)


class NewDecision(RequestSchema):
    findings_token: str = Field(max_length=64, description="From the study, as it was seen.")
    urgency: Urgency | None = Field(None, description="Overrides the whole study.")
    reason: str = Field("", max_length=MAX_REASON_LENGTH, description="An override needs one.")
    eyes: list[NewEyeDecision] = Field([], description="Instead of `urgency` and `reason`.")


class NewBlindRead(RequestSchema):
    eyes: list[NewEyeDecision] = Field(description="Each needs an `urgency`.")


class StudyToken(RequestSchema):
    id: int = Field(ge=1, le=MAX_ROW_ID)
    findings_token: str = Field(max_length=64)


class NewAcknowledgements(RequestSchema):
    studies: list[StudyToken] = Field(max_length=MAX_PAGE_SIZE)


class Acknowledgements(BaseSchema):
    acknowledged: list[int]
    refused: list[int] = Field(description="Unknown, flagged, or changed since it was read.")


class TreatmentStatus(RequestSchema):
    under_treatment: bool


class NewInjection(RequestSchema):
    injected_on: date
    drug: str = ""
