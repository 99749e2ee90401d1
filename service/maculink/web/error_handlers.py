"""Exception handlers: an HTML page for a browser, and JSON for the API."""

import logging
from collections.abc import Mapping

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from starlette.exceptions import HTTPException

from maculink.db.engine import DatabaseUnavailableError
from maculink.domain.decisions import DecisionRejectedError, InvalidDecisionError
from maculink.web.dependencies import LoginRequiredError
from maculink.web.templating import build_url, render_page

log = logging.getLogger(__name__)


def register_error_handlers(app: FastAPI) -> None:
    app.exception_handler(LoginRequiredError)(_handle_login_required)
    app.exception_handler(HTTPException)(_handle_http_exception)
    app.exception_handler(RequestValidationError)(_handle_validation_error)
    app.exception_handler(DecisionRejectedError)(_handle_rejected_decision)
    app.exception_handler(DatabaseUnavailableError)(_handle_database_unavailable)


def _handle_login_required(request: Request, _: LoginRequiredError) -> Response:
    requested_url = request.url.path + (f"?{request.url.query}" if request.url.query else "")
    if request.method != "GET" and request.url.path != "/logout":
        return _build_error_response(request, 401, "Your login has ended, so nothing was recorded.")
    next_url = requested_url if request.method == "GET" and requested_url != "/" else None
    return RedirectResponse(build_url("/login", {"next": next_url}), 303)


def _handle_http_exception(request: Request, error: HTTPException) -> Response:
    return _build_error_response(request, error.status_code, error.detail, error.headers)


def _handle_validation_error(request: Request, error: RequestValidationError) -> Response:
    # `input` is omitted because it can hold a password or a patient's name.
    details = [{key: detail[key] for key in ("loc", "msg", "type")} for detail in error.errors()]
    if not _is_page_request(request):
        return JSONResponse({"detail": details}, 422)
    message = " ".join(f"{detail['loc'][-1]}: {detail['msg']}." for detail in details)
    return _build_error_response(request, 422, message)


def _handle_rejected_decision(request: Request, error: DecisionRejectedError) -> Response:
    status_code = 422 if isinstance(error, InvalidDecisionError) else 409
    return _build_error_response(request, status_code, str(error))


def _handle_database_unavailable(request: Request, error: DatabaseUnavailableError) -> Response:
    log.warning("%s", error)
    return _build_error_response(request, 503, "The database is unreachable. Try again shortly.")


def _build_error_response(
    request: Request, status_code: int, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    if not _is_page_request(request):
        return JSONResponse({"detail": message}, status_code, headers)
    response = render_page(request, "error.html", status_code, code=status_code, message=message)
    response.headers.update(headers or {})
    return response


def _is_page_request(request: Request) -> bool:
    is_browser = "text/html" in request.headers.get("Accept", "")
    return is_browser and not request.url.path.startswith("/api/")
