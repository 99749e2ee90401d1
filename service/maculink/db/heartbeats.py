"""Process liveness, as supervisors record it in the `processes` table."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass
from datetime import timedelta

from sqlalchemy import ColumnElement, delete, func, select
from sqlalchemy.orm import Session

from maculink.db import migrations
from maculink.db.engine import Database
from maculink.db.models.operations import HEARTBEAT_TIMEOUT, ProcessHeartbeat
from maculink.db.recency import is_recent
from maculink.db.types import get_utc_now
from maculink_models.errors import MaculinkError

_HEARTBEAT_EXPIRY = timedelta(hours=1)


@dataclass(frozen=True)
class ProcessStatus:
    name: str
    role: str
    host: str
    pid: int
    ready: bool


def list_live_processes(session: Session) -> Sequence[ProcessHeartbeat]:
    """Return the processes with a current heartbeat, including those that are still starting."""
    return session.scalars(select(ProcessHeartbeat).where(_is_alive())).all()


def count_ready_processes(session: Session) -> dict[str, int]:
    """Return the number of live, ready processes for each role that has any."""
    query = select(ProcessHeartbeat.role, func.count()).where(ProcessHeartbeat.ready, _is_alive())
    return dict(session.execute(query.group_by(ProcessHeartbeat.role)).all())


def list_unresponsive_hosts(session: Session) -> Sequence[str]:
    query = select(ProcessHeartbeat.host).where(~_is_alive()).distinct()
    return session.scalars(query.order_by(ProcessHeartbeat.host)).all()


def write_heartbeats(
    session: Session, statuses: Collection[ProcessStatus], exited_names: Collection[str]
) -> None:
    """Insert or refresh a row for each of `statuses`, and delete those of `exited_names`."""
    session.execute(delete(ProcessHeartbeat).where(ProcessHeartbeat.name.in_(exited_names)))
    names = [status.name for status in statuses]
    query = select(ProcessHeartbeat).where(ProcessHeartbeat.name.in_(names))
    rows = {row.name: row for row in session.scalars(query)}
    for status in statuses:
        row = rows.get(status.name) or ProcessHeartbeat(**asdict(status))
        row.seen_at, row.ready = get_utc_now(), status.ready
        session.add(row)


def delete_dead_local_heartbeats(
    session: Session, host: str, is_running: Callable[[int], bool]
) -> None:
    """Delete the rows of `host` for whose pid `is_running` is false."""
    for row in session.scalars(select(ProcessHeartbeat).where(ProcessHeartbeat.host == host)):
        if not is_running(row.pid):
            session.delete(row)


def delete_expired_heartbeats(session: Session) -> None:
    """Delete the rows of hosts that have been down for an hour, which clears their banner."""
    is_expired = ~is_recent(ProcessHeartbeat.seen_at, _HEARTBEAT_EXPIRY)
    session.execute(delete(ProcessHeartbeat).where(is_expired))


def require_stopped(database: Database) -> None:
    """Raise `MaculinkError` if a service is using `database`."""
    if migrations.get_current_revision(database) is None:
        return
    with database.read() as session:
        hosts = sorted({process.host for process in list_live_processes(session)})
    if hosts:
        raise MaculinkError(
            f"Maculink is running on {', '.join(hosts)}, with the database {database}. "
            f"Stop it first; if it was killed, wait {HEARTBEAT_TIMEOUT.seconds} seconds."
        )


def _is_alive() -> ColumnElement[bool]:
    return is_recent(ProcessHeartbeat.seen_at, HEARTBEAT_TIMEOUT)
