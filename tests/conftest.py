"""Fixtures for the whole suite. Tests that use `site` run on SQLite; `any_site` adds PostgreSQL."""

import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import pytest
from hypothesis import settings

from maculink.config.settings import Config
from maculink.site import Site
from tests.support.external_tools import find_free_port, find_program

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _isolate_from_installed_site(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path_factory.getbasetemp() / "home"))
    for name in ("MACULINK_CONFIG", "MACULINK_DATABASE_URL"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def _empty_data_directory(tmp_path_factory):
    site = Site.open(Config(data_dir=tmp_path_factory.mktemp("empty")))
    site.close()
    return site.data_directory.root


@pytest.fixture
def make_site(tmp_path, _empty_data_directory):
    """Returns a factory that takes settings as in the config file. No worker runs the jobs."""
    sites = []

    def create_site(**settings):
        directory = tmp_path / f"site{len(sites)}"
        if "database_url" not in settings:
            shutil.copytree(_empty_data_directory, directory)
        defaults = {"data_dir": directory, "quiet_seconds": 0, "storage": {"reserve_mb": 0}}
        sites.append(Site.open(Config.model_validate(defaults | settings)))
        return sites[-1]

    yield create_site
    for site in sites:
        site.close()


@pytest.fixture
def site(make_site):
    return make_site()


@pytest.fixture(scope="session")
def _postgres_port():
    initdb, pg_ctl, port = find_program("initdb"), find_program("pg_ctl"), find_free_port()
    user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as directory:
        if user:
            shutil.chown(directory, user)

        def run_command(*command):
            subprocess.run(command, user=user, cwd=directory, check=True, stdout=subprocess.DEVNULL)

        data = str(Path(directory) / "data")
        run_command(initdb, "-D", data, "-U", "maculink", "-A", "trust", "-E", "UTF8", "--no-sync")
        options = f"-p {port} -k {directory} -h 127.0.0.1 -c fsync=off"
        run_command(pg_ctl, "-D", data, "-o", options, "-l", f"{directory}/log", "-w", "start")
        yield port
        run_command(pg_ctl, "-D", data, "-m", "immediate", "stop")


@pytest.fixture
def postgres_url(_postgres_port):
    """An empty database on a real server."""
    import psycopg

    server, name = f"maculink@127.0.0.1:{_postgres_port}", f"test_{uuid.uuid4().hex}"
    with psycopg.connect(f"postgresql://{server}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"postgresql+psycopg://{server}/{name}"


@pytest.fixture(params=["sqlite", "postgresql"])
def any_database(request):
    """Settings for each database in turn: `make_site(**any_database)`."""
    if request.param == "sqlite":
        return {}
    return {"database_url": request.getfixturevalue("postgres_url")}


@pytest.fixture
def any_site(make_site, any_database):
    return make_site(**any_database)
