"""Running the web application in a background thread."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from maculink.config.settings import WebSettings
from maculink.network.tls import create_server_context
from maculink.site import Site
from maculink.web.app import create_app
from maculink_models.errors import MaculinkError

_SHUTDOWN_TIMEOUT_SECONDS = 10


@contextmanager
def run_web_server(site: Site) -> Iterator[None]:
    """Serve `site` until the block exits, then wait for the requests in progress.

    Raises:
        MaculinkError: `web.host` and `web.port` cannot be bound, or the server fails to start.
    """
    server = uvicorn.Server(_build_uvicorn_config(site))
    with _bind_socket(site.config.web) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), name="web", daemon=True)
        thread.start()
        try:
            while not server.started:
                thread.join(0.01)
                if not thread.is_alive():
                    raise MaculinkError("The web server did not start. The log has the cause.")
            yield
        finally:
            server.should_exit = True
            thread.join()


def _build_uvicorn_config(site: Site) -> uvicorn.Config:
    tls = create_server_context(site.config.web.tls) if site.config.web.tls else None
    return uvicorn.Config(
        create_app(site),
        log_config=None,
        log_level="warning",
        access_log=False,  # a query string can contain a patient's name
        proxy_headers=False,  # `SecurityMiddleware` applies them after checking the peer
        server_header=False,
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        ssl_context_factory=(lambda *_: tls) if tls else None,
    )


def _bind_socket(web: WebSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in web.host else socket.AF_INET
    try:
        listener = socket.create_server((web.host, web.port), family=family)
    except OSError as error:
        cause = str(error.strerror).split(" (")[0]
        raise MaculinkError(
            f"Cannot serve the worklist on {web.host}:{web.port}: {cause}. "
            "Change web.host or web.port, or stop what is using it."
        ) from None
    # Accepted sockets inherit TCP_NODELAY; without it a small response waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
