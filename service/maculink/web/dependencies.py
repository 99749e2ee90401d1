"""Authentication, authorisation and CSRF checks, as FastAPI dependencies."""

import hmac
from collections.abc import Callable
from typing import Annotated, NoReturn

from fastapi import Depends, Form, HTTPException, Path, Request, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from sqlalchemy.orm import Session

from maculink import audit
from maculink.auth import sessions
from maculink.auth.sessions import Principal
from maculink.db.models.auth import Role, Scope
from maculink.db.models.studies import Study
from maculink.site import Site
from maculink.web.middleware import is_encrypted
from maculink.worklist.filters import MAX_ROW_ID
from maculink.worklist.study_details import find_study

_CSRF_PART_LENGTH = 32
_CSRF_COOKIES = ("login", "session")

RowId = Annotated[int, Path(ge=1, le=MAX_ROW_ID)]

_bearer = HTTPBearer(auto_error=False, description="Created by `maculink users token add`.")


class LoginRequiredError(Exception):
    """A page was requested without a valid session."""


def get_site(request: Request) -> Site:
    site: Site = request.app.state.site
    return site


def get_cookie(request: Request, purpose: str) -> str:
    return request.cookies.get(_get_cookie_name(request, purpose), "")


def set_cookie(request: Request, response: Response, purpose: str, value: str | None) -> None:
    """Set a cookie that expires when the browser closes; a `value` of None deletes it."""
    response.set_cookie(
        _get_cookie_name(request, purpose),
        value or "",
        max_age=None if value else 0,
        secure=is_encrypted(get_site(request).config.web),
        httponly=True,
        samesite="lax",
    )


def get_client_address(request: Request) -> str:
    return request.client.host[:64] if request.client else ""


def build_csrf_token(request: Request, login_key: str = "") -> str:
    """Return the form token: one part derived from each cookie in `_CSRF_COOKIES`.

    The login cookie outlives a session, so its part lets a page of an earlier session log out.
    `login_key` is the value of a login cookie that this response sets.
    """
    keys = login_key or get_cookie(request, "login"), get_cookie(request, "session")
    return "".join(map(_compute_csrf_part, keys))


def is_csrf_valid(request: Request, purpose: str, token: str) -> bool:
    """Return whether a same-origin request's `token` matches the cookie for `purpose`."""
    key = get_cookie(request, purpose)
    if not key or request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site"):
        return False
    part = token[_CSRF_COOKIES.index(purpose) * _CSRF_PART_LENGTH :][:_CSRF_PART_LENGTH]
    return hmac.compare_digest(_compute_csrf_part(key).encode(), part.encode(errors="replace"))


def check_csrf(request: Request, purpose: str, token: str) -> None:
    """Raise `HTTPException` 403 unless `is_csrf_valid`."""
    if not is_csrf_valid(request, purpose, token):
        _reject_request(request, 403, "This form has expired. Load the page again, then repeat it.")


def get_study_or_404(session: Session, study_id: int) -> Study:
    if study := find_study(session, study_id):
        return study
    raise HTTPException(404, "There is no such study.")


def require_scope(scope: Scope) -> Callable[..., Principal]:
    """Return a dependency that accepts a bearer token or a session with `scope`."""

    def authorize_request(
        request: Request, bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]
    ) -> Principal:
        if bearer:
            principal = sessions.authenticate_token(get_site(request), bearer.credentials)
        elif (principal := _get_session_user(request)) and request.method != "GET":
            check_csrf(request, "session", request.headers.get("X-CSRF-Token", ""))
        if principal is None:
            _reject_request(request, 401, "Log in, or send a token.")
        request.state.actor = principal.name
        if scope not in principal.scopes:
            _reject_request(request, 403, f"This needs a token with the scope `{scope}`.")
        return principal

    return authorize_request


def get_sender_name(principal: Annotated[Principal, Depends(require_scope(Scope.SEND))]) -> str:
    return principal.name


def _get_cookie_name(request: Request, purpose: str) -> str:
    web = get_site(request).config.web
    # Cookies are not scoped by port, and a demo may run on the same host as the service.
    return f"__Host-maculink-{purpose}" if is_encrypted(web) else f"maculink-{web.port}-{purpose}"


def _get_session_user(request: Request) -> Principal | None:
    key = get_cookie(request, "session")
    user = sessions.authenticate_session(get_site(request), key) if key else None
    request.state.actor = user.name if user else None
    return user


def require_user(request: Request) -> Principal:
    if (user := _get_session_user(request)) is None:
        raise LoginRequiredError
    request.state.user = user
    return user


def _require_user_with_csrf(request: Request, csrf: Annotated[str, Form()] = "") -> Principal:
    user = require_user(request)
    check_csrf(request, "session", csrf)
    return user


def _require_administrator(
    request: Request, user: Annotated[Principal, Depends(require_user)]
) -> Principal:
    if user.role is not Role.ADMINISTRATOR:
        _reject_request(request, 403, "Only an administrator may do this.")
    return user


def _require_administrator_with_csrf(
    request: Request, user: Annotated[Principal, Depends(_require_user_with_csrf)]
) -> Principal:
    return _require_administrator(request, user)


def _require_study(request: Request, study_id: RowId) -> int:
    with get_site(request).read() as session:
        return get_study_or_404(session, study_id).id


def _compute_csrf_part(cookie_value: str) -> str:
    return hmac.new(cookie_value.encode(), b"csrf", "sha256").hexdigest()[:_CSRF_PART_LENGTH]


def _reject_request(request: Request, status_code: int, message: str) -> NoReturn:
    """Record the refusal in the audit trail, and raise `HTTPException`."""
    actor = getattr(request.state, "actor", None)
    # The route's template bounds the number of entries that an anonymous client can cause.
    path = request.url.path if actor else request.scope["route"].path
    detail = f"{request.method} {path} from {get_client_address(request)}"
    audit.record_refused_access(get_site(request), actor, detail)
    headers = {"WWW-Authenticate": "Bearer"} if status_code == 401 else None
    raise HTTPException(status_code, message, headers)


StudyId = Annotated[int, Depends(_require_study)]
"""The id of an existing study. List it after the user, so that 401 and 403 precede 404."""
CurrentSite = Annotated[Site, Depends(get_site)]
CurrentUser = Annotated[Principal, Depends(require_user)]
AdministratorUser = Annotated[Principal, Depends(_require_administrator)]
CsrfCheckedAdministrator = Annotated[Principal, Depends(_require_administrator_with_csrf)]
CsrfCheckedUser = Annotated[Principal, Depends(_require_user_with_csrf)]
ReadScope = Annotated[Principal, Depends(require_scope(Scope.READ))]
DecideScope = Annotated[Principal, Depends(require_scope(Scope.DECIDE))]
MetricsScope = Annotated[Principal, Depends(require_scope(Scope.METRICS))]
