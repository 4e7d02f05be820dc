"""The app on a durable store, and how long it waits for a request."""

import asyncio
import json
import signal
import sys
from contextlib import suppress
from functools import partial

import httpx
import pytest
import trio

from tests.asyncio_bridge import support as bridge
from tests.asyncio_bridge.support import Seats, in_asyncio
from tests.asyncio_bridge.test_durable import leave_a_dead_call
from tests.support.parking import parking_agent
from tests.support.postgres import free_port
from tests.support.trips import Ledger
from tests.support.world import World, booking, by_round, die_during
from tests.web.support import BOOK, FOREVER, PATHS, ROOT, Client, Trips, served, tools_in, until
from trio_agents import Agent, UsageError
from trio_agents.asyncio import AsyncioAgent, enter_in_trio
from trio_agents.stores import SQLiteStore
from trio_agents.testing import ScriptedModel
from trio_agents.web import AgentApp, ask_browser, serve


async def test_dead_calls_are_undone_before_any_request(tmp_path):
    world, path = World(tmp_path / "ledger"), tmp_path / "db"
    dying = Agent(by_round(booking("a"), FOREVER), tools=[world.book], store=SQLiteStore(path))
    async with die_during(dying):
        pass
    world.ledger.unlink()
    async with SQLiteStore(path) as store, served(world.trip(store)):
        assert [item for item, _ in world.lines("unbook")] == ["a"]


@in_asyncio
async def test_the_lifespan_recovers_on_asyncio_too(tmp_path):
    seats = Seats()
    await leave_a_dead_call(tmp_path / "db", seats)
    async with (
        enter_in_trio(SQLiteStore(tmp_path / "db")) as store,
        AgentApp(AsyncioAgent(by_round(), tools=[seats.book], store=store)).lifespan(),
    ):
        assert seats.undone == ["a"]


@in_asyncio
async def test_an_asyncio_tool_runs_after_an_approval_on_an_app_with_no_lifespan():
    seats = Seats()
    seats.book.approval = True
    agent = AsyncioAgent(ScriptedModel(BOOK, "done"), tools=[seats.book], approver=ask_browser)
    transport = httpx.ASGITransport(app := AgentApp(agent))
    async with Client(transport=transport, base_url="http://localhost") as client:
        turn = await client.say("go")
        await client.do("/approve", approval=tools_in(turn)[0]["decision"], allow=True)
        assert (await client.follow(turn["id"]))["state"] == "committed"
    await app.shut_down()
    assert seats.booked == ["a"]


@pytest.mark.parametrize(
    "server",
    [
        "uvicorn tests.web.trips:mounted --factory --timeout-graceful-shutdown 0 --port {}",
        "hypercorn tests.web.trips:mounted() -k trio -w 0 -b 127.0.0.1:{}",
    ],
    ids=["uvicorn", "hypercorn"],
)
async def test_with_no_lifespan_the_process_still_outlives_each_undo(server, tmp_path, monkeypatch):
    pytest.importorskip(server.split()[0])
    trips, port = Trips(tmp_path), free_port()
    monkeypatch.setenv("TRIPS", str(tmp_path))
    command = [sys.executable, "-m", *server.format(port).split()]
    transport = httpx.AsyncHTTPTransport(retries=7, verify=False)

    async def run_unstored():
        with suppress(httpx.TransportError):
            await client.post("/run", json={"prompt": "hold slowb"})

    async with (
        Client(base_url=f"http://127.0.0.1:{port}", transport=transport, timeout=20) as client,
        trio.open_nursery() as nursery,
    ):
        process = await nursery.start(partial(trio.run_process, command, cwd=ROOT, check=False))
        await client.do("/send", text="hold slowa")
        nursery.start_soon(run_unstored)
        await until(lambda: trips.ledger("") == ["book", "book"])
        process.terminate()
        for item in ("slowa", "slowb"):
            await trio.sleep(0.3)  # Long enough for the server to give up on its requests.
            trips.open(item)
        with trio.fail_after(20):
            await process.wait()
    assert trips.ledger("slowa") == trips.ledger("slowb") == ["book", "unbook"]


def test_with_no_lifespan_a_loop_that_ends_waits_for_the_undo():
    ledger, model = Ledger(), ScriptedModel(BOOK, FOREVER, repeat=True)
    app, handler = AgentApp(Agent(model, tools=[ledger.book])), signal.getsignal(signal.SIGTERM)

    async def begin(number):
        async with Client(transport=httpx.ASGITransport(app), base_url="http://localhost") as it:
            await it.do("/send", text="go")
        await bridge.until(lambda: len(model.requests) == 2 * number)

    for number in (1, 2):
        asyncio.run(begin(number))
        assert len(ledger.undone) == number and signal.getsignal(signal.SIGTERM) is handler


async def test_a_failing_store_does_not_keep_the_app_from_starting(tmp_path, caplog):
    (tmp_path / "db").write_text("This is not a database. " * 100)
    async with served(Agent(ScriptedModel(), store=SQLiteStore(tmp_path / "db"))) as client:
        assert (await client.get("/")).status_code == 200
    assert "recovery failed" in caplog.text


@pytest.mark.parametrize("path", PATHS)
async def test_a_parked_call_is_not_reported_as_undone(tmp_path, path):
    async with SQLiteStore(tmp_path / "db") as store, served(parking_agent(store)) as client:
        response = await client.ask(path)
    assert '"code":"parked"' in response.text and "What it did stands" in response.text


async def test_serve_refuses_an_asyncio_agent():
    with pytest.raises(UsageError, match="uvicorn"):
        await serve(AgentApp(AsyncioAgent(ScriptedModel())), port=0)
    with pytest.raises(UsageError, match="uvicorn"):  # As on any other Trio server.
        await AgentApp(AsyncioAgent(ScriptedModel())).lifespan().__aenter__()


@pytest.mark.parametrize("path", [*PATHS, "/stop", "/approve", "/history"])
@pytest.mark.parametrize("gap", [7, 3600])
async def test_a_body_has_a_minute_however_it_trickles(path, gap, autojump_clock):
    model, sent = ScriptedModel(), []

    async def receive():
        await trio.sleep(gap)
        return {"type": "http.request", "body": b" ", "more_body": True}

    async def send(message):
        sent.append(message)

    headers = [(b"host", b"localhost"), (b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "path": path, "headers": headers}
    await AgentApp(Agent(model))(scope | {"client": ("127.0.0.1", 1)}, receive, send)
    assert (trio.current_time(), sent[0]["status"]) == (60, 408)
    assert json.loads(sent[1]["body"])["error"]["code"] == "too_slow" and not model.requests
