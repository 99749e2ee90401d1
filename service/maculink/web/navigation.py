"""Carrying the worklist's filter through the study page, in the query string."""

from fastapi import Request
from fastapi.responses import RedirectResponse
from pydantic import Field
from sqlalchemy.orm import Session

from maculink.db.models.studies import Study
from maculink.studies.review import get_latest_decision
from maculink.web.forms import parse_query
from maculink.web.templating import build_url
from maculink.worklist.filters import MAX_ROW_ID, QueryModel, WorklistFilter
from maculink.worklist.study_details import find_study


class ActionOutcome(QueryModel):
    """The query parameters by which a redirect reports what was just done."""

    decided: int = Field(0, ge=0, le=MAX_ROW_ID)
    """The id of the study that was decided."""
    acknowledged: int = Field(0, ge=0)
    refused: int = Field(0, ge=0)


def get_list_filter(request: Request) -> WorklistFilter:
    """Return the filter of the list that the user came from, without invalid parameters."""
    return parse_query(WorklistFilter, request)[0]


def get_action_outcome(request: Request) -> ActionOutcome:
    return parse_query(ActionOutcome, request)[0]


def build_redirect(request: Request, path: str, **outcome: int) -> RedirectResponse:
    """Return a redirect to `path` that keeps the filter. `outcome` has `ActionOutcome` fields."""
    return RedirectResponse(build_url(path, get_list_filter(request).to_query(), **outcome), 303)


def find_decided_study(request: Request, session: Session) -> Study | None:
    """Return the study named by `decided`, if its latest decision is this user's."""
    study_id = get_action_outcome(request).decided
    study = find_study(session, study_id) if study_id else None
    decision = get_latest_decision(session, study) if study else None
    return study if decision and decision.username == request.state.user.name else None
