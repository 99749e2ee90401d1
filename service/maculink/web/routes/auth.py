"""Login, logout and password change."""

import re
import secrets
from typing import Annotated

from fastapi import APIRouter, Form, Request, Response
from fastapi.responses import RedirectResponse

from maculink.auth import accounts, sessions
from maculink.auth.accounts import AccountError
from maculink.auth.sessions import InvalidCredentialsError, TooManyAttemptsError
from maculink.web import dependencies
from maculink.web.dependencies import CsrfCheckedUser, CurrentSite, CurrentUser
from maculink.web.forms import FormState
from maculink.web.templating import render_page
from maculink_models.errors import MaculinkError

router = APIRouter()

FormText = Annotated[str, Form()]

# Browsers resolve //host and /\host to another origin, after removing tabs and line breaks.
_LOCAL_PATH = re.compile(r"/(?![/\\])[!-~]*")


@router.get("/login")
def get_login_page(request: Request, next: str = "/", changed: str = "") -> Response:
    return _render_login_form(request, next, password_changed=changed == "password")


@router.post("/login")
def log_in(
    request: Request,
    site: CurrentSite,
    username: FormText = "",
    password: FormText = "",
    csrf: FormText = "",
    next: FormText = "/",
) -> Response:
    dependencies.check_csrf(request, "login", csrf)
    try:
        key = sessions.log_in(site, username, password, dependencies.get_client_address(request))
    except (InvalidCredentialsError, TooManyAttemptsError) as error:
        return _render_login_form(request, next, username, error)
    if previous_key := dependencies.get_cookie(request, "session"):
        sessions.log_out(site, previous_key)
    response = RedirectResponse(next if _LOCAL_PATH.fullmatch(next) else "/", 303)
    dependencies.set_cookie(request, response, "session", key)
    return response


@router.post("/logout")
def log_out(request: Request, site: CurrentSite, csrf: FormText = "") -> Response:
    dependencies.require_user(request)
    if not dependencies.is_csrf_valid(request, "login", csrf):
        dependencies.check_csrf(request, "session", csrf)
    sessions.log_out(site, dependencies.get_cookie(request, "session"))
    response = RedirectResponse("/login", 303)
    dependencies.set_cookie(request, response, "session", None)
    return response


@router.get("/password")
def get_password_page(request: Request, _: CurrentUser) -> Response:
    return _render_password_form(request)


@router.post("/password")
def change_password(
    request: Request,
    site: CurrentSite,
    user: CsrfCheckedUser,
    current: FormText = "",
    new: FormText = "",
    again: FormText = "",
) -> Response:
    if new != again:
        return _render_password_form(request, "again", AccountError("The new passwords differ."))
    try:
        sessions.check_password(site, user.name, current, dependencies.get_client_address(request))
        accounts.set_password(site, user.name, new, actor=user.name)
    except (InvalidCredentialsError, TooManyAttemptsError) as error:
        return _render_password_form(request, "current", error)
    except AccountError as error:
        return _render_password_form(request, "new", error)
    return RedirectResponse("/login?changed=password", 303)


def _render_login_form(
    request: Request,
    next: str,
    username: str = "",
    error: MaculinkError | None = None,
    *,
    password_changed: bool = False,
) -> Response:
    key = dependencies.get_cookie(request, "login") or secrets.token_urlsafe(32)
    response = render_page(
        request,
        "login.html",
        _get_status_code(error),
        csrf=dependencies.build_csrf_token(request, key),
        next=next,
        username=username,
        error=error,
        password_changed=password_changed,
        has_users=accounts.has_users(dependencies.get_site(request)),
    )
    dependencies.set_cookie(request, response, "login", key)
    return response


def _render_password_form(
    request: Request, field_name: str = "", error: MaculinkError | None = None
) -> Response:
    return render_page(
        request,
        "password.html",
        _get_status_code(error),
        form=FormState(errors={field_name: str(error)} if error else {}),
        min_length=accounts.MIN_PASSWORD_LENGTH,
    )


def _get_status_code(error: MaculinkError | None) -> int:
    return 429 if isinstance(error, TooManyAttemptsError) else 400 if error else 200
