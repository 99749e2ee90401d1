import re
from datetime import timedelta

import pytest

from maculink.auth import accounts, sessions
from maculink.db.models.auth import BrowserSession, LoginAttempt
from maculink.db.types import get_utc_now
from maculink.web.app import PAGE_ROUTERS
from maculink.web.routes import api, decisions
from tests.support import factories
from tests.web.helpers import (
    PASSWORD,
    get_form_value,
    get_page_text,
    list_audit_entries,
    log_in,
    submit_form,
    update_rows,
)


def list_routes():
    return [
        (method, re.sub(r"\{\w+\}", "1", route.path.replace("{eye}", "R")))
        for router in (*PAGE_ROUTERS, api.router, decisions.router)
        for route in router.routes
        for method in route.methods
        if route.path != "/login"
    ]


def test_every_route_requires_login(site, create_client):
    factories.create_graded_study(site, factories.make_study_identity(), factories.make_line_scan())
    anonymous_client = create_client(site)
    others = [("GET", "/metrics"), ("GET", "/openapi.json")]
    for method, path in list_routes() + others:
        response = anonymous_client.request(method, path)
        to_login = response.headers.get("Location", "").startswith("/login")
        assert response.status_code == 401 or to_login, path
        assert "Anna" not in response.text


def test_every_post_requires_session_csrf_token(site, administrator, create_logged_in_client):
    other_token = get_form_value(create_logged_in_client(site).get("/"), "csrf")
    writes = [(method, path) for method, path in list_routes() if method != "GET"]
    assert len(writes) > 15
    for method, path in writes:
        for token in ("", other_token):
            sent = administrator.request(
                method, path, data={"csrf": token}, headers={"X-CSRF-Token": token}
            )
            assert sent.status_code == 403, path


def test_logout_works_from_page_of_earlier_session(clinician):
    old_page = clinician.get("/")
    log_in(clinician)
    assert submit_form(clinician, old_page, "/password").status_code == 403
    assert submit_form(clinician, old_page, "/logout").headers["Location"] == "/login"
    assert clinician.get("/").status_code == 303
    assert submit_form(clinician, old_page, "/logout").headers["Location"] == "/login"


def test_password_change_is_confirmed_and_errors_name_their_field(clinician):
    page, fields = clinician.get("/password"), {"current": PASSWORD, "new": "x" * 12}
    assert 'id="error-again"' in submit_form(clinician, page, "/password", **fields).text
    response = submit_form(clinician, page, "/password", again="x" * 12, **fields)
    assert "password was changed" in clinician.get(response.headers["Location"]).text


def test_cross_site_login_is_rejected(site, create_client):
    accounts.create_user(site, "dr.lee", PASSWORD, "clinician")
    browser = create_client(site)
    assert log_in(browser, csrf="é").status_code == 403
    assert log_in(browser, headers={"Sec-Fetch-Site": "same-site"}).status_code == 403


def test_login_page_explains_missing_users(site, create_client):
    assert not accounts.has_users(site)
    assert "maculink users add" in create_client(site).get("/login").text


def test_login_redirects_only_to_local_paths(site, clinician, create_client):
    browser = create_client(site)
    form = browser.get(browser.get("/studies/7?a=b").headers["Location"])
    assert (
        log_in(browser, next=get_form_value(form, "next")).headers["Location"] == "/studies/7?a=b"
    )
    for external_url in (
        "//a.example",
        "https://a.example",
        "/\\a.example",
        "/\t/a.example",
        "/\n",
    ):
        assert log_in(browser, next=external_url).headers["Location"] == "/"


def test_unknown_user_and_wrong_password_give_same_response(site, clinician, create_client):
    browser = create_client(site)
    pages = [log_in(browser, "my secret password"), log_in(browser, password="wrong")]
    assert [page.status_code for page in pages] == [400, 400]
    assert get_page_text(pages[0]) == get_page_text(pages[1])
    assert list_audit_entries(site)[-2:] == [
        ("(unknown)", "failed login", None),
        ("dr.lee", "failed login", None),
    ]


def test_database_stores_no_plaintext_secret(site, clinician):
    token = accounts.create_token(site, "script", accounts.Scope.READ)
    stored = b"".join(file.read_bytes() for file in site.data_directory.root.glob("maculink.db*"))
    assert b"$argon2id$" in stored
    for secret in (PASSWORD, token, *clinician.cookies.values()):
        assert secret.encode() not in stored


def test_five_failures_block_address_until_window_expires(any_site, create_client):
    accounts.create_user(any_site, "dr.lee", PASSWORD, "clinician")
    first, second = create_client(any_site), create_client(any_site)
    assert {log_in(first, password="wrong").status_code for _ in range(5)} == {400}
    assert log_in(second).status_code == 429
    assert sessions.log_in(any_site, "dr.lee", PASSWORD, "another address")
    update_rows(any_site, LoginAttempt, at=get_utc_now() - sessions.ATTEMPT_WINDOW)
    assert log_in(second).status_code == 303


@pytest.mark.parametrize(
    "end",
    [
        lambda site: update_rows(
            site, BrowserSession, started_at=get_utc_now() - timedelta(hours=12)
        ),
        lambda site: update_rows(
            site, BrowserSession, seen_at=get_utc_now() - timedelta(minutes=30)
        ),
        lambda site: accounts.set_disabled(site, "dr.lee", True, "admin"),
        lambda site: accounts.set_password(site, "dr.lee", "another long password", "admin"),
    ],
    ids=["too old", "silent", "disabled", "new password"],
)
def test_session_expires(site, clinician, end):
    assert clinician.get("/").status_code == 200
    end(site)
    assert clinician.get("/").headers["Location"] == "/login"


def test_request_extends_session(site, clinician):
    update_rows(site, BrowserSession, seen_at=get_utc_now() - timedelta(minutes=29))
    clinician.get("/")
    assert factories.load_rows(site, BrowserSession)[0].seen_at > get_utc_now() - timedelta(
        minutes=20
    )


def test_logout_invalidates_copied_cookie(site, clinician):
    copied = dict(clinician.cookies)
    submit_form(clinician, clinician.get("/"), "/logout")
    clinician.cookies.update(copied)
    assert clinician.get("/").status_code == 303
    assert ("dr.lee", "logout", None) in list_audit_entries(site)


def test_password_change_requires_current_password(clinician):
    page, new = clinician.get("/password"), {"new": "x" * 12, "again": "x" * 12}
    assert submit_form(clinician, page, "/password", current="wrong", **new).status_code == 400
    assert submit_form(clinician, page, "/password", current=PASSWORD, **new).status_code == 303
    assert log_in(clinician).status_code == 400
    assert log_in(clinician, password="x" * 12).status_code == 303


def test_audit_and_export_require_administrator(clinician, administrator):
    assert clinician.get("/audit").status_code == 403
    assert submit_form(clinician, clinician.get("/"), "/export").status_code == 403
    assert "dr.lee Login" in get_page_text(administrator.get("/audit"))
    assert "dr.lee Login" not in get_page_text(administrator.get("/audit?actor=admin"))
