"""An agent served over MCP by uvicorn, to the SDK's client in both of the protocol's eras."""

import asyncio
from contextlib import asynccontextmanager

import pytest

pytest.importorskip("mcp.client")

from mcp import Client

from tests.asyncio_bridge.support import BOOK, FOREVER, Seats, in_asyncio, on_uvicorn, until
from trio_agents.asyncio import AsyncioAgent
from trio_agents.mcp import mcp_server
from trio_agents.testing import ScriptedModel

GO = {"prompt": "Go"}
pytestmark = pytest.mark.parametrize("mode", ["auto", "legacy"])


@asynccontextmanager
async def connected(mode, seats, model):
    app = mcp_server(AsyncioAgent(model, tools=[seats.book])).streamable_http_app()
    async with on_uvicorn(app) as url, Client(f"{url}/mcp", mode=mode) as client:
        yield client


@in_asyncio
async def test_a_call_is_answered_with_progress(mode):
    seats, told = Seats(), []

    async def on_progress(done, total, message):
        told.append(message)

    async with connected(mode, seats, ScriptedModel(BOOK, "Booked.")) as client:
        result = await client.call_tool("ask", GO, progress_callback=on_progress)
    assert (result.content[0].text, told, seats.undone) == ("Booked.", ["book"], [])


@pytest.mark.parametrize("undo_fails", [False, True])
@in_asyncio
async def test_cancelling_undoes_one_call_and_the_server_goes_on(mode, undo_fails, caplog):
    seats, model = Seats(0.02, undo_fails), ScriptedModel(BOOK, FOREVER, "Hello.")
    async with connected(mode, seats, model) as client:
        call = asyncio.create_task(client.call_tool("ask", GO))
        await until(lambda: len(model.requests) == 2)
        call.cancel()
        await asyncio.wait([call])
        await until(lambda: seats.undone or "the MCP tool ask failed" in caplog.text)
        assert (await client.call_tool("ask", GO)).content[0].text == "Hello."
    assert seats.undone == ([] if undo_fails else ["a"])
    assert {record.name for record in caplog.records} <= {"trio_agents"}


@in_asyncio
async def test_uvicorn_outlasts_the_undo_of_a_call_that_it_gives_up_on(mode):
    seats = Seats(seconds=1)
    agent = AsyncioAgent(ScriptedModel(BOOK, FOREVER), tools=[seats.book])

    async def ask(url):
        async with Client(f"{url}/mcp", mode=mode) as client:
            await client.call_tool("ask", GO)

    app = mcp_server(agent).streamable_http_app()
    async with on_uvicorn(app, timeout_graceful_shutdown=0) as url:
        call = asyncio.create_task(ask(url))
        await seats.started.wait()
    assert seats.undone == ["a"]
    call.cancel()
    await asyncio.gather(call, return_exceptions=True)
