"""The chat page and the console in Chromium, on one worker. `test_fleet.py` has two."""

import re

import pytest

from tests.web.browser import Chat, expect, open_chat
from tests.web.support import TOKEN, Trips, chromium
from tests.web.trips import LONG_NAME, MARKUP, PASSAGE, PASSWORD, PNG

PHONE = {"width": 390, "height": 800}


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture(scope="module")
def trips(tmp_path_factory):
    trips = Trips(tmp_path_factory.mktemp("trips"))
    with trips.serve(store="db") as (_, trips.url):
        yield trips


@pytest.fixture(scope="module")
def window(browser, trips):
    operator = {"username": "maria", "password": PASSWORD}
    with open_chat(browser, trips.url, http_credentials=operator, reduced_motion="reduce") as chat:
        yield chat


@pytest.fixture
def chat(window, trips):
    """Opening a page costs more than most tests, so they share one."""
    window.start_over(trips.url)
    yield window
    assert not window.faults


def test_markdown_is_shown_and_nothing_in_it_runs_or_loads(chat):
    page = chat.page
    chat.is_accessible()
    chat.say("plan a")
    text = page.locator(".answer > .text")
    expect(text).to_contain_text("<script>alert(1)</script>")
    expect(text.locator("h3, strong, td[data-align=right], li em, pre")).to_have_text(
        ["Three ways to Munich", "train", "€59", "€142", "Friday", re.compile(r"True\)  # \[2\]")]
    )
    links = [link.get_attribute("href") for link in text.locator("a").all()]
    assert links == ["https://rail.example/times", "https://maps.example/pixel.png"]
    assert page.locator("main :is(img, script)").count() == 0
    chat.is_accessible()
    chat.say("trip b")
    expect(text.last).to_have_text("All " + MARKUP)
    assert page.locator("main :is(img, b)").count() == 0


def test_markdown_that_grows_is_what_it_would_be_whole(chat):
    blocks = [
        "# T",
        "a\n===",
        "- b\n\n  c\n- d\r\n\r",
        "```\ne\n\nf\n```",
        "x|y\n-|-\n1|2",
        "> g\nh",
    ]
    blocks += [
        "1. i\n\n2. j",
        "***",
        "    k\n\n    l",
        "m",
        "3. n\n" * 30,
        "o|p\n-|-\n" + "q|r\n" * 30,
    ]
    differences = chat.page.evaluate(
        """async (text) => {
          const { Markdown } = await import("./markdown.js");
          const growing = new Markdown();
          const show = (it, end) => JSON.stringify(it.render(text.slice(0, end), true, () => null));
          const ends = [...text].map((_, at) => at + 1);
          return ends.filter((end) => show(growing, end) !== show(new Markdown(), end));
        }""",
        "\n\n".join([*blocks, "s", "t", "u"]),
    )
    assert differences == []


def test_a_stop_undoes_a_sub_agent_whose_citation_outlasts_a_reload(chat, trips):
    chat.say("delegate sub")
    chat.shows(["Done", "Done"], ["Hourly 2. Waiting"])
    chat.stop()
    for _ in range(2):
        chat.shows(["Undone", "Undone"])
        expect(chat.notice).to_contain_text("You stopped this. 1 action was undone.")
        chat.page.locator(".answer > .text .citation").click()
        expect(chat.page.locator("dialog .passage")).to_have_text(PASSAGE)
        chat.page.reload()
    assert trips.ledger("sub") == ["book", "unbook"]


def test_a_stop_names_what_stands(chat):
    chat.say("mail ada")
    chat.shows(["Done", "Done"])
    chat.stop()
    chat.shows(["Undone", "Stands"])
    expect(chat.notice).to_contain_text(re.compile("1 action was undone.*this stands:mail to: ada"))


def test_a_stop_that_comes_too_late(chat, trips):
    def hold_up(route):
        trips.open("late")
        while chat.post("history")["turns"][0]["state"] != "committed":
            chat.page.wait_for_timeout(20)
        route.continue_()

    chat.page.route("**/stop", hold_up)
    chat.say("hold late")
    chat.stop()
    expect(chat.notice).to_contain_text(re.compile("Too late.*These stand:book item: late"))
    chat.shows(["Done"], ["Waiting is over."])


