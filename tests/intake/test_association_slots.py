"""Idle associations and connections cannot lock a sender out."""

from contextlib import ExitStack

import pytest

from maculink.intake import association_slots, server
from maculink.network.associations import PeerError
from tests.intake.clients import make_opt_dataset, open_raw_client, send_instance

RELEASE_REQUEST = 5


def test_sender_that_holds_every_slot_loses_its_oldest_idle_one(start_listener):
    site = start_listener(listener={"max_associations": 3})
    with ExitStack() as stack:
        oldest, *others = [stack.enter_context(open_raw_client(site)) for _ in range(3)]

        assert send_instance(site, make_opt_dataset(), "CAMERA").Status == 0

        assert oldest.read_pdu()[0] == RELEASE_REQUEST
        assert [device.store_dataset(make_opt_dataset()).Status for device in others] == [0, 0]


def test_active_associations_are_not_evicted(start_listener, monkeypatch):
    monkeypatch.setattr(association_slots, "_ACTIVE_SECONDS", 1000)
    monkeypatch.setattr(association_slots, "IDLE_EVICTION_SECONDS", 1000)
    site = start_listener(listener={"max_associations": 2})
    with open_raw_client(site) as first, open_raw_client(site) as second:
        for device in (first, second):
            device.store_dataset(make_opt_dataset())
        with pytest.raises(PeerError, match="limit exceeded"):
            send_instance(site, make_opt_dataset(), "CAMERA")


def test_long_idle_association_yields_even_to_its_own_sender(start_listener, monkeypatch):
    monkeypatch.setattr(association_slots, "IDLE_EVICTION_SECONDS", 0)
    site = start_listener(listener={"max_associations": 1})
    with open_raw_client(site):
        assert send_instance(site, make_opt_dataset()).Status == 0


def test_connections_without_an_association_do_not_block_a_sender(start_listener, monkeypatch):
    monkeypatch.setattr(server, "_SPARE_CONNECTIONS", 1)
    site = start_listener(listener={"max_associations": 2})
    with ExitStack() as stack:
        associated = stack.enter_context(open_raw_client(site))
        oldest, _ = [stack.enter_context(open_raw_client(site, False)) for _ in range(2)]

        assert send_instance(site, make_opt_dataset()).Status == 0

        assert oldest.read_pdu()[0] is None
        assert associated.store_dataset(make_opt_dataset()).Status == 0
