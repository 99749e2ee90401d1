import socket
import threading
import tracemalloc
from contextlib import ExitStack
from io import BytesIO
from itertools import chain, repeat
from typing import Annotated

import httpx
import pytest
import uvicorn
from dicomweb_client import DICOMwebClient
from fastapi import FastAPI, Header, HTTPException
from pydicom import Dataset, dcmread, uid

from maculink.demo.datasets import create_study
from maculink.web.routes import dicomweb
from tests.intake.clients import (
    list_instances,
    list_orphaned_files,
    list_transfer_failures,
    make_opt_dataset,
    send_instance,
    set_sop_class,
)
from tests.support.external_tools import wait_until

MULTIPART = 'multipart/related; type="application/dicom"; boundary=b0undary'
OPENING, CLOSING = b"--b0undary\r\nContent-Type: application/dicom\r\n\r\n", b"--b0undary--\r\n"


def authenticate(authorization: Annotated[str, Header()] = ""):
    if authorization != "Bearer secret":
        raise HTTPException(401)
    return "camera"


@pytest.fixture
def serve():
    """Gives a site's DICOMweb URL."""
    with ExitStack() as stack:

        def serve(site):
            app = FastAPI()
            app.include_router(dicomweb.create_stow_router(site, authenticate))
            server_socket = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
            thread = threading.Thread(target=server.run, args=[[server_socket]])
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            return f"http://127.0.0.1:{server_socket.getsockname()[1]}/dicom-web"

        yield serve


def encode_file(dataset):
    dataset.save_as(content := BytesIO(), enforce_file_format=True)
    return content.getvalue()


def build_body(*parts):
    contents = (part if isinstance(part, bytes) else encode_file(part) for part in parts)
    return b"".join(OPENING + content + b"\r\n" for content in contents) + CLOSING


def post(url, content, path="/studies", content_type=MULTIPART, token="secret"):
    headers = {"Content-Type": content_type, "Authorization": f"Bearer {token}"}
    options = {"timeout": None, "trust_env": False, "verify": False}
    return httpx.post(url + path, content=content, headers=headers, **options)


def test_dicomweb_client_stores_instances(start_listener, serve):
    site, study = start_listener(), create_study()
    datasets = [make_opt_dataset(study, 3, 400), make_opt_dataset(study)]
    client = DICOMwebClient(serve(site), headers={"Authorization": "Bearer secret"})
    results = client.store_instances(datasets, study.study_instance_uid)
    stored = [item.ReferencedSOPInstanceUID for item in results.ReferencedSOPSequence]
    assert stored == [dataset.SOPInstanceUID for dataset in datasets]
    assert send_instance(site, datasets[0]).Status == 0
    first, _ = list_instances(site)
    assert first.sender == "camera"
    assert (
        dcmread(site.data_directory.get_path(first.file), force=True).PixelData
        == datasets[0].PixelData
    )


def test_orthanc_stores_instances(site, serve, orthanc):
    server = {"Url": serve(site) + "/", "HttpHeaders": {"Authorization": "Bearer secret"}}
    orthanc.http.put("/dicom-web/servers/us", json=server).raise_for_status()
    job = {"Resources": [orthanc.upload_dataset(make_opt_dataset())]}
    orthanc.http.post("/dicom-web/servers/us/stow", json=job).raise_for_status()
    assert len(list_instances(site)) == 1


def test_mixed_request_reports_failed_parts(site, serve):
    study = create_study()
    good, foreign = make_opt_dataset(study), make_opt_dataset()
    parts = build_body(good, foreign, b"not DICOM", b"")
    response = post(serve(site), parts, f"/studies/{study.study_instance_uid}")
    assert (response.status_code, response.headers["content-type"]) == (
        202,
        "application/dicom+json",
    )
    results = Dataset.from_json(response.json())
    (failed,) = results.FailedSOPSequence
    assert (failed.ReferencedSOPInstanceUID, failed.FailureReason) == (
        foreign.SOPInstanceUID,
        0xA900,
    )
    assert [item.ErrorComment for item in results.OtherFailuresSequence] == [
        "file is not DICOM"
    ] * 2
    assert [row.sop_instance_uid for row in list_instances(site)] == [good.SOPInstanceUID]
    assert list_orphaned_files(site) == set()


def test_invalid_request_returns_error_status(site, serve):
    url, parts = serve(site), build_body(make_opt_dataset())
    for status, content, options in (
        (401, parts, {"token": "guess"}),
        (409, parts, {"path": "/studies/1.2.3"}),
        (415, parts, {"content_type": "application/dicom"}),
        (415, parts, {"content_type": MULTIPART.replace("dicom", "dicom+json")}),
        (400, parts, {"content_type": "multipart/related"}),
        (400, parts, {"content_type": MULTIPART + "x" * 5000}),
        (400, parts[:-30], {}),
        (400, b"", {}),
    ):
        assert post(url, content, **options).status_code == status, options
    assert (list_instances(site), list_orphaned_files(site)) == ([], set())


def test_full_disk_returns_503(make_site, serve):
    response = post(serve(make_site(storage={"reserve_mb": 2**40})), build_body(make_opt_dataset()))
    assert response.status_code == 503
    assert Dataset.from_json(response.json()).FailedSOPSequence[0].FailureReason == 0xA700


def test_truncated_or_oversized_body_returns_202(site, serve, monkeypatch):
    monkeypatch.setattr(dicomweb, "MAX_PARTS", 2)
    url = serve(site)
    assert post(url, build_body(make_opt_dataset(), make_opt_dataset())[:-30]).status_code == 202
    assert (
        post(
            url, build_body(make_opt_dataset(), make_opt_dataset(), make_opt_dataset())
        ).status_code
        == 202
    )
    assert (len(list_instances(site)), list_orphaned_files(site)) == (3, set())


def test_dropped_upload_removes_temporary_file(site, serve):
    def iter_chunks():
        yield OPENING + encode_file(make_opt_dataset())
        wait_until(lambda: list_orphaned_files(site))
        raise InterruptedError

    with pytest.raises((InterruptedError, httpx.WriteError)):
        post(serve(site), iter_chunks())
    wait_until(lambda: not list_orphaned_files(site))
    assert list_instances(site) == []


def test_upload_is_not_buffered_in_memory(site, serve):
    url = serve(site)
    post(url, build_body(make_opt_dataset()))
    chunks = chain(
        [OPENING + encode_file(make_opt_dataset())], repeat(bytes(2**17), 256), [b"\r\n" + CLOSING]
    )
    tracemalloc.start()
    status, (_, peak) = post(url, chunks).status_code, tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert status == 200
    assert list_instances(site)[1].size_bytes > 32 * 2**20 > 8 * peak


def test_refused_and_truncated_parts_count_against_their_studies(site, serve):
    url, stored, oversized, truncated = serve(site), *(make_opt_dataset() for _ in range(3))
    oversized.NumberOfFrames = 5000

    assert post(url, build_body(stored, oversized, truncated)[:-100]).status_code == 202

    assert sorted(list_transfer_failures(site)) == [
        (1, None),
        (2, oversized.SOPInstanceUID),
        (3, truncated.SOPInstanceUID),
    ]
    assert post(url, build_body(stored, truncated)).status_code == 200
    assert list_transfer_failures(site) == [(2, oversized.SOPInstanceUID)]


def test_secondary_capture_with_no_study_is_refused(site, serve):
    capture = set_sop_class(make_opt_dataset(), uid.SecondaryCaptureImageStorage)
    del capture.StudyInstanceUID
    assert post(serve(site), build_body(capture)).status_code == 409
