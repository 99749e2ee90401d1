"""Schema revisions and upgrades."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import Connection, MetaData, inspect, text

from maculink.db import revisions
from maculink.db.engine import Database
from maculink_models.errors import MaculinkError


class SchemaError(MaculinkError):
    pass


def get_metadata() -> MetaData:
    """Return the metadata of every table."""
    from maculink.db.models import auth, base, care, operations, studies, transfers  # noqa: F401

    return base.Base.metadata


def get_current_revision(database: Database) -> str | None:
    """Return the revision of `database`, or None if it was never set up.

    Raises:
        SchemaError: The revision is newer than this code.
    """
    if database.file and not database.file.exists():
        return None
    with database.read() as session:
        if not inspect(session.connection()).has_table("alembic_version"):
            return None
        revision: str | None = session.scalar(text("SELECT version_num FROM alembic_version"))
    if revision is not None and revision not in revisions.list_known_revisions():
        raise SchemaError(
            f"The database {database} is at revision {revision}, from a newer Maculink. "
            "It was left untouched: upgrade Maculink, or restore a backup."
        )
    return revision


def upgrade_database(database: Database, revision: str = "head") -> None:
    """Upgrade `database` to `revision` in one transaction."""
    # SQLite changes a column by rebuilding its table, which foreign keys would forbid.
    migration_database = Database(database.url, foreign_keys=False)
    try:
        with migration_database.write() as session:
            run_migrations(session.connection(), revision)
    finally:
        migration_database.engine.dispose()


def run_migrations(connection: Connection, revision: str = "head") -> None:
    """Run the migrations up to `revision` in the transaction of `connection`."""
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option(
        "script_location", str(revisions.MIGRATIONS_DIRECTORY).replace("%", "%%")
    )
    command.upgrade(config, revision)


@contextmanager
def lock_migrations(data_directory: Path) -> Iterator[None]:
    """Hold a file lock in `data_directory`, so that hosts that share it migrate one at a time."""
    with (data_directory / "migration.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
