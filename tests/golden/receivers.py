"""A PACS, an HL7 receiver and a webhook receiver that record their input.

They import nothing from Maculink, so that they work with the release and with the current code.
"""

import json
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import BaseRequestHandler, ThreadingTCPServer

from pynetdicom import AE, ALL_TRANSFER_SYNTAXES, AllStoragePresentationContexts, evt

LOOPBACK = ("127.0.0.1", 0)


@dataclass
class Receivers:
    ports: dict[str, int] = field(default_factory=dict)
    datasets: list = field(default_factory=list)
    hl7_messages: list[str] = field(default_factory=list)
    webhook_requests: list[tuple[dict, dict]] = field(default_factory=list)

    def format_settings(self):
        """Return the TOML that names these receivers."""
        return f"""
[[destinations]]
name = "pacs"
host = "127.0.0.1"
port = {self.ports["pacs"]}
ae_title = "PACS"

[[alerts]]
name = "hl7"
host = "127.0.0.1"
port = {self.ports["hl7"]}

[[alerts]]
name = "webhook"
url = "http://127.0.0.1:{self.ports["webhook"]}/alerts"
secret = "a webhook secret"
"""


@contextmanager
def run_receivers():
    receivers = Receivers()

    def handle_store(event):
        receivers.datasets.append(event.dataset)
        return 0

    class MllpHandler(BaseRequestHandler):
        def handle(self):
            buffer = b""
            while chunk := self.request.recv(65536):
                buffer += chunk
                if buffer.endswith(b"\x1c\r"):
                    message, buffer = buffer[1:-2].decode(), b""
                    receivers.hl7_messages.append(message)
                    control_id = message.split("|")[9]
                    ack = f"\x0bMSH|^~\\&|||||||ACK|1|P|2.5.1\rMSA|AA|{control_id}\r\x1c\r"
                    self.request.sendall(ack.encode())

    class WebhookHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            receivers.webhook_requests.append((dict(self.headers), body))
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_):
            pass

    pacs = AE("PACS")
    pacs.maximum_pdu_size = 0
    for context in AllStoragePresentationContexts:
        pacs.add_supported_context(context.abstract_syntax, ALL_TRANSFER_SYNTAXES)
    with ExitStack() as stack:
        scp = pacs.start_server(LOOPBACK, False, evt_handlers=[(evt.EVT_C_STORE, handle_store)])
        stack.callback(scp.shutdown)
        receivers.ports["pacs"] = scp.server_address[1]
        for name, server in (
            ("hl7", ThreadingTCPServer(LOOPBACK, MllpHandler)),
            ("webhook", ThreadingHTTPServer(LOOPBACK, WebhookHandler)),
        ):
            stack.enter_context(server)
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            stack.callback(server.shutdown)
            receivers.ports[name] = server.server_address[1]
        yield receivers
