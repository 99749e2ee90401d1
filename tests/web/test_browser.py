"""The pages' scripts, in Chromium. Tests advance the page's clock instead of sleeping."""

import pytest
from playwright.sync_api import expect, sync_playwright

from maculink.auth import accounts
from maculink.db.models.auth import User
from maculink.db.models.studies import Decision
from maculink.domain.results import Eye
from maculink.web.server import run_web_server
from tests.support import factories
from tests.support.external_tools import find_free_port, find_program
from tests.web.helpers import (
    PASSWORD,
    create_follow_up,
    create_scanned_study,
    create_two_eye_study,
    make_patient,
    store_fluid_volume,
    update_rows,
)

OFFLINE = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--disable-gpu",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
IS_TOPMOST = """element => {
  const box = element.getBoundingClientRect();
  return element.contains(document.elementFromPoint(box.x + 4, box.y + box.height / 2));
}"""
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def chromium():
    path = find_program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def site(make_site):
    site = make_site(web={"port": find_free_port()})
    accounts.create_user(site, "dr.lee", PASSWORD, "clinician")
    with run_web_server(site):
        yield site


DESKTOP = {"viewport": {"width": 1280, "height": 600}}
TABLET = {"viewport": {"width": 768, "height": 1024}, "has_touch": True, "is_mobile": True}
parametrize_device = pytest.mark.parametrize("device", [DESKTOP, TABLET], ids=["desktop", "tablet"])


@pytest.fixture
def device():
    return DESKTOP


@pytest.fixture
def page(chromium, site, device):
    """A logged-in page. A script error, a CSP violation or an external request fails the test."""
    origin, errors = f"http://127.0.0.1:{site.config.web.port}", []
    with chromium.new_context(base_url=origin, **device) as context:
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("console", lambda line: "Policy" in line.text and errors.append(line.text))
        page.on("request", lambda r: r.url.startswith((origin, "data:")) or errors.append(r.url))
        page.clock.install()
        page.goto("/")
        page.get_by_label("Name").fill("dr.lee")
        page.get_by_label("Password").fill(PASSWORD)
        page.get_by_role("button", name="Log in").click()
        page.wait_for_url("/")
        yield page
    assert errors == []


def trigger_refresh(page):
    page.clock.fast_forward(5000)


def test_worklist_refreshes_and_reports_connection_loss(site, page):
    for number in range(14):
        create_scanned_study(site, make_patient(number))
    page.reload()
    page.get_by_role("searchbox").fill("half a na")
    watched = page.get_by_role("link", name="Patient, No12")
    watched.focus()
    assert page.evaluate("scrollY") > 0
    initial_y = watched.bounding_box()["y"]
    create_scanned_study(site, make_patient(99), fluid=True)
    trigger_refresh(page)
    expect(page.locator("tbody tr").first).to_contain_text("No99")
    expect(page).to_have_title("(1 urgent) Worklist · Maculink")
    expect(watched).to_be_focused()
    expect(page.get_by_role("searchbox")).to_have_value("half a na")
    assert watched.bounding_box()["y"] == pytest.approx(initial_y, abs=2)

    page.context.set_offline(True)
    trigger_refresh(page)
    expect(page.get_by_role("alert")).to_contain_text("may be missing urgent studies")
    page.context.set_offline(False)
    trigger_refresh(page)
    expect(page.get_by_role("alert")).to_be_empty()

    accounts.set_disabled(site, "dr.lee", True, "admin")
    trigger_refresh(page)
    expect(page.get_by_role("alert")).to_contain_text("Your login has ended")
    expect(page.get_by_text("No99")).to_have_count(0)


def test_scroll_scan_then_override_after_second_eye_arrives(site, page):
    store_fluid_volume(site, visit := factories.make_study_identity())
    page.reload()
    page.locator("tbody tr").click()
    stage, image = page.locator(".stage"), page.locator(".stage img")
    expect(page.locator(".map figcaption")).to_have_text("On the localizer")
    page.get_by_role("slider").fill("3")
    expect(stage).to_contain_text("B-scan 4 of 7 · Fluid")
    stage.hover()
    page.mouse.wheel(0, 100)
    expect(stage).to_contain_text("B-scan 5 of 7")
    page.keyboard.press("End")
    page.keyboard.press("ArrowUp")
    expect(image).to_have_attribute("src", "/studies/1/images/2/5?heatmap=true")
    stage.press("h")
    expect(image).to_have_attribute("src", "/studies/1/images/2/5")
    expect(image).to_have_js_property("naturalWidth", 512)
    page.get_by_role("button", name="Full screen").click()
    full_screen = page.locator(":fullscreen")
    expect(full_screen.get_by_text("Test, Anna · P1 · born 2 Mar 1945")).to_be_visible()
    expect(full_screen.get_by_text("Unverified machine result")).to_be_visible()
    factories.create_graded_study(site, visit, factories.make_photograph(Eye.LEFT, other=True))
    trigger_refresh(page)
    expect(full_screen.get_by_text("This study has changed")).to_be_visible()
    page.get_by_role("button", name="Full screen").click()

    page.get_by_role("link", name="Show it as it is now").click()
    expect(page.get_by_role("region", name="Result")).to_contain_text("another disease")
    page.get_by_text("Decide or override…").click()
    page.get_by_role("group", name="Right eye decision").get_by_label("Routine").check()
    page.get_by_label("Reason").fill("Under treatment")
    page.get_by_role("button", name="Record decision").click()
    expect(page.get_by_text("No open studies")).to_be_visible()
    assert factories.load_rows(site, Decision)[0].override_reason == "Under treatment"


