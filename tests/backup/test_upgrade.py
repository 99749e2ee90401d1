import shutil
import signal
import tomllib

import pytest
import typer
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import inspect, text
from typer.testing import CliRunner

from maculink import logging_config
from maculink.backup.create import create_backup
from maculink.backup.restore import restore_backup
from maculink.cli import app
from maculink.db import copy, revisions
from maculink.db import migrations as schema
from maculink.grading.model_registry import load_active_bundles
from maculink.site import Site
from tests.backup.helpers import PASSWORD, finish_pending_work, snapshot_site, write_config_file
from tests.golden.assertions import assert_released_work_finished
from tests.golden.receivers import run_receivers
from tests.golden.released_site import extract_released_site
from tests.support import factories

LATER_REVISION = """
import sqlalchemy as sa
from alembic import op

revision, down_revision = "9000", {head!r}

def upgrade():
    op.create_table("later", sa.Column("id", sa.Integer, primary_key=True))
    with op.batch_alter_table("studies") as studies:  # SQLite must rebuild the table for this
        studies.alter_column("reason", nullable=True)
    {last_step}
"""


@pytest.fixture
def add_revision(tmp_path, monkeypatch):
    """A function that adds a migration, as a later release would."""

    def write_revision(last_step="pass"):
        script = LATER_REVISION.format(
            head=revisions.list_known_revisions()[-1], last_step=last_step
        )
        migrations = shutil.copytree(revisions.MIGRATIONS_DIRECTORY, tmp_path / "migrations")
        (migrations / "versions" / "9000_later.py").write_text(script)
        monkeypatch.setattr(revisions, "MIGRATIONS_DIRECTORY", migrations)

    return write_revision


def test_released_site_is_backed_up_and_restored_by_later_release(
    make_bare_site, postgres_url, add_revision, tmp_path
):
    released = make_bare_site(data_dir=extract_released_site(tmp_path / "released") / "data")
    add_revision()
    backup = create_backup(released, tmp_path / "backups")
    assert schema.get_current_revision(released.database) == "0001"
    assert backup.problems == {}

    with run_receivers() as receivers:
        peers = tomllib.loads(receivers.format_settings())
        restore_backup(site := make_bare_site(database_url=postgres_url, **peers), backup)
        finish_pending_work(site)

    assert schema.get_current_revision(site.database) == "9000"
    assert_released_work_finished(site)
    assert {"2.25.2", "2.25.3", "2.25.10"} <= {d.StudyInstanceUID for d in receivers.datasets}


def test_migration_can_rebuild_referenced_table(any_site, add_revision):
    factories.create_graded_study(
        any_site, factories.make_study_identity(), factories.make_line_scan(fluid=True)
    )
    before = snapshot_site(any_site)
    add_revision()

    Site.open(any_site.config).close()

    assert schema.get_current_revision(any_site.database) == "9000"
    assert snapshot_site(any_site) == before


def test_failed_migration_changes_nothing(any_site, add_revision):
    head = revisions.list_known_revisions()[-1]
    add_revision(last_step="raise KeyboardInterrupt")

    with pytest.raises(KeyboardInterrupt):
        any_site.migrate()

    assert schema.get_current_revision(any_site.database) == head
    with any_site.read() as session:
        assert not inspect(session.connection()).has_table("later")


def test_migrations_match_model_metadata(any_site):
    tables = schema.get_metadata()
    assert set(copy.list_table_names(revisions.list_known_revisions()[-1])) == set(tables.tables)
    options = {"include_name": lambda name, kind, _: kind != "table" or name in tables.tables}
    with any_site.read() as session:
        context = MigrationContext.configure(session.connection(), opts=options)
        assert compare_metadata(context, tables) == []


def _iter_site_commands(group, command_line=()):
    """Yield each command that takes --config, with values for its required parameters."""
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _iter_site_commands(command, (*command_line, name))
        elif any(parameter.name == "config" for parameter in command.params):
            arguments = []
            for parameter in (p for p in command.params if p.required):
                arguments += parameter.opts[:1] if parameter.param_type_name == "option" else []
                arguments += ["1"]
            yield " ".join((*command_line, name)), arguments


def test_every_command_rejects_newer_database(any_site, make_site, tmp_path, monkeypatch):
    factories.receive_instance(any_site, factories.make_study_identity())
    load_active_bundles(any_site)
    with any_site.write() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    before, file = snapshot_site(any_site), any_site.database.file
    any_site.close()
    file_before = file and file.read_bytes()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # `serve` installs handlers
    monkeypatch.setattr(logging_config, "configure_logging", lambda *_: None)
    commands = dict(_iter_site_commands(typer.main.get_command(app)))
    commands["restore"] = [str(create_backup(make_site(), tmp_path / "backups").path)]
    commands["move-database"] = ["postgresql://127.0.0.1:1/unreached"]
    commands |= {"grade": ["."], "backfill": ["--since", "2026-01-01"]}
    commands["users role"] = ["anna", "clinician"]
    commands["models set-threshold"] = ["oct", "fluid", "0.1", "--reason", "Trial"]
    commands["models approve-device"] = ["Topcon", "--reason", "Trial"]
    del commands["evaluate"]  # it reads its manifest first, and then only the active bundles
    if not file:
        del commands["move-database"]

    for name, arguments in commands.items():
        command_line = [*name.split(), *arguments, "--config", str(write_config_file(any_site))]
        result = CliRunner().invoke(app, command_line, input=f"{PASSWORD}\n" * 2)
        assert result.exit_code == 1, name
        assert "from a newer Maculink" in f"{result.exception} {result.output}", name

    assert {"serve", "studies", "backup", "users add"} <= set(commands)
    assert file_before == (file and file.read_bytes())
    assert snapshot_site(any_site) == before
