import pytest

pytest.importorskip("hypercorn")

from tests.web.support import chromium, serve_command

pytestmark = pytest.mark.real_model

DESK = '''
import os
from pathlib import Path

import trio

from trio_agents import Agent, ModelSettings, tool
from trio_agents.providers import OpenAIChat


@tool
async def book_flight(city: str) -> str:
    """Book a flight to a city."""
    await trio.sleep(1)
    Path("seat").write_text(city)
    return f"Booked seat 14A to {city}."


@book_flight.compensate
async def cancel_flight(result: str) -> None:
    await trio.sleep(1)
    Path("seat").unlink()


model = OpenAIChat("chat", base_url=os.environ["MODEL_URL"], settings=ModelSettings(temperature=0))
agent = Agent(model, name="Travel desk", tools=[book_flight])
'''


def test_a_booking_is_made_stopped_and_seen_undone(llama_url, tmp_path):
    expect = pytest.importorskip("playwright.sync_api").expect
    (tmp_path / "desk.py").write_text(DESK)
    seat = tmp_path / "seat"
    with (
        chromium() as browser,
        serve_command("desk:agent", tmp_path, MODEL_URL=llama_url) as (_, url),
        browser.new_page() as page,
    ):
        page.goto(url)
        page.get_by_label("Message", exact=True).fill("Book a flight to Munich.")
        page.keyboard.press("Enter")
        expect(page.locator(".badge")).to_have_text("Done", timeout=120_000)
        assert seat.read_text() == "Munich"
        page.wait_for_function("() => document.querySelector('.tool + .text')", timeout=60_000)
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".notice")).to_contain_text("1 action was undone.")
        expect(page.locator(".badge")).to_have_text("Undone")
        assert not seat.exists()
        page.screenshot(path=tmp_path / "undone.png")