def test_a_reload_during_a_slow_undo(chat, trips):
    chat.say("wait slow")
    chat.shows(["Done", "Done", "Requested"])
    chat.stop()
    expect(chat.page.locator(".wait")).to_contain_text("undoing")
    chat.page.reload()
    expect(chat.page.locator(".wait")).to_contain_text("undoing")
    trips.open("slowa"), trips.open("slowb")
    chat.shows(["Undone", "Undone"])
    expect(chat.notice).to_contain_text("2 actions were undone")


def test_a_double_click_on_send_is_one_message_and_no_stop(chat, trips):
    chat.box.fill("hold twice")
    box = chat.button("Send").bounding_box()
    chat.page.mouse.click(box["x"] + 17, box["y"] + 17)
    expect(chat.button("Stop and undo")).to_be_visible()
    chat.page.mouse.down(click_count=2), chat.page.mouse.up(click_count=2)
    chat.shows(["Done"], ["Waiting"])
    trips.open("twice")
    chat.shows(["Done"], ["Waiting is over."], ["hold twice"])


def test_typing_while_it_works_and_a_second_tab(chat, trips):
    chat.say("hold tabs")
    chat.shows(["Done"], ["Waiting"])
    other = Chat(chat.page.context.new_page())
    other.page.goto(chat.page.url)
    other.say("also a window")
    expect(chat.page.locator(".queued")).to_contain_text("also a window")
    trips.open("tabs")
    for tab in (chat, other):
        tab.shows(
            ["Done"],
            ["Waiting is over.", "You said: also a window"],
            ["hold tabs", "also a window"],
        )
    other.say("pay tabs2")
    chat.button("Allow").click()
    expect(other.page.locator(".text").last).to_have_text("Settled.")


def test_an_approval_on_a_phone_survives_a_reload_and_a_lost_request(chat):
    page = chat.page
    page.set_viewport_size(PHONE)
    chat.say("transfer")
    card = page.get_by_role("group", name=LONG_NAME)
    expect(card).to_be_focused()
    page.reload()
    expect(card).to_be_focused()
    page.keyboard.press("Enter")
    expect(card.locator("dd")).to_have_text(["DE89 3704 0044", "rent\\u{202e} for May"])
    assert all(it.bounding_box()["width"] > 280 for it in card.locator("dd").all())
    assert page.locator("#scroller").evaluate("it => it.scrollWidth") <= 390
    page.route("**/approve", lambda route: route.abort(), times=1)
    chat.button("Allow").click()
    expect(card).to_contain_text("Your decision did not arrive")
    chat.is_accessible()
    chat.button("Allow").click()
    chat.shows(["Done"], ["Sent."])
    chat.say("locate")
    page.get_by_label("Your answer", exact=True).fill("Oslo")
    chat.button("Answer").click()
    chat.shows(["Done", "Done"], ["Sent.", "Found."])


def test_failures_say_what_happened_and_can_be_retried(chat, trips):
    chat.say("key k1")
    for _ in range(2):
        expect(chat.notice).to_contain_text(re.compile("refused this service's key.*fix the key"))
        chat.page.reload()
    trips.open("k1")
    chat.button("Retry").click()
    chat.shows([], ["Fine now."], ["key k1"])
    chat.is_idle()
    for text, words in (("limited k2", "limiting requests"), ("cut k3", "broke off")):
        chat.say(text)
        expect(chat.notice).to_contain_text(re.compile(f"{words}.*Trying again in 10 min"))
        trips.open(text[-2:])
        chat.button("Retry now").click()
        chat.is_idle()
    chat.shows(["Done"], ["Fine now.", "Fine now.", "Half an Fine now."])
    chat.say("hang k4")
    expect(chat.page.locator(".wait")).to_contain_text("Waiting for the model")
    assert "secret" not in chat.page.content()


