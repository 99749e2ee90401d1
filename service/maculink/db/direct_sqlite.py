"""Reading SQLite without SQLAlchemy, whose import is half the run time of a listing command."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from maculink.config.settings import Config
from maculink.data_directory import DataDirectory
from maculink.db.revisions import list_known_revisions
from maculink_models.errors import MaculinkError


def build_sqlite_uri(file: Path) -> str:
    """Return a URI that opens `file` only if it exists."""
    return f"file://{quote(bytes(file.absolute()))}?mode=rw"  # Path.as_uri imports urllib.request


def query_current_site(config: Config, statement: str) -> Iterator[tuple[Any, ...]] | None:
    """Return the rows of `statement` for a site on the default SQLite file at the current revision.

    Return None for any other site. The caller then uses `Site.open`, which creates or migrates the
    site, or reports why it cannot.
    """
    if config.database_url:
        return None
    uri = build_sqlite_uri(DataDirectory(config.data_dir).database)
    with suppress(sqlite3.Error), closing(sqlite3.connect(uri, uri=True)) as connection:
        revisions = connection.execute("SELECT version_num FROM alembic_version").fetchall()
        if revisions == [(list_known_revisions()[-1],)]:
            return _iter_rows(uri, statement)
    return None


def _iter_rows(uri: str, statement: str) -> Iterator[tuple[Any, ...]]:
    with closing(sqlite3.connect(uri, uri=True)) as connection:
        try:
            yield from connection.execute(statement)
        except sqlite3.Error as error:
            raise MaculinkError(f"Cannot use the database {uri}: {error}") from None
