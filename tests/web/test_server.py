import logging
import re
import shutil
import socket
import ssl
import subprocess
from datetime import timedelta

import httpx
import pytest

from maculink.auth import accounts
from maculink.db.models.auth import LoginAttempt
from maculink.db.models.operations import ProcessHeartbeat
from maculink.db.types import get_utc_now
from maculink.web.server import run_web_server
from maculink_models.errors import MaculinkError
from tests.support import factories
from tests.support.external_tools import find_free_port, find_program, is_listening
from tests.web.helpers import (
    PASSWORD,
    create_bearer_header,
    log_in,
    register_processes,
    update_rows,
)


def test_healthz_requires_every_role(site, create_client):
    monitor = create_client(site)
    register_processes(site, ["listener", "courier"])
    response = monitor.get("/healthz")
    assert response.status_code == 503
    assert ["No grading worker" in cause for cause in response.json()["causes"]] == [True]
    register_processes(site, ["grader"])
    assert monitor.get("/healthz").status_code == monitor.head("/healthz").status_code == 200
    update_rows(site, ProcessHeartbeat, 1, seen_at=get_utc_now() - timedelta(minutes=1))
    assert "listener is not running" in monitor.get("/healthz").text


def test_healthz_reports_full_disk(make_site, create_client):
    site = make_site(storage={"reserve_mb": 10**12})
    register_processes(site)
    assert "disk is full" in create_client(site).get("/healthz").json()["causes"][0]


def test_missing_database_returns_503_without_url(site, clinician):
    shutil.rmtree(site.data_directory.root)
    site.database.engine.dispose()
    for path in ("/healthz", "/", "/api/studies"):
        response = clinician.get(path)
        assert response.status_code == 503
        assert re.search("database (is unreachable|does not answer)", response.text)
        assert "maculink.db" not in response.text


def test_responses_carry_security_headers(clinician):
    for path in ("/", "/login", "/api/studies", "/nowhere"):
        headers = clinician.get(path).headers
        assert headers["Cache-Control"] == "no-store"
        assert "default-src 'none'" in headers["Content-Security-Policy"]
        assert "frame-ancestors 'none'" in headers["Content-Security-Policy"]
    assert [clinician.get(path).status_code for path in ("/docs", "/redoc")] == [404, 404]


def test_oversized_body_is_rejected_without_content_length(site, create_client):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    for body in (b"a=" + b"x" * 20_000, iter([b"a=", b"x" * 20_000])):
        assert create_client(site).post("/login", content=body, headers=form).status_code == 413


def test_forwarded_for_is_trusted_only_from_proxy(make_site, create_client):
    site = make_site(web={"proxy": "127.0.0.2"})
    for peer in ("127.0.0.2", "127.0.0.3"):
        browser = create_client(site, peer, "https://127.0.0.1")
        log_in(browser, headers={"X-Forwarded-For": "127.0.0.99"})
    assert [a.address for a in factories.load_rows(site, LoginAttempt)] == [
        "127.0.0.99",
        "127.0.0.3",
    ]


def test_plain_http_bypassing_proxy_is_rejected(make_site, create_client):
    anonymous_client = create_client(make_site(web={"proxy": "127.0.0.2"}), "192.0.2.1")
    assert anonymous_client.get("/login").status_code == 403
    assert anonymous_client.get("/healthz").status_code == 503


def test_tls_sets_secure_cookies(make_site, tmp_path):
    files = {"certificate": tmp_path / "web.pem", "key": tmp_path / "web.key"}
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=web -addext subjectAltName=IP:127.0.0.1"
    command = [find_program("openssl"), *request.split(), "-out", "web.pem", "-keyout", "web.key"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    site = make_site(web={"port": (port := find_free_port()), "tls": files})
    accounts.create_user(site, "dr.lee", PASSWORD, "clinician")
    trust, url = (
        ssl.create_default_context(cafile=files["certificate"]),
        f"https://127.0.0.1:{port}",
    )
    with run_web_server(site), httpx.Client(base_url=url, verify=trust, trust_env=False) as browser:
        headers = log_in(browser).headers
        assert browser.get("/").status_code == 200
    assert {"Secure", "HttpOnly", "SameSite=lax"} <= set(headers["Set-Cookie"].split("; "))
    assert "Strict-Transport-Security" in headers


def test_query_string_is_not_logged(make_site, caplog):
    site = make_site(web={"port": (port := find_free_port())})
    caplog.set_level(logging.DEBUG)
    with run_web_server(site):
        url = f"http://127.0.0.1:{port}/api/studies?q=Lovelace"
        assert (
            httpx.get(url, headers=create_bearer_header(site, "read"), trust_env=False).status_code
            == 200
        )
    messages = [r.getMessage() for r in caplog.records if not r.name.startswith("http")]
    assert "Lovelace" not in " ".join(messages)
    assert not is_listening(port)


def test_port_in_use_raises_clear_error(make_site):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        site = make_site(web={"port": taken.getsockname()[1]})
        with (
            pytest.raises(MaculinkError, match=r"already in use\. Change web"),
            run_web_server(site),
        ):
            pass
