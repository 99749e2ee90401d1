"""Images that a sender tried to send and that did not arrive."""

from datetime import datetime

from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from maculink.db.models.base import Base
from maculink.db.types import get_utc_now


class TransferFailure(Base):
    """A refused instance or an interrupted series. The row is deleted when the resend arrives."""

    __tablename__ = "transfer_failures"

    study_id: Mapped[int] = mapped_column(ForeignKey("studies.id"), index=True)
    series_instance_uid: Mapped[str]
    sop_instance_uid: Mapped[str | None]
    """Null for an interrupted series."""
    reason: Mapped[str]
    occurred_at: Mapped[datetime] = mapped_column(default=get_utc_now)


class PendingRetrieval(Base):
    """A C-MOVE in progress. It tells the listener that the study's instances were requested."""

    __tablename__ = "pending_retrievals"

    study_instance_uid: Mapped[str] = mapped_column(index=True)
    requested_at: Mapped[datetime] = mapped_column(default=get_utc_now)
