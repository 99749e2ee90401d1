"""Copying the application's tables between databases, SQLite or PostgreSQL.

The migrations define the tables, so a database at any known revision is copied without upgrading
it. The queue's tables are not copied: recovery queues all unfinished work again.
"""

import hashlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import cache
from typing import Any

from sqlalchemy import (
    Connection,
    MetaData,
    Row,
    Table,
    create_engine,
    exists,
    func,
    inspect,
    select,
    table,
)
from sqlalchemy.pool import NullPool

from maculink.db import migrations
from maculink.db.engine import Database
from maculink_models.errors import MaculinkError

RowBatch = Sequence[Row[*tuple[Any, ...]]]

_BATCH_ROWS = 200
_VERSION_TABLE = "alembic_version"
# Valid only for the running site: a copy must not show live processes or revive old sessions.
_TRANSIENT_TABLES = {"processes", "browser_sessions", "clock_readings"}
# The tables that a service writes to even if it never receives a study.
_BOOKKEEPING_TABLES = _TRANSIENT_TABLES | {
    "activations",
    "audit",
    "login_attempts",
    "regrade_runs",
    "reserved_study_ids",
}


class DatabaseCopyError(MaculinkError):
    pass


def copy_tables(source: Database, target: Database) -> dict[str, int]:
    """Copy a snapshot of `source` to an empty `target` atomically. Return row counts by table.

    Ids are kept, and every row is read back and compared before the commit. Raises
    `DatabaseCopyError`.
    """
    revision = require_revision(source)
    names = [name for name in list_table_names(revision) if name not in _TRANSIENT_TABLES]
    counts, digests = dict.fromkeys(names, 0), {name: hashlib.sha256() for name in names}
    with target.write() as session, closing(_iter_snapshot(source, names)) as batches:
        connection = session.connection()
        migrations.run_migrations(connection, revision)
        tables = reflect_tables(connection, names)
        for name, batch in batches:
            connection.execute(tables[name].insert(), [row._asdict() for row in batch])
            digests[name].update(_serialize_batch(batch))
            counts[name] += len(batch)
        if migrations.get_current_revision(source) != revision:
            raise DatabaseCopyError(f"{source} was upgraded while it was being copied. Try again.")
        for name, copy in tables.items():
            read_back = hashlib.sha256()
            for batch in _iter_batches(connection, copy):
                read_back.update(_serialize_batch(batch))
            if read_back.digest() != digests[name].digest():
                raise DatabaseCopyError(
                    f"{target} returned other rows for {name} than it was given, so nothing "
                    "was kept. Check that its encoding is UTF8."
                )
            _reset_sequence(connection, copy)
    return counts


def clear_unused_database(target: Database) -> None:
    """Drop the tables of an initialized but unused `target`. Raise if it holds any data."""
    if target.file and not target.file.exists():
        return
    revision = migrations.get_current_revision(target)
    with target.write() as session:
        connection = session.connection()
        if revision is None:
            # On PostgreSQL the queue has a schema of its own, so any table here is foreign.
            if not target.file and inspect(connection).get_table_names():
                raise DatabaseCopyError(f"{target} holds other tables. Give an empty database.")
            return
        names = list_table_names(revision)
        for name in names:
            if name not in _BOOKKEEPING_TABLES and connection.scalar(
                select(exists().select_from(table(name)))
            ):
                raise DatabaseCopyError(
                    f"{target} holds a site's data, and was left untouched. "
                    "Give an empty database, or a new data_dir."
                )
        for name in (*reversed(names), _VERSION_TABLE):
            Table(name, MetaData()).drop(connection)


def require_revision(database: Database) -> str:
    """Return the schema revision. Raises `DatabaseCopyError` for an uninitialized database."""
    if revision := migrations.get_current_revision(database):
        return revision
    raise DatabaseCopyError(f"There is no site in {database}. Give its settings with --config.")


@cache
def list_table_names(revision: str) -> tuple[str, ...]:
    """Return the application's tables at `revision`, in foreign-key order."""
    with create_engine("sqlite://", poolclass=NullPool).begin() as connection:
        migrations.run_migrations(connection, revision)
        metadata = MetaData()
        metadata.reflect(connection)
    return tuple(item.name for item in metadata.sorted_tables if item.name != _VERSION_TABLE)


def reflect_tables(connection: Connection, names: Sequence[str]) -> dict[str, Table]:
    metadata = MetaData()
    metadata.reflect(connection, only=names)
    return {name: metadata.tables[name] for name in names}


def _iter_snapshot(source: Database, names: Sequence[str]) -> Generator[tuple[str, RowBatch]]:
    # SQLite's read transactions already see a snapshot.
    options = {} if source.file else {"isolation_level": "REPEATABLE READ"}
    with source.read() as session:
        connection = session.connection(execution_options=options)
        for name, original in reflect_tables(connection, names).items():
            for batch in _iter_batches(connection, original):
                yield name, batch


def _iter_batches(connection: Connection, source_table: Table) -> Iterator[RowBatch]:
    rows = select(*sorted(source_table.columns, key=lambda column: column.name)).order_by(
        *source_table.primary_key
    )
    with connection.execute(rows.execution_options(yield_per=_BATCH_ROWS)) as result:
        yield from result.partitions()


def _serialize_batch(batch: RowBatch) -> bytes:
    return "".join(repr(tuple(row)) for row in batch).encode()


def _reset_sequence(connection: Connection, target_table: Table) -> None:
    """Advance a PostgreSQL sequence past the copied ids. SQLite needs no equivalent."""
    key = target_table.autoincrement_column
    if key is not None and connection.dialect.name == "postgresql":
        sequence = func.pg_get_serial_sequence(target_table.name, key.name)
        connection.execute(select(func.setval(sequence, func.max(key))))
