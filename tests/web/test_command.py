import signal
import socket
import sys

import httpx
import pytest

from tests.web.support import ROOT, Trips, asides, body_for, events_in, serve_command
from trio_agents.cli import main

FACTORY = """
from contextlib import asynccontextmanager
from trio_agents import Agent
from trio_agents.testing import ScriptedModel

@asynccontextmanager
async def agent():
    yield Agent(ScriptedModel("hi"))
    print("closed")
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_undoes_running_calls_and_tells_their_clients(number, tmp_path):
    events = []
    with (
        Trips(tmp_path).serve() as (process, url),
        httpx.stream(
            "POST", f"{url}/ag-ui", json=body_for("/ag-ui", "wait"), trust_env=False, timeout=20
        ) as response,
    ):
        for line in response.iter_lines():
            events += events_in(line)
            if '"Waiting"' in line:
                process.send_signal(number)
        assert process.wait(20) == 0
    assert Trips(tmp_path).ledger("") == ["book", "book", "unbook", "unbook"]
    assert len(asides(events, "tool-undone")) == 2


def test_a_file_with_a_function_that_opens_the_agent(tmp_path):
    (tmp_path / "desk.py").write_text(FACTORY)
    with serve_command(f"{tmp_path / 'desk.py'}:agent", ROOT) as (process, url):
        response = httpx.post(f"{url}/run", json={"prompt": "go"}, trust_env=False, timeout=20)
        process.terminate()
        assert (response.json()["output"], process.stdout.read()) == ("hi", "closed\n")


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["trips"], 2, "module:name"),
        (["no.such.module:agent"], 2, "no module"),
        (["no_such_file.py:agent"], 2, "no file"),
        ([f"{ROOT}/trio_agents/_vocabulary/json.py:agent"], 2, "rename it"),
        (["tests.web.trips:nothing"], 2, "has no 'nothing'"),
        (["tests.web.trips:MARKUP"], 2, "not an Agent"),
        (["tests.web.trips:agent", "--host", "0.0.0.0"], 2, "TRIO_AGENTS_TOKEN"),
    ],
)
def test_mistakes_get_one_line(words, code, message, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.delenv("TRIO_AGENTS_TOKEN", raising=False)
    monkeypatch.setattr("trio_agents.web._serve._listen", lambda *_: pytest.fail("it listened"))
    assert main(["serve", *words]) == code
    assert message in capsys.readouterr().err


def test_a_port_that_is_taken(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "tests.web.trips:agent", "--port", str(taken.getsockname()[1])]) == 1
    assert "in use" in capsys.readouterr().err
