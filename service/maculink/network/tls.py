"""TLS contexts from the site's settings. Both require TLS 1.2 or later (BCP 195)."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from maculink.config.settings import ClientTls, ServerTls
from maculink_models.errors import MaculinkError


def create_server_context(tls: ServerTls) -> ssl.SSLContext:
    """Create a context that requires a client certificate if `tls.client_ca` is set.

    Raises MaculinkError if a file cannot be loaded.
    """
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    _load_certificate(context, tls.certificate, tls.key)
    if tls.client_ca:
        with _translate_load_errors(f"the CA certificate {tls.client_ca}"):
            context.load_verify_locations(tls.client_ca)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def create_client_context(tls: ClientTls) -> ssl.SSLContext:
    """Create a context that verifies the server's certificate and host name.

    Raises MaculinkError if a file cannot be loaded.
    """
    with _translate_load_errors(f"the CA certificate {tls.ca}"):
        context = ssl.create_default_context(cafile=tls.ca)
    if tls.certificate:
        _load_certificate(context, tls.certificate, tls.key)
    return context


def _load_certificate(context: ssl.SSLContext, certificate: Path, key: Path | None) -> None:
    with _translate_load_errors(f"the certificate {certificate} with the key {key or 'in it'}"):
        # An empty password stops OpenSSL from prompting on the terminal.
        context.load_cert_chain(certificate, key, password="")


@contextmanager
def _translate_load_errors(file_description: str) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError as error:
        cause = (error.reason or "unreadable").replace("_", " ").lower()
        raise MaculinkError(
            f"Cannot use {file_description}: {cause}. "
            "TLS files must be PEM, and a key must have no passphrase."
        ) from None
    except OSError as error:
        raise MaculinkError(f"Cannot read {file_description}: {error.strerror}.") from None
