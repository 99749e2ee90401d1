import errno
import logging
import os
import socket
import struct
import subprocess
import threading
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import uid
from pynetdicom import build_context
from pynetdicom.dsutils import encode

from maculink import data_directory
from maculink.demo.datasets import create_study, save_dataset
from maculink.dicom import equipment
from maculink.intake import server
from maculink.intake.server import run_listener
from maculink.job_types import Job, JobType
from maculink.network.associations import PeerError
from maculink_models.errors import MaculinkError
from maculink_models.images import limits
from tests.intake.clients import (
    OPT,
    list_instances,
    list_orphaned_files,
    list_studies,
    make_opt_dataset,
    open_device_association,
    open_raw_client,
    send_instance,
    set_sop_class,
)
from tests.support.external_tools import find_free_port, find_program, wait_until
from tests.support.external_tools import is_listening as is_open

ECHO = build_context("1.2.840.10008.1.1")
HEIDELBERG_PRIVATE = "1.3.6.1.4.1.33437.11.10.240.10"
ACCEPTED, REJECTED, ABORTED = 2, 3, 7


def get_accepted_syntax(site, sop_class, syntaxes):
    with open_device_association(site, [ECHO, build_context(sop_class, syntaxes)]) as association:
        return next((c.transfer_syntax[0] for c in association.accepted_contexts[1:]), None)


def test_dcmtk_store_creates_file_row_and_job(start_listener, any_database, tmp_path):
    site, dataset = start_listener(**any_database), make_opt_dataset(frames=3, side=400)
    address = ["127.0.0.1", str(site.config.listener.port)]
    subprocess.run([find_program("echoscu"), *address], check=True)
    subprocess.run(
        [find_program("storescu"), "-R", *address, save_dataset(dataset, tmp_path / "a")],
        check=True,
    )
    (row,) = list_instances(site)
    stored = pydicom.dcmread(site.data_directory.get_path(row.file))
    assert (stored.PixelData, stored.SOPInstanceUID) == (dataset.PixelData, dataset.SOPInstanceUID)
    assert (row.sender, row.size_bytes) == (
        "STORESCU",
        site.data_directory.get_path(row.file).stat().st_size,
    )
    assert [t.job for t in site.queue.list_unfinished_jobs()] == [Job(JobType.GRADE, str(row.id))]


def test_file_and_directory_are_synced_before_commit(start_listener, monkeypatch):
    site, synced, fsync = start_listener(), [], os.fsync

    def record_fsync(descriptor):
        fsync(descriptor)
        synced.append((os.fstat(descriptor).st_ino, len(list_instances(site))))

    monkeypatch.setattr(data_directory.os, "fsync", record_fsync)
    assert send_instance(site, make_opt_dataset()).Status == 0
    path = site.data_directory.get_path(list_instances(site)[0].file)
    assert {(path.stat().st_ino, 0), (path.parent.stat().st_ino, 0)} <= set(synced)


def test_identical_resend_adds_nothing(start_listener):
    site, dataset = start_listener(), make_opt_dataset()
    assert [send_instance(site, dataset, title).Status for title in ("ONE", "TWO")] == [0, 0]
    assert (len(list_instances(site)), list_orphaned_files(site)) == (1, set())


def test_resend_restores_missing_file(start_listener):
    site, dataset = start_listener(), make_opt_dataset()
    send_instance(site, dataset)
    site.data_directory.delete_file(list_instances(site)[0].file)
    assert send_instance(site, dataset).Status == 0
    (row,) = list_instances(site)
    assert pydicom.dcmread(site.data_directory.get_path(row.file)).PixelData == dataset.PixelData


def test_port_in_use_error_names_the_setting(start_listener, make_site):
    port = start_listener().config.listener.port
    second = run_listener(make_site(listener={"port": port}))
    with pytest.raises(
        MaculinkError, match=rf"{port}: Address already in use. Change listener.port"
    ):
        second.__enter__()


@pytest.mark.parametrize(
    ("offered", "chosen"),
    [
        ([uid.JPEGBaseline8Bit, uid.JPEG2000Lossless], uid.JPEG2000Lossless),
        ([uid.JPEGLosslessSV1, uid.ExplicitVRLittleEndian], uid.JPEGLosslessSV1),
        ([uid.MPEG2MPML, uid.JPEGBaseline8Bit], uid.JPEGBaseline8Bit),
        ([uid.MPEG2MPML], None),
    ],
)
def test_image_negotiation_prefers_decodable_lossless_syntax(start_listener, offered, chosen):
    assert get_accepted_syntax(start_listener(), OPT, offered) == chosen


