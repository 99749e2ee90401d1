"""The DICOM listener: a TCP server with one thread per connection, and a graceful shutdown."""

import errno
import logging
import socket
import socketserver
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from maculink.intake.access_control import is_sender_address, parse_address
from maculink.intake.association_handler import AssociationHandler
from maculink.intake.association_slots import AssociationSlots
from maculink.intake.storage_commitment import StorageCommitmentScp
from maculink.intake.store_scp import StoreScpProvider
from maculink.intake.transfer import recover_abandoned_transfers
from maculink.logging_config import describe_error
from maculink.network.associations import LocalEntity
from maculink.network.tls import create_server_context
from maculink.site import Site
from maculink_models.errors import MaculinkError

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 30
"""For a TLS handshake, an association request, a response, or the rest of a PDU."""
DRAIN_SECONDS = 10
_DRAIN_IDLE_SECONDS = 1
"""During shutdown, an association that is idle this long between instances is closed."""
_SPARE_CONNECTIONS = 16
"""For senders beyond max_associations, and as many for all other addresses together."""
_POLL_SECONDS = 0.05
_RECOVERY_INTERVAL_SECONDS = 5
_KEEPALIVE_OPTIONS = {socket.TCP_KEEPIDLE: 15, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 3}
"""Detects within 30 s a sender that lost power or its link between two instances."""


@contextmanager
def run_listener(site: Site) -> Iterator[None]:
    """Serve in background threads. On exit, give instances in transit `DRAIN_SECONDS` to finish.

    Raises MaculinkError if the port cannot be bound or the TLS files cannot be loaded.
    """
    site.queue  # noqa: B018  (slow to import, which the first sender should not wait for)
    server, stop_event = _Server(site), threading.Event()

    def recover_periodically() -> None:
        while not stop_event.wait(_RECOVERY_INTERVAL_SECONDS):
            _try_recover_transfers(site)

    _try_recover_transfers(site)  # before a resend, which is to clear what this records
    threading.Thread(target=recover_periodically, daemon=True).start()
    threading.Thread(target=server.serve_forever, args=[_POLL_SECONDS], daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()
        server.shutdown()
        server.server_close()
        server.drain_connections()


def _try_recover_transfers(site: Site) -> None:
    try:
        recover_abandoned_transfers(site)
    except Exception as error:
        log.warning("Cannot record an interrupted transfer yet: %s.", describe_error(error))


@dataclass
class _ConnectionState:
    is_sender_address: bool
    provider: StoreScpProvider | None = None
    """Set once the TLS handshake is complete."""
    is_evicted: bool = False

    @property
    def is_active(self) -> bool:
        return self.provider is not None and (
            self.provider.is_receiving or self.provider.idle_seconds < _DRAIN_IDLE_SECONDS
        )


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, site: Site) -> None:
        settings = site.config.listener
        self._site = site
        self._tls_context = create_server_context(settings.tls) if settings.tls else None
        self._entity = LocalEntity(settings.ae_title, TIMEOUT_SECONDS)
        self._slots = AssociationSlots(settings.max_associations)
        self._commitment_scp = StorageCommitmentScp(site)
        self._connections: dict[socket.socket, _ConnectionState] = {}
        self.address_family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        try:
            super().__init__((settings.host, settings.port), socketserver.BaseRequestHandler)
        except OSError as error:
            setting = "port" if error.errno in (errno.EADDRINUSE, errno.EACCES) else "host"
            raise MaculinkError(
                f"Cannot listen for DICOM on {settings.host}:{settings.port}: {error.strerror}. "
                f"Change listener.{setting}."
            ) from None

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, address = super().get_request()
        connection.settimeout(TIMEOUT_SECONDS)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE_OPTIONS.items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
        if self._tls_context:
            # The handshake runs on the connection's thread, so that a stalled one blocks no other.
            connection = self._tls_context.wrap_socket(
                connection, server_side=True, do_handshake_on_connect=False
            )
        return connection, address

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Limit connections. Unlisted addresses have their own limit, so they block no sender."""
        config = self._site.config
        is_sender = is_sender_address(config, parse_address(client_address[0]))
        pool = {
            connection: state
            for connection, state in self._connections.copy().items()
            if state.is_sender_address == is_sender and not state.is_evicted
        }
        if is_sender and len(pool) >= config.listener.max_associations + _SPARE_CONNECTIONS:
            self._evict_connection(pool)
        elif not is_sender and len(pool) >= _SPARE_CONNECTIONS:
            return False
        self._connections[request] = _ConnectionState(is_sender)
        return True

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            if isinstance(request, ssl.SSLSocket):
                request.do_handshake()
            handler = AssociationHandler(
                self._site, self._entity, request, self._slots, self._commitment_scp
            )
            self._connections[request].provider = handler.store_provider
            handler.serve()
        except ssl.SSLEOFError:
            pass  # a port probe
        except ssl.SSLError as error:
            log.warning("The TLS handshake with %s failed: %s.", client_address[0], error.reason)
        except OSError:
            pass  # the peer disconnected before its association request
        finally:
            del self._connections[request]

    def drain_connections(self) -> None:
        self._commitment_scp.stop()
        deadline = time.monotonic() + DRAIN_SECONDS
        while connections := self._connections.copy():
            for connection, state in connections.items():
                if time.monotonic() > deadline or not state.is_active:
                    _shut_down_connection(connection)
            time.sleep(_POLL_SECONDS / 5)

    def _evict_connection(self, pool: dict[socket.socket, _ConnectionState]) -> None:
        """Close the oldest connection with no association slot. A full pool always has one."""
        for connection, state in pool.items():
            if not (state.provider and self._slots.has_slot(state.provider)):
                state.is_evicted = True
                _shut_down_connection(connection)
                return


def _shut_down_connection(connection: socket.socket) -> None:
    """The connection's own threads then end and close it."""
    with suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # SSLSocket's is not thread-safe
