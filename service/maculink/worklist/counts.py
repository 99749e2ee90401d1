"""Counts of open, overdue and failed studies."""

from dataclasses import dataclass

from sqlalchemy import ColumnElement, false, func, select, true
from sqlalchemy.orm import Session

from maculink.config.settings import Config
from maculink.db.models.studies import Study, StudyState
from maculink.db.types import get_utc_now
from maculink.domain.results import Urgency
from maculink.domain.worklist import WorklistRank
from maculink.studies.overdue import compute_overdue_cutoff

MAX_DISPLAYED_COUNT = 10_000
"""Each count on the worklist page stops here, so that a backlog cannot slow the page."""


@dataclass(frozen=True)
class WorklistCounts:
    open: dict[Urgency, int]
    overdue: int
    failed: int


@dataclass(frozen=True)
class PageCounts(WorklistCounts):
    referrals: int
    treated: int
    concealed: int
    """Open studies that await a blind read. No count by urgency or group includes them."""


def count_studies(session: Session, config: Config) -> WorklistCounts:
    """Return exact counts. The time grows with the number of open studies."""
    overdue_count = func.count().filter(build_overdue_condition(config))
    query = select(Study.worklist_rank, func.count(), overdue_count).where(Study.is_open == true())
    by_urgency, overdue_total = dict.fromkeys(reversed(Urgency), 0), 0
    for rank, open_total, overdue in session.execute(query.group_by(Study.worklist_rank)):
        by_urgency[WorklistRank(rank).urgency] += open_total
        overdue_total += overdue
    failed_count = session.scalar(select(func.count()).where(Study.state == StudyState.FAILED))
    return WorklistCounts(by_urgency, overdue_total, failed_count or 0)


def count_page_studies(session: Session, config: Config, *, conceal: bool) -> PageCounts:
    """Return counts of at most `MAX_DISPLAYED_COUNT`. `conceal` counts unread studies apart."""
    is_open = Study.is_open == true()
    is_visible = is_open & (Study.is_awaiting_read == false()) if conceal else is_open
    conditions = [
        is_open & build_overdue_condition(config),
        Study.state == StudyState.FAILED,
        is_visible & (Study.is_treated == false()),
        is_visible & (Study.is_treated == true()),
        is_open & (Study.is_awaiting_read == true()) if conceal else false(),
    ]
    conditions += [
        is_visible
        & Study.worklist_rank.in_([r.value for r in WorklistRank if r.urgency is urgency])
        for urgency in reversed(Urgency)
    ]
    subqueries = (
        select(Study.id).where(condition).limit(MAX_DISPLAYED_COUNT).subquery()
        for condition in conditions
    )
    totals = (select(func.count()).select_from(rows).scalar_subquery() for rows in subqueries)
    counts: list[int] = list(session.execute(select(*totals)).one())
    return PageCounts(dict(zip(reversed(Urgency), counts[5:], strict=True)), *counts[:5])


def build_overdue_condition(config: Config) -> ColumnElement[bool]:
    """Return a condition that holds for an open study if it is overdue."""
    return Study.waiting_since < compute_overdue_cutoff(config, get_utc_now())