def test_undecoded_class_accepts_any_syntax(start_listener):
    site = start_listener()
    assert (
        get_accepted_syntax(site, uid.VideoPhotographicImageStorage, [uid.MPEG2MPML])
        == uid.MPEG2MPML
    )
    assert get_accepted_syntax(site, HEIDELBERG_PRIVATE, ["1.2.3.4"]) == "1.2.3.4"


@pytest.mark.parametrize("service", ["1.2.840.10008.5.1.4.31", "1.2.840.10008.3.1.2.3.3"])
def test_non_storage_service_is_rejected(start_listener, service):
    with (
        pytest.raises(PeerError, match="accepts none"),
        open_device_association(start_listener(), [build_context(service)]),
    ):
        pass


@pytest.mark.parametrize(
    "sop_class", [HEIDELBERG_PRIVATE, uid.RawDataStorage, uid.EncapsulatedPDFStorage]
)
def test_non_image_class_has_no_frame_limit(start_listener, sop_class):
    site, other = start_listener(), set_sop_class(make_opt_dataset(), sop_class)
    other.NumberOfFrames = 5000
    assert send_instance(site, other).Status == 0
    assert [row.sop_class_uid for row in list_instances(site)] == [sop_class]


def test_missing_study_uid_is_refused_only_for_images(start_listener):
    site, palette, image = (
        start_listener(),
        set_sop_class(make_opt_dataset(), uid.ColorPaletteStorage),
        make_opt_dataset(),
    )
    del palette.StudyInstanceUID, image.StudyInstanceUID
    assert send_instance(site, palette).Status == 0
    response = send_instance(site, image)
    assert (response.Status, response.ErrorComment) == (0xC000, "file has no Study Instance UID")
    assert (list_instances(site), list_orphaned_files(site)) == ([], set())


def test_secondary_capture_with_no_study_is_refused(start_listener):
    capture = set_sop_class(make_opt_dataset(), uid.SecondaryCaptureImageStorage)
    del capture.StudyInstanceUID
    assert send_instance(start_listener(), capture).Status == 0xC000


def test_own_result_is_dropped_with_success(start_listener):
    site, result = (
        start_listener(),
        set_sop_class(make_opt_dataset(), uid.SecondaryCaptureImageStorage),
    )
    equipment.set_equipment(result)
    assert send_instance(site, result).Status == 0
    assert (list_studies(site), list_orphaned_files(site)) == ([], set())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("invalid_uid", ["../../../escape", "1.2.03.abc", "1." * 40 + "1"])
def test_invalid_uid_is_stored_unchanged(start_listener, invalid_uid):
    site, dataset = start_listener(), make_opt_dataset()
    dataset.SOPInstanceUID = invalid_uid
    with open_raw_client(site) as device:
        assert device.store_dataset(dataset).Status == 0
    (row,) = list_instances(site)
    assert row.sop_instance_uid == invalid_uid
    assert invalid_uid not in row.file


def test_patient_data_is_not_logged(start_listener, caplog):
    caplog.set_level(logging.DEBUG)
    site, dataset = start_listener(), make_opt_dataset()
    content = encode(dataset, False, True).replace(b"ISO_IR 100", b"Sample^Ann")
    caplog.clear()
    with warnings.catch_warnings(record=True) as raised, open_raw_client(site) as device:
        for data in (content, content[:90], content.replace(b"Sample^Ann", b"ISO_IR 192", 1)):
            device.begin_store("Sample^Anna")
            device.send_fragment(2, data.replace(b"^Anna", b"^Ann\xff"))
            device.read_response()
    assert len(list_instances(site)) == 2
    assert "Refused an instance from 'DEVICE'" in caplog.text
    assert "sample" not in (caplog.text + str([w.message for w in raised])).lower()


