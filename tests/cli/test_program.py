"""Behaviour that all commands share, tested through the real program."""

import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from maculink.cli import app
from maculink.domain.identity import PatientIdentity
from maculink.grading.input_files import find_files
from maculink.grading.model_registry import load_active_bundles
from maculink.worklist.listing import list_configured_studies, list_studies
from tests.backup.helpers import write_config_file
from tests.support.service_process import run_maculink
from tests.web.helpers import create_scanned_study


@pytest.mark.parametrize(
    ("arguments", "status", "expected_text"),
    [
        ("grde", 2, "Did you mean 'grade'"),
        ("grade scan.png --as retina", 2, "'retina' is not one of 'oct', 'fundus'"),
        ("demo --out notes.txt", 1, "Cannot write in notes.txt: it is a file"),
    ],
)
def test_usage_error_prints_one_line(tmp_path, arguments, status, expected_text):
    (tmp_path / "notes.txt").touch()
    result = run_maculink(*arguments.split(), cwd=tmp_path)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (status, "")
    assert expected_text in line


def test_group_without_command_prints_only_help():
    result = run_maculink("users")
    assert "token" in result.stdout
    assert result.stderr == ""


def test_missing_extra_is_named_in_one_line(tmp_path):
    (tmp_path / "m.csv").touch()
    script = "import sys; sys.modules['torch'] = None; from maculink.cli import main; main()"
    command = [sys.executable, "-c", script, "train", "m.csv", "--out", "new"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    (line,) = result.stderr.splitlines()
    assert "maculink[train]" in line


def test_default_site_is_named_when_config_is_omitted():
    assert os.environ["XDG_DATA_HOME"] in run_maculink("studies").stdout


@pytest.mark.parametrize("command", ["studies", "models list"])
def test_listing_a_current_site_imports_neither_numpy_nor_sqlalchemy(site, command):
    load_active_bundles(site)
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = run_maculink(*command.split(), "--config", write_config_file(site), env=environment)
    assert result.returncode == 0
    assert "pydantic" in result.stderr
    assert not re.search("numpy|sqlalchemy", result.stderr)


def test_direct_and_orm_paths_list_the_same_studies(any_site):
    create_scanned_study(any_site, PatientIdentity("P1"), "20260112", fluid=True)
    rows = list(list_configured_studies(any_site.config, limit=5))
    assert rows == list(list_studies(any_site))
    assert [(r["patient_id"], r["visit_date"], r["open"]) for r in rows] == [
        ("P1", "2026-01-12", True)
    ]


def test_patient_id_is_printed_verbatim_in_any_locale(site, tmp_path):
    create_scanned_study(site, PatientIdentity("[red]Å" + "7" * 56))
    (config := tmp_path / "site.toml").write_text(f'data_dir = "{site.data_directory.root}"')
    result = run_maculink(
        "studies", "--config", config, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert "[red]\\xc5" + "7" * 56 in result.stdout


def test_progress_display_leaves_redirected_stdout_intact():
    script = "from maculink.cli.console import show_progress as show\n"
    script += "with show('Busy', 1): print('result')"
    screen, terminal = pty.openpty()
    result = subprocess.run(
        [sys.executable, "-c", script],
        stdout=subprocess.PIPE,
        stderr=terminal,
        env={"TERM": "xterm"},
    )
    terminal_output = os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
    assert b"Busy" in terminal_output
    assert result.stdout == b"result\n"


def test_unreadable_directory_does_not_hide_other_files(tmp_path, monkeypatch):
    (locked := tmp_path / "lost+found").mkdir()
    (scan := tmp_path / "scan.dcm").touch()
    iterdir = Path.iterdir

    def iterdir_without_permission(
        directory,
    ):  # the tests may run as root, which ignores file modes
        if directory == locked:
            raise PermissionError
        return iterdir(directory)

    monkeypatch.setattr(Path, "iterdir", iterdir_without_permission)
    assert find_files([tmp_path]) == [locked, scan]


def iter_commands(group, words=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from iter_commands(command, (*words, name))
        else:
            yield " ".join((*words, name)), command


def test_manual_lists_every_command_and_option():
    docs = Path(__file__).parents[2] / "docs"
    manual = (docs / "commands.md").read_text()
    detail_pages = {"grade": manual} | dict.fromkeys(
        ("train", "evaluate"), (docs / "training.md").read_text()
    )
    for name, command in iter_commands(typer.main.get_command(app)):
        (row,) = re.findall(rf"(?m)^\| `{name}[ `].*", manual)
        text = f"{row} {detail_pages.get(name, '')} --config"
        for option in (p for p in command.params if p.param_type_name == "option"):
            assert any(flag in text for flag in (*option.opts, *option.secondary_opts)), option.opts
