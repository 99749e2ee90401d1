import subprocess
import sys

import pytest

from maculink.db.models.studies import AuditEntry, Grade
from maculink.demo.datasets import create_study
from maculink.domain.identity import PatientIdentity
from maculink.job_types import Job, JobPriority, JobType
from maculink_models.runtime.bundle import open_default_bundle
from maculink_models.types import Kind
from tests.support.external_tools import wait_until
from tests.support.factories import load_rows
from tests.support.job_runner import copy_bundle_with_threshold, make_synthetic_scan, spool_dataset
from tests.support.service_process import (
    ServiceProcess,
    StoreScpProcess,
    run_maculink,
)


def test_demo_shows_every_urgency_and_saves_images(tmp_path):
    result = run_maculink("demo", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    cells = [line.split("│") for line in result.stdout.splitlines() if "│" in line]
    urgencies = [row[2].strip() for row in cells if row[1].strip()]
    assert urgencies[:5] == ["urgent", "review", "routine", "none", "none"]
    assert urgencies[5:] == ["urgent", "review", "review", "routine", "urgent"]
    for pattern in ("*summary-1.png", "*report.pdf"):
        assert len(list((tmp_path / "maculink-demo").glob(pattern))) == 10


def test_activate_regrade_and_withdraw_with_running_service(tmp_path):
    pacs, identity = StoreScpProcess(tmp_path / "pacs"), create_study(PatientIdentity("P1"))
    service = ServiceProcess(tmp_path, destinations=[pacs.destination])
    sensitive_bundle = copy_bundle_with_threshold(
        open_default_bundle(Kind.OCT), tmp_path / "sensitive", 0
    )
    with pacs.run_server(), service.run_service("listener", "worker"):
        service.send_datasets(make_synthetic_scan(identity))
        service.wait_for_studies(identity)
        assert "none -> urgent" in service.run_command(
            "regrade", "--dry-run", "--bundle", sensitive_bundle.path
        )
        assert len(load_rows(service.site, Grade)) == 1
        assert open_default_bundle(Kind.OCT).version in service.run_command(
            "models", "activate", sensitive_bundle.path
        )
        assert f"{sensitive_bundle.version}  active" in service.run_command("models", "list")
        assert "1 raised" in service.run_command("regrade")
        assert service.wait_for_studies(identity)[0]["urgency"] == "urgent"
        assert "image\t" in service.run_command("withdraw", "1", "--reason", "wrong eye")
        wait_until(lambda: len(list(pacs.directory.glob("SR*"))) == 3, "the retraction")
    assert "No studies yet" in service.run_command("studies")
    assert [entry.action for entry in load_rows(service.site, AuditEntry)][-3:] == [
        "activate",
        "regrade",
        "withdraw",
    ]


def test_live_study_precedes_queued_nightly_jobs(tmp_path):
    service, identity = ServiceProcess(tmp_path, quiet_seconds=0), create_study()
    service.initialize_site()
    with service.site.write() as session:
        for item in range(1000):
            service.site.enqueue(session, Job(JobType.REGRADE, str(item), JobPriority.NIGHTLY))
    spool_dataset(service.site, make_synthetic_scan(identity))
    with service.run_service("worker"):
        service.wait_for_studies(identity)
        queued_count = len(service.site.queue.list_unfinished_jobs())
    assert queued_count > 500


@pytest.mark.parametrize("command", [["--help"], ["studies", "--json"]])
def test_quick_commands_import_no_heavy_library(command):
    run_maculink("studies")
    profiled_command = [sys.executable, "-X", "importtime", "-m", "maculink", *command]
    result = subprocess.run(profiled_command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "onnxruntime", "cv2", "pydicom", "dbos", "alembic", "fastapi"}


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["serve", "--config", "absent.toml"], "absent.toml: No such file"),
        (["withdraw", "7", "--reason", "wrong eye"], "There is no study '7'"),
        (["models", "activate", "unheard-of"], "There is no bundle"),
        (["regrade", "--bundle", "oct-default"], "go with --dry-run"),
        (["demo", "--manifest", "absent.csv"], "absent.csv"),
    ],
)
def test_user_error_prints_one_line(tmp_path, arguments, expected_text):
    result = run_maculink(*arguments, cwd=tmp_path)
    assert result.returncode == 1
    (line,) = result.stderr.strip().splitlines()
    assert expected_text in line
