"""A served app, and what its clients send."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path

import httpx
import pytest
import trio

from trio_agents.testing import Pause, tool_call
from trio_agents.web import AgentApp, serve

ROOT = Path(__file__).parents[2]
MODULES = os.environ.get("TRIO_AGENTS_NODE_MODULES")
FOREVER = Pause(3600)
BOOK = tool_call("book", item="a")
PATHS = ["/run", "/ag-ui", "/ai-sdk"]
STREAMS = PATHS[1:]
TOKEN = "a-token-for-these-tests"
OPEN = ("running", "undoing", "moving")


def body_for(path, text="go", conversation="c", earlier=()):
    user = {"id": "m", "role": "user", "content": text, "parts": [{"type": "text", "text": text}]}
    return {
        "/run": {"prompt": text, "conversation": conversation},
        "/ag-ui": {"threadId": conversation, "runId": "r", "messages": [*earlier, user]},
        "/ai-sdk": {"id": conversation, "messages": [*earlier, user]},
    }[path.partition("?")[0]]


def events_in(text):
    lines = [line[6:] for line in text.split("\n") if line.startswith("data: ")]
    return [json.loads(line) for line in lines if line != "[DONE]"]


def asides(events, name):
    return [
        event.get("value", event.get("data"))
        for event in events
        if event.get("name") == name or event["type"] == f"data-{name}"
    ]


def text_in(events):
    kinds = ("TEXT_MESSAGE_CONTENT", "text-delta")
    return "".join(event["delta"] for event in events if event["type"] in kinds)


def tools_in(turn):
    return [part for part in turn["parts"] if part["type"] == "tool"]


def outline(turn):
    """A turn from `/history` or `/follow`, as its texts and its tools' names and states."""
    shown = [it for it in turn["parts"] if it["type"] in ("text", "user", "tool")]
    return [f"{it['name']}: {it['state']}" if "name" in it else it["text"] for it in shown]


async def until(condition):
    with trio.fail_after(20):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.002)


async def by_header(request):
    return request.headers.get("user", "ada")


class Client(httpx.AsyncClient):
    async def ask(self, path, *args, headers=None, **keywords):
        return await self.post(path, json=body_for(path, *args, **keywords), headers=headers)

    async def do(self, path, status=200, **body):
        """The JSON of a request in the conversation `c`, or that of its error."""
        has_conversation = path not in ("/approve", "/answer") and not path.startswith("/console")
        response = await self.post(
            path, json={"conversation": "c"} | body if has_conversation else body
        )
        assert response.status_code == status, response.text
        return response.json() if status == 200 else response.json()["error"]

    async def follow(self, call):
        """The turn, once its call has ended or parked."""
        response = await self.post("/follow", json={"conversation": "c", "call": call})
        return events_in(response.text)[-1]["turn"]

    async def say(self, text, **body):
        return await self.follow((await self.do("/send", text=text, **body))["call"])

    async def turns(self):
        return (await self.do("/history"))["turns"]

    async def last_turn(self, *states):
        """Waits until it is in one of these states, or else until it is no longer at work."""
        with trio.fail_after(20):
            while True:
                turn = [{"state": "running"}, *await self.turns()][-1]
                if turn["state"] in states if states else turn["state"] not in OPEN:
                    return turn
                await trio.sleep(0.02)


@asynccontextmanager
async def served(agent, **options):
    app = AgentApp(agent, **options)
    async with trio.open_nursery() as nursery:
        url = await nursery.start(partial(serve, app, port=0))
        async with Client(base_url=url, trust_env=False, verify=False, timeout=20) as client:
            client.app = app
            yield client
        nursery.cancel_scope.cancel()


@contextmanager
def serve_command(target, folder, port=0, **environment):
    """`trio-agents serve` in a process of its own. Gives the process and its URL."""
    command = [sys.executable, "-m", "trio_agents", "serve", target, "--port", str(port)]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    with subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process, process.stdout.readline().split()[2]
        finally:
            process.kill()


class Trips:
    """The folder that a test shares with `trips.py`: its ledger and its gates."""

    def __init__(self, folder):
        self.folder = folder

    def serve(self, port=0, **settings):
        settings = {f"TRIPS_{name.upper()}": it for name, it in settings.items()}
        return serve_command("tests.web.trips:app", ROOT, port, TRIPS=str(self.folder), **settings)

    def open(self, gate):
        (self.folder / gate).touch()

    def ledger(self, item):
        """What was done to the items whose names end so."""
        file = self.folder / "ledger"
        lines = file.read_text().splitlines() if file.exists() else []
        return [line.split()[0] for line in lines if line.endswith(item)]


@contextmanager
def chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    if (program := shutil.which("chromium")) is None:
        pytest.skip("needs chromium")
    quiet = "gpu quic background-networking component-update sync"
    flags = ["--no-first-run", *(f"--disable-{name}" for name in quiet.split())]
    with (
        playwright.sync_playwright() as driver,
        driver.chromium.launch(executable_path=program, args=flags) as browser,
    ):
        playwright.expect.set_options(timeout=20_000)
        yield browser
