"""A data directory and a backup written by release 0.1.0 must open with every value intact."""

import json
import sqlite3
from contextlib import closing

from sqlalchemy import select
from sqlalchemy.dialects import sqlite

from maculink.auth.sessions import check_password
from maculink.backup.manifest import Backup
from maculink.backup.restore import restore_backup
from maculink.config.settings import Config
from maculink.db.migrations import get_metadata
from maculink.grading.model_registry import load_active_bundles
from maculink.site import Site
from tests.golden.released_site import BACKUP_NAME, BUNDLE_VERSIONS, PASSWORD, USERNAME

# Columns that a migration recomputes from other columns.
DERIVED_COLUMNS = {"studies.place", "studies.search_text"}
TRANSIENT_TABLES = {"processes", "browser_sessions"}


def read_released_rows(directory):
    """Return the released site's rows by table, as SQLite holds them."""
    backup_file = directory / "backups" / BACKUP_NAME / "maculink.db"
    with closing(sqlite3.connect(backup_file)) as backup:  # it has no queue tables
        tables = backup.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
    with closing(sqlite3.connect(directory / "data" / "maculink.db")) as database:
        database.row_factory = sqlite3.Row
        return {
            name: [dict(row) for row in database.execute(f"SELECT * FROM {name} ORDER BY id")]
            for (name,) in tables
            if name != "alembic_version"
        }


def read_stored_files(root):
    paths = (path for name in ("spool", "reports") for path in (root / name).rglob("*.dcm"))
    return {path.relative_to(root): path.read_bytes() for path in paths}


def assert_contains(actual, expected, path):
    """Assert that the JSON value `actual` equals `expected`, apart from additional keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path}.{key} is missing"
            assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item, path)
    else:
        assert actual == expected, path


def assert_rows_round_trip(site, released_rows):
    """Load each value through its column type, serialize it again, and compare."""
    tables, dialect = get_metadata().tables, sqlite.dialect()
    with site.read() as session:
        for table_name, expected_rows in released_rows.items():
            table = tables[table_name]
            for expected_row in expected_rows:
                query = select(table).where(table.c.id == expected_row["id"])
                row = session.execute(query).mappings().one()
                for name, expected in expected_row.items():
                    if (path := f"{table_name}.{name}") in DERIVED_COLUMNS:
                        continue
                    serialize = table.c[name].type.dialect_impl(dialect).bind_processor(dialect)
                    actual = serialize(row[name]) if serialize else row[name]
                    if isinstance(expected, str) and expected.startswith(("{", "[")):
                        actual, expected = json.loads(actual), json.loads(expected)
                    assert_contains(actual, expected, path)


def assert_site_is_usable(site):
    assert check_password(site, USERNAME, PASSWORD, "127.0.0.1").username == USERNAME
    released_versions = json.loads(BUNDLE_VERSIONS.read_text())
    for bundle in load_active_bundles(site).values():
        assert bundle.version == released_versions[bundle.name]


def test_upgrade_preserves_every_stored_value(released_directory):
    root = released_directory / "data"
    released_rows, released_files = read_released_rows(released_directory), read_stored_files(root)

    with closing(Site.open(Config(data_dir=root))) as site:
        assert_rows_round_trip(site, released_rows)
        assert_site_is_usable(site)
    assert read_stored_files(root) == released_files


def test_restore_of_released_backup_preserves_every_stored_value(
    released_directory, any_database, tmp_path
):
    released_rows = read_released_rows(released_directory)
    for name in TRANSIENT_TABLES:
        del released_rows[name]

    with closing(Site(Config(data_dir=tmp_path / "restored", **any_database))) as site:
        restore_backup(site, Backup.find(released_directory / "backups"))
        assert_rows_round_trip(site, released_rows)
        assert_site_is_usable(site)
    assert read_stored_files(site.config.data_dir) == read_stored_files(released_directory / "data")
