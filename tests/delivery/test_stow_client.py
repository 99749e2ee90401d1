import email
import io
import json
import logging
from contextlib import ExitStack

import pytest
from pydicom import Dataset, dcmread

from maculink.jobs.deliver import run_delivery_job
from maculink.network.tls import create_server_context
from tests.delivery.factories import build_report_contents, get_single_delivery, queue_report
from tests.delivery.mock_servers import MULTI_FRAME, SC, SR, MockHttpHandler, run_receiver

JSON = {"Content-Type": "application/dicom+json"}


def extract_file(request):
    head = f"Content-Type: {request.headers['Content-Type']}\r\n\r\n".encode()
    (part,) = email.message_from_bytes(head + request.body).get_payload()
    assert part.get_content_type() == "application/dicom"
    return part.get_payload(decode=True)


def extract_dataset(request):
    return dcmread(io.BytesIO(extract_file(request)))


def build_response(request, status=200, failure=None):
    item, results = Dataset(), Dataset()
    item.ReferencedSOPInstanceUID = extract_dataset(request).SOPInstanceUID
    if failure:
        item.FailureReason = failure
    setattr(results, "FailedSOPSequence" if failure else "ReferencedSOPSequence", [item])
    return status, JSON, results.to_json().encode()


@pytest.fixture
def send(make_site):
    """Delivers one report to a server that answers as told. Gives its row and the requests."""
    with ExitStack() as servers:

        def run(respond, path="/dicom-web", real=False, context=None, **settings):
            server = servers.enter_context(run_receiver(MockHttpHandler, respond, context))
            url = server.get_url(path).replace("http:", "https:" if context else "http:")
            site = make_site(destinations=[{"name": "web", "url": url} | settings])
            queue_report(site, real=real)
            run_delivery_job(site, "web")
            return get_single_delivery(site), server.requests

        yield run


@pytest.mark.parametrize("path", ["/rs", "/rs/", "/rs/studies"])
def test_objects_are_posted_with_token(send, path):
    row, requests = send(build_response, path, token="t0ken\n")

    assert row.state == "sent"
    assert [extract_dataset(request).SOPClassUID for request in requests] == [SR, SC, MULTI_FRAME]
    assert {(r.path, r.headers["Authorization"]) for r in requests} == {
        ("/rs/studies", "Bearer t0ken")
    }


def test_url_credentials_are_sent_but_not_recorded(make_site):
    with run_receiver(MockHttpHandler, lambda _: (401, {}, b"")) as server:
        url = server.get_url().replace("//", "//me:hunter2@")
        queue_report(site := make_site(destinations=[{"name": "web", "url": url}]))
        run_delivery_job(site, "web")

    assert server.requests[0].headers["Authorization"] == "Basic bWU6aHVudGVyMg=="
    assert "hunter2" not in get_single_delivery(site).last_error


def test_stored_files_are_posted_unchanged(send):
    _, requests = send(lambda _: (200, {}, b""), real=True)

    for request, content in zip(requests, build_report_contents(), strict=True):
        assert b"\r\n\r\n" + content + b"\r\n--" in request.body


@pytest.mark.parametrize(
    ("respond", "state", "expected_error"),
    [
        (lambda request: build_response(request, 202), "sent", None),
        (lambda request: build_response(request, 409, 0xA700), "pending", "out of resources"),
        (lambda request: build_response(request, 202, 0xA900), "failed", "0xA900"),
        (lambda request: build_response(request, 200, 0xC000), "failed", "0xC000"),
        (lambda request: build_response(request, 409, 0xB00F), "failed", "0xB00F"),
        (lambda request: build_response(request, 202, 0x0107), "failed", "0x0107"),
        (lambda request: build_response(request, 409, 0x0111), "sent", None),
        (lambda _: (200, JSON, b"{}"), "pending", "did not confirm"),
        (lambda _: (202, {}, b""), "pending", "did not confirm"),
        (lambda _: (200, {"Content-Type": "text/html"}, b"Log in"), "pending", "not respond as"),
        (lambda _: (200, JSON, json.dumps({"ok": True}).encode()), "pending", "not respond as"),
        (lambda _: (401, {}, b""), "pending", "HTTP 401. Check the token"),
        (lambda _: (404, {}, b""), "pending", "HTTP 404. Check the url"),
        (lambda _: (500, {}, b""), "pending", "HTTP 500"),
        (lambda _: (400, {}, "Müller".encode()), "failed", "HTTP 400"),
        (lambda _: None, "pending", "closed the connection"),
    ],
)
def test_response_determines_delivery_state(send, respond, state, expected_error):
    row, _ = send(respond)

    assert row.state == state
    assert expected_error in row.last_error if expected_error else row.last_error is None
    assert "Müller" not in (row.last_error or "")


def test_images_are_stored_when_sr_is_refused(send):
    def respond(request):
        return (
            build_response(request)
            if extract_dataset(request).SOPClassUID == SC
            else build_response(request, 409, 0x122)
        )

    row, requests = send(respond)

    assert [extract_dataset(r).SOPClassUID for r in requests] == [SR, SC, MULTI_FRAME, SC, SC]
    assert row.state == "failed"
    assert "refused Comprehensive SR Storage" in row.last_error


def test_redirect_proxy_and_netrc_are_ignored(send, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login someone password something\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with run_receiver(MockHttpHandler, build_response) as elsewhere:
        for name in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(name, elsewhere.get_url())
        monkeypatch.setenv("no_proxy", "")
        row, (request,) = send(lambda _: (307, {"Location": elsewhere.get_url()}, b""))

    assert (row.state, elsewhere.requests) == ("pending", [])
    assert "redirects (HTTP 307)" in row.last_error
    assert "Authorization" not in request.headers


@pytest.mark.parametrize("token", ["hunter2", "hunter2\nX-Other: 1", "hunter2é"])
def test_secrets_are_not_logged(send, caplog, token):
    with caplog.at_level(logging.DEBUG):
        row, _ = send(lambda _: (403, {}, b"hunter2"), "/rs?key=hunter2", token=token)

    assert "token" in row.last_error
    assert "hunter2" not in row.last_error + str([vars(record) for record in caplog.records])


def test_https_verifies_certificates(send, tls):
    trusted, _ = send(build_response, context=create_server_context(tls.server), tls=tls.client)
    untrusted, requests = send(build_response, context=create_server_context(tls.server))

    assert trusted.state == "sent"
    assert (untrusted.state, requests) == ("pending", [])
    assert "certificate" in untrusted.last_error
