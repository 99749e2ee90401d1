"""Authentication by password, by session key and by API token, with login throttling."""

import secrets
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import delete, func, select, update
from sqlalchemy.orm import Session

from maculink.audit import UNKNOWN_ACTOR, record_audit_entry
from maculink.auth.accounts import compute_digest, find_user, normalize_name, verify_password
from maculink.db.engine import DatabaseUnavailableError
from maculink.db.models.auth import BrowserSession, LoginAttempt, Role, Scope, Token, User
from maculink.db.recency import is_recent
from maculink.db.types import get_utc_now
from maculink.site import Site
from maculink_models.errors import MaculinkError

MAX_SESSION_AGE = timedelta(hours=12)
SESSION_IDLE_TIMEOUT = timedelta(minutes=30)
"""An open page polls for updates, so this ends only the sessions of closed or sleeping browsers."""

ATTEMPT_WINDOW = timedelta(minutes=15)
MAX_ATTEMPTS_PER_USER_AND_ADDRESS = 5
MAX_ATTEMPTS_PER_USER_OR_ADDRESS = 30
"""Higher, so that typing errors on one workstation do not lock a clinician out of the others."""

_SESSION_UPDATE_INTERVAL = timedelta(minutes=1)
_IMPLIED_SCOPES = {
    Scope.DECIDE: frozenset({Scope.DECIDE, Scope.READ, Scope.METRICS}),
    Scope.READ: frozenset({Scope.READ, Scope.METRICS}),
    Scope.METRICS: frozenset({Scope.METRICS}),
    Scope.SEND: frozenset({Scope.SEND}),
}


class InvalidCredentialsError(MaculinkError):
    pass


class TooManyAttemptsError(MaculinkError):
    pass


@dataclass(frozen=True)
class Principal:
    """An authenticated user or token."""

    name: str
    """The actor's name in the audit trail."""
    scopes: frozenset[Scope]
    role: Role | None = None
    """None for a token."""


def check_password(site: Site, username: str, password: str, address: str) -> User:
    """Return the enabled user with these credentials. `address` is the client's IP address.

    Raises `TooManyAttemptsError` while throttled, and otherwise `InvalidCredentialsError`.
    """
    username_digest = compute_digest(normalize_name(username))
    attempt_key = {"username_digest": username_digest, "address": address}
    with site.read() as session:
        _enforce_attempt_limits(session, username_digest, address)
        user = find_user(session, username)
    # The attempt is counted before it is verified, so concurrent guesses cannot exceed the limit.
    with site.write() as session:
        session.execute(delete(LoginAttempt).where(~is_recent(LoginAttempt.at, ATTEMPT_WINDOW)))
        session.add(attempt := LoginAttempt(**attempt_key))
    with site.read() as session:
        _enforce_attempt_limits(session, username_digest, address, attempt.id)
    is_verified = verify_password(user, password)
    with site.write() as session:
        if user and is_verified and not user.disabled:
            session.execute(delete(LoginAttempt).filter_by(**attempt_key))
            return user
        actor = user.username if user else UNKNOWN_ACTOR
        record_audit_entry(session, actor, "failed login", detail=address)
    raise InvalidCredentialsError("The name or the password is wrong.")


def log_in(site: Site, username: str, password: str, address: str) -> str:
    """Create a session and return its key. Raises what `check_password` raises."""
    user, key = check_password(site, username, password, address), secrets.token_urlsafe(32)
    with site.write() as session:
        is_expired = ~is_recent(BrowserSession.started_at, MAX_SESSION_AGE)
        session.execute(delete(BrowserSession).where(is_expired))
        session.add(BrowserSession(digest=compute_digest(key), user_id=user.id))
        record_audit_entry(session, user.username, "login", detail=address)
    return key


def log_out(site: Site, key: str) -> None:
    """Delete the session with this key, if it exists."""
    with site.write() as session:
        query = select(BrowserSession).filter_by(digest=compute_digest(key))
        if browser_session := session.scalar(query):
            record_audit_entry(session, browser_session.user.username, "logout")
            session.delete(browser_session)


def authenticate_session(site: Site, key: str) -> Principal | None:
    """Return the session's user and extend its idle timeout. None if it is unknown or expired."""
    has_key = BrowserSession.digest == compute_digest(key)
    query = select(BrowserSession).where(
        has_key,
        is_recent(BrowserSession.started_at, MAX_SESSION_AGE),
        is_recent(BrowserSession.seen_at, SESSION_IDLE_TIMEOUT),
    )
    with site.read() as session:
        browser_session = session.scalar(query)
    if browser_session is None or (user := browser_session.user).disabled:
        return None
    if abs(get_utc_now() - browser_session.seen_at) > _SESSION_UPDATE_INTERVAL:
        with suppress(DatabaseUnavailableError), site.write() as session:
            session.execute(update(BrowserSession).where(has_key).values(seen_at=get_utc_now()))
    return Principal(user.username, _IMPLIED_SCOPES[Scope.DECIDE], user.role)


def authenticate_token(site: Site, secret: str) -> Principal | None:
    """Return the token's principal. None if it is unknown or its user is disabled."""
    with site.read() as session:
        token = session.scalar(select(Token).where(Token.digest == compute_digest(secret)))
    if token is None or (token.user and token.user.disabled):
        return None
    name = f"{token.user.username} (token {token.name})" if token.user else f"token {token.name}"
    return Principal(name, _IMPLIED_SCOPES[token.scope])


def _enforce_attempt_limits(
    session: Session, username_digest: str, address: str, current_attempt_id: int = 0
) -> None:
    by_user = LoginAttempt.username_digest == username_digest
    by_address = LoginAttempt.address == address
    count = func.count()
    counts = count.filter(by_user & by_address), count.filter(by_user), count.filter(by_address)
    query = select(*counts).where(
        is_recent(LoginAttempt.at, ATTEMPT_WINDOW), LoginAttempt.id != current_attempt_id
    )
    pair_count, user_count, address_count = session.execute(query).one()
    if (
        pair_count >= MAX_ATTEMPTS_PER_USER_AND_ADDRESS
        or max(user_count, address_count) >= MAX_ATTEMPTS_PER_USER_OR_ADDRESS
    ):
        minutes = ATTEMPT_WINDOW // timedelta(minutes=1)
        raise TooManyAttemptsError(f"Too many failed logins. Try again in {minutes} minutes.")