class TestOutOfResources:
    def test_store_is_refused_at_disk_reserve(self, start_listener):
        site = start_listener(storage={"reserve_mb": 2**40})
        with open_raw_client(site) as device:
            device.begin_store()
            response = device.read_response()
        assert (response.Status, list_orphaned_files(site)) == (0xA700, set())
        assert "free-space reserve" in response.ErrorComment

    def test_reserve_is_checked_while_streaming(self, start_listener, monkeypatch):
        site, has_space = start_listener(), iter([True, False])
        monkeypatch.setattr(site, "has_free_space", lambda: next(has_space))
        with open_raw_client(site) as device:
            device.begin_store()
            for _ in range(130):
                device.send_fragment(0, bytes(2**17))
            assert (device.read_response().Status, list_orphaned_files(site)) == (0xA700, set())

    @pytest.mark.parametrize("call", ["write", "fsync"])
    def test_full_disk_returns_out_of_resources(self, start_listener, monkeypatch, call):
        def raise_disk_full(*_):
            raise OSError(errno.ENOSPC, "No space left on device")

        site = start_listener()
        with monkeypatch.context() as patch:
            patch.setattr(os, call, raise_disk_full)
            response = send_instance(site, make_opt_dataset())
        assert (response.Status, response.ErrorComment) == (0xA700, "disk is full")
        assert (list_instances(site), list_orphaned_files(site)) == ([], set())
        assert send_instance(site, make_opt_dataset()).Status == 0

    def test_missing_database_returns_out_of_resources(self, start_listener):
        site = start_listener()
        assert send_instance(site, make_opt_dataset()).Status == 0
        site.data_directory.database.unlink()
        response = send_instance(site, make_opt_dataset())
        assert (response.Status, response.ErrorComment) == (0xA700, "database is unavailable")


class TestLimits:
    def test_frame_limit_error_names_the_limit(self, start_listener):
        site, dataset = start_listener(), make_opt_dataset()
        dataset.NumberOfFrames = 5000
        response = send_instance(site, dataset)
        assert response.Status == 0xC100
        assert response.ErrorComment == "image has 5,000 frames, over the limit of 1,024"
        assert (list_instances(site), list_orphaned_files(site)) == ([], set())

    def test_oversized_instance_is_refused_while_streaming(self, start_listener, monkeypatch):
        monkeypatch.setattr(limits, "MAX_OBJECT_BYTES", 2**20)
        site = start_listener()
        with open_raw_client(site) as device:
            device.begin_store()
            for _ in range(9):
                device.send_fragment(0, bytes(2**17))
            response = device.read_response()
            assert (response.Status, list_orphaned_files(site)) == (0xC100, set())
            assert "over the limit of 1 MiB" in response.ErrorComment
            device.send_fragment(2, bytes(2**17))
            assert device.store_dataset(make_opt_dataset()).Status == 0

    def test_instance_is_not_buffered_in_memory(self, start_listener):
        site, block = start_listener(), bytes(2**17)
        with open_raw_client(site) as device:
            device.store_dataset(make_opt_dataset())
            tracemalloc.start()
            device.begin_store()
            device.send_fragment(0, encode(make_opt_dataset(), False, True))
            for _ in range(256):
                device.send_fragment(0, block)
            device.send_fragment(2, block)
            status, (_, peak) = device.read_response().Status, tracemalloc.get_traced_memory()
            tracemalloc.stop()
        assert status == 0
        assert list_instances(site)[1].size_bytes > 32 * 2**20 > 8 * peak

    def test_oversized_pdu_closes_connection(self, start_listener):
        with open_raw_client(start_listener()) as device:
            device.socket.sendall(struct.pack(">BxL", 4, 2**31))
            assert device.read_pdu()[0] is None

    def test_oversized_command_aborts_association(self, start_listener):
        with open_raw_client(start_listener()) as device:
            for _ in range(32):
                device.send_fragment(1, bytes(2**17))
            assert device.read_pdu()[0] == ABORTED


class TestInterruptedConnections:
    @pytest.mark.parametrize(
        "ending", [b"", b"\7\0\0\0\0\4\0\0\0\0", b"\5\0\0\0\0\4\0\0\0\0", b"\4\0\0\0\1\0half"]
    )
    def test_interrupted_c_store_removes_temporary_file(self, start_listener, ending):
        site = start_listener()
        with open_raw_client(site) as device:
            device.begin_store()
            device.send_fragment(0, encode(make_opt_dataset(), False, True))
            wait_until(lambda: list_orphaned_files(site))
            device.socket.sendall(ending)
        wait_until(lambda: not list_orphaned_files(site))
        assert list_instances(site) == []

    def test_stall_inside_pdu_times_out(self, start_listener, monkeypatch):
        monkeypatch.setattr(server, "TIMEOUT_SECONDS", 0.3)
        with open_raw_client(start_listener(), is_associated=False) as device:
            device.socket.sendall(b"\1\0\0\0\1\0half")
            assert device.read_pdu()[0] is None

    def test_random_bytes_store_nothing(self, start_listener):
        site = start_listener()

        @settings(max_examples=25)
        @given(st.sampled_from([None, 0, 1, 2, 3]), st.binary(max_size=40), st.booleans())
        def send_noise(control, noise, associated):
            with open_raw_client(site, associated) as device:
                device.socket.sendall(noise) if control is None else device.send_fragment(
                    control, noise
                )
                device.socket.shutdown(socket.SHUT_WR)
                while device.read_pdu()[0]:
                    pass

        send_noise()
        assert send_instance(site, make_opt_dataset()).Status == 0
        assert (len(list_instances(site)), list_orphaned_files(site)) == (1, set())


