"""Two workers that meet only in the store."""

import signal
import subprocess
import sys
from contextlib import asynccontextmanager, suppress

import httpx
import pytest
import trio
from attrs import evolve

from tests.support.postgres import free_port
from tests.support.trips import Ledger
from tests.web import trips as app
from tests.web.support import (
    BOOK,
    FOREVER,
    PATHS,
    ROOT,
    Trips,
    asides,
    body_for,
    by_header,
    events_in,
    outline,
    served,
    text_in,
    tools_in,
    until,
)
from trio_agents import Agent, Calls, ToolContext, tool
from trio_agents.events import FinalResponse, PartialResponse
from trio_agents.stores import SQLiteStore
from trio_agents.testing import ScriptedModel, tool_call
from trio_agents.web import User, ask_browser
from trio_agents.web._transcript import Transcript


@asynccontextmanager
async def workers(folder, model, tools=(), agent={}, **options):  # noqa: B006
    async with SQLiteStore(folder / "db") as one, SQLiteStore(folder / "db") as other:
        agents = [
            Agent(model, tools=tools, store=it, approver=ask_browser, **agent)
            for it in (one, other)
        ]
        async with served(agents[0], **options) as first, served(agents[1], **options) as second:
            yield first, second


@pytest.mark.parametrize("path", [*PATHS, "/ag-ui?background"])
async def test_any_call_is_followed_and_stopped_through_another_worker(tmp_path, path):
    ledger, seen = Ledger(), []
    async with workers(tmp_path, ScriptedModel(BOOK, ["Wait", FOREVER]), [ledger.book]) as (
        one,
        other,
    ):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(one.ask, path)
            await until(lambda: ledger.booked)
            async with other.stream("GET", "/ai-sdk/c/stream") as response:
                async for line in response.aiter_lines():
                    seen += events_in(line)
                    if '"Wait"' in line:
                        assert await other.do("/stop") == {"stopped": 1}
                        assert ledger.undone == ["a"]
        assert (await other.get("/ai-sdk/c/stream")).status_code == 204
    assert len(asides(seen, "tool-undone")) == 1 and seen[-1] == {"type": "abort"}
    assert asides(seen, "stopped")[0]["reason"] == "user"


@pytest.mark.parametrize("posted", ["", "All ", "An earlier try", "All done."])
async def test_an_answer_is_whole_although_its_last_events_were_never_posted(posted):
    result = await Agent(ScriptedModel("All done.")).run("go")
    transcript = Transcript("call")
    transcript.take(PartialResponse(posted))
    transcript.take(FinalResponse(evolve(result, replayed=True)))
    assert [it.text for it in transcript.parts if hasattr(it, "text")] == ["All done."]


async def test_a_follower_that_leaves_stops_nothing(tmp_path):
    ledger = Ledger()
    async with workers(tmp_path, ScriptedModel(BOOK, FOREVER), [ledger.book]) as (one, other):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(one.ask, "/ai-sdk")
            await until(lambda: ledger.booked)
            for worker in (one, other):
                async with worker.stream("GET", "/ai-sdk/c/stream") as response:
                    assert response.status_code == 200
            await trio.sleep(0.3)
            assert ledger.standing == ["a"]
            nursery.cancel_scope.cancel()
        assert (await other.last_turn())["why"]["reason"] == "disconnect"


async def test_steering_through_another_worker(tmp_path):
    steered = trio.Event()

    async def wait() -> None:
        await steered.wait()

    model = ScriptedModel(tool_call("wait"), "done")
    async with workers(tmp_path, model, [wait]) as (one, other):
        await other.do("/steer", 409, text="too early")
        call = (await one.do("/send", text="go"))["call"]
        await until(lambda: model.requests)
        assert await other.do("/steer", text="by the window") == {"call": call}
        assert (await other.turns())[0]["queued"] == [{"text": "by the window"}]
        steered.set()
        assert outline(await other.follow(call)) == ["wait: ok", "by the window", "done"]
        assert (await other.do("/steer", 409, text="late"))["code"] == "too_late"
        assert await other.do("/stop", call=call) == {"stopped": 0, "committed": [call]}
    assert model.requests[1].messages[-1].text == "by the window"


