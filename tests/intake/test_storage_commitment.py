import queue

import pytest
from pydicom import Dataset
from pynetdicom import AE, build_context, evt

from maculink.config.settings import ClientTls
from maculink.db.models.studies import DeliveryState
from maculink.intake import storage_commitment
from maculink.jobs.deliver import run_delivery_job
from maculink.network.associations import PeerError
from maculink.network.service_classes import STORAGE_COMMITMENT
from maculink.network.tls import create_server_context
from maculink.studies.withdrawal import withdraw_study
from tests.delivery.factories import get_single_delivery, queue_report
from tests.intake.clients import (
    OPT,
    list_instances,
    list_orphaned_files,
    make_opt_dataset,
    open_device_association,
    send_instance,
)
from tests.support.external_tools import find_free_port, wait_until

INSTANCE = "1.2.840.10008.1.20.1.1"
CONTEXTS = [build_context(STORAGE_COMMITMENT)]


def build_request(*references):
    request = Dataset()
    request.TransactionUID = "1.2.3.4"
    request.ReferencedSOPSequence = [Dataset() for _ in references]
    for item, reference in zip(request.ReferencedSOPSequence, references, strict=True):
        item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID = reference
    return request


def send_request(association, request, action=1):
    return association.send_n_action(request, action, STORAGE_COMMITMENT, INSTANCE)[0].Status


class EventReports(queue.SimpleQueue):
    @property
    def handlers(self):
        return [(evt.EVT_N_EVENT_REPORT, self._on_event_report)]

    def _on_event_report(self, event):
        self.put((event.event_type, event.event_information))
        return 0, None


def corrupt_file(site, instance):
    path = site.data_directory.get_path(instance.file)
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


def test_resend_repairs_a_damaged_file_so_that_it_is_committed(start_listener):
    site, reports, dataset = start_listener(), EventReports(), make_opt_dataset()
    send_instance(site, dataset)
    corrupt_file(site, list_instances(site)[0])

    assert send_instance(site, dataset).Status == 0

    with open_device_association(site, CONTEXTS) as association:
        association.bind(*reports.handlers[0])
        send_request(association, build_request((OPT, dataset.SOPInstanceUID)))
        assert reports.get()[0] == 1
    assert (len(list_instances(site)), list_orphaned_files(site)) == (1, set())


def test_only_intact_instances_are_committed(start_listener):
    site, reports = start_listener(), EventReports()
    scans = [make_opt_dataset() for _ in range(5)]
    stored, lost, withdrawn, wrong_class, damaged = (dataset.SOPInstanceUID for dataset in scans)
    for dataset in scans:
        send_instance(site, dataset)
    site.data_directory.delete_file(list_instances(site)[1].file)
    corrupt_file(site, list_instances(site)[4])
    withdraw_study(site, list_instances(site)[2].study_id, "tester", "wrong patient")
    request = build_request(
        *((OPT, u) for u in (stored, lost, withdrawn, damaged, "1.9")), ("1.2.3", wrong_class)
    )
    with open_device_association(site, CONTEXTS) as association:
        association.bind(*reports.handlers[0])
        assert send_request(association, request) == 0
        event_type, report = reports.get()
    assert (event_type, report.TransactionUID) == (2, "1.2.3.4")
    assert [item.ReferencedSOPInstanceUID for item in report.ReferencedSOPSequence] == [
        stored,
        withdrawn,
    ]
    failed = {
        item.ReferencedSOPInstanceUID: item.FailureReason for item in report.FailedSOPSequence
    }
    assert failed == {lost: 0x0112, damaged: 0x0112, "1.9": 0x0112, wrong_class: 0x0119}


