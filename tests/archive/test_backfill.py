import json
from dataclasses import replace

import numpy as np
import pytest
from pydicom import dcmread, uid
from sqlalchemy import update
from typer.testing import CliRunner

from maculink.archive import backfill as archive
from maculink.archive.backfill import fetch_study
from maculink.cli import app
from maculink.db.models.studies import Instance
from maculink.demo.datasets import (
    SAMPLE_PATIENT,
    build_photograph,
    create_study,
    split_into_instances,
)
from maculink.dicom import equipment
from maculink.intake import spool
from maculink.job_types import JobPriority
from maculink.studies.withdrawal import withdraw_study
from maculink_models.errors import MaculinkError
from tests.delivery.factories import list_deliveries
from tests.intake.clients import (
    list_instances,
    list_orphaned_files,
    list_studies,
    list_transfer_failures,
    make_opt_dataset,
    send_instance,
    set_sop_class,
)
from tests.support.external_tools import find_free_port
from tests.support.job_runner import run_queued_jobs
from tests.support.orthanc import run_orthanc

SENDERS = [{"ae_title": "DEVICE", "host": "127.0.0.1"}]


@pytest.fixture(autouse=True)
def _disable_headroom(monkeypatch):
    monkeypatch.setattr(archive, "HEADROOM_BYTES", 0)


@pytest.fixture(params=["get", "move"])
def site(request, start_listener, orthanc):
    site = start_listener(senders=SENDERS, archive=orthanc.peer | {"retrieve": request.param})
    orthanc.register_modality("MACULINK", site.config.listener.port)
    return site


@pytest.fixture
def received_uids(monkeypatch):
    """The UID of every instance that crosses the network, kept or not."""
    uids, extract_header = [], spool.extract_header

    def record_header(file):
        uids.append(file.sop_instance_uid)
        return extract_header(file)

    monkeypatch.setattr(spool, "extract_header", record_header)
    return uids


def run_backfill(site, since="2024-03-01", options=()):
    lines = [f"data_dir = {json.dumps(str(site.data_directory.root))}"]
    lines.append(f'mode = "{site.config.mode}"')
    for name in ("archive", "listener", "storage"):
        if section := getattr(site.config, name):
            values = section.model_dump(exclude_none=True).items()
            lines += [f"[{name}]", *(f"{key} = {json.dumps(value)}" for key, value in values)]
    for destination in site.config.destinations:
        lines.append("[[destinations]]")
        values = destination.model_dump(exclude_none=True).items()
        lines += [f"{key} = {json.dumps(value)}" for key, value in values]
    file = site.data_directory.root / "maculink.toml"
    file.write_text("\n".join(lines))
    arguments = ["backfill", "--since", since, "--until", "2024-04-30", "--config", str(file)]
    return CliRunner().invoke(app, [*arguments, *options])


def upload_datasets(orthanc, *datasets):
    for dataset in datasets:
        orthanc.upload_dataset(dataset)
    return [dataset.SOPInstanceUID for dataset in datasets]


def remove_files(site, *uids):
    for row in list_instances(site):
        if row.sop_instance_uid in uids:
            site.data_directory.delete_file(row.file)
    with site.write() as session:
        session.execute(
            update(Instance).where(Instance.sop_instance_uid.in_(uids)).values(file=None)
        )


def test_eye_studies_are_retrieved_newest_first(site, orthanc, received_uids):
    march, april = create_study(date="20240301"), create_study(date="20240430")
    photo = build_photograph(np.zeros((16, 16, 3), np.uint8), april)
    expected_uids = upload_datasets(
        orthanc, photo, make_opt_dataset(create_study(date="20240402")), make_opt_dataset(march)
    )
    result = set_sop_class(make_opt_dataset(march), uid.SecondaryCaptureImageStorage)
    equipment.set_equipment(result)
    chest = set_sop_class(make_opt_dataset(create_study(date="20240310")), uid.CTImageStorage)
    chest.Modality = "CT"
    upload_datasets(orthanc, result, chest, make_opt_dataset(create_study(date="20240229")))
    run = run_backfill(site)
    assert run.exit_code == 0, run.exception
    assert "3 pulled" in run.stdout
    assert received_uids == [row.sop_instance_uid for row in list_instances(site)] == expected_uids
    assert (
        dcmread(site.data_directory.get_path(list_instances(site)[0].file)).PixelData
        == photo.PixelData
    )
    assert {(study.backfilled, study.is_open) for study in list_studies(site)} == {(True, False)}
    assert {queued.job.priority for queued in site.queue.list_unfinished_jobs()} == {
        JobPriority.NIGHTLY
    }


def test_resumes_within_a_study(site, orthanc, received_uids, monkeypatch):
    bscans = split_into_instances(make_opt_dataset(create_study(date="20240301"), frames=5))
    expected_uids = upload_datasets(orthanc, *bscans)
    with monkeypatch.context() as patch:
        patch.setattr(type(site), "has_free_space", lambda site: len(received_uids) < 2)
        assert isinstance(run_backfill(site).exception, MaculinkError)
    assert len(list_instances(site)) == 2
    assert list_transfer_failures(site)
    assert "1 pulled" in run_backfill(site).stdout
    assert list_transfer_failures(site) == []
    assert "0 pulled, 1 with nothing new" in run_backfill(site).stdout
    assert (sorted(received_uids), list_orphaned_files(site)) == (sorted(expected_uids), set())


