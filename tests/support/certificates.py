"""TLS settings for a self-signed certificate."""

import subprocess
from types import SimpleNamespace

from maculink.config.settings import ServerTls
from tests.support.external_tools import find_program


def create_tls_settings(directory, address="127.0.0.1"):
    """`server` demands a client certificate, and `client` has one and trusts the server."""
    key_pair = {"certificate": directory / "certificate.pem", "key": directory / "key.pem"}
    directory.mkdir(exist_ok=True)
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    extensions = ["-addext", f"subjectAltName=IP:{address}"]
    files = ["-out", key_pair["certificate"], "-keyout", key_pair["key"]]
    command = [find_program("openssl"), *request.split(), *extensions, *files]
    subprocess.run(command, check=True, capture_output=True)
    trusted = key_pair["certificate"]
    return SimpleNamespace(
        server=ServerTls(**key_pair, client_ca=trusted), client=key_pair | {"ca": trusted}
    )
