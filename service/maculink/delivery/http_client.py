"""HTTP POST to the configured URL only: redirects, proxy variables and netrc are ignored."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

import httpx

from maculink.config.settings import ClientTls, PeerSettings
from maculink.delivery.base import (
    DestinationUnavailableError,
    PermanentDeliveryError,
    TransientDeliveryError,
    translate_errors,
)
from maculink.logging_config import suppress_library_logs
from maculink.network.associations import open_connection
from maculink.network.tls import create_client_context

_MAX_RESPONSE_BYTES = 2**20
_ADVICE_BY_DESTINATION_STATUS = {
    **dict.fromkeys((401, 403), "Check the token or secret."),
    **dict.fromkeys((404, 405, 407, 501), "Check the url."),
    **dict.fromkeys((429, 502, 503, 504), "It is busy or unavailable."),
}
"""The statuses that affect every request to a destination."""


@dataclass(frozen=True)
class HttpResponse:
    status: int
    media_type: str
    body: bytes


class HttpEndpoint:
    def __init__(self, peer: PeerSettings, url: httpx.URL) -> None:
        self._url, self._timeout_seconds = url, peer.timeout_seconds
        self._tls = (peer.tls or ClientTls()) if url.scheme == "https" else None
        self._port = url.port or (443 if self._tls else 80)
        self._client: httpx.Client | None = None
        suppress_library_logs()  # httpx logs whole URLs and headers

    def __str__(self) -> str:
        return f"{self._url.host}:{self._port}"

    def check_connection(self) -> None:
        """Connect, with TLS for https, and disconnect without sending a request."""
        with translate_errors(DestinationUnavailableError):
            open_connection(self._url.host, self._port, self._tls, self._timeout_seconds).close()

    def post(self, content: bytes, headers: Mapping[str, str]) -> HttpResponse:
        """Return the response, unless its status affects the whole destination.

        Raises DestinationUnavailableError for such a status or a failed connection, and
        TransientDeliveryError if no response arrives.
        """
        deadline, body = time.monotonic() + self._timeout_seconds, b""
        timeout = f"{self._timeout_seconds:g} s"
        client = self._get_client()
        try:
            with client.stream("POST", self._url, content=content, headers=headers) as response:
                for chunk in response.iter_raw():
                    body += chunk
                    if len(body) > _MAX_RESPONSE_BYTES or time.monotonic() > deadline:
                        break
        except httpx.ConnectError as error:
            raise DestinationUnavailableError(f"Cannot connect to {self}: {error}.") from None
        except httpx.ConnectTimeout:
            raise DestinationUnavailableError(
                f"Cannot connect to {self}: no response in {timeout}."
            ) from None
        except httpx.TransportError:
            raise TransientDeliveryError(
                f"{self} closed the connection, or sent no response in {timeout}."
            ) from None
        status = response.status_code
        if 300 <= status < 400:
            raise DestinationUnavailableError(
                f"{self} redirects (HTTP {status}), which is not followed. Correct the url."
            )
        if advice := _ADVICE_BY_DESTINATION_STATUS.get(status):
            raise DestinationUnavailableError(f"{self} returned HTTP {status}. {advice}")
        media_type = response.headers.get("Content-Type", "").partition(";")[0].strip().lower()
        return HttpResponse(status, media_type, body)

    def raise_for_status(self, response: HttpResponse, content_name: str) -> None:
        if response.status >= 500 or response.status == 408:
            raise TransientDeliveryError(
                f"{self} failed to process {content_name} (HTTP {response.status})."
            )
        if response.status >= 300:
            raise PermanentDeliveryError(f"{self} refused {content_name} (HTTP {response.status}).")

    def close(self) -> None:
        if self._client:
            self._client.close()
        self._client = None

    def _get_client(self) -> httpx.Client:
        if self._client is None:
            with translate_errors(DestinationUnavailableError):
                # Plain http verifies no certificate, and loading the system CA store is slow.
                verify = create_client_context(self._tls) if self._tls else False
            self._client = httpx.Client(
                verify=verify,
                trust_env=False,
                follow_redirects=False,
                timeout=self._timeout_seconds,
                headers={"User-Agent": "Maculink", "Accept-Encoding": "identity"},
            )
        return self._client
