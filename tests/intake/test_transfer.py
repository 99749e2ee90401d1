"""Interrupted transfers and refused instances count against their study until it is resent."""

import os
import socket
from contextlib import ExitStack

import pytest
from pydicom import uid
from pynetdicom import build_context
from pynetdicom.dsutils import encode

from maculink.db.engine import DatabaseUnavailableError
from maculink.demo.datasets import create_study, split_into_instances
from maculink.intake import association_handler, transfer
from maculink.intake.transfer import Transfer, recover_abandoned_transfers
from maculink_models.images import limits
from tests.intake.clients import (
    OPT,
    list_instances,
    list_studies,
    list_transfer_failures,
    make_opt_dataset,
    open_device_association,
    open_raw_client,
    send_instance,
    set_sop_class,
    wait_for_transfers,
)
from tests.support.external_tools import wait_until
from tests.support.factories import make_study_identity, receive_instance
from tests.support.job_runner import make_synthetic_scan, run_queued_jobs

ABORT_PDU = b"\7\0\0\0\0\4\0\0\0\0"
OPT_CONTEXT = build_context(OPT, uid.ExplicitVRLittleEndian)


@pytest.mark.parametrize("ending", [ABORT_PDU, b""], ids=["abort", "disconnect"])
def test_interrupted_association_counts_until_the_series_is_resent(start_listener, ending):
    site, bscans = start_listener(), split_into_instances(make_opt_dataset(frames=3))
    with open_raw_client(site) as device:
        assert device.store_dataset(bscans[0]).Status == 0
        device.socket.sendall(ending)
    wait_for_transfers(site)
    assert list_transfer_failures(site) == [(1, None)]

    send_instance(site, make_opt_dataset(list_studies(site)[0].identity))  # another series
    wait_for_transfers(site)
    assert list_transfer_failures(site) == [(1, None)]

    with open_device_association(site, [OPT_CONTEXT]) as association:
        assert [association.send_c_store(bscan).Status for bscan in bscans[1:]] == [0, 0]
    wait_for_transfers(site)
    assert list_transfer_failures(site) == []


def test_healthy_scan_is_not_cleared_after_an_abort(start_listener):
    site, scan = start_listener(), make_synthetic_scan(create_study())
    with open_raw_client(site) as device:
        device.store_dataset(scan)
    wait_for_transfers(site)

    run_queued_jobs(site)

    (study,) = list_studies(site)
    assert study.urgency == "review"
    assert any("interrupted" in reason.text for reason in study.summary.all_reasons)


def test_truncated_instance_counts_against_its_own_study(start_listener):
    site, dataset = start_listener(), make_opt_dataset(side=400)
    with open_raw_client(site) as device:
        device.begin_store(dataset.SOPInstanceUID)
        device.send_fragment(0, encode(dataset, False, True)[:-1000])
    assert wait_until(lambda: list_transfer_failures(site)) == [(1, dataset.SOPInstanceUID)]
    assert (list_studies(site)[0].urgency, list_instances(site)) == ("review", [])

    send_instance(site, dataset)
    assert list_transfer_failures(site) == []


@pytest.mark.parametrize("cause", ["frame limit", "size limit", "disk reserve"])
def test_refused_instance_counts_against_its_study(start_listener, monkeypatch, cause):
    site, dataset = start_listener(), make_opt_dataset(frames=2, side=600)
    if cause == "frame limit":
        dataset.NumberOfFrames = 5000
    elif cause == "size limit":
        monkeypatch.setattr(limits, "MAX_OBJECT_BYTES", 2**19)
    else:
        monkeypatch.setattr(site, "has_free_space", lambda: False)

    assert send_instance(site, dataset).Status != 0

    assert wait_until(lambda: list_transfer_failures(site)) == [(1, dataset.SOPInstanceUID)]


def test_refused_document_does_not_count(start_listener, monkeypatch):
    site = start_listener()
    monkeypatch.setattr(site, "has_free_space", lambda: False)
    document = set_sop_class(make_opt_dataset(), uid.EncapsulatedPDFStorage)

    assert send_instance(site, document).Status == 0xA700

    assert list_studies(site) == []


