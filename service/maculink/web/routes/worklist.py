"""The worklist page, and the page of a re-grade run."""

import time
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request, Response
from sqlalchemy.orm import Session

from maculink import audit
from maculink.db.models.auth import Role
from maculink.monitoring import health
from maculink.quality.drift import compute_drift
from maculink.regrade import queries
from maculink.regrade.outcomes import describe_change
from maculink.web.dependencies import CurrentSite, CurrentUser, RowId, get_site
from maculink.web.entries import is_concealed, is_concealment_active, load_worklist_entries
from maculink.web.forms import parse_query
from maculink.web.navigation import find_decided_study, get_action_outcome
from maculink.web.templating import render_page
from maculink.worklist.counts import count_page_studies
from maculink.worklist.filters import MAX_ROW_ID, WorklistFilter

router = APIRouter()

_PAGE_SIZE = 100
_ADJACENT_RUN_COUNT = 7
_DRIFT_CACHE_SECONDS = 600


@router.get("/")
def get_worklist_page(
    request: Request,
    site: CurrentSite,
    user: CurrentUser,
) -> Response:
    worklist_filter, form = parse_query(WorklistFilter, request)
    conceal = is_concealment_active(site.config)
    visits, page = load_worklist_entries(site, user.name, worklist_filter, conceal=conceal)
    with site.read() as session:
        run = queries.get_latest_run(session)
        return render_page(
            request,
            "worklist.html",
            422 if form.errors else 200,
            form=form,
            outcome=get_action_outcome(request),
            decided_study=find_decided_study(request, session),
            worklist_filter=worklist_filter,
            list_query=worklist_filter.to_query(),
            visits=visits,
            page=page,
            counts=count_page_studies(session, site.config, conceal=conceal),
            health_issues=health.list_health_issues(site, session),
            run=run,
            run_counts=queries.get_run_counts(session, run) if run else None,
            drift_warning=_get_drift_warning(request, session)
            if user.role is Role.ADMINISTRATOR
            else None,
        )


@router.get("/regrades/{run_id}")
def get_regrade_page(
    request: Request,
    site: CurrentSite,
    user: CurrentUser,
    run_id: RowId,
    after: Annotated[int, Query(ge=0, le=MAX_ROW_ID)] = 0,
) -> Response:
    with site.read() as session:
        if (run := queries.get_run(session, run_id)) is None:
            raise HTTPException(404, "There is no such re-grade run.")
        items = queries.list_flagged_items(session, run, _PAGE_SIZE + 1, after)
        response = render_page(
            request,
            "regrade.html",
            run=run,
            run_counts=queries.get_run_counts(session, run),
            concealed_ids={study.id for _, study in items if is_concealed(site.config, study)},
            describe_change=describe_change,
            items=items[:_PAGE_SIZE],
            has_more=len(items) > _PAGE_SIZE,
            adjacent_runs=[
                (other, queries.get_run_counts(session, other))
                for other in queries.list_adjacent_runs(session, run, _ADJACENT_RUN_COUNT)
            ],
        )
    audit.record_view(site, user.name, "view re-grade", detail=f"run {run_id}")
    return response


def _get_drift_warning(request: Request, session: Session) -> str | None:
    """Cached for each process, because the worklist is polled and drift is slow to compute."""
    state = request.app.state
    expires_at, warning = getattr(state, "drift_cache", (0.0, None))
    if time.monotonic() >= expires_at:
        warning = compute_drift(session, get_site(request).config).warning
        state.drift_cache = time.monotonic() + _DRIFT_CACHE_SECONDS, warning
    return warning