class TestAccessControl:
    SENDERS = (
        {"ae_title": "DEVICE", "host": "127.0.0.0/31"},
        {"ae_title": "OLD CAMERA", "host": "127.0.0.1", "secondary_capture": True},
    )

    def test_unlisted_ae_title_is_rejected(self, start_listener):
        site = start_listener(senders=self.SENDERS)
        with pytest.raises(PeerError, match="Calling AE title not recognised"):
            send_instance(site, make_opt_dataset(), "STRANGER")
        assert send_instance(site, make_opt_dataset(), "DEVICE").Status == 0

    def test_listed_ae_title_is_rejected_from_other_address(self, start_listener):
        with open_raw_client(
            start_listener(senders=self.SENDERS), is_associated=False, source="127.0.0.2"
        ) as device:
            assert device.request_association() == REJECTED

    def test_unlisted_addresses_do_not_exhaust_sender_connection_slots(
        self, start_listener, monkeypatch
    ):
        monkeypatch.setattr(server, "_SPARE_CONNECTIONS", 1)
        site = start_listener(senders=self.SENDERS)
        with (
            open_raw_client(site, False, "127.0.0.2"),
            open_raw_client(site, False, "127.0.0.3") as refused,
        ):
            assert refused.read_pdu()[0] is None
            assert send_instance(site, make_opt_dataset()).Status == 0

    def test_secondary_capture_flag_follows_sender_setting(self, start_listener):
        site = start_listener(senders=self.SENDERS)
        for title in ("DEVICE", "OLD CAMERA"):
            send_instance(
                site, set_sop_class(make_opt_dataset(), uid.SecondaryCaptureImageStorage), title
            )
        assert [row.secondary_capture for row in list_instances(site)] == [False, True]

    def test_association_limit_rejects_transiently(self, start_listener):
        site = start_listener(listener={"max_associations": 1})
        with (
            open_raw_client(site),
            pytest.raises(PeerError, match="limit exceeded"),
        ):
            send_instance(site, make_opt_dataset())

        def is_accepted():
            with open_raw_client(site, is_associated=False) as device:
                return device.request_association() == ACCEPTED

        wait_until(is_accepted)

    def test_concurrent_senders_create_one_study(self, start_listener, any_database):
        site, study, barrier = start_listener(**any_database), create_study(), threading.Barrier(20)

        def send_from_device(dataset):
            with open_raw_client(site) as peer:
                barrier.wait()
                return peer.store_dataset(dataset).Status

        with ThreadPoolExecutor(20) as pool:
            assert (
                list(pool.map(send_from_device, [make_opt_dataset(study) for _ in range(20)]))
                == [0] * 20
            )
        assert (len(list_studies(site)), len(list_instances(site)), list_orphaned_files(site)) == (
            1,
            20,
            set(),
        )


def test_shutdown_completes_instance_in_transit(make_site, monkeypatch):
    monkeypatch.setattr(server, "_DRAIN_IDLE_SECONDS", 0)
    monkeypatch.setattr(server, "DRAIN_SECONDS", 200)
    site, content = (
        make_site(listener={"port": find_free_port()}),
        encode(make_opt_dataset(), False, True),
    )
    running = run_listener(site)
    running.__enter__()
    with open_raw_client(site) as idle, open_raw_client(site) as busy, ThreadPoolExecutor() as pool:
        busy.begin_store()
        busy.send_fragment(0, content[:100])
        wait_until(lambda: list_orphaned_files(site))
        stopped = pool.submit(running.__exit__, None, None, None)
        assert idle.read_pdu()[0] is None
        assert not is_open(site.config.listener.port)
        busy.send_fragment(2, content[100:])
        assert busy.read_response().Status == 0
        stopped.result()
    assert (len(list_instances(site)), list_orphaned_files(site)) == (1, set())


def test_large_pdu_and_tcp_nodelay_are_set(start_listener):
    with open_device_association(start_listener(), [ECHO]) as association:
        assert association.acceptor.maximum_length == association.requestor.maximum_length == 2**18
        assert association.dul.socket.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
