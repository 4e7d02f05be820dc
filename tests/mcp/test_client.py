"""`MCPTools` against a server built on the Python SDK."""

import asyncio
import os
import signal
import sys
from datetime import date

import pytest
import trio

pytest.importorskip("mcp.client")

from mcp import types
from mcp.server import MCPServer

from tests.mcp.airline import COMMAND, NAMES, Airline
from tests.mcp.connect import in_memory, listening
from trio_agents import (
    Agent,
    CompensationError,
    DefinitionError,
    Image,
    ModelError,
    UsageError,
    events,
)
from trio_agents.mcp import MCPServerError, MCPTools, Progress
from trio_agents.mcp._content import value_of
from trio_agents.testing import ScriptedModel, cancellation_sweep, tool_call


def agent_for(server, name, then="Done.", **options):
    return Agent(ScriptedModel(tool_call(name, flight="LH1"), then), tools=[server], **options)


def undo_by_cancel(server):
    server.compensate_with("book", "cancel", lambda result, arguments: {"seat": result["seat"]})


async def names(server):
    return [tool.name for tool in await server.list_tools()]


async def test_lists_are_paged_and_may_change():
    airline = Airline()
    async with in_memory(airline.server) as server:
        assert await names(server) == NAMES
        airline.names = ["upgrade"]
        result = await agent_for(server, "upgrade").run("Go")
    assert result.tool_executions[0].result == "upgrade: []"


async def test_prefixes_filters_and_names_that_providers_refuse():
    airline = Airline()
    airline.names = ["a.b", "a_b", "a/c", "a" * 100, "admin", "book"]
    async with in_memory(airline.server, prefix="x_", include=["a*"], exclude=["admin"]) as server:
        dotted, plain, slashed, long = await names(server)
        assert (plain, slashed, len(long)) == ("x_a_b", "x_a_c", 64) and dotted != plain
        result = await agent_for(server, dotted).run("Go")
    assert result.tool_executions[0].result == "a.b: []"


@pytest.mark.parametrize("trusted", [False, True])
async def test_hints_count_only_when_trusted(trusted):
    async with in_memory(Airline().server, trusted=trusted) as server:
        undo_by_cancel(server)
        read_only = {tool.name: tool.read_only for tool in await server.list_tools()}
    assert (read_only["seats"], read_only["book"]) == (trusted, False)


@pytest.mark.parametrize(("name", "told"), [("full", "is full"), ("crash", "database is down")])
async def test_errors_go_to_the_model(name, told):
    async with in_memory(Airline().server) as server:
        [execution] = (await agent_for(server, name).run("Go")).tool_executions
    assert execution.message.status == "error" and told in execution.message.text


async def test_a_compensable_tool_that_broke_is_in_doubt_and_one_that_refused_is_not():
    async with in_memory(Airline().server) as server:
        for name in ("full", "crash"):
            server.compensate(name)(lambda result: pytest.fail("there is nothing to undo"))
            with pytest.raises(CompensationError, match="in doubt"):
                await agent_for(server, name).run("Go")
        refused = Agent(ScriptedModel(tool_call("full", flight=1), "Done."), tools=[server])
        assert (await refused.run("Go")).output == "Done."
        server.configure("full", errors_did_nothing=True)
        assert (await agent_for(server, "full").run("Go")).output == "Done."


async def test_arguments_that_the_sdks_server_refuses_are_not_in_doubt():
    bank = MCPServer("bank")

    @bank.tool()
    def charge(day: date) -> None: ...

    async with in_memory(bank._lowlevel_server) as server:
        server.compensate("charge")(lambda result: pytest.fail("there is nothing to undo"))
        agent = Agent(ScriptedModel(tool_call("charge", day="today"), "Done."), tools=[server])
        [execution] = (await agent.run("Go")).tool_executions
    assert execution.message.status == "error"