@pytest.mark.parametrize("arrives", [False, True])
def test_a_message_whose_request_fails_is_kept_and_sent_once(chat, trips, arrives):
    def lose(route):
        if arrives:
            route.fetch()
        route.abort()

    chat.page.route("**/send", lose, times=1)
    chat.say(text := f"book lost{arrives}")
    if not arrives:
        expect(chat.alerts).to_contain_text("Not sent. The server cannot be reached.")
        expect(chat.box).to_have_value(text)
        chat.button("Retry").click()
    chat.shows(["Done"], prompts=[text])
    expect(chat.box).to_have_value("")
    expect(chat.alerts).to_be_empty()
    assert trips.ledger(f"lost{arrives}") == ["book"]


def test_regenerate_edit_and_undo(chat, trips):
    page, text = chat.page, chat.page.locator(".text")
    chat.say("book old")
    expect(chat.button("Regenerate answer")).to_be_visible()
    before = text.inner_text()
    chat.button("Regenerate answer").click()
    expect(text).to_have_text(re.compile(f"^(?!{before})Booked old"))
    expect(page.locator("#announcer")).to_have_text(re.compile(f"^(?!{before})Booked old"))
    chat.is_idle()
    trips.open("new")
    chat.button("Edit message").click()
    page.get_by_label("Your edited message").fill("mail new")
    chat.button("Save and send").click()
    chat.shows(["Done", "Done"], ["Waiting is over."], ["mail new"])
    assert trips.ledger("old") == ["book", "unbook"]
    chat.button("Undo this turn").click()
    chat.button("Undo").click()
    expect(page.get_by_role("dialog", name="This cannot be undone")).to_contain_text("mail to: new")
    assert trips.ledger("new") == ["book", "mail"]
    chat.button("Go on anyway").click()
    expect(page.locator("#turns")).to_contain_text("still stands:mail to: new")
    expect(chat.box).to_have_value("mail new")
    assert trips.ledger("new") == ["book", "mail", "unbook"]


def test_an_edit_is_in_view_and_names_what_it_takes_back(chat):
    chat.page.set_viewport_size(PHONE | {"height": 500})
    for text in ("book first", "book second"):
        chat.say(text)
        expect(chat.page.locator("#announcer")).to_contain_text(text.replace("book", "Booked"))
    chat.button("Edit message").first.dispatch_event("click")
    editor = chat.page.locator(".editor")
    expect(editor.locator("li")).to_have_text(["book item: first", "book item: second"])
    expect(editor).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize("first", ["hang", "pay"])
def test_retry_sends_again_what_was_added_to_a_message(chat, first):
    chat.say(text := f"{first} added")
    expect(chat.button("Allow" if first == "pay" else "Stop and undo")).to_be_visible()
    chat.say("also on Tuesday")
    label = "Queued until the request above" if first == "pay" else "Queued for the next step"
    expect(chat.page.locator(".queued")).to_contain_text(label)
    chat.stop()
    chat.button("Retry").click()
    chat.shows(prompts=[f"{text} also on Tuesday"])


def test_files_and_images(chat, tmp_path):
    page = chat.page
    expect(page).to_have_title("Trips")
    files = {"big.pdf": b"x" * 7_000_000, "ticket.pdf": b"pdf", "A.TS": b"a"}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    page.locator("#picker").set_input_files([tmp_path / name for name in files])
    expect(chat.alerts).to_contain_text("big.pdf is too large")
    expect(chat.button("Remove A.TS")).to_be_visible()
    chat.say("see")
    chat.shows(texts=["You said: see ticket.pdf (3 bytes) A.TS (1 bytes)"])
    assert chat.post("history")["turns"][0]["prompt"]["files"][1]["media_type"] == "text/plain"
    chat.is_idle()
    chat.say("draw")
    expect(page.get_by_alt_text("map.png")).to_have_js_property("naturalWidth", 200)
    page.reload()
    expect(page.get_by_role("link", name="ticket.pdf")).to_have_attribute(
        "href", re.compile("cGRm$")
    )
    assert len(page.get_by_alt_text("map.png").get_attribute("src")) > len(PNG)


