"""The ASGI application factory."""

from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles
from starlette.types import ASGIApp

from maculink.site import Site
from maculink.web.dependencies import get_sender_name
from maculink.web.error_handlers import register_error_handlers
from maculink.web.middleware import SecurityMiddleware
from maculink.web.routes import (
    admin,
    api,
    auth,
    decisions,
    images,
    merges,
    quality,
    service,
    studies,
    worklist,
)
from maculink.web.routes.dicomweb import create_stow_router

MAX_BODY_BYTES = 16 * 1024
MAX_DECISION_FORM_BYTES = 64 * 1024
"""Enough to acknowledge the longest page of the worklist."""

API_ROUTERS = (service.router, api.router)
PAGE_ROUTERS = (
    auth.router,
    worklist.router,
    studies.router,
    images.router,
    admin.router,
    merges.router,
    quality.router,
)


def create_app(site: Site) -> ASGIApp:
    """Return the pages, the JSON API and STOW-RS of `site`, behind `SecurityMiddleware`."""
    app = FastAPI(
        title="Maculink",
        summary="The worklist, each study's unverified machine results, and clinicians' decisions.",
        version=version("maculink"),
        docs_url=None,  # Swagger UI and ReDoc load their scripts from a CDN
        redoc_url=None,
        openapi_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.site = site
    for router in API_ROUTERS:
        app.include_router(router, max_body_size=MAX_BODY_BYTES)
    for router in PAGE_ROUTERS:
        app.include_router(router, max_body_size=MAX_BODY_BYTES, include_in_schema=False)
    app.include_router(
        decisions.router, max_body_size=MAX_DECISION_FORM_BYTES, include_in_schema=False
    )
    app.include_router(create_stow_router(site, get_sender_name))  # has its own body size limit
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    register_error_handlers(app)
    return SecurityMiddleware(app, site.config.web)
