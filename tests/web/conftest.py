from contextlib import ExitStack

import pytest
from argon2 import PasswordHasher, profiles
from starlette.testclient import TestClient

from maculink.auth import accounts
from maculink.web.app import create_app
from tests.web.helpers import PASSWORD, log_in


@pytest.fixture(autouse=True)
def _use_fast_password_hasher(monkeypatch):
    monkeypatch.setattr(accounts, "_hasher", PasswordHasher.from_parameters(profiles.CHEAPEST))


@pytest.fixture
def create_client():
    """Return a factory of in-process clients with no session and a given peer address."""
    with ExitStack() as stack:

        def create_client(site, address="127.0.0.1", base_url="http://127.0.0.1"):
            client = TestClient(
                create_app(site),
                base_url,
                headers={"Accept": "text/html"},
                follow_redirects=False,
                client=(address, 50000),
            )
            return stack.enter_context(client)

        yield create_client


@pytest.fixture
def create_logged_in_client(create_client):
    """Return a factory that creates a user and a client with that user's session."""

    def create_logged_in_client(site, username="dr.lee", role="clinician"):
        accounts.create_user(site, username, PASSWORD, role)
        browser = create_client(site)
        assert log_in(browser, username).status_code == 303
        return browser

    return create_logged_in_client


@pytest.fixture
def clinician(site, create_logged_in_client):
    return create_logged_in_client(site)


@pytest.fixture
def administrator(site, create_logged_in_client):
    return create_logged_in_client(site, "admin", "administrator")
