"""What a server may send: messages past the cap, and lines that are not quite JSON-RPC."""

import gzip
import json
import math
import os
import subprocess
import sys
from collections import deque
from types import SimpleNamespace

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("mcp.client")

from mcp import types
from mcp.server.lowlevel import Server
from pydantic import BaseModel, Field

from tests.mcp import travel_agent
from tests.mcp.airline import COMMAND, Airline
from tests.mcp.connect import in_memory, listening
from tests.support.server import reply, serve
from trio_agents import Agent, CompensationError
from trio_agents.mcp import MCPServerError, MCPTools, _child, _lines, _listing, _transports
from trio_agents.testing import ScriptedModel, tool_call

TOO_LARGE = "a message was larger than"
# It answers each tool call with its argument `reply`, where ID stands for the request's.
RAW = """
import json, os, sys
hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "serverInfo": {"name": "", "version": ""}}
for request in map(json.loads, sys.stdin):
    if request["method"] == "tools/call":
        reply = request["params"]["arguments"]["reply"].encode("latin-1")
        reply = reply.replace(b"PID", str(os.getpid()).encode())
        sys.stdout.buffer.write(reply.replace(b"ID", str(request["id"]).encode()))
    elif "id" in request:
        error = {"error": {"code": -32601, "message": ""}}
        reply = {"result": hello} if request["method"] == "initialize" else error
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}))
    sys.stdout.flush()
"""  # noqa: E501
REPLY = '{"jsonrpc":"2.0","id":ID,"result":{"content":[{"type":"text","text":"%s"}]}}'


@pytest.fixture
def small_cap(monkeypatch):
    for module in (_lines, _listing, _transports):
        monkeypatch.setattr(module, "MAX_MESSAGE_BYTES", 1_000_000)


@given(st.lists(st.text("ab \r\n").map(str.encode)))
def test_lines_do_not_depend_on_how_reads_cut_them(reads):
    lines = _lines.Lines()
    found = [line for data in reads for line in lines.feed(data)]
    assert found == [line + b"\n" for line in b"".join(reads).split(b"\n")[:-1] if line.strip()]


async def test_a_reply_past_the_cap_is_lost_and_the_server_stays_usable(small_cap):
    async with MCPTools.stdio(*COMMAND) as server:
        with pytest.raises(MCPServerError, match=TOO_LARGE):
            await server.call("picture")
        assert await server.call("seats") == "seats: []"
        server.compensate("picture")(lambda result: None)
        with pytest.raises(CompensationError, match="in doubt"):
            await Agent(ScriptedModel(tool_call("picture")), tools=[server]).run("Go")


async def test_an_endless_line_is_refused_while_connecting():
    flood = "import os\nwhile True: os.write(1, b'x' * 65536)"
    with pytest.raises(MCPServerError, match=f"{TOO_LARGE} 67,108,864 bytes"):
        await MCPTools.stdio(sys.executable, "-c", flood, timeout=50).__aenter__()


async def test_untidy_output(caplog):
    async with MCPTools.stdio(sys.executable, "-c", RAW) as server:
        for line, text in [
            (f"Starting up...\n\n{REPLY % 'a'}\r\n", "a"),
            (REPLY % "caf\xe9" + "\n", "caf\ufffd"),
            (REPLY % "\\ud83d" + "\n", "\ud83d"),
        ]:
            assert await server.call("say", {"reply": line}) == text
    assert caplog.text.count("is not JSON-RPC") == 1


async def test_a_reply_with_numbers_that_only_python_writes():
    result = {"content": [], "structuredContent": {"mean": math.nan, "most": math.inf}}
    reply = f'{{"jsonrpc":"2.0","id":ID,"result":{json.dumps(result)}}}\n'
    async with MCPTools.stdio(sys.executable, "-c", RAW, timeout=20) as server:
        found = await server.call("say", {"reply": reply})
    assert math.isnan(found["mean"]) and found["most"] == math.inf


async def test_other_tasks_run_between_lines_of_noise(caplog):
    seen = set()

    async def watch():
        while True:
            seen.add(len(caplog.records))
            await trio.lowlevel.checkpoint()

    async with MCPTools.stdio(sys.executable, "-c", RAW) as server, trio.open_nursery() as nursery:
        nursery.start_soon(watch)
        await server.call("say", {"reply": "noise\n" * 100 + REPLY % "a" + "\n"})
        nursery.cancel_scope.cancel()
    assert len(seen) > 40