async def test_nothing_of_anothers_can_be_reached(tmp_path):
    ledger = Ledger()
    ledger.book.approval = True
    async with workers(tmp_path, ScriptedModel(BOOK), [ledger.book], auth=by_header) as (ada, bob):
        bob.headers["user"] = "bob"
        turn = await ada.say("go")
        call, [waiting] = turn["id"], tools_in(turn)
        await bob.do("/follow", 404, call=call)
        await bob.do("/stop", 404, call=call)
        await bob.do("/approve", 404, approval=waiting["decision"], allow=True)
        await bob.do("/steer", 409, text="mine")
        await bob.do("/rename", 404, title="mine")
        await bob.do("/regenerate", 409, last=call)
        await bob.do("/rewind", 409, last=call)
        resume = [{"interruptId": waiting["decision"], "status": "resolved", "payload": True}]
        await bob.do("/ag-ui", 404, threadId="c", runId="r", resume=resume)
        assert await bob.do("/stop") == {"stopped": 0}
        assert (await bob.get("/ai-sdk/c/stream")).status_code == 204
        assert await bob.turns() == (await bob.do("/conversations"))["conversations"] == []
        await bob.do("/delete")
        assert (await ada.last_turn())["state"] == "waiting" and not ledger.ran


async def test_a_worker_that_shuts_down_hands_background_calls_over_and_undoes_others(tmp_path):
    ledger, responses = Ledger(), {}
    model = ScriptedModel(BOOK, ["Wa", FOREVER], tool_call("book", item="b"), FOREVER, "Done.")

    async def ask(path, conversation):
        responses[conversation] = events_in((await one.ask(path, "go", conversation)).text)

    async with workers(tmp_path, model, [ledger.book]) as (one, other):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ask, "/ag-ui?background", "c")
            await until(lambda: len(model.requests) == 2)
            nursery.start_soon(ask, "/ag-ui", "attached")
            await until(lambda: len(model.requests) == 4)
            await one.app.shut_down()
        assert (await one.ask("/run")).status_code == 503
        turn = await other.last_turn("committed")
        assert outline(turn) == outline(await other.follow(turn["id"])) == ["book: ok", "Done."]
    assert (ledger.booked, ledger.undone) == (["a", "b"], ["b"])
    assert responses["c"][-1]["code"] == "shutting_down" and text_in(responses["c"]) == "Wa"
    assert asides(responses["attached"], "stopped")[0]["reason"] == "shutdown"


@pytest.mark.parametrize("kind", ["id", "own", "rebuilt"])
async def test_a_call_has_its_users_dependencies_on_every_worker(tmp_path, kind):
    seen = []

    @tool(approval=True)
    async def pay(context: ToolContext) -> None:
        seen.append(context.dependencies)

    @pay.compensate
    async def refund(result: None, context: ToolContext) -> None:
        seen.append(context.dependencies)

    async def auth(request):
        users = {"id": "ada", "own": User("ada", {"card": "secret"})}
        return users.get(kind) or User("ada", metadata={"shop": 7})

    rebuilds = {"dependencies_for": lambda record: [record.metadata[it] for it in ("user", "shop")]}
    model, agent = (
        ScriptedModel(tool_call("pay"), FOREVER, FOREVER),
        rebuilds if kind == "rebuilt" else {},
    )
    async with workers(tmp_path, model, [pay], agent, auth=auth) as (one, other):
        [waiting] = tools_in(await one.say("go"))
        await other.do("/approve", approval=waiting["decision"], allow=True)
        await until(lambda: len(model.requests) == 2)
        await other.app.shut_down()
        await one.do("/stop")
    assert seen == [{"id": "ada", "own": {"card": "secret"}, "rebuilt": ["ada", 7]}[kind]] * 2
    assert not any(
        b"secret" in file.read_bytes() for file in tmp_path.glob("db*") if file.is_file()
    )


