from concurrent.futures import ThreadPoolExecutor

import pytest

from maculink.auth import accounts, sessions
from maculink.auth.accounts import AccountError
from maculink.auth.sessions import InvalidCredentialsError, TooManyAttemptsError
from tests.web.helpers import (
    PASSWORD,
)


def test_login_normalizes_case_and_unicode(site):
    accounts.create_user(site, "Zoë", "crème brûlée 42", "clinician")
    assert sessions.log_in(site, " ZOE\u0308 ", "cre\u0300me bru\u0302le\u0301e 42", "address")


def test_concurrent_attempts_respect_limit(any_site):
    def attempt_login(_):
        with pytest.raises((InvalidCredentialsError, TooManyAttemptsError)) as raised:
            sessions.log_in(any_site, "dr.lee", "wrong", "address")
        return raised.type

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(attempt_login, range(16))).count(InvalidCredentialsError) <= 5


@pytest.mark.parametrize(("name", "address"), [("dr.lee", "address{}"), ("name{}", "address")])
def test_attempts_are_limited_across_names_and_addresses(site, name, address):
    for number in range(sessions.MAX_ATTEMPTS_PER_USER_OR_ADDRESS):
        with pytest.raises(InvalidCredentialsError):
            sessions.log_in(site, name.format(number), "wrong", address.format(number))
    with pytest.raises(TooManyAttemptsError):
        sessions.log_in(site, name.format("x"), "wrong", address.format("x"))


@pytest.mark.parametrize(
    ("username", "password", "message"),
    [
        ("a", "short", "12 to 256"),
        ("a b", PASSWORD, "not a valid name"),
        ("a", "\0" * 12, "non-printable"),
    ],
)
def test_invalid_username_or_password_is_rejected(site, username, password, message):
    with pytest.raises(AccountError, match=message):
        accounts.create_user(site, username, password, "clinician")
