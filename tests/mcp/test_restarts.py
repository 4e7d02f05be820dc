"""A server that dies or restarts, and a client that is forked or used from another thread."""

import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import trio

pytest.importorskip("mcp.client")

from tests.mcp.airline import Airline
from tests.mcp.connect import in_memory, listening, replying
from trio_agents import Agent, CompensationError, UsageError
from trio_agents.mcp import MCPServerError, MCPTools
from trio_agents.testing import ScriptedModel, cancellation_sweep, tool_call

# It notes each start and each call, and refuses to start while the file `down` exists.
SERVER = """
import json, os, sys
note = lambda word: print(word, file=open("log", "a"), flush=True)
note("start")
if os.path.exists("down"): sys.exit(1)
tools = [{"name": name, "inputSchema": {"type": "object"}} for name in ("pid", "die")]
hello = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
results = {
    "initialize": hello | {"serverInfo": {"name": "", "version": ""}},
    "tools/list": {"tools": tools},
    "tools/call": {"content": [{"type": "text", "text": str(os.getpid())}]},
}
for request in map(json.loads, sys.stdin):
    if (method := request["method"]) == "tools/call":
        note(name := request["params"]["name"])
        if name == "die": os._exit(1)
    if "id" in request:
        unknown = {"error": {"code": -32601, "message": ""}}
        reply = {"result": results[method]} if method in results else unknown
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""


async def use(server, name=None):
    model = ScriptedModel(*([tool_call(name)] if name else []), "Done.")
    result = await Agent(model, tools=[server]).run("Go")
    assert model.requests[0].tools
    return result.tool_executions[0].message if name else result.output


async def kill(pid):
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(ProcessLookupError), trio.fail_after(20):
        while True:  # The client reaps it once it has noticed.
            os.kill(pid, 0)
            await trio.sleep(0.01)


async def test_a_request_in_flight_is_in_doubt_and_never_sent_again(tmp_path):
    async with MCPTools.stdio(sys.executable, "-c", SERVER, cwd=tmp_path) as server:
        server.compensate("die")(lambda result: None)
        with pytest.raises(CompensationError, match="in doubt"):
            await use(server, "die")
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(use, server, "pid")
    assert (tmp_path / "log").read_text().split() == ["start", "die", "start", *["pid"] * 3]


async def test_a_server_that_is_down_fails_only_the_calls_that_use_it(tmp_path):
    async with MCPTools.stdio(sys.executable, "-c", SERVER, cwd=tmp_path) as server:
        first = int(await server.call("pid"))
        (tmp_path / "down").touch()
        await kill(first)
        assert [await use(server) for _ in range(20)] == ["Done."] * 20
        assert (tmp_path / "log").read_text().count("start") <= 5
        with pytest.raises(MCPServerError, match="has exited"):
            await use(server, "pid")
        server.compensate("die")(lambda result: pytest.fail("there is nothing to undo"))
        assert (await use(server, "die")).status == "error"  # It was not sent, so not in doubt.
        (tmp_path / "down").unlink()
        second = int((await use(server, "pid")).text)
    assert second != first
    with pytest.raises(ProcessLookupError):
        os.kill(second, 0)


async def test_a_server_that_hangs_holds_up_one_call_briefly(autojump_clock):
    lists = iter([{"tools": [{"name": "look"}]}])
    async with replying({"tools/list": lambda params: next(lists, None)}) as server:
        assert [await use(server) for _ in range(3)] == ["Done."] * 3
        assert trio.current_time() == 5


def answering_400(server):
    """As many servers on the TypeScript SDK answer for a session that they do not know."""
    inner = server.streamable_http_app()

    async def app(scope, receive, send):
        async def change(message):
            if message["type"] == "http.response.start" and message["status"] == 404:
                await send({"type": "http.response.start", "status": 400})
                await send({"type": "http.response.body", "body": b"No valid session ID"})
                replaced.append(True)
            elif not replaced:
                await send(message)

        replaced = []
        await inner(scope, receive, change)

    return SimpleNamespace(streamable_http_app=lambda: app)


@pytest.mark.parametrize(("legacy", "wrap"), [(False, None), (True, None), (True, answering_400)])
async def test_an_http_server_that_restarts(legacy, wrap):
    async with listening(Airline().server, legacy=legacy) as url:
        server = await MCPTools.http(url).__aenter__()
    assert await use(server) == "Done."
    with pytest.raises(MCPServerError, match=r"127\.0\.0\.1") as caught:
        await server.call("seats")
    assert not caught.value.sent
    airline, port = Airline(), url.split(":")[2].split("/")[0]
    async with listening(
        wrap(airline.server) if wrap else airline.server, legacy=legacy, port=port
    ):
        await server.call("book", {"flight": "LH1"})
        await server.__aexit__(None, None, None)
    assert airline.seats == ["LH1"]


async def test_sweep_reconnecting_leaves_no_task(autojump_clock):
    def system_tasks():
        return len(trio.lowlevel.current_root_task().child_nurseries[-1].child_tasks)

    async def scenario(point):
        async def die(context, params):
            await streams[0].aclose()
            await trio.sleep_forever()

        async def run(read, write, options):
            streams[:] = [write]
            await airline.serve(read, write)

        airline, streams, before = Airline(die), [], system_tasks()
        airline.names = ["book"]
        async with in_memory(
            SimpleNamespace(run=run, create_initialization_options=dict)
        ) as server:
            with pytest.raises(MCPServerError):
                await server.call("die")
            with point:
                await server.list_tools()
        assert system_tasks() == before

    assert await cancellation_sweep(scenario) > 10


async def test_another_trio_thread_is_refused_and_the_connection_goes_on():
    async with in_memory(Airline().server) as server:
        with pytest.raises(UsageError, match="another Trio thread"):
            await trio.to_thread.run_sync(trio.run, use, server)
        assert await server.call("seats") == "seats: []"


FORK = """
import os, sys, trio
from trio_agents import UsageError
from trio_agents.mcp import MCPTools

async def child(server, parents):
    try:
        await server.call("pid")
    except UsageError as error:
        async with server:
            print("fork" in str(error), await server.call("pid") != parents, flush=True)

def fork(*arguments):
    if os.fork() == 0:
        trio.run(child, *arguments)
        os._exit(0)
    os.wait()

async def main():
    async with MCPTools.stdio(sys.executable, "-c", sys.argv[1]) as server:
        pid = await server.call("pid")
        await trio.to_thread.run_sync(fork, server, pid)
        print(await server.call("pid") == pid)

trio.run(main)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_refused_until_it_connects_for_itself(tmp_path):
    command = [sys.executable, "-W", "ignore", "-c", FORK, SERVER]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert done.stdout.split() == ["True"] * 3, done.stderr
