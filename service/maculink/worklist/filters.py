"""The worklist's query parameters, shared by the page and the API."""

from datetime import date, datetime, time
from enum import StrEnum
from typing import Annotated
from zoneinfo import ZoneInfo

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator
from sqlalchemy import ColumnElement

from maculink.db.models.studies import Study
from maculink.domain.results import ReviewKind, Urgency

MAX_PAGE_SIZE = 500
MAX_ROW_ID = 2**31 - 1
MAX_SEARCH_LENGTH = 200

VisitDate = Annotated[date, Field(ge=date(1900, 1, 2), le=date(2999, 1, 1))]
Cursor = Annotated[str, Field(pattern=r"^[0-9]\.[0-9]\.[0-9]{1,17}\.[0-9]{1,9}$")]


class Show(StrEnum):
    OPEN = "open"
    OVERDUE = "overdue"
    FAILED = "failed"
    ALL = "all"


class StudyGroup(StrEnum):
    REFERRALS = "referrals"
    TREATED = "treated"


class QueryModel(BaseModel):
    """Query or form parameters in which an empty value means the default, as HTML forms send."""

    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_fields(cls, fields: dict[str, object]) -> dict[str, object]:
        return {name: value for name, value in fields.items() if value != ""}

    def to_query(self) -> dict[str, object]:
        """Return the parameters that differ from their defaults, without the cursors."""
        return self.model_dump(mode="json", exclude_defaults=True, exclude={"after", "before"})

    def format_parameters(self) -> str:
        """Return the search criteria as text for the audit trail."""
        parameters = self.to_query().items()
        return ", ".join(f"{name}: {value}" for name, value in parameters if name != "limit")


class DateRange(QueryModel):
    since: VisitDate | None = Field(None, description="The first date, inclusive.")
    until: VisitDate | None = Field(None, description="The last date, inclusive.")

    @field_validator("until")
    @classmethod
    def _check_order(cls, until: date | None, info: ValidationInfo) -> date | None:
        if until and (since := info.data.get("since")) and until < since:
            raise ValueError(f"The end date {until} is before the start date {since}.")
        return until


class WorklistFilter(DateRange):
    """Selects one page of the worklist. The field names are public query parameters."""

    show: Show = Field(Show.OPEN, description="`all` is by visit, newest first.")
    urgency: Urgency | None = None
    review_kind: ReviewKind | None = None
    group: StudyGroup | None = Field(
        None, description="Follow-ups of treated eyes, or all other studies."
    )
    q: str = Field(
        "",
        max_length=MAX_SEARCH_LENGTH,
        description="Name, ID, birth date, accession number or UID.",
    )
    after: Cursor | None = Field(None, description="`next` from an earlier response.")
    before: Cursor | None = Field(None, description="`previous` from an earlier response.")
    limit: int = Field(
        50, ge=1, le=MAX_PAGE_SIZE, description="Visits; each may hold several studies."
    )


def build_visit_date_conditions(
    since: date | None, until: date | None, zone: ZoneInfo
) -> list[ColumnElement[bool]]:
    """Return conditions for studies from the start of `since` to the end of `until` in `zone`."""
    conditions = []
    if since:
        conditions.append(Study.visited_at >= datetime.combine(since, time.min, zone))
    if until:
        conditions.append(Study.visited_at <= datetime.combine(until, time.max, zone))
    return conditions
