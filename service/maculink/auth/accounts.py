"""User accounts and API tokens.

Passwords, session keys and tokens are stored as digests, so a database copy grants no access.
"""

import hashlib
import re
import secrets
import threading
import unicodedata
from collections.abc import Sequence

from argon2 import PasswordHasher
from argon2.exceptions import VerificationError
from sqlalchemy import delete, exists, select
from sqlalchemy.orm import Session

from maculink.audit import record_audit_entry
from maculink.db.models.auth import BrowserSession, LoginAttempt, Role, Scope, Token, User
from maculink.site import Site
from maculink_models.errors import MaculinkError

MIN_PASSWORD_LENGTH = 12
MAX_PASSWORD_LENGTH = 256

_NAME_PATTERN = re.compile(r"\w[\w.@-]{0,63}")
_hasher = PasswordHasher()
_hashing_semaphore = threading.Semaphore(2)  # each hash allocates 64 MB


class AccountError(MaculinkError):
    """A name or password is invalid, already in use, or unknown."""


def has_users(site: Site) -> bool:
    """Return whether any enabled user exists."""
    with site.read() as session:
        return bool(session.scalar(select(exists().where(~User.disabled))))


def list_users(site: Site) -> Sequence[User]:
    with site.read() as session:
        return session.scalars(select(User).order_by(User.username)).all()


def create_user(
    site: Site, username: str, password: str, role: Role | str, actor: str = "maculink"
) -> None:
    """Add a user. Raises `AccountError` for an invalid password or an invalid or used name."""
    username, password_hash = _validate_name(username), _hash_password(password)
    with site.write() as session:
        if find_user(session, username):
            raise AccountError(f"There is already a user named {username}.")
        session.add(User(username=username, password_hash=password_hash, role=Role(role)))
        record_audit_entry(session, actor, "add user", detail=f"{username}, {role}")


def set_password(site: Site, username: str, password: str, actor: str) -> None:
    """Replace the password, delete the user's sessions, and reset the failed-login count."""
    password_hash = _hash_password(password)
    with site.write() as session:
        user = _require_user(session, username)
        user.password_hash = password_hash
        _delete_sessions(session, user)
        username_digest = compute_digest(user.username)
        session.execute(delete(LoginAttempt).filter_by(username_digest=username_digest))
        record_audit_entry(session, actor, "set password", detail=user.username)


def set_role(site: Site, username: str, role: Role | str, actor: str) -> None:
    with site.write() as session:
        user = _require_user(session, username)
        user.role = Role(role)
        record_audit_entry(session, actor, "set role", detail=f"{user.username}, {role}")


def set_disabled(site: Site, username: str, disabled: bool, actor: str) -> None:
    """Disable or enable a user. Disabling also deletes the user's sessions."""
    with site.write() as session:
        user = _require_user(session, username)
        user.disabled = disabled
        if disabled:
            _delete_sessions(session, user)
        action = "disable user" if disabled else "enable user"
        record_audit_entry(session, actor, action, detail=user.username)


def list_tokens(site: Site) -> Sequence[Token]:
    with site.read() as session:
        return session.scalars(select(Token).order_by(Token.name)).all()


def create_token(
    site: Site, name: str, scope: Scope | str, username: str | None = None, actor: str = "maculink"
) -> str:
    """Add a token and return its secret, which cannot be retrieved later.

    Raises `AccountError` if `name` is invalid or used, or `scope` is `decide` with no `username`.
    """
    name, scope, secret = _validate_name(name), Scope(scope), f"mcl_{secrets.token_urlsafe(32)}"
    if scope is Scope.DECIDE and not username:
        raise AccountError("A token with the scope decide acts for a user. Name one with --user.")
    with site.write() as session:
        if session.scalar(select(exists().where(Token.name == name))):
            raise AccountError(f"There is already a token named {name}. Revoke it first.")
        user = _require_user(session, username) if username else None
        session.add(Token(name=name, digest=compute_digest(secret), scope=scope, user=user))
        record_audit_entry(session, actor, "add token", detail=f"{name}, {scope}")
    return secret


def revoke_token(site: Site, name: str, actor: str) -> None:
    with site.write() as session:
        token = session.scalar(select(Token).where(Token.name == normalize_name(name)))
        if token is None:
            raise AccountError(f"There is no token named {name}.")
        session.delete(token)
        record_audit_entry(session, actor, "revoke token", detail=token.name)


def find_user(session: Session, username: str) -> User | None:
    return session.scalar(select(User).where(User.username == normalize_name(username)))


def verify_password(user: User | None, password: str) -> bool:
    """Return whether `password` is the user's. It takes equally long if `user` is None."""
    password = unicodedata.normalize("NFKC", password)
    with _hashing_semaphore:
        if user is None:
            _hasher.hash(password)
            return False
        try:
            return _hasher.verify(user.password_hash, password)
        except VerificationError:
            return False


def normalize_name(name: str) -> str:
    """Return the stored form of a user or token name: NFKC, stripped and case-folded."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def compute_digest(secret: str) -> str:
    """Return the SHA-256 of `secret`. A random secret needs no salt or key stretching."""
    return hashlib.sha256(secret.encode()).hexdigest()


def _validate_name(name: str) -> str:
    if not _NAME_PATTERN.fullmatch(normalize_name(name)):
        raise AccountError(
            f"{name!r} is not a valid name: use up to 64 letters, digits and . _ @ -, "
            "starting with a letter or a digit."
        )
    return normalize_name(name)


def _hash_password(password: str) -> str:
    if not MIN_PASSWORD_LENGTH <= len(password) <= MAX_PASSWORD_LENGTH:
        raise AccountError(
            f"A password must have {MIN_PASSWORD_LENGTH} to {MAX_PASSWORD_LENGTH} characters."
        )
    if not password.isprintable():
        raise AccountError("The password contains a non-printable character.")
    with _hashing_semaphore:
        return _hasher.hash(unicodedata.normalize("NFKC", password))


def _require_user(session: Session, username: str) -> User:
    if user := find_user(session, username):
        return user
    raise AccountError(f"There is no user named {username}. `maculink users list` shows them.")


def _delete_sessions(session: Session, user: User) -> None:
    session.execute(delete(BrowserSession).where(BrowserSession.user_id == user.id))
