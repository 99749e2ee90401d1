import json
import socket

import pytest
import typer
from typer.testing import CliRunner

from maculink.cli import check
from maculink.config.settings import Config
from maculink.db.models.operations import BundleActivation, ProcessHeartbeat
from maculink.jobs.deliver import run_delivery_job
from maculink.monitoring import preflight
from maculink_models.errors import MaculinkError
from tests.delivery.factories import queue_report
from tests.delivery.mock_servers import SC, SR, MockHttpHandler, MockMllpHandler, run_receiver
from tests.support.external_tools import find_free_port


@pytest.fixture
def run(tmp_path):
    """Checks a site, without loading its models. Gives "verdict: text" by name."""

    def run_checks(**settings):
        defaults = {
            "data_dir": tmp_path / "data",
            "listener": {"port": find_free_port()},
            "web": {"port": find_free_port()},
            "workers": {"count": 0},
            "storage": {"reserve_mb": 0},
        }
        results = preflight.check_site(Config.model_validate(defaults | settings), None)
        return {result.name: f"{result.verdict}: {result.text}" for result in results}

    return run_checks


def run_command(tmp_path, settings, *options):
    file = tmp_path / "site.toml"
    file.write_text(
        f'data_dir = "data"\nlistener.port = {find_free_port()}\nweb.port = {find_free_port()}\n'
        f"storage.reserve_mb = 0\n{settings}"
    )
    file.chmod(0o644)
    (app := typer.Typer()).command()(check.run_checks)
    return CliRunner().invoke(app, ["--config", str(file), *options])


def test_new_site_passes_without_being_created(tmp_path):
    result = run_command(tmp_path, 'workers.device = "cpu"', "--json")

    lines = {line["name"]: line for line in map(json.loads, result.stdout.splitlines())}
    assert {line["verdict"] for line in lines.values()} == {"ok"}, lines
    assert lines["device"]["text"] == "The models load on cpu."
    assert result.exit_code == 0
    assert not (tmp_path / "data").exists()


def test_failed_checks_are_listed(tmp_path):
    hook = f'name = "hook", url = "http://127.0.0.1:{find_free_port()}/hunter2", secret = "hunter2"'

    result = run_command(tmp_path, f'workers.device = "cuda:99"\nalerts = [{{{hook}}}]')

    assert result.exit_code == 1
    assert "device, alerts hook." in result.stderr
    assert "nvidia-smi" in result.stdout
    assert "Connection refused" in result.stdout
    assert "chmod o-r" in result.stdout
    assert "hunter2" not in result.output


def test_invalid_config_raises_one_error(tmp_path):
    result = run_command(tmp_path, "quiet_second = 1")

    assert isinstance(result.exception, MaculinkError)
    assert "did you mean 'quiet_seconds'" in str(result.exception)


def test_empty_postgresql_database_is_not_migrated(run, postgres_url):
    for _ in range(2):
        assert "will be set up" in run(database_url=postgres_url)["database"]


def test_database_error_omits_password(run):
    results = run(database_url=f"postgresql://me:hunter2@127.0.0.1:{find_free_port()}/none")

    assert results["database"].startswith("failed: Cannot use the database")
    assert "hunter2" not in str(results)


def test_missing_database_with_images_fails(run, site):
    site.data_directory.write_file("spool", b"an image")
    assert run(data_dir=site.data_directory.root)["database"].endswith("is up to date.")
    site.close()
    site.data_directory.database.unlink()

    assert "restore a backup" in run(data_dir=site.data_directory.root)["database"]
    assert not site.data_directory.database.exists()


def test_failed_deliveries_are_reported(run, site, pacs):
    queue_report(site)
    pacs.start(classes=(SC,))
    run_delivery_job(site, "pacs")

    assert "deliveries have failed: 1" in run(data_dir=site.data_directory.root)["database"]


def test_insecure_or_unwritable_directory_fails(run, site, tmp_path):
    site.data_directory.root.chmod(0o755)
    (tmp_path / "file").touch()

    assert run(data_dir=site.data_directory.root)["data folder"].startswith("failed: Other users")
    assert run(data_dir=tmp_path / "file" / "x")["data folder"].startswith("failed: Cannot write")


def test_disk_at_reserve_fails(run):
    assert run(storage={"reserve_mb": 10**12})["disk"].startswith("failed")


def test_occupied_port_fails_unless_maculink_owns_it(run, site):
    with socket.create_server(("127.0.0.1", 0)) as occupied:
        settings = {
            "data_dir": site.data_directory.root,
            "listener": {"port": occupied.getsockname()[1]},
        }
        assert "another program has that port" in run(**settings)["listener"]
        with site.write() as session:
            session.add(
                ProcessHeartbeat(name="l", role="listener", host=socket.gethostname(), pid=1)
            )
        assert run(**settings)["listener"].startswith("ok: Maculink is running")


def test_active_bundle_is_checked(run, site):
    with site.write() as session:
        session.add(BundleActivation(kind="oct", bundle="ours", version="0123456789ab", actor="me"))

    results = run(data_dir=site.data_directory.root)["oct bundle"]

    assert results.startswith("failed")
    assert "0123456789ab" in results


@pytest.mark.parametrize(
    ("peer", "settings", "expected_line"),
    [
        ({"classes": (SR, SC)}, {}, "ok: PACS at {} accepts reports and images, in single frames."),
        ({"classes": (SC,)}, {}, "failed: PACS at {} does not accept Comprehensive SR"),
        ({}, {"commitment": True}, "failed: PACS at {} does not accept Storage Commitment"),
        ({"callers": ["OTHER"]}, {}, "failed: PACS at {} rejected the association: Calling AE"),
    ],
)
def test_pacs_check_stores_nothing(run, pacs, peer, settings, expected_line):
    pacs.start(**peer)

    results = run(destinations=[pacs.to_settings(**settings)])

    assert results["destination pacs"].startswith(expected_line.format(f"127.0.0.1:{pacs.port}"))
    assert pacs.received_bytes == []


def test_orthanc_passes_in_every_role(run, orthanc):
    results = run(
        destinations=[
            {"name": "dicom", "commitment": True} | orthanc.peer,
            {"name": "web", "url": orthanc.dicomweb_url},
            {"name": "wrong", "url": f"{orthanc.dicomweb_url}-typo"},
        ],
        archive=orthanc.peer,
    )

    names = ("destination dicom", "destination web", "archive", "destination wrong")
    assert [results[name].split(":")[0] for name in names] == ["ok", "ok", "ok", "failed"], results
    assert orthanc.download_datasets() == []


def test_archive_without_retrieve_service_fails(run, pacs):
    pacs.start(classes=("1.2.840.10008.5.1.4.1.2.2.1",))
    archive = {"host": "127.0.0.1", "port": pacs.port, "ae_title": "PACS"}

    assert "GET. Allow that there, or change archive.retrieve" in run(archive=archive)["archive"]


def test_alert_channel_check_sends_nothing(run):
    with run_receiver(MockMllpHandler, print) as ehr, run_receiver(MockHttpHandler, print) as hook:
        results = run(
            alerts=[
                {"name": "ehr", "host": "127.0.0.1", "port": ehr.port},
                {"name": "hook", "url": hook.get_url(), "secret": "s3cret"},
            ]
        )

    assert (results["alerts ehr"][:2], results["alerts hook"][:2]) == ("ok", "ok")
    assert ehr.requests == hook.requests == []
