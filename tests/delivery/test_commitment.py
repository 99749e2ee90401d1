from datetime import timedelta

import pytest

from maculink.db.types import get_utc_now
from maculink.intake.server import run_listener
from maculink.jobs import deliver as job
from maculink.jobs.deliver import run_delivery_job
from maculink.outbox.attempts import record_commitment, retry_failed_deliveries
from tests.delivery.factories import (
    advance_retry_times,
    get_single_delivery,
    get_study_state,
    list_delivery_states,
    queue_report,
)
from tests.delivery.mock_servers import MULTI_FRAME, SC, SR, StorageCommitmentPushModel
from tests.support.external_tools import find_free_port, wait_until

CLASSES_WITH_COMMITMENT = (SR, SC, MULTI_FRAME, StorageCommitmentPushModel)


@pytest.fixture
def site(make_site, pacs, monkeypatch):
    monkeypatch.setattr(job, "COMMITMENT_WAIT_SECONDS", 0)
    return make_site(destinations=[pacs.to_settings(commitment=True)])


def list_requested_uids(request):
    return [item.ReferencedSOPInstanceUID for item in request.ReferencedSOPSequence]


def test_delivery_is_pending_until_committed(make_site, any_database, pacs, site):
    site = make_site(destinations=[pacs.to_settings(commitment=True)], **any_database)
    study = queue_report(site)
    pacs.start(CLASSES_WITH_COMMITMENT)
    run_delivery_job(site, "pacs")
    assert (len(pacs.stored_datasets), get_study_state(site, study)) == (3, "delivering")
    assert get_single_delivery(site).next_attempt_at > get_utc_now() + timedelta(seconds=10)

    assert not record_commitment(site, "1.2.3.1", [])
    assert not record_commitment(site, "", [])
    assert record_commitment(site, pacs.commitment_requests[0].TransactionUID, [])
    assert get_study_state(site, study) == "done"
    assert not record_commitment(site, pacs.commitment_requests[0].TransactionUID, ["1.2.3"])
    assert get_single_delivery(site).state == "sent"


def test_result_on_same_association_is_recorded(site, pacs, monkeypatch):
    monkeypatch.setattr(job, "COMMITMENT_WAIT_SECONDS", 60)
    queue_report(site)
    pacs.start(CLASSES_WITH_COMMITMENT).get_failed_uids = lambda request: []

    run_delivery_job(site, "pacs")

    assert (get_single_delivery(site).state, pacs.connection_count) == ("sent", 1)


def test_uncommitted_report_is_stored_again(site, pacs, monkeypatch):
    monkeypatch.setattr(job, "COMMITMENT_WAIT_SECONDS", 60)
    queue_report(site)
    pacs.start(CLASSES_WITH_COMMITMENT).get_failed_uids = lambda request: list_requested_uids(
        request
    )[: 2 - len(pacs.commitment_requests)]

    run_delivery_job(site, "pacs")
    assert (
        get_single_delivery(site).last_error == "The PACS did not commit 1 of the report's objects."
    )
    advance_retry_times(site)
    run_delivery_job(site, "pacs")

    assert (get_single_delivery(site).state, len(pacs.stored_datasets)) == ("sent", 6)


def test_unanswered_request_is_repeated_without_resend(site, pacs):
    queue_report(site)
    pacs.start((SR, SC, StorageCommitmentPushModel))
    run_delivery_job(site, "pacs")
    advance_retry_times(site)
    run_delivery_job(site, "pacs")

    first, second = pacs.commitment_requests
    assert first.TransactionUID != second.TransactionUID
    assert second.TransactionUID.is_valid
    assert (
        list_requested_uids(first)
        == list_requested_uids(second)
        == [d.SOPInstanceUID for d in pacs.stored_datasets]
    )
    assert pacs.stored_classes == [SR, SC, SC, SC]
    assert "No Storage Commitment result" in get_single_delivery(site).last_error
    assert record_commitment(site, first.TransactionUID, [])
    assert (get_single_delivery(site).state, get_single_delivery(site).last_error) == ("sent", None)


def test_waiting_for_result_does_not_delay_next_report(site, pacs, monkeypatch):
    monkeypatch.setattr(job, "COMMITMENT_WAIT_SECONDS", 3600)
    queue_report(site, "1.1"), queue_report(site, "1.2")
    pacs.start(CLASSES_WITH_COMMITMENT).respond = lambda dataset: (
        0xC000 if dataset.StudyInstanceUID == "1.2" else 0
    )

    run_delivery_job(site, "pacs")

    assert list_delivery_states(site) == ["pending", "failed"]


def test_pacs_without_commitment_fails_the_delivery(site, pacs):
    queue_report(site)
    pacs.start()

    run_delivery_job(site, "pacs")

    assert (get_single_delivery(site).state, len(pacs.stored_datasets)) == ("failed", 3)
    assert "does not accept Storage Commitment" in get_single_delivery(site).last_error
    assert retry_failed_deliveries(site) == 1
    assert get_single_delivery(site).commitment_references is None


def test_orthanc_commits_through_listener(make_site, orthanc):
    port = find_free_port()
    destination = {"name": "orthanc", "commitment": True} | orthanc.peer
    site = make_site(destinations=[destination], listener={"port": port})
    orthanc.register_modality("MACULINK", port)
    queue_report(site, real=True)

    with run_listener(site):
        run_delivery_job(site, "orthanc")
        wait_until(lambda: get_single_delivery(site).state == "sent", "Orthanc's answer")

    assert len(orthanc.download_datasets()) == 3
