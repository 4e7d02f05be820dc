"""The chat page, as a test drives it."""

import json
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.web.support import MODULES, outline

expect = pytest.importorskip("playwright.sync_api").expect

AXE = Path(MODULES or "", "axe-core", "axe.min.js")


class Chat:
    def __init__(self, page, faults=()):
        self.page, self.faults = page, faults
        self.box = page.get_by_label("Message", exact=True)
        self.alerts = page.locator("#alerts")
        self.notice = page.locator(".turn .notice").last

    @property
    def conversation(self):
        return parse_qs(urlsplit(self.page.url).query)["c"][0]

    def start_over(self, url):
        """Goes to a new chat as the Back button would, which is quicker than loading the page."""
        for other in self.page.context.pages[1:]:
            other.close()
        self.page.unroute_all()
        self.page.set_viewport_size({"width": 1280, "height": 720})
        self.page.evaluate("(url) => (history.pushState(null, '', url), onpopstate())", url)
        expect(self.page.locator("body.empty")).to_be_attached()

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def say(self, text):
        self.box.fill(text)
        expect(self.button("Send")).to_be_enabled()
        self.box.press("Enter")

    def stop(self):
        self.button("Stop and undo").click()

    def shows(self, badges=None, texts=None, prompts=None):
        for selector, wanted in (
            (".badge", badges),
            (".answer > .text", texts),
            (".bubble", prompts),
        ):
            if wanted is not None:
                expect(self.page.locator(selector)).to_have_text(wanted)

    def is_idle(self):
        expect(self.page.locator(".stop, .wait")).to_have_count(0)

    def post(self, path, **body):
        address = self.page.url.partition("?")[0] + path
        return self.page.request.post(
            address, data={"conversation": self.conversation} | body
        ).json()

    def history(self):
        return [outline(turn) for turn in self.post("history")["turns"]]

    def is_accessible(self):
        """axe-core finds nothing serious, in light or dark."""
        if not AXE.exists():
            return
        self.page.evaluate(f"() => {{ if (!window.axe) {{ {AXE.read_text()} }} }}")
        for scheme, options in (("dark", {"runOnly": ["color-contrast"]}), ("light", {})):
            self.page.emulate_media(color_scheme=scheme, reduced_motion="reduce")
            found = self.page.evaluate(
                "(options) => axe.run(options)", options | {"preload": False}
            )
            serious = [it for it in found["violations"] if it["impact"] in ("serious", "critical")]
            assert not serious, json.dumps([(it["id"], it["nodes"][0]) for it in serious], indent=1)


@contextmanager
def open_chat(browser, url, **options):
    """It fails if a page throws, or asks another host for anything."""
    faults, requests = [], []
    with browser.new_context(**options) as context:
        context.on("weberror", lambda fault: faults.append(fault.error.stack))
        context.on("request", lambda request: requests.append(request.url))
        context.set_default_timeout(20_000)
        page = context.new_page()
        page.goto(url)
        yield Chat(page, faults)
    assert not faults
    assert all(address.startswith(url) for address in requests)
