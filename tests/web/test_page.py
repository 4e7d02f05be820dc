import pytest

from tests.web.support import ROOT, TOKEN, chromium, serve_command
from tests.web.trips import MARKUP

expect = pytest.importorskip("playwright.sync_api").expect


@pytest.fixture(scope="module")
def site():
    with (
        chromium() as browser,
        serve_command("tests.web.trips:agent", ROOT, TRIO_AGENTS_TOKEN=TOKEN) as (_, url),
    ):
        yield browser, url


@pytest.fixture
def page(site):
    browser, url = site
    faults, requests = [], []
    with browser.new_page() as page:
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url)
        page.get_by_label("token").fill(TOKEN)
        page.get_by_role("button", name="Continue").click()
        expect(page).to_have_title("Trips")
        yield page
    assert not faults
    assert all(address.startswith(url) and TOKEN not in address for address in requests)


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_turn_is_shown_and_its_text_stays_text(page):
    say(page, "trip")
    expect(page.locator(".text")).to_have_text(["One moment.", "All " + MARKUP])
    expect(page.locator(".badge")).to_have_text(["Done"] * 3)
    expect(page.locator(".thinking p")).to_have_text("Two things.")
    lanes = ["Round 1", "book", "book", "Round 2", "book", "Round 3"]
    expect(page.locator(".lane")).to_have_text(lanes)
    expect(page.locator(".sources li")).to_have_count(2)
    assert page.locator("main a").get_attribute("href") == "https://rail.example/times"
    assert page.locator("main img, main b").count() == 0
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    page.reload()
    expect(page.locator(".text")).to_have_text(["One moment.", "All " + MARKUP])
    page.get_by_role("button", name="New chat").click()
    expect(page.locator(".turn")).to_have_count(0)


def test_stop_shows_each_effect_undone(page):
    say(page, "wait")
    expect(page.locator(".badge")).to_have_text(["Done", "Done", "Requested"])
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".notice")).to_have_text("Stopped. 2 actions undone.")
    expect(page.locator(".badge")).to_have_text(["Undone", "Undone", "Interrupted"])
    page.reload()
    expect(page.locator(".badge")).to_have_text(["Undone", "Undone"])


def test_an_effect_that_stands_is_pointed_out(page):
    say(page, "stuck")
    expect(page.locator(".notice")).to_contain_text("not wholly undone")
    expect(page.locator(".badge")).to_have_text(["Undone", "Undo failed"])
    assert "secret" not in page.content()


@pytest.mark.parametrize(("button", "badge"), [("Allow", "Done"), ("Deny", "Not done")])
def test_approval(page, button, badge):
    say(page, "pay")
    expect(page.locator(".tool")).to_contain_text("amount: 5")
    page.get_by_role("button", name=button).click()
    expect(page.locator(".text")).to_have_text("Settled.")
    expect(page.locator(".badge")).to_have_text(badge)