@parametrize_device
def test_previous_visit_scrolls_with_current_while_patient_and_eye_stay_visible(site, page, device):
    create_follow_up(site)
    page.goto("/studies/2")
    page.locator(".track li").nth(1).click()
    page.keyboard.press("ArrowRight")
    expect(page.locator(".current img")).to_have_attribute(
        "src", "/studies/2/images/4/2?outlines=true"
    )
    expect(page.locator(".previous img")).to_have_attribute(
        "src", "/studies/1/images/2/2?outlines=true"
    )
    page.get_by_role("button", name="Next finding").click()
    expect(page.locator(".previous")).to_contain_text("B-scan 6 of 13")
    if device is TABLET:
        controls = page.locator(".acquisition :is(button, label, ol, [type=range]), .actions > *")
        assert min(control.bounding_box()["height"] for control in controls.all()) >= 44

    page.context.set_offline(True)
    trigger_refresh(page)
    expect(page.get_by_role("alert")).to_contain_text("has not answered")
    page.set_viewport_size(device["viewport"] | {"height": 450})
    page.locator(".scrubber").evaluate("node => scrollBy(0, node.getBoundingClientRect().y - 260)")
    for selector in (".identity h1", ".identity p", ".eye-name"):
        page.wait_for_function(IS_TOPMOST, arg=page.locator(selector).element_handle())


@parametrize_device
def test_decision_form_fits_screen_and_survives_network_loss(site, page, device):
    create_two_eye_study(site)
    page.goto("/studies/1")
    page.get_by_text("Decide or override…").click()
    for width in (744, 820, device["viewport"]["width"]):
        page.set_viewport_size(device["viewport"] | {"width": width})
        box = page.locator(".form-panel").bounding_box()
        assert 0 <= box["x"] < box["x"] + box["width"] <= width
    right_eye = page.get_by_role("group", name="Right eye decision")
    right_eye.get_by_role("group", name="Fluid").get_by_label("Absent").check()
    page.get_by_label("Reason").fill("A vessel\nshadow")
    page.context.set_offline(True)
    page.get_by_role("button", name="Record decision").click()
    expect(page.locator(".form-panel")).to_contain_text("Your entries are kept")
    page.context.set_offline(False)
    page.get_by_role("button", name="Record decision").dblclick()
    expect(page.get_by_text("Your decision for Test, Anna was recorded")).to_be_visible()
    (decision,) = factories.load_rows(site, Decision)
    assert decision.override_reason == "A vessel\nshadow"


def test_selection_survives_refresh_and_is_acknowledged_together(site, page):
    for number in range(2):
        create_scanned_study(site, make_patient(number))
    page.reload()
    page.get_by_label("Select all unflagged").check()
    create_scanned_study(site, make_patient(9))
    trigger_refresh(page)
    expect(page.get_by_label("Select study 3")).not_to_be_checked()
    page.get_by_role("button", name="Acknowledge selected (2)").click()
    expect(page.locator("tbody tr")).to_have_count(1)


def assert_fits_viewport(page):
    assert page.evaluate("document.documentElement.scrollWidth <= screen.width")


@parametrize_device
def test_treatment_and_injection_are_recorded(site, page):
    page.goto(f"/studies/{create_scanned_study(site, make_patient(1), fluid=True)}")
    page.get_by_role("button", name="Mark as under treatment").click()
    expect(page.get_by_role("button", name="End treatment")).to_be_visible()
    page.get_by_text("Injections: none recorded").click()
    page.get_by_label("Drug").fill("Aflibercept")
    page.get_by_role("button", name="Record injection").click()
    expect(page.get_by_text("Injections: 1, the last on")).to_be_visible()
    assert_fits_viewport(page)


@parametrize_device
def test_administrator_searches_audit_trail_and_exports(site, page):
    update_rows(site, User, role="administrator")
    page.goto(f"/studies/{create_scanned_study(site, make_patient(7))}")
    page.get_by_role("link", name="Audit trail", exact=True).first.click()
    page.get_by_label("User").fill("lee")
    page.get_by_label("Patient").fill("No7")
    page.get_by_role("button", name="Filter").click()
    expect(page.locator("tbody tr")).to_have_count(1)
    assert_fits_viewport(page)

    page.get_by_role("link", name="Export", exact=True).click()
    page.get_by_label("Visits from").fill("2026-02-01")
    page.get_by_label("Visits until").fill("2026-01-01")
    page.get_by_role("button", name="Download").click()
    expect(page.get_by_text("is before the start date")).to_be_visible()
    page.get_by_label("Visits until").fill("")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    assert "Patient^No7" in download.value.path().read_text()

    page.goto("/quality")
    expect(page.get_by_role("img", name="Plot").first).to_be_visible()
    assert_fits_viewport(page)
