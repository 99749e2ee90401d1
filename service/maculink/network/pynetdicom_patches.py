"""Subclasses of pynetdicom's private layers that block instead of polling and bound their input.

Stock pynetdicom wakes two threads per association every millisecond, reads 4 kB at a time,
accepts any announced PDU length, and never times out inside a PDU. `benchmarks/transport.py`
measures each patch. They depend on private attributes, so pyproject.toml pins the minor version.
"""

import logging
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, Queue, SimpleQueue
from typing import Any, cast

from pynetdicom.association import Association
from pynetdicom.dimse import DIMSEServiceProvider
from pynetdicom.dimse_primitives import DimsePrimitiveType
from pynetdicom.dul import DULServiceProvider
from pynetdicom.fsm import InvalidEventError
from pynetdicom.pdu_primitives import P_DATA
from pynetdicom.transport import T_CONNECT, AddressInformation, AssociationSocket

log = logging.getLogger(__name__)

MAX_PDU_BYTES = 2**18
"""The negotiated maximum. pynetdicom holds several copies of each PDU."""
_MAX_TOLERATED_PDU_BYTES = 2**20
_MAX_MESSAGE_BYTES = 2**22
"""Limit on a buffered DIMSE message: a commitment request for 30,000 instances fits."""
_TIMER_CHECK_SECONDS = 0.1
_NO_MESSAGE = (None, None)
# State machine events, PS3.8 table 9-10.
_TRANSPORT_CONNECTED_EVENT, _INVALID_PDU_EVENT = "Evt2", "Evt19"


class BlockingDimseProvider(DIMSEServiceProvider):
    """Reassembles DIMSE messages, and wakes the thread that waits for each.

    Requests and responses have separate queues. With one queue, the association's reactor can
    dequeue the response that another thread is waiting for.
    """

    def __init__(self, association: Association) -> None:
        super().__init__(association)
        self.reactor_wakeup = threading.Event()
        self.msg_queue = _NotifyingQueue(self._route_messages)
        self.should_extend_timeout: Callable[[], bool] = lambda: False
        """Called when a response times out. If it returns True, the timeout starts again."""
        self._requests: SimpleQueue[Any] = SimpleQueue()
        self._responses: SimpleQueue[Any] = SimpleQueue()
        self._send_lock = threading.Lock()
        self._buffered_bytes = 0
        self._is_closed = False
        self._last_activity_time = time.monotonic()

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self._last_activity_time

    def receive_primitive(self, primitive: P_DATA) -> None:
        self.record_activity()
        try:
            for context_id, fragment in primitive.presentation_data_value_list:
                self.receive_fragment(context_id, fragment)
        except Exception as error:  # pynetdicom raises many types for a malformed message
            peer = self.assoc.remote["address"]
            log.warning("Aborting: %s sent a malformed message (%s).", peer, type(error).__name__)
            self.message = None
            self.dul.event_queue.put(_INVALID_PDU_EVENT)

    def receive_fragment(self, context_id: int, fragment: bytes) -> None:
        """Add one presentation data value, with its control header, to the current message."""
        self._buffered_bytes = len(fragment) + (self._buffered_bytes if self.message else 0)
        if self._buffered_bytes > _MAX_MESSAGE_BYTES:
            raise ValueError(f"The DIMSE message exceeds {_MAX_MESSAGE_BYTES} bytes.")
        primitive = P_DATA()
        primitive.presentation_data_value_list.append((context_id, fragment))
        super().receive_primitive(primitive)

    def send_msg(self, primitive: DimsePrimitiveType, context_id: int) -> None:
        with self._send_lock:  # the fragments of two messages must not interleave
            self.record_activity()
            super().send_msg(primitive, context_id)

    def get_msg(self, block: bool = False) -> Any:
        """Return (context ID, message): a response if `block`, else a request for the reactor."""
        return self._wait_for_response() if block else self._wait_for_request()

    def record_activity(self) -> None:
        self._last_activity_time = time.monotonic()

    def close(self) -> None:
        """Wake any thread that waits for a response. Called when the connection has ended."""
        self._is_closed = True
        self._responses.put(_NO_MESSAGE)

    def _route_messages(self) -> None:
        while not self.msg_queue.empty():
            _, message = item = self.msg_queue.get()
            if message is not None:
                is_request = message.MessageIDBeingRespondedTo is None
                (self._requests if is_request else self._responses).put(item)
        self.reactor_wakeup.set()

    def _wait_for_response(self) -> Any:
        """The timeout measures inactivity, so a long transfer does not trigger it."""
        timeout_seconds = self.dimse_timeout or 0
        while not (self._is_closed and self._responses.empty()):
            with suppress(Empty):
                return self._responses.get(timeout=_TIMER_CHECK_SECONDS)
            if self.idle_seconds > timeout_seconds:
                if not self.should_extend_timeout():
                    break
                self.record_activity()
        return _NO_MESSAGE

    def _wait_for_request(self) -> Any:
        if self._requests.empty() and self.dul.to_user_queue.empty():
            self.reactor_wakeup.wait(_TIMER_CHECK_SECONDS)
        self.reactor_wakeup.clear()
        self.assoc._reactor_checkpoint.wait()  # cleared while a local request is outstanding
        return _NO_MESSAGE if self._requests.empty() else self._requests.get()


