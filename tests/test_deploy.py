import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from maculink.cli import app
from maculink.config.settings import load_config
from tests.support.external_tools import find_program

DEPLOY = Path(__file__).parents[1] / "deploy"
UNITS = sorted((DEPLOY / "systemd").iterdir())


def load_services(name):
    return yaml.safe_load((DEPLOY / name).read_text())["services"]


def test_systemd_units_are_valid(tmp_path):
    for unit in UNITS:
        unit_text = unit.read_text().replace("/opt/maculink/bin/maculink", sys.executable)
        (tmp_path / unit.name).write_text(unit_text)
    command = [find_program("systemd-analyze"), "verify", *tmp_path.iterdir()]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "maculink" not in result.stderr


def test_service_unit_stays_hardened():
    command = [find_program("systemd-analyze"), "security", "--offline=true", "--threshold=20"]
    assert subprocess.run([*command, DEPLOY / "systemd/maculink.service"]).returncode == 0


def test_units_and_containers_run_existing_commands():
    lines = "".join(unit.read_text() for unit in UNITS).replace("\\\n", "").splitlines()
    commands = [shlex.split(line)[1:] for line in lines if line.startswith("ExecStart=")]
    commands += [
        service["command"]
        for service in load_services("compose.yaml").values()
        if "command" in service
    ]
    assert len(commands) == 5
    for command in commands:
        # With its config file missing, a command stops once its arguments have been accepted.
        result = CliRunner().invoke(app, [*command, "--config", "/nowhere/maculink.toml"])
        assert "Cannot read the config file" in str(result.exception)


@pytest.mark.parametrize("name", ["compose.yaml", "compose.orthanc.yaml"])
def test_containers_publish_on_loopback_with_no_default_password(name):
    for service in load_services(name).values():
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", []))
        for key, value in service.get("environment", {}).items():
            assert "PASSWORD:?" in value or not key.endswith(("PASSWORD", "USERS"))


def test_orthanc_settings_match_compose_file():
    (pacs,) = load_config(DEPLOY / "orthanc.toml").destinations
    orthanc = load_services("compose.orthanc.yaml")["orthanc"]
    assert f"{pacs.host}:{pacs.port}:4242" in orthanc["ports"]
    assert pacs.ae_title == orthanc["environment"]["ORTHANC__DICOM_AET"]
