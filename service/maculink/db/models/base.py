"""The declarative base of every table."""

from datetime import datetime
from enum import StrEnum
from typing import Any, ClassVar

from sqlalchemy import MetaData
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from maculink.db.types import ENUM_AS_TEXT, NulSafeString, PydanticJson, UtcDateTime
from maculink.domain.summary import StudySummary


class Base(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "pk": "pk_%(table_name)s",
        }
    )
    type_annotation_map: ClassVar[dict[Any, Any]] = {
        datetime: UtcDateTime,
        str: NulSafeString,
        StrEnum: ENUM_AS_TEXT,
        StudySummary: PydanticJson(StudySummary),
    }

    id: Mapped[int] = mapped_column(primary_key=True, sort_order=-1)
