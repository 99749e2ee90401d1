"""Middleware that enforces the reverse proxy and sets the security headers."""

from ipaddress import ip_address
from typing import Any, cast

from starlette.datastructures import MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from maculink.config.settings import WebSettings

SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


def is_encrypted(web: WebSettings) -> bool:
    """Return whether browsers connect by HTTPS, directly or through `web.proxy`."""
    return bool(web.tls or web.proxy)


class SecurityMiddleware:
    """Rejects plain HTTP that bypasses `web.proxy`, and adds `SECURITY_HEADERS`."""

    def __init__(self, app: ASGIApp, web: WebSettings) -> None:
        self._web = web
        self._app = app
        if web.proxy:
            self._app = cast(ASGIApp, ProxyHeadersMiddleware(cast(Any, app), [str(web.proxy)]))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(SECURITY_HEADERS)
                is_static_file = scope["path"].startswith("/static/")
                headers["Cache-Control"] = "no-cache" if is_static_file else "no-store"
                if is_encrypted(self._web):
                    headers["Strict-Transport-Security"] = "max-age=31536000"
            await send(message)

        app = self._app
        if scope["type"] == "http" and self._is_proxy_bypassed(scope):
            app = PlainTextResponse("Use the HTTPS address of this service.", 403)
        await app(scope, receive, send_with_headers)

    def _is_proxy_bypassed(self, scope: Scope) -> bool:
        if self._web.tls or not self._web.proxy or scope["path"] == "/healthz":
            return False
        peer = ip_address(scope["client"][0])
        return not (peer.is_loopback or peer in self._web.proxy)