async def test_actions_take_their_options_and_get_the_arguments_as_they_were_sent():
    airline, seen = Airline(), []

    def to_seat(result, own):
        seen.append(own)
        return {"seat": "LH1"}

    async with in_memory(airline.server, trusted=True) as server:
        server.compensate_with("seats", "cancel", to_seat, idempotent=True, rewind_for=60)
        server.on_commit_with("book", "seats", to_seat, idempotent=True)
        server.configure("book", ends_call=True)
        tools = {tool.name: tool for tool in await server.list_tools()}
        undo, book = tools["seats"].compensator, tools["book"]
        assert (undo.idempotent, undo.rewind_for) == (True, 60)
        assert (book.commit_action.idempotent, book.ends_call, book.read_only) == (
            True,
            True,
            False,
        )
        airline.seats.append("LH1")
        model = ScriptedModel(tool_call("seats", flight=None), ModelError("down"))
        with pytest.raises(ModelError):
            await Agent(model, tools=[server]).run("Go")
        with pytest.raises(DefinitionError, match="no option 'aproval'"):
            server.configure("book", aproval=True)
    assert (seen, airline.seats) == ([{}], [])


async def test_a_local_compensator_gets_the_result_and_the_arguments():
    undone = []
    async with in_memory(Airline().server) as server:

        @server.compensate("book")
        async def unbook(result, flight):
            undone.append((result, flight))

        with pytest.raises(ModelError):
            await agent_for(server, "book", ModelError("down")).run("Go")
    assert undone == [({"seat": "LH1"}, "LH1")]


async def test_a_remote_undo_that_fails_is_not_silent():
    async with in_memory(Airline().server) as server:
        server.compensate_with("book", "full", lambda result, arguments: arguments)
        with pytest.raises(CompensationError, match="was not undone"):
            await agent_for(server, "book", ModelError("down")).run("Go")


async def test_approval():
    async def deny(request):
        return False

    airline = Airline()
    async with in_memory(airline.server) as server:
        server.configure("book", approval=True)
        result = await agent_for(server, "book", approver=deny).run("Go")
        assert "denied" in result.tool_executions[0].message.text and not airline.seats
        server.configure("boko", approval=True)
        with pytest.raises(DefinitionError, match="no tool named 'boko'"):
            await server.list_tools()


async def cancel_at_first_progress(server, airline):
    async with agent_for(server, "wait").stream("Go") as stream:
        async for event in stream:
            if isinstance(event, events.ToolProgress):
                assert event.progress == Progress(1, 2, "waiting")
                stream.cancel()
    with trio.fail_after(20):
        await airline.cancelled.wait()
    assert await server.call("seats") == "seats: []"


async def test_cancelling_notifies_the_server_which_stays_usable():
    airline = Airline()
    async with in_memory(airline.server) as server:
        await cancel_at_first_progress(server, airline)


async def test_silence_is_an_error(autojump_clock):
    airline = Airline()
    async with in_memory(airline.server) as server:
        with pytest.raises(MCPServerError, match="silent for 120 s"):
            await agent_for(server, "wait").run("Go")
        await airline.cancelled.wait()


async def test_closing_fails_a_waiting_request_and_later_ones():
    async def wait():
        with pytest.raises(MCPServerError, match="closed"):
            await server.call("wait")

    airline = Airline()
    async with trio.open_nursery() as nursery, in_memory(airline.server) as server:
        nursery.start_soon(wait)
        await airline.waiting.wait()
    with pytest.raises(UsageError, match="async with"):
        await server.call("seats")


async def test_sweep_a_call(autojump_clock):
    async def scenario(point):
        airline.seats.clear()
        result = None
        with point:
            result = await agent_for(server, "book").run("Go")
        assert airline.seats == (["LH1"] if result else [])

    airline = Airline()
    airline.names = ["book", "cancel"]
    async with in_memory(airline.server, exclude=["cancel"]) as server:
        undo_by_cancel(server)
        assert await cancellation_sweep(scenario) > 20


