"""Retrieval from archives that leave out what the standard makes optional."""

from types import SimpleNamespace

import pytest
from pydicom import uid

from maculink.archive import backfill, client, retrieve
from maculink.archive.backfill import Backfill, RetrievalStatus
from maculink.archive.query import ArchivedStudy
from maculink.demo.datasets import create_study, split_into_instances
from maculink.network.pynetdicom_patches import BlockingDimseProvider
from tests.archive.mock_archive import run_mock_archive
from tests.intake.clients import (
    list_instances,
    list_studies,
    list_transfer_failures,
    make_opt_dataset,
    send_instance,
    set_sop_class,
)
from tests.support.external_tools import find_free_port
from tests.support.factories import make_study_identity, receive_instance


@pytest.fixture(autouse=True)
def _disable_headroom(monkeypatch):
    monkeypatch.setattr(backfill, "HEADROOM_BYTES", 0)


def retrieve_study(site, dataset):
    return Backfill(site).retrieve_study(ArchivedStudy("", "", dataset.StudyInstanceUID))


def make_study_with_unlisted_class():
    """Return an object that C-GET does not negotiate, and a scan, both with Modality OPT."""
    study = create_study()
    thickness_map = set_sop_class(make_opt_dataset(study), uid.OphthalmicThicknessMapStorage)
    return thickness_map, make_opt_dataset(study)


@pytest.mark.parametrize("senders", [[], [{"ae_title": "DEVICE", "host": "127.0.0.1"}]])
def test_move_needs_no_move_originator(start_listener, senders):
    port, dataset = find_free_port(), make_opt_dataset()
    with run_mock_archive([dataset], listener_port=port) as archive:
        site = start_listener(
            {"port": port}, senders=senders, archive=archive | {"retrieve": "move"}
        )
        assert retrieve_study(site, dataset).status is RetrievalStatus.RETRIEVED

    assert [(study.backfilled, study.is_open) for study in list_studies(site)] == [(True, False)]
    send_instance(site, make_opt_dataset(list_studies(site)[0].identity))
    assert not list_studies(site)[0].backfilled


def test_move_without_pending_responses_waits_while_instances_arrive(site):
    identity = make_study_identity()
    should_extend = client._create_progress_check(site, identity.study_instance_uid)
    timeouts_before_failure = range(client.MOVE_TIMEOUT_FACTOR - 1)

    assert all(should_extend() for _ in timeouts_before_failure)
    receive_instance(site, identity)
    assert should_extend()
    assert all(should_extend() for _ in timeouts_before_failure)
    assert not should_extend()


def test_response_timeout_is_extended_while_the_callback_allows():
    provider = BlockingDimseProvider(SimpleNamespace(dimse_timeout=0))
    decisions = [True, True, False]
    provider.should_extend_timeout = lambda: decisions.pop(0)

    assert (provider.get_msg(block=True), decisions) == ((None, None), [])


@pytest.mark.parametrize("lists_classes", [True, False])
def test_get_succeeds_despite_an_unlisted_class(make_site, lists_classes):
    _, scan = datasets = make_study_with_unlisted_class()
    with run_mock_archive(datasets, lists_classes=lists_classes) as archive:
        result = retrieve_study(site := make_site(archive=archive), scan)

    assert result.status is RetrievalStatus.RETRIEVED, result
    assert scan.SOPInstanceUID in [row.sop_instance_uid for row in list_instances(site)]
    assert list_transfer_failures(site) == []


def test_orthanc_without_counts_gives_the_scans_beside_an_unlisted_class(
    make_site, orthanc, monkeypatch
):
    monkeypatch.setattr(retrieve, "get_count", lambda match, keyword: None)
    _, scan = datasets = make_study_with_unlisted_class()
    for dataset in datasets:
        orthanc.upload_dataset(dataset)

    result = retrieve_study(site := make_site(archive=orthanc.peer), scan)

    assert result.status is RetrievalStatus.RETRIEVED, result
    assert [row.sop_instance_uid for row in list_instances(site)] == [scan.SOPInstanceUID]


def test_incomplete_retrieval_counts_against_the_study_until_it_is_resumed(make_site):
    bscans = split_into_instances(make_opt_dataset(frames=2))
    unavailable_uids = {bscans[1].SOPInstanceUID}
    with run_mock_archive(bscans, lists_classes=True, unavailable_uids=unavailable_uids) as archive:
        site = make_site(archive=archive)
        assert retrieve_study(site, bscans[0]).status is RetrievalStatus.FAILED
        assert list_transfer_failures(site) == [(1, None)]

        unavailable_uids.clear()
        assert retrieve_study(site, bscans[0]).status is RetrievalStatus.RETRIEVED

    assert list_transfer_failures(site) == []
