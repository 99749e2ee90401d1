"""The list of `maculink studies`. Importing this module does not import SQLAlchemy."""

import json
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime, tzinfo
from typing import TYPE_CHECKING, Any, TypedDict

from maculink.config.settings import Config
from maculink.db.direct_sqlite import query_current_site

if TYPE_CHECKING:
    from maculink.site import Site

# `place` is `Study.worklist_rank`.
_STATEMENT = """
    SELECT id, identity, urgency, reason, state, open, visited_at,
           (SELECT count(*) FROM instances WHERE study_id = studies.id)
    FROM studies WHERE withdrawn_at IS NULL
    ORDER BY place, open DESC, waiting_since, id
"""


class StudyListRow(TypedDict):
    """One line of `maculink studies --json`. The keys are public."""

    id: int
    study_instance_uid: str
    urgency: str
    reason: str
    instances: int
    state: str
    open: bool
    patient_id: str
    visit_date: str


def list_studies(site: Site, limit: int | None = None) -> Iterator[StudyListRow]:
    """Yield the studies that are not withdrawn: by rank, open first, then by waiting time."""
    with site.read() as session:
        connection = session.connection(execution_options={"yield_per": 1000})
        rows = connection.exec_driver_sql(_build_statement(limit))
        yield from _convert_rows(rows, site.config.zone)


def list_configured_studies(config: Config, limit: int | None = None) -> Iterator[StudyListRow]:
    """As `list_studies`, for a site that is not open yet. It is opened only if necessary."""
    if (rows := query_current_site(config, _build_statement(limit))) is not None:
        return _convert_rows(rows, config.zone)
    from maculink.site import Site

    return list_studies(Site.open(config), limit)


def _build_statement(limit: int | None) -> str:
    return _STATEMENT if limit is None else f"{_STATEMENT} LIMIT {limit:d}"


def _convert_rows(rows: Iterable[Sequence[Any]], zone: tzinfo) -> Iterator[StudyListRow]:
    for study_id, identity_json, urgency, reason, state, is_open, visited_at, count in rows:
        identity = json.loads(identity_json)
        visit_time = datetime.fromisoformat(str(visited_at)).replace(tzinfo=UTC)  # text on SQLite
        yield StudyListRow(
            id=study_id,
            study_instance_uid=identity["study_instance_uid"],
            urgency=urgency,
            reason=reason,
            instances=count,
            state=state,
            open=bool(is_open),
            patient_id=identity["patient"]["id"],
            visit_date=visit_time.astimezone(zone).date().isoformat(),
        )
