"""Tables for authentication: users, browser sessions, API tokens and login attempts."""

from datetime import datetime
from enum import StrEnum

from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column, relationship

from maculink.db.models.base import Base
from maculink.db.types import get_utc_now


class Role(StrEnum):
    CLINICIAN = "clinician"
    ADMINISTRATOR = "administrator"


class Scope(StrEnum):
    READ = "read"
    DECIDE = "decide"
    SEND = "send"
    METRICS = "metrics"


class User(Base):
    """Never deleted, so that a username in the audit trail always identifies one person."""

    __tablename__ = "users"

    username: Mapped[str] = mapped_column(unique=True)
    password_hash: Mapped[str]
    role: Mapped[Role]
    disabled: Mapped[bool] = mapped_column(default=False)
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)


class BrowserSession(Base):
    __tablename__ = "browser_sessions"

    digest: Mapped[str] = mapped_column(unique=True)
    user_id: Mapped[int] = mapped_column(ForeignKey("users.id"), index=True)
    started_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    seen_at: Mapped[datetime] = mapped_column(default=get_utc_now)

    user: Mapped[User] = relationship(lazy="joined", innerjoin=True)


class Token(Base):
    __tablename__ = "tokens"

    name: Mapped[str] = mapped_column(unique=True)
    digest: Mapped[str] = mapped_column(unique=True)
    scope: Mapped[Scope]
    user_id: Mapped[int | None] = mapped_column(ForeignKey("users.id"))
    """The user that the token acts for. The token is invalid while that user is disabled."""
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)

    user: Mapped[User | None] = relationship(lazy="joined")


class LoginAttempt(Base):
    """A login that has not succeeded. It is stored so that every web process counts it."""

    __tablename__ = "login_attempts"

    at: Mapped[datetime] = mapped_column(default=get_utc_now, index=True)
    username_digest: Mapped[str]
    """A digest, because users sometimes type their password into the username field."""
    address: Mapped[str]