async def test_sweep_connecting_leaves_no_task(autojump_clock):
    def system_tasks():
        return len(trio.lowlevel.current_root_task().child_nurseries[-1].child_tasks)

    async def scenario(point):
        before = system_tasks()
        with point:
            async with in_memory(Airline().server) as server:
                await server.call("seats")
        assert system_tasks() == before

    assert await cancellation_sweep(scenario) > 20


async def test_servers_close_in_any_order_and_leave_no_process():
    servers = [await MCPTools.stdio(*COMMAND).__aenter__() for _ in range(2)]
    pids = [int(await server.call("pid")) for server in servers]
    with trio.CancelScope() as scope:
        scope.cancel()
        for server in servers:
            await server.__aexit__(None, None, None)
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


async def test_a_server_that_has_stopped_reading_cannot_hold_up_cancellation():
    async with MCPTools.stdio(*COMMAND) as server:
        pid = int(await server.call("pid"))
        os.kill(pid, signal.SIGSTOP)
        began = trio.current_time()
        with trio.move_on_after(0.1):
            await server.call("seats", {"flight": "x" * 1_000_000})
        waited = trio.current_time() - began
        os.kill(pid, signal.SIGCONT)
        assert await server.call("seats") == "seats: []"
    assert waited < 4  # The SDK alone waits 5 s to send its notification.


@pytest.mark.parametrize(
    ("command", "message"),
    [(["no-such-program"], "No such file"), ([sys.executable, "-c", "", "secret"], "has exited")],
)
async def test_a_server_that_does_not_start(command, message):
    with pytest.raises(MCPServerError, match=message) as caught:
        await MCPTools.stdio(*command).__aenter__()
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("legacy", [False, True])
async def test_http(legacy):
    airline = Airline()
    async with listening(airline.server, legacy=legacy, token="Bearer secret") as url:
        with pytest.raises(MCPServerError, match="HTTP 401") as caught:
            await MCPTools.http(f"{url}?key=wrong", headers={"Authorization": "wrong"}).__aenter__()
        assert "wrong" not in str(caught.value)
        async with MCPTools.http(url, headers={"Authorization": "Bearer secret\n"}) as server:
            assert await server.call("picture") == [Image(b"x" * 2_000_000, "image/png")]
            await cancel_at_first_progress(server, airline)


async def test_an_http_server_that_has_gone():
    async with listening(Airline().server) as url:
        server = await MCPTools.http(url).__aenter__()
    with pytest.raises(MCPServerError, match=r"127\.0\.0\.1"):
        await server.call("seats")
    await server.__aexit__(None, None, None)


def test_bad_options_are_refused_without_quoting_secrets():
    with pytest.raises(DefinitionError, match="header Authorization has"):
        MCPTools.http("http://127.0.0.1/", headers={"Authorization": "a\nb"})
    with pytest.raises(DefinitionError, match="http://"):
        MCPTools.http("example")
    with pytest.raises(DefinitionError, match="list"):
        MCPTools.stdio("server", include="book")
    for words in (["python -m server --key secret"], ["python", ["server.py"]]):
        with pytest.raises(DefinitionError, match="each argument") as caught:
            MCPTools.stdio(*words)
        assert "secret" not in str(caught.value)


def test_asyncio_is_told_how_to_connect():
    with pytest.raises(UsageError, match="enter_in_trio"):
        asyncio.run(MCPTools.stdio(*COMMAND).__aenter__())


@pytest.mark.parametrize(
    ("data", "part"),
    [
        ("cG5n\r\ncG5n\n", [Image(b"pngpng", "image/png")]),
        ("", "[an empty file of type image/png]"),
        ("cG5nc", "[a damaged file of type image/png]"),
        ("\xe9", "[a damaged file of type image/png]"),
    ],
)
def test_files_as_servers_encode_them(data, part):
    image = types.ImageContent(data=data, mime_type="image/png")
    assert value_of(types.CallToolResult(content=[image])) == part
