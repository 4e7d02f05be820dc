"""What operators see and do. `test_page.py` has the page itself."""

from contextlib import asynccontextmanager

import pytest
from starlette.requests import Request

from tests.support.trips import Ledger
from tests.web import trips
from tests.web.support import BOOK, TOKEN, outline, served, until
from trio_agents import Agent, CallParkedError, DefinitionError, Park, Usage
from trio_agents.stores import SQLiteStore
from trio_agents.testing import ScriptedModel
from trio_agents.web import operators

MARIA = ("maria", trips.PASSWORD)
REQUESTS = ["/console/calls", "/console/call", "/console/decide", "/console/act"]


@pytest.fixture
def desk(tmp_path, monkeypatch):
    monkeypatch.setattr(trips, "FOLDER", tmp_path)

    @asynccontextmanager
    async def opened():
        async with (
            SQLiteStore(tmp_path / "db") as store,
            served(trips.make_agent(store), console=operators(dict([MARIA]))) as client,
        ):
            client.auth = MARIA
            yield client

    return opened


def done_by(call, name="maria"):
    return [entry["text"] for entry in call["timeline"] if entry["by"] == name]


async def test_it_is_off_unless_asked_for():
    async with served(Agent(ScriptedModel())) as client:
        assert (await client.get("/console")).status_code == 404
        assert {(await client.post(it, json={})).status_code for it in REQUESTS} == {404}


async def test_only_its_own_hook_admits():
    other_site = "http://localhost:3000"
    options = {"token": TOKEN, "allowed_origins": [other_site], "console": operators(dict([MARIA]))}
    async with served(Agent(ScriptedModel()), **options) as client:
        for refused, status in [
            ({}, 401),
            ({"headers": {"authorization": f"Bearer {TOKEN}"}}, 401),
            ({"auth": ("maria", TOKEN)}, 401),
            ({"auth": ("other", trips.PASSWORD)}, 401),
            ({"auth": MARIA, "headers": {"origin": other_site}}, 403),
        ]:
            responses = [await client.get("/console", **refused)]
            responses += [await client.post(it, json={}, **refused) for it in REQUESTS]
            assert {it.status_code for it in responses} == {status}
        assert (await client.get("/console")).headers["www-authenticate"].startswith("Basic")
        assert (await client.get("/console", auth=MARIA)).status_code == 200
        assert (await client.post("/conversations", json={}, auth=MARIA)).status_code == 401


@pytest.mark.parametrize(("gives", "status"), [(None, 403), ("", 403), (True, 500)])
async def test_a_hook_that_names_nobody_admits_nobody(gives, status):
    async def hook(request: Request):
        return gives

    async with served(Agent(ScriptedModel()), console=hook) as client:
        assert (await client.get("/console")).status_code == status


def test_a_weak_password_is_refused():
    with pytest.raises(DefinitionError, match="16"):
        operators({"maria": "1234"})


async def test_calls_are_listed_by_state(desk):
    async with desk() as client:
        texts = {
            "committed": "book a",
            "undone": "key b",
            "waiting": "large c",
            "attention": "stuck d",
        }
        for text in texts.values():
            await client.say(text)
        await client.do("/send", text=texts.setdefault("running", "hang e"))
        await Agent(ScriptedModel("hi"), store=client.app.agent.store).run("another's", call_id="x")
        for group, text in texts.items():
            listed = await client.do("/console/calls", group=group)
            assert [(it["prompt"], it["user"]) for it in listed["calls"]] == [(text, "owner")]
        assert listed["counts"] == {"attention": 1, "waiting": 1, "running": 1}
        await client.do("/console/call", 404, call="x")


async def test_a_call_has_its_effects_timeline_and_cost():
    async def operator(request):
        return "maria"

    model = ScriptedModel([BOOK, Usage(100, 10, cost=0.25)], ["done", Usage(200, 5, cost=0.5)])
    async with served(Agent(model, tools=[Ledger().book]), console=operator) as client:
        call = await client.do("/console/call", call=(await client.say("go"))["id"])
    assert (call["cost"], call["tokens"], call["actions"]) == (0.75, 315, [])
    assert [(it["name"], it["arguments"], it["result"]) for it in call["tools"]] == [
        ("book", {"item": "a"}, "booked a")
    ]
    assert "book started" in [entry["text"] for entry in call["timeline"]]


@pytest.mark.parametrize("allow", [True, False])
async def test_deciding(desk, allow):
    async with desk() as client:
        id = (await client.say("large a"))["id"]
        seal = (await client.do("/console/call", call=id))["tools"][1]["seal"]
        await client.do("/console/decide", 409, call=id, seal="stale", allow=True)
        call = await client.do("/console/decide", call=id, seal=seal, allow=allow)
        await client.do("/console/decide", 409, call=id, seal=seal, allow=not allow)
        assert outline(await client.follow(id))[1:] == [
            "pay: ok" if allow else "pay: denied",
            "Settled.",
        ]
    assert done_by(call) == ["pay: allow" if allow else "pay: deny"]


@pytest.mark.parametrize("text", ["large a", "hold a"])
async def test_abandoning(desk, text):
    async with desk() as client:
        id = (await client.do("/send", text=text))["call"]
        await until(lambda: len(client.app.agent.model.requests) == 2)
        call = await client.do("/console/act", call=id, action="abandon")
        turn = await client.last_turn()
    assert (call["state"], len(done_by(call))) == ("undone", 1)
    assert (outline(turn)[0], turn["why"]["reason"]) == ("book: undone", "operator")


async def test_retrying_an_undo(desk, tmp_path):
    async with desk() as client:
        id = (await client.say("stuck a"))["id"]
        await client.do("/console/act", 409, call=id, action="abandon")
        assert (
            "OSError" in (await client.do("/console/act", 409, call=id, action="retry"))["message"]
        )
        (tmp_path / "stucka").touch()
        call = await client.do("/console/act", call=id, action="retry")
        turn = await client.last_turn()
    assert (call["state"], done_by(call)) == ("undone", ["asked to retry"] * 2)
    assert (outline(turn), turn["why"]["code"]) == (["book: undone"] * 2, "model_error")


async def test_resolving(desk):
    async with desk() as client:
        call = await client.do(
            "/console/act", call=(await client.say("stuck a"))["id"], action="resolve"
        )
        assert outline(await client.last_turn()) == ["book: undone", "book: resolved"]
        assert not (await client.do("/console/calls", group="attention"))["calls"]
    assert done_by(call) == ["resolved"]


async def test_a_call_that_the_program_made_can_be_approved():
    async def later(request):
        return Park()

    async def operator(request):
        return "maria"

    ledger = Ledger()
    ledger.book.approval = True
    agent = Agent(ScriptedModel(BOOK, "done"), tools=[ledger.book], approver=later)
    with pytest.raises(CallParkedError) as parked:
        await agent.run("go")
    async with served(agent, console=operator) as client:
        id = parked.value.call_id
        [waiting] = (await client.do("/console/call", call=id))["tools"]
        await client.do("/console/decide", call=id, seal=waiting["seal"], allow=True)
        await until(lambda: ledger.booked)