async def test_arguments_are_encoded_as_the_sdk_does():
    class Seat(BaseModel):
        seat_id: int = Field(alias="seatId")

    async def echo(context, params):
        return types.CallToolResult(content=[], structured_content=params.arguments)

    arguments = {"seat": Seat(seatId=1), "note": b"hi", "legs": deque([1]), "\ud83d": ["\ud83d"]}
    async with in_memory(Server("echo", on_call_tool=echo)) as server:
        sent = await server.call("echo", arguments)
    assert sent == {"seat": {"seatId": 1}, "note": "hi", "legs": [1], "\ufffd": ["\ufffd"]}


async def test_half_a_surrogate_pair_in_arguments_breaks_no_connection():
    async with listening(Airline().server) as url:
        for connection in (MCPTools.stdio(*COMMAND), MCPTools.http(url)):
            async with connection as server:
                assert await server.call("book", {"flight": "\ud83d"}) == {"seat": "\ufffd"}


@pytest.mark.parametrize("compressed", [False, True])
async def test_a_json_reply_past_the_cap(small_cap, compressed):
    inner = Airline().server.streamable_http_app(json_response=True)

    async def app(scope, receive, send):
        async def compress(message):
            if message["type"] == "http.response.start":
                headers = [it for it in message["headers"] if it[0] != b"content-length"]
                message["headers"] = [*headers, (b"content-encoding", b"gzip")]
            elif message.get("body"):
                message["body"] = gzip.compress(message["body"])
            await send(message)

        await inner(scope, receive, compress if compressed else send)

    served = SimpleNamespace(streamable_http_app=lambda: app)
    async with listening(served) as url, MCPTools.http(url) as server:
        with pytest.raises(MCPServerError, match=TOO_LARGE):
            await server.call("picture")
        assert await server.call("seats") == "seats: []"


def test_our_server_closes_on_a_request_past_the_cap(tmp_path):
    ping = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "ping"}).encode()
    command = [sys.executable, travel_agent.__file__, tmp_path / "report"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, **pipes) as process:
        os.write(process.stdin.fileno(), ping + b"\r\n")
        assert json.loads(process.stdout.readline())["id"] == 1
        _, log = process.communicate(b"x" * 2 * _lines.MAX_MESSAGE_BYTES, timeout=60)
    assert TOO_LARGE in log.decode() and process.returncode == 0


async def test_an_event_past_the_cap_is_not_the_tools_own_error(small_cap):
    async with listening(Airline().server, legacy=True) as url, MCPTools.http(url) as server:
        with pytest.raises(MCPServerError, match="SSE stream failed"):
            await server.call("picture")


async def test_the_pages_of_a_tool_list_share_the_cap(small_cap):
    airline = Airline()
    airline.names = ["a" * 100_000] * 40
    async with in_memory(airline.server) as server:
        with pytest.raises(MCPServerError, match="list of tools is larger"):
            await server.list_tools()


async def test_closing_ends_a_server_that_ignores_its_input_and_sigterm(monkeypatch):
    monkeypatch.setattr(_child, "_EXIT_SECONDS", 0.1)
    stubborn = "import signal, time\nsignal.signal(signal.SIGTERM, signal.SIG_IGN)"
    async with MCPTools.stdio(sys.executable, "-c", f"{stubborn}{RAW}time.sleep(60)") as server:
        pid = int(await server.call("say", {"reply": REPLY % "PID" + "\n"}))
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


@pytest.mark.parametrize("status", [405, 500])
async def test_an_http_error_names_its_status_and_no_key_in_the_url_is_logged(status, caplog):
    caplog.set_level("DEBUG")
    async with serve(reply(b"<html>", status)) as server:
        url = server.url.replace("//", "//ada:hunter2@") + "/mcp?apiKey=hunter3"
        with pytest.raises(MCPServerError, match=f"HTTP {status}"):
            async with MCPTools.http(url):
                pass
    assert server.requests[0].path == "/mcp?apiKey=hunter3"
    assert "/mcp?apiKey=[key]" in caplog.text
    assert "hunter" not in caplog.text
