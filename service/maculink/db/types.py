"""Column types that behave identically on SQLite and PostgreSQL."""

import json
from datetime import UTC, datetime
from enum import StrEnum
from functools import cache
from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import DateTime, Dialect, Enum, String, Text, TypeDecorator


def get_utc_now() -> datetime:
    """Return the current time in UTC."""
    return datetime.now(UTC)


class UtcDateTime(TypeDecorator[datetime]):
    """A timezone-aware datetime, stored in UTC."""

    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value.astimezone(UTC).replace(tzinfo=None) if value else None

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value.replace(tzinfo=UTC) if value else None


class NulSafeString(TypeDecorator[str]):
    """Text with NUL replaced: devices pad with it, and PostgreSQL rejects it."""

    impl = String
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return None if value is None else value.replace("\0", "\N{REPLACEMENT CHARACTER}")


class PydanticJson[T](TypeDecorator[T]):
    """An immutable value of `value_type`, stored as JSON. To change it, assign a new value.

    Reading raises `pydantic.ValidationError` for an unknown key. Ignoring the key of a renamed
    field would give that field its default, and a default such as `device_checked=True` can
    clear an eye.
    """

    impl = Text
    cache_ok = True

    def __init__(self, value_type: Any) -> None:
        super().__init__()
        self.value_type = value_type

    @property
    def _adapter(self) -> TypeAdapter[T]:
        return _get_type_adapter(self.value_type)

    def process_bind_param(self, value: T | None, dialect: Dialect) -> str | None:
        return None if value is None else json.dumps(self._adapter.dump_python(value, mode="json"))

    def process_result_value(self, value: str | None, dialect: Dialect) -> T | None:
        return None if value is None else self._adapter.validate_json(value, extra="forbid")


@cache
def _get_type_adapter(value_type: Any) -> TypeAdapter[Any]:
    """Build an adapter on first use, so that a command pays only for the columns it reads."""
    return TypeAdapter(value_type)


ENUM_AS_TEXT = Enum(
    StrEnum, native_enum=False, length=16, values_callable=lambda enum: [m.value for m in enum]
)