def test_unidentifiable_image_counts_against_the_studies_of_its_association(start_listener):
    site, anonymous = start_listener(), make_opt_dataset()
    del anonymous.StudyInstanceUID
    with open_device_association(site, [OPT_CONTEXT]) as association:
        assert association.send_c_store(anonymous).Status == 0xC000
        assert association.send_c_store(make_opt_dataset()).Status == 0
    wait_for_transfers(site)

    assert list_transfer_failures(site) == [(1, None)]


def test_refused_oct_context_counts_against_the_photographs(start_listener):
    site, photograph_class = start_listener(), uid.OphthalmicPhotography8BitImageStorage
    contexts = [
        build_context(OPT, uid.HTJ2KLossless),
        build_context(photograph_class, uid.ExplicitVRLittleEndian),
    ]
    with open_device_association(site, contexts) as association:
        association.send_c_store(set_sop_class(make_opt_dataset(), photograph_class))
    wait_for_transfers(site)

    assert list_transfer_failures(site) == [(1, None)]


def test_idle_association_is_released_without_counting(start_listener, monkeypatch):
    monkeypatch.setattr(association_handler, "IDLE_TIMEOUT_SECONDS", 1)
    site, dataset = start_listener(), make_opt_dataset()
    with open_device_association(site, [OPT_CONTEXT]) as association:
        association.send_c_store(dataset)
        wait_until(lambda: association.is_released)
    wait_for_transfers(site)

    assert list_transfer_failures(site) == []


def test_resend_before_a_lost_connection_is_detected_leaves_no_failure(start_listener):
    site, dataset = start_listener(), make_opt_dataset()
    with open_raw_client(site) as lost_device:
        lost_device.store_dataset(dataset)
        send_instance(site, dataset)
        wait_for_transfers(site, open_count=1)
        lost_device.socket.shutdown(socket.SHUT_RDWR)
    wait_for_transfers(site)

    assert list_transfer_failures(site) == []


def add_studies(site, open_transfer, count):
    for _ in range(count):
        receive_instance(site, identity := make_study_identity())
        open_transfer.add_series(identity.study_instance_uid, "1.2.3")


def test_journal_is_replayed_only_after_its_process_has_ended(site):
    add_studies(site, open_transfer := Transfer(site), 1)
    recover_abandoned_transfers(site)
    assert list_transfer_failures(site) == []

    os.close(open_transfer._journal[1])  # as the kernel does when the process is killed
    recover_abandoned_transfers(site)

    assert list_transfer_failures(site) == [(1, None)]
    wait_for_transfers(site)


def test_failures_during_a_database_outage_are_recorded_afterwards(start_listener, monkeypatch):
    def raise_unavailable():
        raise DatabaseUnavailableError("The database is unreachable.")

    site, stored, refused = start_listener(), make_opt_dataset(), make_opt_dataset()
    with ExitStack() as outage:
        with open_raw_client(site) as device:
            device.store_dataset(stored)
            outage.enter_context(monkeypatch.context()).setattr(site, "write", raise_unavailable)
            assert device.store_dataset(refused).Status == 0xA700
        assert list_transfer_failures(site) == []

    def list_recovered_failures():
        recover_abandoned_transfers(site)
        failures = set(list_transfer_failures(site))
        return len(failures) == 3 and failures

    assert wait_until(list_recovered_failures) == {
        (1, None),
        (2, None),
        (2, refused.SOPInstanceUID),
    }


def test_interruption_counts_only_against_recent_studies(site, monkeypatch):
    monkeypatch.setattr(transfer, "MAX_INTERRUPTED_STUDIES", 2)
    add_studies(site, backlog := Transfer(site), 3)
    backlog.close(is_complete=False)
    monkeypatch.setattr(transfer, "PAUSE_SECONDS", 0)
    add_studies(site, clinic_day := Transfer(site), 2)
    clinic_day.close(is_complete=False)

    assert sorted(study_id for study_id, _ in list_transfer_failures(site)) == [2, 3, 5]
