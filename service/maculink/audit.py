"""The audit trail. Every entry is written and searched through this module."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, tzinfo

from sqlalchemy import ColumnElement, exists, select
from sqlalchemy.orm import Session

from maculink.db.models.studies import AuditEntry, Study
from maculink.db.recency import is_recent
from maculink.site import Site

DEDUPLICATION_WINDOW = timedelta(minutes=15)
REFUSED_ACCESS_ACTION = "refused access"
UNKNOWN_ACTOR = "(unknown)"
_MAX_REFUSAL_DETAIL_LENGTH = 200


@dataclass(frozen=True)
class AuditFilter:
    """Search criteria, combined with AND. A field left at its default matches every entry."""

    actor: str = ""
    """Any part of the actor's name, in any case."""
    study_id: int = 0
    study_condition: ColumnElement[bool] | None = None
    """A condition on `Study`, such as a patient search."""
    since: date | None = None
    until: date | None = None
    """Inclusive, like `since`."""


def record_audit_entry(
    session: Session, actor: str, action: str, study_id: int | None = None, detail: str = ""
) -> None:
    """Add an entry in the caller's transaction, so that it commits with the audited change."""
    session.add(AuditEntry(actor=actor, action=action, study_id=study_id, detail=detail))


def commit_audit_entry(
    site: Site, actor: str, action: str, study_id: int | None = None, detail: str = ""
) -> None:
    """Add an entry in a transaction of its own."""
    with site.write() as session:
        record_audit_entry(session, actor, action, study_id, detail)


def record_view(
    site: Site, actor: str, action: str, study_id: int | None = None, detail: str = ""
) -> None:
    """Add an entry unless an identical one lies within `DEDUPLICATION_WINDOW`.

    A page that refreshes itself, or a scroll through a volume, then counts as one view.
    """
    duplicate = exists().where(
        is_recent(AuditEntry.at, DEDUPLICATION_WINDOW),
        AuditEntry.actor == actor,
        AuditEntry.action == action,
        AuditEntry.study_id == study_id,
        AuditEntry.detail == detail,
    )
    with site.read() as session:
        if session.scalar(select(duplicate)):
            return
    commit_audit_entry(site, actor, action, study_id, detail)


def record_refused_access(site: Site, actor: str | None, detail: str) -> None:
    """Record a refused request, deduplicated like a view.

    `actor` is None for an invalid credential. `detail` must not contain a query string or a
    secret. For an unknown actor it must take few values, such as the client's address and the
    route's template, since anyone can cause these entries.
    """
    detail = detail[:_MAX_REFUSAL_DETAIL_LENGTH]
    record_view(site, actor or UNKNOWN_ACTOR, REFUSED_ACCESS_ACTION, detail=detail)


def search_audit_entries(
    session: Session, criteria: AuditFilter, zone: tzinfo, limit: int, before_id: int = 0
) -> Sequence[AuditEntry]:
    """Return up to `limit` matching entries with ids below `before_id`, newest first.

    The dates in `criteria` are calendar days in `zone`.
    """
    query = select(AuditEntry).order_by(AuditEntry.id.desc()).limit(limit)
    if actor := criteria.actor.strip().casefold():
        query = query.where(AuditEntry.actor.icontains(actor, autoescape=True))
    if criteria.study_id:
        query = query.where(AuditEntry.study_id == criteria.study_id)
    if criteria.study_condition is not None:
        study_ids = select(Study.id).where(criteria.study_condition)
        query = query.where(AuditEntry.study_id.in_(study_ids))
    if criteria.since:
        query = query.where(AuditEntry.at >= _combine_date(criteria.since, time.min, zone))
    if criteria.until:
        query = query.where(AuditEntry.at <= _combine_date(criteria.until, time.max, zone))
    if before_id:
        query = query.where(AuditEntry.id < before_id)
    return session.scalars(query).all()


def _combine_date(day: date, time_of_day: time, zone: tzinfo) -> datetime:
    # In the years 1 and 9999, the conversion to UTC can overflow.
    day = min(max(day, date(2, 1, 1)), date(9998, 12, 31))
    return datetime.combine(day, time_of_day, zone)
