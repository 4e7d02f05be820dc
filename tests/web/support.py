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
FOREVER = Pause(3600)
BOOK = tool_call("book", item="a")
PATHS = ["/run", "/ag-ui", "/ai-sdk"]
STREAMS = PATHS[1:]
TOKEN = "a-token-for-these-tests"


def body_for(path, text="go", conversation="c", earlier=()):
    user = {"id": "m", "role": "user", "content": text, "parts": [{"type": "text", "text": text}]}
    return {
        "/run": {"prompt": text, "conversation": conversation},
        "/ag-ui": {"threadId": conversation, "runId": "r", "messages": [*earlier, user]},
        "/ai-sdk": {"id": conversation, "messages": [*earlier, user]},
    }[path]


def events_in(text):
    lines = [line[6:] for line in text.split("\n") if line.startswith("data: ")]
    return [json.loads(line) for line in lines if line != "[DONE]"]


def asides(events, name):
    return [
        event.get("value", event.get("data"))
        for event in events
        if event.get("name") == name or event["type"] == f"data-{name}"
    ]


async def until(condition):
    with trio.fail_after(20):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.002)


class Client(httpx.AsyncClient):
    async def ask(self, path, *args, headers=None, **keywords):
        return await self.post(path, json=body_for(path, *args, **keywords), headers=headers)


@asynccontextmanager
async def served(agent, **options):
    app = AgentApp(agent, **options)
    async with trio.open_nursery() as nursery:
        url = await nursery.start(partial(serve, app, port=0))
        async with Client(base_url=url, trust_env=False, verify=False, timeout=20) as client:
            yield client
        nursery.cancel_scope.cancel()


@contextmanager
def serve_command(target, folder, **environment):
    """`trio-agents serve` in a process of its own. Gives the process and its URL."""
    command = [sys.executable, "-m", "trio_agents", "serve", target, "--port", "0"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    with subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process, process.stdout.readline().split()[2]
        finally:
            process.kill()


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