def test_result_is_retried_on_new_tls_association(start_listener, tls, monkeypatch, caplog):
    monkeypatch.setattr(storage_commitment, "RELEASE_SECONDS", 100)
    monkeypatch.setattr(storage_commitment, "RETRY_DELAYS_SECONDS", [0.05] * 1000)
    port, reports, dataset, secure = (
        find_free_port(),
        EventReports(),
        make_opt_dataset(),
        ClientTls(**tls.client),
    )
    sender = {"ae_title": "DEVICE", "host": "127.0.0.1", "port": port}
    site = start_listener(listener={"tls": tls.server}, senders=[sender])
    send_instance(site, dataset, tls=secure)
    with open_device_association(site, CONTEXTS, tls=secure) as association:
        assert send_request(association, build_request((OPT, dataset.SOPInstanceUID))) == 0
    wait_until(lambda: "still undelivered" in caplog.text)
    device = AE("DEVICE")
    device.require_called_aet = True
    device.add_supported_context(STORAGE_COMMITMENT, scu_role=False, scp_role=True)
    context = create_server_context(tls.server)
    device.start_server(("127.0.0.1", port), False, context, reports.handlers)
    try:
        event_type, report = reports.get()
    finally:
        device.shutdown()
    assert (event_type, "FailedSOPSequence" in report) == (1, False)


def test_invalid_request_is_refused(start_listener):
    with open_device_association(start_listener(), CONTEXTS) as association:
        assert send_request(association, build_request()) == 0x0115
        assert send_request(association, build_request((OPT, "1.9")), action=2) == 0x0123


def test_orthanc_receives_commitment(start_listener, orthanc):
    site = start_listener(
        senders=[{"ae_title": "ORTHANC", "host": "127.0.0.1", "port": orthanc.port}]
    )
    orthanc.register_modality("MACULINK", site.config.listener.port)
    job = {"Resources": [orthanc.upload_dataset(make_opt_dataset())], "StorageCommitment": True}
    stored = orthanc.http.post("/modalities/MACULINK/store", json=job).raise_for_status().json()
    report = f"/storage-commitment/{stored['StorageCommitmentTransactionUID']}"
    wait_until(lambda: orthanc.http.get(report).json()["Status"] != "Pending")
    assert orthanc.http.get(report).json()["Status"] == "Success"


class TestPacsAsCommitmentProvider:
    @pytest.fixture
    def site(self, start_listener, orthanc):
        return start_listener(
            senders=[{"ae_title": "DEVICE", "host": "127.0.0.1"}],
            destinations=[{"name": "pacs", "commitment": True, **orthanc.peer}],
        )

    def test_result_completes_the_delivery(self, site, orthanc):
        orthanc.register_modality("MACULINK", site.config.listener.port)
        queue_report(site)
        run_delivery_job(site, "pacs")
        wait_until(lambda: get_single_delivery(site).state is DeliveryState.SENT)

    def test_other_services_are_refused(self, site):
        with pytest.raises(PeerError, match="accepts none"):
            send_instance(site, make_opt_dataset(), "ORTHANC")
        with open_device_association(site, CONTEXTS, "ORTHANC") as association:
            assert send_request(association, build_request((OPT, "1.9"))) == 0x0124

    def test_result_from_other_caller_is_refused(self, site):
        with (
            pytest.raises(PeerError, match="rejected"),
            open_device_association(site, CONTEXTS, "STRANGER"),
        ):
            pass
        with open_device_association(
            site, CONTEXTS, "DEVICE", scp_role_classes=[STORAGE_COMMITMENT]
        ) as association:
            report, _ = association.send_n_event_report(
                build_request((OPT, "1.9")), 1, STORAGE_COMMITMENT, INSTANCE
            )
        assert report.Status == 0x0124

    def test_failure_without_instances_is_invalid(self, site):
        with open_device_association(
            site, CONTEXTS, "ORTHANC", scp_role_classes=[STORAGE_COMMITMENT]
        ) as association:
            report, _ = association.send_n_event_report(
                build_request((OPT, "1.9")), 2, STORAGE_COMMITMENT, INSTANCE
            )
        assert report.Status == 0x0115
