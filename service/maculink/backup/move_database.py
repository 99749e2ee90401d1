"""Moving a site from its SQLite file to PostgreSQL."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from maculink.data_directory import fsync_path
from maculink.db import migrations
from maculink.db.copy import DatabaseCopyError, clear_unused_database, copy_tables, require_revision
from maculink.db.engine import Database
from maculink.db.heartbeats import require_stopped
from maculink.db.types import get_utc_now
from maculink.site import Site


@dataclass(frozen=True)
class DatabaseMoveResult:
    row_counts: dict[str, int]
    old_file: Path


def move_database(site: Site, target: Site) -> DatabaseMoveResult:
    """Copy the tables to `target`, which is the same site with the new database_url.

    The SQLite file is kept under a new name. Raises `MaculinkError` if a service is running or
    `target` holds data.
    """
    file = site.database.file
    if file is None:
        raise DatabaseCopyError(
            "This site is on PostgreSQL already. To change servers, back it up and restore it."
        )
    if target.database.file:
        raise DatabaseCopyError("Give a PostgreSQL URL, as in postgresql://user@host/name.")
    require_revision(site.database)
    # The first lock keeps a service from starting, and the second keeps commands from writing.
    with migrations.lock_migrations(site.data_directory.root):
        with site.write():
            require_stopped(site.database)
            require_stopped(target.database)
            clear_unused_database(target.database)
            row_counts = copy_tables(site.database, target.database)
        old_file = _rename_sqlite_file(site.database, file)
    target.migrate()
    return DatabaseMoveResult(row_counts, old_file)


def _rename_sqlite_file(database: Database, file: Path) -> Path:
    """Otherwise a host with the old config would keep writing to the file."""
    database.engine.dispose()
    with closing(sqlite3.connect(file)) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    new_path = file.rename(file.with_name(f"{file.name}.moved-{get_utc_now():%Y-%m-%d-%H%M%S}"))
    fsync_path(file.parent)
    return new_path
