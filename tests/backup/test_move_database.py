import tracemalloc

import psycopg
import pytest
from sqlalchemy import insert

from maculink.backup.move_database import move_database
from maculink.db import copy, migrations
from maculink.db.copy import DatabaseCopyError
from maculink.db.models.operations import ProcessHeartbeat
from maculink.db.models.studies import AuditEntry, Instance
from maculink.db.revisions import list_known_revisions
from maculink.site import Site
from maculink_models.errors import MaculinkError
from tests.backup.helpers import (
    add_unfinished_work,
    finish_pending_work,
    run_command,
    snapshot_site,
)
from tests.support import factories


@pytest.fixture
def site(make_site, destinations):
    return make_site(destinations=destinations)


@pytest.fixture
def target(site, make_bare_site, postgres_url, destinations):
    return make_bare_site(
        data_dir=site.data_directory.root, database_url=postgres_url, destinations=destinations
    )


def test_moved_site_is_identical_and_finishes_work(site, target, make_bare_site, pacs):
    before = snapshot_site(add_unfinished_work(site))

    move = move_database(site, target)

    assert snapshot_site(target) == before
    assert finish_pending_work(target) == ["done"] * 3
    assert len(pacs.received) == 3
    assert factories.receive_instance(target, factories.make_study_identity()).study_id == 4
    kept = make_bare_site(
        data_dir=site.data_directory.root, database_url=f"sqlite:///{move.old_file}"
    )
    assert snapshot_site(kept)[0] == before[0]


def test_old_config_refuses_to_start_after_move(site, target, postgres_url):
    factories.receive_instance(site, factories.make_study_identity())
    site.close()

    output = run_command(
        site, "move-database", postgres_url.replace("maculink@", "maculink:hunter2@")
    )

    assert "Now set database_url" in output
    assert "hunter2" not in output
    assert len(factories.load_rows(target, Instance)) == 1
    with pytest.raises(migrations.SchemaError, match="Correct database_url"):
        Site.open(site.config)


def test_move_rejects_running_site(site, target):
    with site.write() as session:
        session.add(ProcessHeartbeat(name="listener-1", role="listener", host="eye-server", pid=1))

    with pytest.raises(MaculinkError, match="running on eye-server"):
        move_database(site, target)
    assert migrations.get_current_revision(target.database) is None


def test_move_rejects_target_with_site_data(site, target, make_site, postgres_url):
    other = make_site(database_url=postgres_url)
    factories.receive_instance(other, factories.make_study_identity())
    before = snapshot_site(other)

    with pytest.raises(DatabaseCopyError, match="holds a site's data"):
        move_database(site, target)
    assert snapshot_site(other) == before
    assert site.data_directory.database.exists()


def test_move_rejects_target_with_foreign_tables(site, target, postgres_url):
    with psycopg.connect(postgres_url.replace("+psycopg", "")) as connection:
        connection.execute("CREATE TABLE invoices (id integer)")

    with pytest.raises(DatabaseCopyError, match="holds other tables"):
        move_database(site, target)


def test_mismatched_copy_is_rolled_back(site, target, monkeypatch):
    factories.receive_instance(site, factories.make_study_identity())
    reflect_tables = copy.reflect_tables

    def reflect_with_modifying_rule(connection, names):
        if connection.dialect.name == "postgresql":
            connection.exec_driver_sql(
                "CREATE RULE edit AS ON INSERT TO instances DO ALSO UPDATE studies SET place = 9"
            )
        return reflect_tables(connection, names)

    monkeypatch.setattr(copy, "reflect_tables", reflect_with_modifying_rule)

    with pytest.raises(DatabaseCopyError, match="returned other rows for studies"):
        move_database(site, target)
    assert migrations.get_current_revision(target.database) is None
    assert len(factories.load_rows(site, Instance)) == 1


def test_copy_memory_is_bounded(site, target, monkeypatch):
    monkeypatch.setattr(copy, "_BATCH_ROWS", 5)
    copy.list_table_names(list_known_revisions()[-1])
    with site.write() as session:
        session.execute(
            insert(AuditEntry), [{"actor": "a", "action": "b", "detail": "c" * 100_000}] * 300
        )

    tracemalloc.start()
    try:
        counts = copy.copy_tables(site.database, target.database)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert counts["audit"] == 300
    assert peak < 15_000_000, "half of the table's size"


@pytest.mark.parametrize("url", ["", "db.example", "mysql://host/name", "sqlite:///other.db"])
def test_move_rejects_non_postgresql_url(site, url):
    with pytest.raises(MaculinkError, match="postgresql"):
        run_command(site, "move-database", url)
    assert site.data_directory.database.exists()
