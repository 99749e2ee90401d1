import io
import subprocess

import numpy as np
import pytest
from pydicom import Dataset, dcmread, uid

from maculink.config.settings import REPORT_OBJECTS
from maculink.jobs.deliver import run_delivery_job
from maculink.network.tls import create_server_context
from tests.delivery.factories import (
    DEFAULT_ROLES,
    advance_retry_times,
    build_report_contents,
    get_single_delivery,
    get_study_state,
    queue_report,
)
from tests.delivery.mock_servers import ABORT, HANG, MULTI_FRAME, SC, SR
from tests.support.external_tools import find_program, is_listening, wait_until


def index_by_uid(datasets):
    return {dataset.SOPInstanceUID: list(dataset.iterall()) for dataset in datasets}


def index_built_report(roles=DEFAULT_ROLES):
    return index_by_uid(dcmread(io.BytesIO(content)) for content in build_report_contents(roles))


@pytest.mark.parametrize(
    ("option", "syntax"), [("+x=", uid.ExplicitVRLittleEndian), ("+xi", uid.ImplicitVRLittleEndian)]
)
def test_dcmtk_receives_built_report(site, pacs, tmp_path, option, syntax):
    queue_report(site, real=True)
    (directory := tmp_path / "received").mkdir()
    command = [find_program("storescp"), option, "-od", directory, str(pacs.port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as storescp:
        try:
            wait_until(lambda: is_listening(pacs.port))
            run_delivery_job(site, "pacs")
        finally:
            storescp.kill()

    received = [dcmread(file) for file in directory.iterdir()]
    assert get_single_delivery(site).state == "sent"
    assert {dataset.file_meta.TransferSyntaxUID for dataset in received} == {syntax}
    for dataset in received:
        if "PixelData" in dataset:
            dataset["PixelData"].VR = "OB"  # Implicit VR does not carry it
    assert index_by_uid(received) == index_built_report()


@pytest.mark.parametrize("protocol", ["c-store", "stow-rs"])
def test_orthanc_returns_built_report(make_site, orthanc, protocol):
    address = orthanc.peer if protocol == "c-store" else {"url": orthanc.dicomweb_url}
    site = make_site(destinations=[{"name": "orthanc"} | address])

    for _ in range(2):  # the second stands for a retry after a lost response
        study = queue_report(site, real=True, roles=REPORT_OBJECTS)
        run_delivery_job(site, "orthanc")
        assert get_study_state(site, study) == "done"

    assert index_by_uid(orthanc.download_datasets()) == index_built_report(REPORT_OBJECTS)
    assert len(orthanc.http.get("/studies").json()) == 1


def test_explicit_vr_is_preferred(site, pacs):
    queue_report(site)
    pacs.start(syntaxes=[uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian])

    run_delivery_job(site, "pacs")

    assert {d.file_meta.TransferSyntaxUID for d in pacs.stored_datasets} == {
        uid.ExplicitVRLittleEndian
    }


@pytest.mark.parametrize(
    ("response", "state", "expected_error"),
    [
        (0xB000, "sent", None),
        (0xB007, "sent", None),
        (0x0111, "sent", None),
        (0xA700, "pending", "out of resources (status 0xA700)"),
        (0xA7FF, "pending", "out of resources (status 0xA7FF)"),
        (0x0110, "pending", "failed to process Comprehensive SR Storage"),
        (0x0124, "pending", "has not authorised"),
        (ABORT, "pending", "aborted the association"),
        (0xA900, "failed", "0xA900: does not match its class"),
        (0xC211, "failed", "0xC211: cannot understand"),
        (0xFF00, "failed", "0xFF00: failure"),
    ],
)
def test_status_determines_delivery_state(site, pacs, response, state, expected_error):
    queue_report(site)
    pacs.start().respond = lambda _: response

    run_delivery_job(site, "pacs")

    row = get_single_delivery(site)
    assert row.state == state
    assert expected_error in row.last_error if expected_error else row.last_error is None


def test_timeout_leaves_delivery_pending(make_site, pacs):
    site = make_site(destinations=[pacs.to_settings(timeout_seconds=0.5)])
    queue_report(site)
    pacs.start().respond = lambda _: HANG

    run_delivery_job(site, "pacs")

    assert get_single_delivery(site).state == "pending"
    assert (
        "0.5 s" in get_single_delivery(site).last_error
        or "sent no DICOM response" in get_single_delivery(site).last_error
    )


def test_peer_error_comment_is_not_recorded(site, pacs, caplog):
    response = Dataset()
    response.Status, response.ErrorComment = 0xC000, "no patient 4711"
    queue_report(site)
    pacs.start().respond = lambda _: response

    run_delivery_job(site, "pacs")

    expected_error = get_single_delivery(site).last_error + "".join(
        getattr(r, "error", "") for r in caplog.records
    )
    assert "0xC000" in expected_error
    assert "no patient" not in expected_error


@pytest.mark.parametrize("refused", ["at negotiation", "by status"])
def test_refused_multi_frame_is_split_deterministically(site, pacs, refused):
    queue_report(site, real=True)
    pacs.start(classes=(SR, SC) if refused == "at negotiation" else (SR, SC, MULTI_FRAME))
    pacs.respond = lambda dataset: 0x0122 if dataset.SOPClassUID == MULTI_FRAME else 0
    run_delivery_job(site, "pacs")
    queue_report(site, real=True)
    advance_retry_times(site)
    run_delivery_job(site, "pacs")

    heatmap = dcmread(io.BytesIO(build_report_contents()[2]))
    first, second = np.split(np.arange(len(pacs.stored_datasets)), 2)
    frames = [pacs.stored_datasets[n].pixel_array for n in first[2:]]
    assert np.array_equal(frames, heatmap.pixel_array)
    assert index_by_uid(pacs.stored_datasets[n] for n in first) == index_by_uid(
        pacs.stored_datasets[n] for n in second
    )
    assert get_study_state(site, 1) == "done"


def test_images_are_stored_when_sr_is_refused(site, pacs):
    study = queue_report(site)
    pacs.start(classes=(SC, MULTI_FRAME))

    run_delivery_job(site, "pacs")

    assert pacs.stored_classes == [SC, MULTI_FRAME]
    assert get_study_state(site, study) == "failed"
    assert "not accept Comprehensive SR Storage. The rest" in get_single_delivery(site).last_error


def test_no_accepted_context_is_retried(site, pacs):
    queue_report(site)
    pacs.start(classes=())

    run_delivery_job(site, "pacs")

    assert get_single_delivery(site).state == "pending"
    assert "accepts none" in get_single_delivery(site).last_error


@pytest.mark.parametrize(
    ("given", "state"),
    [
        (("ca", "certificate", "key"), "sent"),
        (("ca",), "pending"),
        (("certificate", "key"), "pending"),
    ],
)
def test_tls_requires_mutual_trust(make_site, pacs, tls, given, state):
    site = make_site(
        destinations=[pacs.to_settings(tls={name: tls.client[name] for name in given})]
    )
    queue_report(site)
    pacs.start(tls=create_server_context(tls.server))

    run_delivery_job(site, "pacs")

    assert (get_single_delivery(site).state, len(pacs.stored_datasets)) == (
        state,
        3 if state == "sent" else 0,
    )
