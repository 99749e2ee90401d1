"""Loopback servers with scripted responses, which record what they receive."""

import socketserver
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler

from pydicom import Dataset, uid
from pynetdicom import AE, evt
from pynetdicom.sop_class import (
    StorageCommitmentPushModel,
    StorageCommitmentPushModelInstance,
    Verification,
)

from maculink.network.pynetdicom_patches import MAX_PDU_BYTES
from tests.support.external_tools import find_free_port

SR = uid.ComprehensiveSRStorage
SC = uid.SecondaryCaptureImageStorage
MULTI_FRAME = uid.MultiFrameTrueColorSecondaryCaptureImageStorage
ABORT, HANG = "abort", "hang"


class ScriptedPacs:
    """`respond(dataset)` returns a status, ABORT or HANG. It is down until `start`."""

    def __init__(self):
        self.port = find_free_port()
        self.respond = lambda dataset: 0x0000
        self.get_failed_uids = None
        """Takes a commitment request, and gives the UIDs to report as failed on its association."""
        self.received_bytes, self.stored_datasets, self.commitment_requests = [], [], []
        self.connection_count = 0
        self.on_connection = lambda: None
        self._server, self._stop_event = None, threading.Event()

    def to_settings(self, **overrides):
        return {
            "name": "pacs",
            "host": "127.0.0.1",
            "port": self.port,
            "ae_title": "PACS",
        } | overrides

    def start(self, classes=(SR, SC, MULTI_FRAME), syntaxes=None, callers=(), tls=None):
        entity = AE("PACS")
        entity.maximum_pdu_size = MAX_PDU_BYTES
        entity.require_calling_aet = list(callers)
        for sop_class in (*classes, Verification):
            entity.add_supported_context(sop_class, syntaxes)
        handlers = [
            (evt.EVT_CONN_OPEN, self._on_connection_open),
            (evt.EVT_C_STORE, self._on_store),
            (evt.EVT_N_ACTION, self._on_action),
        ]
        address = ("127.0.0.1", self.port)
        self._server = entity.start_server(address, False, tls, evt_handlers=handlers)
        return self

    def stop(self):
        self._stop_event.set()
        if server := self._server:
            # Its own shutdown waits half a second for the loop to notice.
            threading.Thread(target=server.shutdown, daemon=True).start()
            with suppress(OSError):
                server.socket.shutdown(2)
        self._server = None

    @property
    def stored_classes(self):
        return [dataset.SOPClassUID for dataset in self.stored_datasets]

    @property
    def stored_study_uids(self):
        return list(dict.fromkeys(dataset.StudyInstanceUID for dataset in self.stored_datasets))

    def _on_connection_open(self, event):
        self.connection_count += 1
        self.on_connection()

    def _on_store(self, event):
        self.received_bytes.append(event.encoded_dataset(include_meta=False))
        dataset = event.dataset
        dataset.file_meta = event.file_meta
        result = self.respond(dataset)
        if isinstance(result, Dataset):
            return result
        if result == ABORT:
            event.assoc.abort()
        elif result == HANG:
            self._stop_event.wait()
        elif result == 0 or result >> 12 == 0xB:
            self.stored_datasets.append(dataset)
        return result if isinstance(result, int) else 0x0000

    def _on_action(self, event):
        request = event.action_information
        self.commitment_requests.append(request)
        if self.get_failed_uids:
            report_lock = threading.Lock()

            def on_pdu_sent(_):
                if report_lock.acquire(blocking=False):
                    threading.Thread(
                        target=self._send_event_report, args=(event.assoc, request)
                    ).start()

            event.assoc.bind(evt.EVT_PDU_SENT, on_pdu_sent)
        return 0x0000, None

    def _send_event_report(self, association, request):
        failed, result = self.get_failed_uids(request), Dataset()
        result.TransactionUID = request.TransactionUID
        for item in request.ReferencedSOPSequence:
            keyword = "Failed" if item.ReferencedSOPInstanceUID in failed else "Referenced"
            result.setdefault(f"{keyword}SOPSequence", []).value.append(item)
        target = (StorageCommitmentPushModel, StorageCommitmentPushModelInstance)
        association.send_n_event_report(result, 2 if failed else 1, *target)


@dataclass
class MockReceiver:
    """`respond(request)` returns the response, or None to close the connection."""

    respond: object
    port: int = 0
    requests: list = field(default_factory=list)

    def get_url(self, path="/"):
        return f"http://127.0.0.1:{self.port}{path}"

    def handle_request(self, request):
        self.requests.append(request)
        return self.respond(request)


@dataclass(frozen=True)
class RecordedRequest:
    path: str
    headers: object
    body: bytes


class MockHttpHandler(BaseHTTPRequestHandler):
    """A reply is (status, headers, body)."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if response := self.server.receiver.handle_request(
            RecordedRequest(self.path, self.headers, body)
        ):
            status, headers, content = response
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class MockMllpHandler(socketserver.BaseRequestHandler):
    """A request is the whole frame. A reply is sent a few bytes at a time, as TCP may."""

    def handle(self):
        frame = b""
        while not frame.endswith(b"\x1c\r"):
            if not (received := self.request.recv(4096)):
                return
            frame += received
        response = self.server.receiver.handle_request(frame) or b""
        with suppress(OSError):
            for start in range(0, len(response), 7):
                self.request.sendall(response[start : start + 7])


@contextmanager
def run_receiver(protocol, respond, tls=None):
    with socketserver.TCPServer(("127.0.0.1", 0), protocol) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.receiver = MockReceiver(respond, server.server_address[1])
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.receiver
        finally:
            server.shutdown()
