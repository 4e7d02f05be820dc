"""What an MCP server may do."""

import sys
from types import SimpleNamespace

import trio
from mcp import types
from mcp.server.lowlevel import Server
from pytest import raises

from tests.mcp import travel_agent
from tests.mcp.airline import Airline, text
from tests.mcp.connect import in_memory, replying
from tests.support.server import reply, serve
from trio_agents import Agent
from trio_agents.mcp import MCPServerError, MCPTools
from trio_agents.testing import ScriptedModel

from .trials import MIB, row, takes

RESULT = b'{"jsonrpc":"2.0","id":%d,"result":{"content":[{"type":"text","text":"%s"}]}}'
CAPTURED = {"capture_stdout": True, "capture_stderr": True}


@row("Silence of an MCP server")
async def _():
    airline = Airline()
    async with in_memory(airline.server) as tools:
        with takes(120), raises(MCPServerError, match="silent"):
            await tools.call("wait")
        await airline.cancelled.wait()


@row("An MCP server's tool list")
async def _():
    airline = Airline()
    async with in_memory(airline.server) as tools:
        airline.names = [f"tool{number}" for number in range(4 * 1000)]
        assert len(await tools.list_tools()) == 4000
        airline.names.append("more")
        with raises(MCPServerError, match="1000 pages"):
            await tools.list_tools()
        airline.names = ["a" * MIB] * 1000
        with raises(MCPServerError, match="larger than"):
            await tools.list_tools()


@row("A call's wait for a newer MCP tool list")
async def _():
    lists = iter([{"tools": [{"name": "look"}]}])
    async with replying({"tools/list": lambda params: next(lists, None)}) as tools:
        agent = Agent(ScriptedModel("Hello.", repeat=True), tools=[tools])
        with takes(5):
            for _ in range(3):
                await agent.run("Hi")


@row("Time between attempts to reconnect to an MCP server")
async def _():
    async def run(read, write, options):
        if starts:
            await write.aclose()
        else:
            starts.append(write)
            await Airline().serve(read, write)

    starts = []
    async with in_memory(SimpleNamespace(run=run, create_initialization_options=dict)) as tools:
        await starts[0].aclose()
        with takes(0.25 + 0.5 + 1 + 2 + 4 + 5 + 5):
            for _ in range(9):  # One finds that it has gone, and the first attempt is at once.
                with raises(MCPServerError):
                    await tools.call("seats")


@row("An MCP tool's name, with its prefix")
async def _():
    airline = Airline()
    airline.names = ["a" * 62, "a" * 63, "a" * 10_000]
    async with in_memory(airline.server, prefix="b_") as tools:
        names = [tool.name for tool in await tools.list_tools()]
    assert names[0] == "b_" + "a" * 62 and [len(name) for name in set(names)] == [64] * 3


@row("Invalid keywords in an MCP tool's schema")
async def _():
    def spec(count):
        properties = {f"a{number}": {"minimum": "0"} for number in range(count)}
        return {"name": f"t{count}", "inputSchema": {"type": "object", "properties": properties}}

    async with replying({"tools/list": {"tools": [spec(100), spec(101)]}}) as tools:
        assert [tool.name for tool in await tools.list_tools()] == ["t100"]


@row("One message from an MCP server")
async def _():
    def answer(request):
        message = request.json if request.body else {}
        if message.get("method") == "initialize":
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "a", "version": "1"}}
            result = {"protocolVersion": message["params"]["protocolVersion"], **about}
            return reply({"jsonrpc": "2.0", "id": message["id"], "result": result})
        if message.get("method") != "tools/call":
            return reply(b"", 400 if "id" in message else 202)
        size, as_event = (message["params"]["arguments"][name] for name in ("size", "as_event"))
        body = RESULT % (message["id"], b"x" * size)
        if as_event:
            return reply(b"data: %s\n\n" % body, headers={"content-type": "text/event-stream"})
        return reply(body, headers={"content-type": "application/json"})

    async with serve(answer) as server, MCPTools.http(server.url) as tools:
        for as_event in (True, False):
            with raises(MCPServerError):
                await tools.call("a", {"size": 65 * MIB, "as_event": as_event})
            assert len(await tools.call("a", {"size": 63 * MIB, "as_event": as_event})) == 63 * MIB
    flood = "import os\nwhile True: os.write(1, b'x' * 65536)"
    with raises(MCPServerError, match="larger than"):
        await MCPTools.stdio(sys.executable, "-c", flood).__aenter__()


@row("One request to `serve_stdio`")
async def _():
    def ping(size):
        return b'{"jsonrpc":"2.0","id":1,"method":"ping"}'.ljust(size) + b"\n"

    command = [sys.executable, travel_agent.__file__, "report"]
    for size in (63 * MIB, 65 * MIB):
        done = await trio.run_process(command, stdin=ping(size), **CAPTURED)
        assert (b"larger than" in done.stderr) == (size > 64 * MIB)


@row("MCP progress reports that wait for the reader")
async def _():
    async def chatter(context, params):
        for done in range(2000):
            await context.session.report_progress(done)
        await trio.sleep(0.5)
        reported.set()
        return text("done")

    async def dawdle(progress):
        seen.append(progress.done)
        await reported.wait()

    async def no_tools(context, params):
        return types.ListToolsResult(tools=[])

    seen, reported = [], trio.Event()
    async with in_memory(Server("a", on_call_tool=chatter, on_list_tools=no_tools)) as tools:
        assert await tools.call("a", on_progress=dawdle) == "done"
    assert len(seen) == 1 + 256