def test_withdrawn_study_is_not_retrieved(site, orthanc):
    dataset = make_opt_dataset(create_study(date="20240301"))
    upload_datasets(orthanc, dataset)
    send_instance(site, dataset)
    withdraw_study(site, list_studies(site)[0].id, "tester", "wrong patient")
    assert "1 withdrawn" in run_backfill(site).stdout
    archive_again = send_instance(site, dataset, originator_aet="MACULINK", originator_id=1)
    assert (archive_again.Status, len(list_studies(site)), list_orphaned_files(site)) == (
        0,
        1,
        set(),
    )


def test_removed_images_are_restored_after_patient_correction(site, orthanc, received_uids):
    bscans = split_into_instances(make_opt_dataset(study := create_study(), frames=3))
    for dataset in bscans:
        send_instance(site, dataset)
        dataset.IssuerOfPatientID = "HOSPITAL"
    _, *removed = upload_datasets(orthanc, *bscans)
    remove_files(site, *removed)
    received_uids.clear()
    assert fetch_study(site, study.study_instance_uid) == 2
    assert (sorted(received_uids), len(list_studies(site))) == (sorted(removed), 1)
    kept = [
        dcmread(site.data_directory.get_path(row.file)).PixelData for row in list_instances(site)
    ]
    assert kept == [dataset.PixelData for dataset in bscans]


def test_images_missing_from_archive_raise_error(site):
    send_instance(site, dataset := make_opt_dataset())
    remove_files(site, dataset.SOPInstanceUID)
    with pytest.raises(MaculinkError, match="lacks 1 of the study's images"):
        fetch_study(site, dataset.StudyInstanceUID)


def test_result_limits_at_every_level_lose_nothing(make_site):
    with run_orthanc(LimitFindResults=2, LimitFindInstances=2) as orthanc:
        day = create_study(replace(SAMPLE_PATIENT, id="2"), "20240305")
        hours = [replace(create_study(date="20240305"), time=f"1{n}0000") for n in range(4)]
        bscans = split_into_instances(make_opt_dataset(create_study(date="20240306"), frames=3))
        expected_uids = upload_datasets(
            orthanc, *map(make_opt_dataset, [day, day, day, *hours]), *bscans
        )
        site = make_site(archive=orthanc.peer)
        assert run_backfill(site).exit_code == 0
    assert sorted(row.sop_instance_uid for row in list_instances(site)) == sorted(expected_uids)


def test_failed_study_does_not_stop_the_others(make_site, orthanc):
    site = make_site(archive=orthanc.peer)
    huge, plain = (
        make_opt_dataset(create_study(date="20240302")),
        make_opt_dataset(create_study(date="20240301")),
    )
    huge.NumberOfFrames = 5000
    upload_datasets(orthanc, huge, plain)
    run = run_backfill(site)
    assert "are incomplete" in str(run.exception)
    assert f"{huge.StudyInstanceUID}': An instance was refused: the image has 5,000" in run.stderr
    assert [row.sop_instance_uid for row in list_instances(site)] == [plain.SOPInstanceUID]


def test_unrequested_instance_from_archive_is_refused(start_listener, orthanc):
    site = start_listener(senders=SENDERS, archive=orthanc.peer | {"retrieve": "move"})
    assert send_instance(site, make_opt_dataset(), "ORTHANC").Status == 0x0124
    assert (
        send_instance(
            site, make_opt_dataset(), "ORTHANC", originator_aet="VIEWER", originator_id=1
        ).Status
        == 0x0124
    )
    assert list_instances(site) == []


def test_fatal_errors_name_the_cause(make_site, orthanc, monkeypatch):
    upload_datasets(orthanc, make_opt_dataset(create_study(date="20240301")))
    moving = {"archive": orthanc.peer | {"retrieve": "move"}, "listener": {"ae_title": "UNKNOWN"}}
    for settings, since, expected_error in (
        ({}, "2024-03-01", "No [archive] is set"),
        ({"archive": orthanc.peer}, "2024-05-01", "--since must lie between"),
        (
            {"archive": orthanc.peer | {"port": find_free_port()}},
            "2024-03-01",
            "Connection refused",
        ),
        (moving, "2024-03-01", "It must know UNKNOWN"),
    ):
        run = run_backfill(make_site(**settings), since)
        assert isinstance(run.exception, MaculinkError)
        assert expected_error in f"{run.stderr} {run.exception}"
    monkeypatch.setattr(archive, "HEADROOM_BYTES", 2**60)
    assert "kept for new studies" in str(run_backfill(make_site(archive=orthanc.peer)).exception)


def test_reports_are_sent_only_with_send_reports(make_site, orthanc):
    settings = {"archive": orthanc.peer, "destinations": [{"name": "pacs"} | orthanc.peer]}
    site = make_site(**settings)
    upload_datasets(orthanc, make_opt_dataset(create_study(date="20240301")))
    run_backfill(site)
    run_queued_jobs(site)
    assert ([study.state for study in list_studies(site)], list_deliveries(site)) == (["done"], [])

    upload_datasets(orthanc, make_opt_dataset(create_study(date="20240302")))
    assert run_backfill(site, options=["--send-reports"]).exit_code == 0
    run_queued_jobs(site)
    assert sorted(row.study_id for row in list_deliveries(site)) == [1, 2]

    refused = run_backfill(make_site(mode="silent", **settings), options=["--send-reports"])
    assert 'mode = "silent"' in str(refused.exception)
