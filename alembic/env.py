"""Runs on the connection that `run_migrations` passes, or else on the URL in alembic.ini."""

from typing import Any, Literal

from alembic import context
from sqlalchemy import Connection, TypeDecorator, create_engine

from maculink.db.migrations import get_metadata

metadata = get_metadata()


def _is_own_object(name: str | None, kind: str, parents: object) -> bool:
    """The queue keeps its own tables in the same database, and migrates them itself."""
    return kind != "table" or name in metadata.tables


def _render_storage_type(kind: str, item: Any, _: object) -> str | Literal[False]:
    """Render a custom column type as its storage type, so that a migration imports none of them."""
    if kind == "type" and isinstance(item, TypeDecorator):
        return f"sa.{item.impl_instance!r}"
    if kind == "type" and hasattr(item, "enums"):
        return f"sa.String({item.length})"
    return False


def _run_migrations(connection: Connection) -> None:
    context.configure(
        connection,
        target_metadata=metadata,
        include_name=_is_own_object,
        render_item=_render_storage_type,
        render_as_batch=True,
    )
    with context.begin_transaction():
        context.run_migrations()


if given_connection := context.config.attributes.get("connection"):
    _run_migrations(given_connection)
else:
    with create_engine(
        context.config.get_main_option("sqlalchemy.url", "")
    ).begin() as new_connection:
        _run_migrations(new_connection)