def test_conversations_have_addresses_and_can_be_renamed_and_deleted(chat):
    page = chat.page
    chat.say("first of two")
    chat.shows(texts=["You said: first of two"])
    address = page.url
    chat.box.fill("a draft")
    page.get_by_role("link", name="New chat").click()
    chat.shows(prompts=[])
    chat.say("second of two")
    chat.shows(texts=["You said: second of two"])
    page.go_back()
    chat.shows(prompts=["first of two"])
    expect(chat.box).to_have_value("a draft")
    assert page.url == address
    page.get_by_role("link", name="first of two").hover()
    chat.button("Rename first of two").click()
    page.get_by_label("Title", exact=True).fill("<b>Mine</b>")
    page.keyboard.press("Enter")
    expect(page).to_have_title("<b>Mine</b> · Trips")
    page.set_viewport_size(PHONE)
    chat.button("Conversations").click()
    page.get_by_role("link", name="Mine").hover()
    chat.button("Delete <b>Mine</b>").click()
    chat.button("Delete").click()
    expect(page.get_by_role("link", name="Mine")).to_have_count(0)
    page.get_by_role("link", name="second of two").click()
    chat.shows(prompts=["second of two"])


def test_the_console_settles_what_the_page_says_is_left(chat, trips):
    chat.say("stuck desk")
    chat.shows(["Undone", "Undo failed"])
    expect(chat.notice).to_contain_text(
        re.compile("still in effect:book item: stuckdesk.*Do not repeat")
    )
    chat.say("large desk2")
    expect(chat.notice).to_contain_text("Waiting for someone else to approve pay")
    assert chat.button("Allow").count() == 0 and "secret" not in chat.page.content()

    console = Chat(chat.page.context.new_page())
    page = console.page
    page.goto(f"{trips.url}/console")
    page.get_by_role("link", name="stuck desk").click()
    expect(page.locator(".effect .badge")).to_have_text(["Undone", "Undo failed"])
    console.is_accessible()
    trips.open("stuckdesk")
    console.button("Retry undo").click()
    page.get_by_role("dialog").get_by_role("button", name="Retry undo").click()
    expect(page.locator(".timeline")).to_contain_text("asked to retry by maria")
    page.get_by_role("link", name="Waiting").click()
    page.get_by_role("link", name="large desk2").click()
    console.button("Approve").click()
    expect(page.locator(".effect").last).to_contain_text("Approved by maria")
    chat.shows(["Undone", "Undone", "Done", "Done"], ["Settled."])


def test_a_token_and_a_server_that_forgets(browser, tmp_path):
    with (
        Trips(tmp_path).serve(token=TOKEN) as (process, url),
        open_chat(browser, url) as chat,
    ):
        for token, words in (("wrong", "needs its access token"), (TOKEN, "was not accepted")):
            expect(chat.page.get_by_role("dialog")).to_contain_text(words)
            chat.page.get_by_label("Access token").fill(token)
            chat.page.keyboard.press("Enter")
        expect(chat.page).to_have_title("Trips")
        chat.say("hold b")
        chat.shows(texts=["Waiting"])
        process.kill()
        expect(chat.alerts.get_by_text("connection to the server is lost")).to_be_in_viewport()
        with Trips(tmp_path).serve(url.rpartition(":")[2], token=TOKEN):
            chat.page.evaluate("dispatchEvent(new Event('online'))")  # It cuts the backoff short.
            expect(chat.alerts).to_contain_text("no record of your last message")
            expect(chat.box).to_have_value("hold b")


def test_an_app_with_its_own_sign_in_does_not_ask_for_a_token(chat):
    refusal = {"error": {"code": "unauthorized", "message": "No."}}
    chat.page.route("**/history", lambda route: route.fulfill(status=401, json=refusal))
    chat.page.reload()
    expect(chat.alerts).to_contain_text("Sign in to this site")
    assert chat.page.get_by_role("dialog").count() == 0
