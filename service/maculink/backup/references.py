"""Queries for the files that a database references. They work at every schema revision."""

from collections.abc import Iterator
from dataclasses import dataclass

from sqlalchemy import column, exists, null, select, table, update
from sqlalchemy.orm import Session

from maculink.db.copy import reflect_tables
from maculink.db.engine import Database

_BATCH_ROWS = 1000
_INSTANCES = table("instances", column("file"), column("digest"))


@dataclass(frozen=True)
class FileReference:
    table_name: str
    name: str
    dataset_digest: str | None
    """For a received instance, the digest that intake computed."""


def iter_file_references(session: Session, table_names: tuple[str, ...]) -> Iterator[FileReference]:
    """Yield each distinct value of the column `file`, in every table that has one."""
    for table_name, reflected in reflect_tables(session.connection(), table_names).items():
        if "file" in reflected.columns:
            digest = reflected.c.digest if table_name == _INSTANCES.name else null()
            query = select(reflected.c.file, digest).where(reflected.c.file.is_not(None)).distinct()
            for name, value in session.execute(query.execution_options(yield_per=_BATCH_ROWS)):
                yield FileReference(table_name, name, value)


def find_dataset_digest(session: Session, name: str) -> str | None:
    """Return the stored digest of the instance in the file `name`, if it is one."""
    query = select(_INSTANCES.c.digest).where(_INSTANCES.c.file == name)
    digest: str | None = session.scalar(query)
    return digest


def list_activated_versions(session: Session) -> set[str]:
    return set(session.scalars(select(table("activations", column("version")).c.version)))


def is_still_referenced(database: Database, reference: FileReference) -> bool:
    file_column = table(reference.table_name, column("file")).c.file
    with database.read() as session:
        return bool(session.scalar(select(exists().where(file_column == reference.name))))


def clear_reference(session: Session, reference: FileReference) -> None:
    rows = table(reference.table_name, column("file"))
    session.execute(update(rows).where(rows.c.file == reference.name).values(file=None))