async def test_a_call_whose_dependencies_no_worker_has_goes_on_when_its_user_returns(tmp_path):
    async def auth(request):
        return User("ada", object())

    model = ScriptedModel(FOREVER, "Done.")
    async with workers(tmp_path, model, auth=auth) as (one, other):
        call = (await one.do("/send", text="go"))["call"]
        await until(lambda: model.requests)
        await one.app.shut_down()
        await other.last_turn("moving")
        assert outline(await other.follow(call)) == ["Done."]


async def test_a_typed_answer_survives_parking(tmp_path):
    ledger = Ledger()
    ledger.book.approval = True
    model = ScriptedModel(BOOK, '{"nights": 2}')
    async with workers(tmp_path, model, [ledger.book], output=dict[str, int]) as (one, other):
        [interrupt] = events_in((await one.ask("/ag-ui")).text)[-1]["outcome"]["interrupts"]
        resume = [{"interruptId": interrupt["id"], "status": "resolved", "payload": True}]
        response = await other.post(
            "/ag-ui", json={"threadId": "c", "runId": "2", "resume": resume}
        )
    assert events_in(response.text)[-1]["result"] == {"nights": 2}


SERVERS = {
    "uvicorn": "uvicorn tests.web.trips:on_file --factory --port {} --log-level error",
    "hypercorn": "hypercorn tests.web.trips:on_file() -k trio -w 0 -b 127.0.0.1:{}",
}


@pytest.mark.parametrize("server", SERVERS)
def test_sigterm_parks_background_calls_although_a_client_still_reads(
    tmp_path, server, monkeypatch
):
    pytest.importorskip(SERVERS[server].split()[0])
    trips, port = Trips(tmp_path), free_port()
    monkeypatch.setenv("TRIPS", str(tmp_path))
    command = [sys.executable, "-m", *SERVERS[server].format(port).split()]
    transport, message = (
        httpx.HTTPTransport(retries=7),
        {"id": "m", "role": "user", "content": "hold a"},
    )
    with (
        subprocess.Popen(command, cwd=ROOT) as process,
        httpx.Client(
            base_url=f"http://127.0.0.1:{port}", transport=transport, timeout=20
        ) as client,
    ):
        try:
            body = {"threadId": "c", "runId": "r", "messages": [message]}
            with (
                suppress(httpx.RemoteProtocolError),
                client.stream("POST", "/ag-ui?background", json=body) as response,
            ):
                for line in response.iter_lines():
                    if '"Waiting"' in line:
                        process.send_signal(signal.SIGTERM)
            process.wait(20)
        finally:
            process.kill()

    async def go_on():
        monkeypatch.setattr(app, "FOLDER", tmp_path)
        trips.open("a")
        async with SQLiteStore(tmp_path / "db") as store:
            assert [it.state for it in await Calls(store).list()] == ["parked"]
            async with served(app.make_agent(store)) as client:
                return outline(await client.last_turn("committed"))

    assert trio.run(go_on) == ["book: ok", "Waiting is over."] and trips.ledger("a") == ["book"]


def test_a_crash_undoes_a_call_that_is_no_background_call_and_history_says_so(tmp_path):
    trips = Trips(tmp_path)
    with (
        trips.serve(store="db") as (process, url),
        suppress(httpx.TransportError),
        httpx.stream(
            "POST", f"{url}/ai-sdk", json=body_for("/ai-sdk", "hold a"), trust_env=False, timeout=20
        ) as response,
    ):
        for line in response.iter_lines():
            if '"Waiting"' in line:
                process.kill()
    with trips.serve(store="db") as (_, url):
        assert trips.ledger("a") == ["book", "unbook"]
        history = httpx.post(f"{url}/history", json={"conversation": "c"}, trust_env=False).json()
    [turn] = history["turns"]
    assert (outline(turn), turn["why"]["code"]) == (["book: undone"], "crashed")
