"""Agents and services as an MCP server."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from typing import Annotated, Protocol

import pytest
import trio

pytest.importorskip("mcp.client")

from mcp import Client, MCPError, types

from tests.asyncio_bridge.support import BOOK, Seats, in_asyncio
from tests.mcp import travel_agent
from tests.mcp.connect import in_memory, listening
from tests.mcp.travel_agent import Travel
from tests.support.parking import parking_agent
from tests.support.world import World, booking, by_round, die_during
from trio_agents import (
    Agent,
    BlockingComponentError,
    Conversation,
    DefinitionError,
    Dependencies,
    Document,
    Image,
    ModelError,
    Result,
    TextStream,
    UsageError,
    VisibleToolError,
    prompt,
)
from trio_agents.asyncio import AsyncioAgent
from trio_agents.mcp import MCPServerError, MCPTools, Progress, mcp_server
from trio_agents.stores import SQLiteStore
from trio_agents.testing import Pause, ScriptedModel, cancellation_sweep

GO = {"prompt": "Go"}


@dataclass
class Trip:
    seat: str


class Desk(Protocol):
    @prompt(user="Fly {people} to {city}")
    async def plan(
        self, city: str, account: Annotated[object, Dependencies], people: int = 1
    ) -> Trip:
        """Plan a trip."""

    async def whole(self, text: str) -> Result[Trip]: ...

    def tell(self, text: str) -> TextStream: ...

    async def helper(self) -> str:
        return "not offered"


class Blocking(Protocol):
    def plan(self, text: str) -> str: ...

    async def ask(self, text: str) -> str: ...


async def test_an_agent_is_one_tool_that_reports_progress():
    async def note(progress):
        seen.append(progress)

    travel, seen = Travel(Pause(0.01), "Booked."), []
    async with in_memory(mcp_server(travel.agent, description="Books trips.")) as server:
        [tool] = await server.list_tools()
        assert (tool.name, tool.spec.description) == ("travel", "Books trips.")
        assert await server.call("travel", GO, on_progress=note) == "Booked."
    assert seen == [Progress(1, None, "book")] and travel.seats == ["12A"]


async def test_a_services_methods_are_typed_tools():
    travel = Travel('{"seat": "12A"}')
    async with in_memory(mcp_server(travel.agent.implement(Desk), dependencies="ours")) as server:
        specs = {tool.name: tool.spec for tool in await server.list_tools()}
        assert specs.keys() == {"plan", "whole", "tell"}
        assert specs["plan"].description == "Plan a trip."
        assert specs["plan"].parameters["properties"].keys() == {"city", "people"}
        assert await server.call("plan", {"city": "Oslo"}) == {"seat": "12A"}
        assert await server.call("whole", {"text": "Go"}) == {"seat": "12A"}
        assert await server.call("tell", {"text": "Go"}) == '{"seat": "12A"}'
        for wrong in ({"people": "two"}, {"account": "theirs"}):
            with pytest.raises(VisibleToolError, match=next(iter(wrong))):
                await server.call("plan", {"city": "Oslo", **wrong})
        with pytest.raises(VisibleToolError, match="no tool named"):
            await server.call("helper")
    assert travel.model.requests[0].messages[-1].text == "Fly 1 to Oslo"
    assert travel.dependencies[0] == "ours"


def test_what_cannot_be_offered_is_refused():
    agent = Travel().agent
    service = agent.implement(Blocking)
    with pytest.raises(BlockingComponentError, match="plan"):
        mcp_server(service)
    with pytest.raises(DefinitionError, match="two tools"):
        mcp_server(service.ask, service.ask)
    with pytest.raises(DefinitionError, match="not str"):
        mcp_server("agent")


@pytest.mark.parametrize(
    ("undo_fails", "told"), [(False, "ModelError"), (True, "not undone: book")]
)
async def test_details_of_a_failure_stay_on_the_server(caplog, undo_fails, told):
    travel = Travel(ModelError("secret"), undo_fails=undo_fails)
    async with in_memory(mcp_server(travel.agent)) as server:
        for _ in range(2):
            with pytest.raises(VisibleToolError, match=told) as caught:
                await server.call("travel", GO)
    assert "secret" not in str(caught.value) and "secret" in caplog.text
    assert bool(travel.seats) == undo_fails


async def test_a_parked_call_is_not_reported_as_undone(tmp_path):
    async with (
        SQLiteStore(tmp_path / "db") as store,
        in_memory(mcp_server(parking_agent(store))) as server,
    ):
        server.compensate("ask")(lambda result: None)
        with pytest.raises(MCPServerError, match="What it did stands"):
            await server.call("ask", GO)


async def cancel_once_booked(travel, call):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(call, "travel", GO)
        await travel.booked.wait()
        nursery.cancel_scope.cancel()
    with trio.fail_after(20):
        await travel.undone.wait()


async def test_an_undo_that_fails_after_a_cancellation_is_logged_and_the_server_goes_on(caplog):
    travel = Travel(Pause(600), undo_fails=True)
    async with in_memory(mcp_server(travel.agent)) as server:
        await cancel_once_booked(travel, server.call)
        assert len(await server.list_tools()) == 1
    assert "was not undone" in caplog.text


@pytest.mark.parametrize("legacy", [False, True])
async def test_cancelling_over_http_undoes(legacy):
    travel = Travel(Pause(600))
    async with (
        listening(mcp_server(travel.agent), legacy=legacy) as url,
        MCPTools.http(url) as server,
    ):
        await cancel_once_booked(travel, server.call)
    assert travel.seats == []


async def test_sweep(autojump_clock):
    async def scenario(point):
        travel, answer = Travel(Pause(1), "Booked."), None
        async with in_memory(mcp_server(travel.agent)) as server:
            began = trio.current_time()
            with point:
                answer = await server.call("travel", GO)
            # A cancellation that crosses the answer on the wire comes too late.
            too_late = trio.current_time() - began >= 1
            await trio.sleep(10)
            assert travel.model.open_streams == 0
            if answer or not too_late:
                assert travel.seats == (["12A"] if answer else [])

    assert await cancellation_sweep(scenario) > 20


async def test_a_client_that_leaves_over_stdio_undoes(tmp_path):
    async def leave(progress):
        raise EOFError

    report = tmp_path / "report"
    env = {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}  # For a clone that is not installed.
    async with MCPTools.stdio(sys.executable, travel_agent.__file__, report, env=env) as server:
        with pytest.raises(EOFError):
            await server.call("travel", GO, on_progress=leave)
    assert report.read_text() == "booked True, left []"


def test_sigterm_undoes_and_returns_while_stdin_is_open(tmp_path):
    def send(method, params, **fields):
        message = {"jsonrpc": "2.0", "method": method, "params": params, **fields}
        print(json.dumps(message), file=process.stdin, flush=True)

    report = tmp_path / "report"
    command = [sys.executable, travel_agent.__file__, report]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        client = {"name": "test", "version": "1"}
        send(
            "initialize",
            {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client},
            id=1,
        )
        assert "result" in json.loads(process.stdout.readline())
        send("notifications/initialized", {})
        send("tools/call", {"name": "travel", "arguments": GO, "_meta": {"progressToken": 1}}, id=2)
        assert "progress" in process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
    assert report.read_text() == "booked True, left []"


@pytest.mark.parametrize("offered", ["agent", "service", "method"])
async def test_dead_calls_are_undone_before_any_request(tmp_path, offered):
    world, path = World(tmp_path / "ledger"), tmp_path / "db"
    dying = Agent(by_round(booking("a"), Pause(600)), tools=[world.book], store=SQLiteStore(path))
    async with die_during(dying):
        pass
    world.ledger.unlink()
    async with SQLiteStore(path) as store:
        agent = world.trip(store)
        desk = agent.implement(Desk)
        source = {"agent": agent, "service": desk, "method": desk.plan}[offered]
        async with in_memory(mcp_server(source)):
            assert [item for item, _ in world.lines("unbook")] == ["a"]


@in_asyncio
async def test_on_asyncio_a_call_reports_progress_and_is_undone():
    seats, told = Seats(), asyncio.Event()
    agent = AsyncioAgent(ScriptedModel(BOOK, Pause(600), "Hello."), tools=[seats.book])

    async def on_progress(*progress):
        told.set()

    async with Client(mcp_server(agent)) as client:
        call = asyncio.create_task(client.call_tool("ask", GO, progress_callback=on_progress))
        await told.wait()
        while len(agent.agent.model.requests) < 2:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        call.cancel()
        await asyncio.wait([call])
        await seats.undoing.wait()
        assert (await client.call_tool("ask", GO)).content[0].text == "Hello."
    assert seats.undone == ["a"]


async def test_an_asyncio_agent_is_refused_on_trio_before_recovery():
    server = mcp_server(AsyncioAgent(ScriptedModel()))
    with pytest.raises(UsageError, match="needs an asyncio server"):
        await server.lifespan(server).__aenter__()


async def test_images_and_documents_go_as_such():
    chart, pdf = (
        Image(b"\x89PNG", "image/png"),
        Document(b"%PDF", "application/pdf", name="a b.pdf"),
    )

    class Reports:
        async def chart(self) -> Image:
            return chart

        async def report(self) -> dict:
            return {"title": "Sales", "files": [pdf, Image(url="https://example.com/a.png")]}

        async def handle(self) -> object:
            return object()

    reports = Reports()
    server = mcp_server(reports.chart, reports.report, reports.handle)
    async with Client(server) as client:
        [block] = (await client.call_tool("chart")).content
        result = await client.call_tool("report")
        with pytest.raises(MCPError, match="succeeded, but"):  # An error result would mean undone.
            await client.call_tool("handle")
    assert isinstance(block, types.ImageContent)
    assert [it.type for it in result.content] == ["text", "resource", "resource_link"]
    assert result.structured_content["files"][0] == "[attached file 1: a b.pdf]"
    async with in_memory(server) as ours:
        assert await ours.call("chart") == [chart]
        assert (await ours.call("report"))[1].data == pdf.data


async def test_a_client_cannot_name_the_applications_own_conversation():
    class Desk(Protocol):
        async def chat(self, text: str, user: Annotated[str, Conversation]) -> str: ...

    model = ScriptedModel(lambda request: " ".join(it.text for it in request.messages), repeat=True)
    desk = Agent(model).implement(Desk)
    await desk.chat("secret", "ada")
    async with Client(mcp_server(desk)) as client:
        for text in ("one", "two"):
            result = await client.call_tool("chat", {"text": text, "user": "ada"})
    assert result.content[0].text == "one one two"
