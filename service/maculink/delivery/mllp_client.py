"""Sending alerts as HL7 v2 over MLLP. An alert is sent once an ACK accepts its control ID."""

import re
import socket
import time
from datetime import tzinfo

from maculink.config.settings import AlertChannel
from maculink.delivery.base import (
    DeliveryClient,
    DestinationUnavailableError,
    MessageRejectedError,
    PermanentDeliveryError,
    TransientDeliveryError,
    translate_errors,
)
from maculink.delivery.hl7_message import build_oru_message, get_control_id
from maculink.domain.alerts import AlertMessage
from maculink.network.associations import open_connection

_START_BLOCK, _END_BLOCK = b"\x0b", b"\x1c"
_MAX_ACK_BYTES = 2**16
# The receiver chooses its field separator, which is the character after the segment name.
_MSA_PATTERN = re.compile(
    rb"[\r\n]MSA(?P<separator>\W)(?P<code>[AC][AER])(?P=separator)"
    rb"(?P<control_id>.*?)(?:(?P=separator)|[\r\n\x1c])"
)
# HL7 v2.5.1 section 2.9: AR and CE can be receiver faults; AE and CR are faults in the message.
_ACCEPTED_CODES, _RETRYABLE_CODES = ("AA", "CA"), ("AR", "CE")


class MllpClient(DeliveryClient):
    """Uses one connection per message, so that a late ACK cannot be read as the next one's."""

    def __init__(self, channel: AlertChannel, timezone: tzinfo) -> None:
        self._channel, self._timezone = channel, timezone
        self._address = f"{channel.host}:{channel.port}"
        self._socket: socket.socket | None = None

    def connect(self) -> None:
        channel = self._channel
        assert channel.host
        assert channel.port
        with translate_errors(DestinationUnavailableError):
            self._socket = self._socket or open_connection(
                channel.host, channel.port, channel.tls, channel.timeout_seconds
            )

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None

    def check(self) -> str:
        self.connect()
        return f"{self._address} accepts connections. No HL7 message was sent."

    def send_alert(self, alert: AlertMessage) -> None:
        message = build_oru_message(alert, self._channel, self._timezone)
        try:
            ack = _MSA_PATTERN.search(self._send_and_receive(message))
        except OSError:
            raise TransientDeliveryError(
                f"{self._address} closed the connection, "
                f"or sent no ACK in {self._channel.timeout_seconds:g} s."
            ) from None
        finally:
            self.close()
        if not ack:
            raise TransientDeliveryError(
                f"{self._address} responded with something other than an HL7 ACK."
            )
        code, control_id = ack["code"].decode(), get_control_id(alert)
        if ack["control_id"].strip() != control_id.encode():
            raise TransientDeliveryError(
                f"{self._address} returned {code}, but not for message {control_id}."
            )
        if code not in _ACCEPTED_CODES:
            raise (MessageRejectedError if code in _RETRYABLE_CODES else PermanentDeliveryError)(
                f"{self._address} returned {code}. Look for message {control_id} in its log, "
                "and check the channel's sending_facility, receiving_application and "
                "receiving_facility."
            )

    def _send_and_receive(self, message: bytes) -> bytes:
        assert self._socket
        self._socket.sendall(_START_BLOCK + message + _END_BLOCK + b"\r")
        deadline, response = time.monotonic() + self._channel.timeout_seconds, b""
        while _END_BLOCK not in response and len(response) < _MAX_ACK_BYTES:
            if time.monotonic() > deadline or not (chunk := self._socket.recv(4096)):
                raise ConnectionError
            response += chunk
        return response
