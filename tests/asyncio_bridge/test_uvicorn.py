import asyncio
import socket
import subprocess
import sys
from contextlib import asynccontextmanager

import httpx
import pytest

pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")
pytest.importorskip("hypercorn")

from fastapi import FastAPI, HTTPException
from fastapi.responses import StreamingResponse

from tests.asyncio_bridge.support import BOOK, FOREVER, Seats, Shop, in_asyncio, on_uvicorn, until
from tests.support.bank import APPROVAL, charging, mailing
from tests.support.postgres import shared_server
from tests.web.support import ROOT, asides, body_for, events_in
from trio_agents import CallParkedError
from trio_agents.asyncio import AsyncioAgent, AsyncioCalls, enter_in_trio
from trio_agents.stores import PostgresStore
from trio_agents.testing import ScriptedModel
from trio_agents.web import AgentApp


@asynccontextmanager
async def site(*answers):
    seats, app = Seats(seconds=0.01), FastAPI()
    agent = AsyncioAgent(ScriptedModel(*answers), tools=[seats.book])

    async def auth(request):
        await asyncio.sleep(0)
        return "ada"

    @app.post("/ask")
    async def ask():
        return (await agent.run("go")).output

    @app.post("/text")
    async def text():
        async def pieces():
            async with agent.stream_text("go") as stream:
                async for piece in stream:
                    yield piece

        return StreamingResponse(pieces())

    app.mount("/agent", AgentApp(agent, auth=auth))
    async with (
        on_uvicorn(app) as url,
        httpx.AsyncClient(base_url=url, trust_env=False, verify=False) as client,
    ):
        yield client, seats


def post(client, path):
    mounted = path.startswith("/agent")
    return client.post(path, json=body_for(path.removeprefix("/agent")) if mounted else None)


@pytest.mark.parametrize("path", ["/ask", "/text", "/agent/run", "/agent/ai-sdk"])
@in_asyncio
async def test_a_request_is_answered(path, caplog):
    async with site(BOOK, "done") as (client, seats):
        assert "done" in (await post(client, path)).text
    assert (seats.booked, seats.undone, caplog.text) == (["a"], [], "")


@pytest.mark.parametrize("path", ["/text", "/agent/run", "/agent/ag-ui"])
@in_asyncio
async def test_a_disconnect_undoes(path, caplog):
    async with site(BOOK, FOREVER) as (client, seats):
        request = asyncio.create_task(post(client, path))
        await seats.started.wait()
        request.cancel()
        await until(lambda: seats.undone)
    assert (seats.booked, seats.undone, caplog.text) == (["a"], ["a"], "")


@in_asyncio
async def test_stop_on_a_mounted_app():
    async with site(BOOK, FOREVER) as (client, seats):
        request = asyncio.create_task(post(client, "/agent/ag-ui"))
        await seats.started.wait()
        await client.post("/agent/stop", json={"conversation": "c"})
        assert len(asides(events_in((await request).text), "tool-undone")) == 1


@pytest.mark.parametrize("path", ["/ask", "/agent/run"])
def test_the_process_outlives_the_undo_when_uvicorn_gives_up_on_a_request(path):
    command = [sys.executable, "-m", "tests.asyncio_bridge.program"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
        try:
            with socket.create_connection(("127.0.0.1", int(server.stdout.readline()))) as client:
                head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: 15\r\n"
                client.sendall(
                    f'{head}content-type: application/json\r\n\r\n{{"prompt":"go"}}'.encode()
                )
                assert server.stdout.readline() == "booked\n"
                server.terminate()
                assert server.communicate(timeout=20)[0] == "undone\n"
        finally:
            server.kill()


def payments_service(shop, address):
    """It has the shape of the one in the manual."""
    store = PostgresStore(address)
    agent = shop.agent([charging(1), mailing("ada")], APPROVAL, "Paid.", store=store)

    @asynccontextmanager
    async def lifespan(app):
        async with enter_in_trio(store), agent.background() as app.state.runner:
            yield
            await agent.wait_for_calls()

    app = FastAPI(lifespan=lifespan)

    @app.put("/payments/{id}")
    async def pay(id: str):
        await app.state.runner.start("Pay", call_id=id)

    @app.get("/payments/{id}")
    async def outcome(id: str):
        try:
            return (await (await app.state.runner.attach(id)).result()).output
        except CallParkedError as parked:
            raise HTTPException(409, parked.tool_calls[0].name) from None

    @app.post("/payments/{id}/approve")
    async def approve(id: str):
        await AsyncioCalls(store).decide(id, True, by="bo")

    return app


@in_asyncio
async def test_a_payment_on_postgres_outlasts_a_deploy(caplog):
    shop, address = Shop(), shared_server().new_database()
    async with httpx.AsyncClient(trust_env=False, verify=False) as client:
        async with on_uvicorn(payments_service(shop, address)) as url:
            for _ in range(2):
                assert (await client.put(f"{url}/payments/7")).is_success
                assert (await client.get(f"{url}/payments/7")).json() == {"detail": "wire"}
        assert (shop.standing, shop.mails) == ([1], [])
        async with on_uvicorn(payments_service(shop, address)) as url:
            assert (await client.post(f"{url}/payments/7/approve")).is_success
            assert (await client.get(f"{url}/payments/7")).json() == "Paid."
    assert (shop.standing, shop.mails, caplog.text) == ([1, 9000], ["ada"], "")
