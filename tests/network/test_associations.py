"""Requesting associations with peers that misbehave."""

import socket
import threading
from contextlib import contextmanager

import pytest
from pynetdicom import AE, build_context, evt

from maculink.network.associations import (
    PeerError,
    RemoteEntity,
    get_response_status,
    open_association,
)
from tests.intake.clients import OPT, make_opt_dataset
from tests.support.external_tools import find_free_port, wait_until

CONTEXTS = [build_context(OPT)]


@contextmanager
def run_pacs(*handlers):
    entity = AE("PACS")
    entity.add_supported_context(OPT)
    server = entity.start_server(("127.0.0.1", 0), block=False, evt_handlers=list(handlers))
    try:
        yield RemoteEntity("127.0.0.1", server.server_address[1], "PACS", timeout_seconds=1)
    finally:
        entity.shutdown()


def test_refused_connection_names_the_port():
    remote = RemoteEntity("127.0.0.1", find_free_port(), "PACS")
    with pytest.raises(PeerError, match=f"{remote.port}: Connection refused"):
        open_association("US", remote, CONTEXTS).__enter__()


def test_association_request_times_out():
    with socket.create_server(("127.0.0.1", 0)) as silent_server:
        remote = RemoteEntity(
            "127.0.0.1", silent_server.getsockname()[1], "PACS", timeout_seconds=0.2
        )
        with pytest.raises(PeerError, match="sent no DICOM response"):
            open_association("US", remote, CONTEXTS).__enter__()


@pytest.mark.parametrize(("stalls_at", "side"), [(evt.EVT_C_STORE, 16), (evt.EVT_PDU_RECV, 4000)])
def test_stalled_peer_raises_peer_error(stalls_at, side):
    stop_event = threading.Event()

    def stall(event):
        if stalls_at is evt.EVT_C_STORE or event.pdu.pdu_type == 4:
            stop_event.wait()
        return 0

    with run_pacs((stalls_at, stall)) as remote:
        try:
            with open_association("US", remote, CONTEXTS) as association:
                response = association.send_c_store(make_opt_dataset(side=side))
            with pytest.raises(PeerError, match="sent no response in 1 s"):
                get_response_status(response, remote)
        finally:
            stop_event.set()


def test_request_after_abort_raises_peer_error():
    def send_too_late(remote):
        with open_association("US", remote, CONTEXTS) as association:
            association.send_c_store(make_opt_dataset())
            wait_until(lambda: not association.is_established)
            association.send_c_store(make_opt_dataset())

    aborts = (evt.EVT_C_STORE, lambda event: event.assoc.abort())
    with run_pacs(aborts) as remote, pytest.raises(PeerError, match="aborted the association"):
        send_too_late(remote)
