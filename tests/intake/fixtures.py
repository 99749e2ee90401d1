"""Fixtures that the network, intake, archive, delivery and outbox tests share."""

from contextlib import ExitStack

import pytest

from maculink.intake import server
from tests.delivery.mock_servers import ScriptedPacs
from tests.support.certificates import create_tls_settings
from tests.support.external_tools import find_free_port


@pytest.fixture
def start_listener(make_site, monkeypatch):
    """Create a site from settings, with its listener running on a free port."""
    monkeypatch.setattr(server, "_POLL_SECONDS", 0.005)
    with ExitStack() as stack:

        def start(listener=None, **settings):
            site = make_site(listener={"port": find_free_port(), **(listener or {})}, **settings)
            stack.enter_context(server.run_listener(site))
            return site

        yield start


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    return create_tls_settings(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def pacs():
    scripted_pacs = ScriptedPacs()
    yield scripted_pacs
    scripted_pacs.stop()
