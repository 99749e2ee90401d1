import json

import pytest
from typer.testing import CliRunner

from maculink.auth import sessions
from maculink.cli import app
from tests.web.helpers import (
    PASSWORD,
    list_audit_entries,
)


@pytest.fixture
def run_command(site, tmp_path):
    config = tmp_path / "site.toml"
    config.write_text(f'data_dir = "{site.data_directory.root}"')

    def run_command(*arguments, stdin=None):
        return CliRunner().invoke(app, [*arguments, "--config", str(config)], input=stdin)

    return run_command


@pytest.mark.parametrize("saved", ["{}", "{}\n", "\ufeff{}\r\n", "{0}\n{0}\n"])
def test_password_is_read_from_stdin(site, run_command, saved):
    assert run_command("users", "add", "Dr.Lee", stdin=saved.format(PASSWORD)).exit_code == 0
    assert sessions.log_in(site, "dr.lee", PASSWORD, "address")


def test_users_list_role_and_disable(site, run_command):
    run_command("users", "add", "dr.lee", stdin=PASSWORD)
    assert "already a user" in str(run_command("users", "add", "DR.LEE", stdin=PASSWORD).exception)
    assert "no user named" in str(run_command("users", "disable", "dr.li").exception)
    run_command("users", "role", "dr.lee", "administrator")
    run_command("users", "disable", "dr.lee")
    listed = json.loads(run_command("users", "list", "--json").stdout)
    assert listed == {"username": "dr.lee", "role": "administrator", "disabled": True}
    with pytest.raises(sessions.InvalidCredentialsError):
        sessions.log_in(site, "dr.lee", PASSWORD, "address")
    run_command("users", "enable", "dr.lee")
    run_command("users", "password", "dr.lee", stdin="a quite new password")
    assert sessions.log_in(site, "dr.lee", "a quite new password", "address")


def test_audit_records_sudo_user(site, run_command, monkeypatch):
    monkeypatch.setenv("SUDO_USER", "anna")
    run_command("users", "add", "dr.lee", stdin=PASSWORD)
    assert [actor for actor, _, _ in list_audit_entries(site)] == ["anna (command line)"]


def test_token_is_printed_once(site, run_command):
    token = run_command("users", "token", "add", "camera", "--scope", "send").stdout.strip()
    assert sessions.authenticate_token(site, token).name == "token camera"
    assert run_command("users", "token", "list").stdout.split() == ["camera", "send"]
    assert "--user" in str(run_command("users", "token", "add", "x", "--scope", "decide").exception)
    run_command("users", "token", "revoke", "camera")
    assert sessions.authenticate_token(site, token) is None
