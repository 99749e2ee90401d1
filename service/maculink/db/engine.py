"""Connections and transactions, with the same semantics on SQLite and PostgreSQL."""

import sqlite3
import threading
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, func, make_url, select
from sqlalchemy.exc import ArgumentError, DBAPIError, IntegrityError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from sqlalchemy.orm import Session

from maculink.db.direct_sqlite import build_sqlite_uri
from maculink_models.errors import MaculinkError

_BUSY_TIMEOUT_SECONDS = 30
_IDLE_TRANSACTION_TIMEOUT = "idle_in_transaction_session_timeout = '20s'"
"""PostgreSQL then releases the writer's locks, which a dead host would hold for hours."""
# libpq would otherwise wait 15 minutes or more for an unreachable server.
_LIBPQ_OPTIONS = {
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": 30_000,
}
# Any other URL parameter is masked in messages: libpq has several that hold secrets.
_PUBLIC_URL_PARAMETERS = {"dbname", "host", "hostaddr", "port", "sslmode", "sslrootcert", "user"}


class DatabaseUnavailableError(MaculinkError):
    """Nothing was committed, and a later retry may succeed."""


def parse_url(text: str) -> URL:
    """Parse a PostgreSQL or SQLite URL. Raises `MaculinkError`, which never quotes `text`."""
    try:
        url = make_url(text)
    except ArgumentError, ValueError:
        url = None
    if url and _has_misparsed_password(url):
        raise MaculinkError(
            "The database URL has a malformed password parameter. Write it after ? or &, and "
            "percent-encode its special characters (%40 for @)."
        )
    if url and url.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
        # Libraries that log a URL mask its password field, but not its parameters.
        if passwords := url.normalized_query.get("password"):
            url = url.difference_update_query(["password"]).set(password=passwords[-1])
        return url.set(drivername="postgresql+psycopg")
    if url and url.drivername == "sqlite" and url.database:
        return url
    raise MaculinkError("A database URL looks like postgresql+psycopg://user:password@host/name.")


def _has_misparsed_password(url: URL) -> bool:
    """Return whether `password=` has ended up in a part of the URL that messages display."""
    parts = [url.username, url.host, url.database]
    parts += [str(url.query.get(name, "")) for name in _PUBLIC_URL_PARAMETERS]
    # In host:5432/name?password=a@b, everything from the colon to the @ parses as the password.
    has_split_password = "password=" in (url.password or "").partition("?")[2].lower()
    return has_split_password or any("password=" in (part or "").lower() for part in parts)


def create_database_engine(url: URL, *, synced: bool = True, foreign_keys: bool = True) -> Engine:
    """`synced=False` is only for writes that recovery repeats after a power failure."""
    # Statement parameters contain patients' names, and errors are logged.
    options: dict[str, Any] = {"hide_parameters": True, "max_overflow": 20}
    if url.drivername != "sqlite":
        return create_engine(url, pool_pre_ping=True, connect_args=_LIBPQ_OPTIONS, **options)

    def open_existing_file() -> sqlite3.Connection:
        connection = sqlite3.connect(
            build_sqlite_uri(Path(url.database or "")),
            uri=True,
            timeout=_BUSY_TIMEOUT_SECONDS,
            isolation_level="IMMEDIATE",
            check_same_thread=False,
        )
        connection.execute(f"PRAGMA synchronous={'FULL' if synced else 'NORMAL'}")
        connection.execute(f"PRAGMA foreign_keys={foreign_keys}")
        return connection

    return create_engine(url, creator=open_existing_file, **options)


def set_idle_transaction_timeout(engine: Engine) -> None:
    """Apply the timeout to every connection of an engine that never idles in a transaction."""

    def on_connect(connection: Any, _: object) -> None:
        connection.execute(f"SET {_IDLE_TRANSACTION_TIMEOUT}")
        connection.commit()

    if engine.dialect.name == "postgresql":
        event.listen(engine, "connect", on_connect)


class Database:
    """`str(database)` is its URL with secrets masked. Messages must use that, never `url`."""

    def __init__(self, url: URL, *, foreign_keys: bool = True) -> None:
        self.url = url
        self.engine = create_database_engine(url, foreign_keys=foreign_keys)
        self.file = Path(url.database or "") if url.drivername == "sqlite" else None
        self._write_engine = self.engine.execution_options(writing=True)
        # SQLite's busy handler sleeps in fixed steps, which starves some threads.
        self._write_lock = threading.Lock() if self.file else nullcontext()
        event.listen(self.engine, "begin", _begin_sqlite if self.file else _begin_postgresql)

    def __str__(self) -> str:
        parameters = "&".join(
            f"{name}={value if name in _PUBLIC_URL_PARAMETERS else '***'}"
            for name, values in sorted(self.url.normalized_query.items())
            for value in values
        )
        return f"{self.url.set(query={})}?{parameters}".removesuffix("?")

    def create(self) -> None:
        """Create the SQLite file. Connections never do, since that would hide a lost database."""
        if self.file:
            self.file.touch(mode=0o600)
            with closing(sqlite3.connect(self.file, timeout=_BUSY_TIMEOUT_SECONDS)) as connection:
                connection.execute("PRAGMA journal_mode=WAL")

    @contextmanager
    def read(self) -> Iterator[Session]:
        """Begin a read-only transaction. Raises `DatabaseUnavailableError`."""
        with self.translate_errors(), Session(self.engine) as session:
            yield session

    @contextmanager
    def write(self) -> Iterator[Session]:
        """Begin a transaction that commits on exit. Keep it short, and never nest it.

        Raises `DatabaseUnavailableError`, or `IntegrityError` for a constraint violation.
        """
        with (
            self.translate_errors(),
            self._write_lock,
            Session(self._write_engine, expire_on_commit=False) as session,
            session.begin(),
        ):
            yield session
            # SQLite keeps committing to a file that was deleted while open.
            if self.file and not self.file.exists():
                raise DatabaseUnavailableError(
                    f"The database {self.file} is gone. Restore a backup."
                )

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Raise driver errors, other than constraint violations, as `DatabaseUnavailableError`."""
        try:
            yield
        except IntegrityError:
            raise
        except (DBAPIError, PoolTimeoutError) as error:
            cause = str(getattr(error, "orig", error)).strip().splitlines()[0]
            raise DatabaseUnavailableError(f"Cannot use the database {self}: {cause}") from error


def acquire_advisory_locks(session: Session, *names: str) -> None:
    """Lock `names` until the transaction ends, for cases where no row exists yet to lock.

    Each position is a separate namespace, so callers must use a consistent order. This is a
    no-op on SQLite, which has a single writer.
    """
    if session.get_bind().dialect.name == "postgresql":
        lock_keys = enumerate(zlib.crc32(name.encode()) >> 1 for name in names)
        session.execute(select(*(func.pg_advisory_xact_lock(*key) for key in lock_keys)))


def _begin_postgresql(connection: Connection) -> None:
    # A reader may idle, as while its output is paged, and blocks no other transaction.
    if connection.get_execution_options().get("writing"):
        connection.exec_driver_sql(f"SET LOCAL {_IDLE_TRANSACTION_TIMEOUT}")


def _begin_sqlite(connection: Connection) -> None:
    # A writer acquires the lock before it reads, as FOR UPDATE does on PostgreSQL.
    is_writer = connection.get_execution_options().get("writing")
    connection.exec_driver_sql("BEGIN IMMEDIATE" if is_writer else "BEGIN")