def patch_association(association: Association, dimse: BlockingDimseProvider) -> None:
    """Install the blocking providers before `association` starts. It needs a `ConnectedSocket`."""
    association.__class__ = _AlwaysPausedAssociation
    association.dimse = dimse
    association.dul = _BlockingDulProvider(association, dimse)
    association.dul.artim_timer.timeout = association.acse_timeout


class ConnectedSocket(AssociationSocket):
    """Wraps a socket that is already connected, with its TLS session and timeout."""

    def __init__(self, association: Association, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = connection
        if association.is_acceptor:
            super().__init__(association, client_socket=connection)
        else:
            address = AddressInformation.from_tuple(connection.getsockname())
            super().__init__(association, address=address)

    def _create_socket(self, address: object) -> socket.socket:
        return self._connection

    def connect(self, primitive: T_CONNECT) -> None:
        self._is_connected = True
        primitive.result = _TRANSPORT_CONNECTED_EVENT
        self.provider_queue.put(primitive)
        self._ready.set()

    def recv(self, nr_bytes: int) -> bytearray:
        if nr_bytes > _MAX_TOLERATED_PDU_BYTES:
            raise OSError(f"The PDU length {nr_bytes} exceeds the negotiated {MAX_PDU_BYTES}.")
        buffer = bytearray(nr_bytes)
        view, offset = memoryview(buffer), 0
        while offset < nr_bytes:
            if not (byte_count := self._connection.recv_into(view[offset:])):
                return buffer[:offset]
            offset += byte_count
        _send_quick_ack(self._connection)
        return buffer

    def wait_for_input(self, wakeup_reader: socket.socket) -> None:
        """Block until the connection or `wakeup_reader` is readable, or a timer check is due."""
        if isinstance(self._connection, ssl.SSLSocket) and self._connection.pending():
            return
        poller = select.poll()
        poller.register(wakeup_reader, select.POLLIN)
        if self._is_connected and self._connection.fileno() >= 0:
            poller.register(self._connection, select.POLLIN)
        if wakeup_reader.fileno() in dict(poller.poll(_TIMER_CHECK_SECONDS * 1000)):
            wakeup_reader.recv(4096)

    def _shutdown_socket(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.close()


class _AlwaysPausedAssociation(Association):
    """Disables the spin on `_is_paused` that precedes each request.

    The separate response queue makes it unnecessary, and with a reactor that blocks while it
    waits for a request, the spin would never end.
    """

    @property
    def _is_paused(self) -> bool:
        return True

    @_is_paused.setter
    def _is_paused(self, is_paused: bool) -> None:
        pass


class _BlockingDulProvider(DULServiceProvider):
    socket: ConnectedSocket

    def __init__(self, association: Association, dimse: BlockingDimseProvider) -> None:
        super().__init__(association)
        self.daemon = True
        self._dimse = dimse
        self._run_loop_delay = 0
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self.to_provider_queue = _NotifyingQueue(self._wake_reactor)
        self.to_user_queue = _NotifyingQueue(dimse.reactor_wakeup.set)

    def run_reactor(self) -> None:
        try:
            with suppress(InvalidEventError):  # a PDU was still queued when the peer disconnected
                super().run_reactor()
        finally:
            self.to_user_queue.put(cast(Any, None))  # unblocks receive_pdu()
            self._dimse.close()
            self.socket._shutdown_socket()
            self._wakeup_reader.close()
            self._wakeup_writer.close()

    def idle_timer_expired(self) -> bool:
        """Use the monotonic clock. pynetdicom's timer expires when the wall clock jumps."""
        timeout_seconds = self.assoc.network_timeout
        return timeout_seconds is not None and self._dimse.idle_seconds > timeout_seconds

    def stop_dul(self) -> bool:
        if self.state_machine.current_state != "Sta1":
            return False
        self.kill_dul()
        self._wake_reactor()
        self.join()
        return True

    def _is_transport_event(self) -> bool:
        if not self.event_queue.empty():
            return False
        self.socket.wait_for_input(self._wakeup_reader)
        return super()._is_transport_event()

    def _send(self, pdu: Any) -> None:
        super()._send(pdu)
        self._dimse.record_activity()

    def _wake_reactor(self) -> None:
        if threading.current_thread() is not self:
            with suppress(OSError):  # a wakeup is already pending, or the reactor has exited
                self._wakeup_writer.send(b"\0")


class _NotifyingQueue(Queue[Any]):
    def __init__(self, on_put: Callable[[], None]) -> None:
        super().__init__()
        self._on_put = on_put

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        super().put(item, block, timeout)
        self._on_put()


def _send_quick_ack(connection: socket.socket) -> None:
    """A peer without TCP_NODELAY waits for the delayed ACK, which costs 40 ms per instance."""
    if hasattr(socket, "TCP_QUICKACK"):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
