from contextlib import ExitStack

import pytest

from maculink.intake import server as listener
from maculink.intake.server import run_listener
from tests.support.certificates import create_tls_settings
from tests.support.external_tools import find_free_port
from tests.support.orthanc import (
    _shared_orthanc,  # noqa: F401
    orthanc,  # noqa: F401
)


@pytest.fixture
def start(make_site, monkeypatch):
    """Makes a site from settings, with its listener running on a free port."""
    monkeypatch.setattr(listener, "_POLL_SECONDS", 0.005)
    with ExitStack() as running:

        def start(listener=None, **settings):
            site = make_site(listener={"port": find_free_port(), **(listener or {})}, **settings)
            running.enter_context(run_listener(site))
            return site

        yield start


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    return create_tls_settings(tmp_path_factory.mktemp("tls"))
