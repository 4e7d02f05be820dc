"""`AgentApp`, on a real server."""

import json
from types import SimpleNamespace

import trio
from pytest import raises

import trio_agents as ta
from tests.support.world import die_during
from tests.web.support import body_for, served
from trio_agents.testing import Pause, tool_call
from trio_agents.web import AgentApp, ask_browser, operators

from .stores import traveller
from .trials import CLOCK, KIB, MIB, booking, later, row, scripted, takes, until

JSON = {"content-type": "application/json"}
CHAT = json.dumps(body_for("/ai-sdk"))


async def post(client, path, body, *, length=None):
    """Sends a request, and reads nothing."""
    stream = await trio.open_tcp_stream("127.0.0.1", client.base_url.port)
    framing = f"content-length: {length or len(body)}"
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n{framing}"
    await stream.send_all(f"{head}\r\n\r\n{body}".encode())
    return stream


@row("A web request's body")
async def _():
    async def undeclared():
        for _ in range(9):
            yield b" " * MIB

    async with served(scripted("a")) as client:
        fits = json.dumps({"prompt": "x" * (8 * MIB - 14)})
        assert (await client.post("/run", content=fits, headers=JSON)).status_code == 200
        assert (await client.post("/run", content=undeclared(), headers=JSON)).status_code == 413
        async with await post(client, "/run", "", length=8 * MIB + 1) as stream:
            assert b" 413 " in await stream.receive_some()
        assert (await client.post("/run", content="[" * 8 * MIB, headers=JSON)).status_code == 400


@row("A web request's body with the earlier messages that an SDK sends along")
async def _():
    earlier = [{"role": "user", "content": "x" * MIB}] * 255
    async with served(scripted("a")) as client:
        assert (await client.ask("/ai-sdk", earlier=earlier)).status_code == 200
        async with await post(client, "/ai-sdk", "", length=256 * MIB + 1) as stream:
            assert b" 413 " in await stream.receive_some()


@row("Tools that a web client offers")
async def _():
    async with served(scripted("a"), client_tools=True) as client:
        for count, status in ((128, 200), (129, 400)):
            tools = [{"name": f"t{number}"} for number in range(count)]
            response = await client.post("/ag-ui", json=body_for("/ag-ui") | {"tools": tools})
            assert response.status_code == status


@row("Time for a web request's body")
async def _():
    async with served(scripted("a")) as client:
        with takes(60):
            async with await post(client, "/run", "{", length=9) as stream:
                assert b" 408 " in await stream.receive_some()


@row("Calls at once in one `AgentApp`")
async def _():
    agent = scripted(Pause(999))
    async with served(agent) as client:
        streams = [await post(client, "/run", '{"prompt":"go"}') for _ in range(1000)]
        await until(lambda: len(agent.model.requests) == 1000)
        response = await client.ask("/run")
        assert response.status_code == 503 and "retry-after" in response.headers
        for stream in streams:
            await stream.aclose()


@row("A web client's conversation id or run id")
async def _():
    async with served(scripted("a")) as client:
        for id, status in (("é" * 200, 200), ("x" * 201, 400), ("a\n", 400)):
            for field in ("threadId", "runId"):
                response = await client.post("/ag-ui", json=body_for("/ag-ui") | {field: id})
                assert response.status_code == status


def flood(ledger):
    return scripted(tool_call("book"), ["x" * 64 * KIB] * 500, tools=[booking(ledger)])


@row("Events that a web client has not taken")
async def _():
    async with served(flood(ledger := [])) as client, await post(client, "/ai-sdk", CHAT):
        assert (await client.last_turn())["state"] == "committed" and ledger


@row("A web client that reads nothing, under `serve` on Linux", slow=True)
async def _():
    async with served(flood([])) as client, await post(client, "/ai-sdk", CHAT) as stream:
        await trio.sleep(75)
        with raises(trio.BrokenResourceError), trio.fail_after(5):
            while await stream.receive_some():
                pass


@row("Waiting for a browser's approval")
async def _():
    @ta.tool(approval=True)
    async def pay() -> None:
        raise AssertionError

    async with served(scripted(tool_call("pay"), "a", tools=[pay], approver=ask_browser)) as client:
        await client.ask("/ag-ui")
        later(295)
        assert (await client.last_turn())["state"] == "waiting"
        later(6)
        assert (await client.last_turn())["why"]["message"] == "Nobody answered in time."


@row("Unfinished calls whose users' dependencies a worker keeps")
async def _():
    host, user = AgentApp(scripted("a"))._calls.host, SimpleNamespace(id="a", dependencies=[])
    assert all(host.lend(str(number), user) for number in range(10_001))
    assert [host.lend(call, user) for call in "10"] == [False, True]


@row("A web token's or an operator's password's length")
async def _():
    with raises(ta.DefinitionError):
        operators({"maria": "x" * 15})
    AgentApp(scripted("a"), token="x" * 16)
    with raises(ta.DefinitionError):
        AgentApp(scripted("a"), token="x" * 15)


@row("Recovery as the web app or an MCP server starts")
async def _():
    @ta.tool
    async def book() -> None: ...

    @book.compensate
    async def unbook(result: None) -> None:
        if undone is not None:
            await trio.sleep(25)
            undone.append(None)

    undone = None
    async with die_during(traveller(book, Pause(999)), calls=40):
        pass
    undone, agent, CLOCK.rate = [], traveller(book), 10
    async with AgentApp(agent).lifespan():
        assert len(undone) == 32
        await until(lambda: len(undone) == 40)
