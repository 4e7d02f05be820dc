"""History, the list of conversations, and changing what was said."""

import pytest
import trio

from tests.support.trips import Ledger
from tests.web import trips
from tests.web.support import (
    BOOK,
    FOREVER,
    asides,
    body_for,
    events_in,
    outline,
    served,
    text_in,
    tools_in,
    until,
)
from trio_agents import (
    Agent,
    AssistantMessage,
    AuthenticationError,
    Content,
    ContextLengthError,
    Keep,
    ModelError,
    ModelTimeoutError,
    RateLimitError,
    ToolCall,
    UserMessage,
)
from trio_agents.events import BeforeToolExecution, RetrievedContents, SubAgentEvent
from trio_agents.guardrails import Reject, Rewrite
from trio_agents.rag import Retrieval
from trio_agents.stores import MemoryStore, SQLiteStore
from trio_agents.testing import Pause, ScriptedModel
from trio_agents.web._transcript import Transcript


@pytest.fixture(params=["memory", "sqlite"])
async def store(request, tmp_path):
    if request.param == "memory":
        yield MemoryStore()
    else:
        async with SQLiteStore(tmp_path / "db") as opened:
            yield opened


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    monkeypatch.setattr(trips, "FOLDER", tmp_path)
    return lambda: (tmp_path / "ledger").read_text().splitlines()


async def titles(client):
    return [it["title"] for it in (await client.do("/conversations"))["conversations"]]


async def prompts(client):
    return [it.get("prompt", {}).get("text") for it in await client.turns()]


@pytest.mark.parametrize("text", ["trip a", "plan a", "delegate a", "draw", "stuck a", "pay a"])
async def test_history_shows_what_the_stream_showed(store, ledger, tmp_path, text):
    def shown(turn):
        names = ("type", "text", "name", "arguments", "state", "parent", "sources", "result")
        return [{name: part.get(name) for name in names} for part in turn["parts"]]

    (tmp_path / "a").touch()
    async with served(trips.make_agent(store)) as client:
        live = await client.say(text)
        [stored] = await client.turns()
    assert shown(live) == shown(stored) and live["parts"]
    assert (live["state"], live.get("why")) == (stored["state"], stored.get("why"))


async def test_a_sub_agents_tools_and_whole_passages_are_kept_and_undone_with_it(store, ledger):
    async with served(trips.make_agent(store)) as client:
        await client.do("/send", text="delegate a")
        await until(lambda: len(client.app.agent.model.requests) == 2)
        await client.do("/stop")
        [turn] = await client.turns()
    helper, book = tools_in(turn)
    [sources] = [part for part in turn["parts"] if part["type"] == "sources"]
    assert (helper["state"], book["state"]) == ("undone", "undone")
    assert book["parent"] == sources["parent"] == helper["id"]
    assert (sources["sources"][1]["number"], sources["sources"][1]["excerpt"]) == (2, trips.PASSAGE)


@pytest.mark.parametrize(
    ("error", "code", "reason"),
    [
        (RateLimitError("secret"), "model_error", "rate_limit"),
        (AuthenticationError("secret"), "model_error", "bad_key"),
        (ModelTimeoutError("secret"), "model_error", "timeout"),
        (ContextLengthError("secret"), "too_long", None),
        (KeyError("secret"), "internal_error", None),
    ],
)
@pytest.mark.parametrize("first", [[], [BOOK]])
async def test_history_says_why_a_turn_ended(store, error, code, reason, first):
    agent = Agent(ScriptedModel(*first, error, "fine"), tools=[Ledger().book], store=store)
    async with served(agent) as client:
        await client.say("go")
        await client.say("next")
        failed, fine = await client.turns()
    assert (failed["prompt"], failed["state"], fine["state"]) == (
        {"text": "go"},
        "failed",
        "committed",
    )
    assert (failed["why"]["code"], failed["why"].get("reason")) == (code, reason)
    assert failed["why"]["advice"] and "secret" not in str(failed)


async def test_a_kept_call_is_committed_and_says_what_stands():
    agent = Agent(
        ScriptedModel(BOOK, ModelError("no")), tools=[Ledger().book], on_failure=lambda _: Keep()
    )
    async with served(agent) as client:
        for turn in (await client.say("go"), await client.last_turn()):
            assert (turn["state"], turn["why"]["committed"]) == ("committed", True)
            assert turn["why"]["standing"] == [{"name": "book", "arguments": {"item": "a"}}]


async def test_a_message_that_failed_makes_way_for_its_retry(store):
    model = ScriptedModel("one", ModelError("no"), "two", ModelError("no"), "three", "four")
    async with served(Agent(model, store=store)) as client:
        first = await client.say("first")
        await client.say("second", again=(await client.say("second"))["id"])
        await client.say("lost")
        last = await client.say("third")
        assert await prompts(client) == ["first", "second", "lost", "third"]
        await client.say("afresh", replaces={"first": first["id"], "last": last["id"]})
        assert await prompts(client) == ["afresh"]


async def test_a_stopped_turn_that_is_undone_does_not_come_back(store):
    ledger = Ledger()
    async with served(
        Agent(ScriptedModel(BOOK, FOREVER), tools=[ledger.book], store=store)
    ) as client:
        call = (await client.do("/send", text="go"))["call"]
        await until(lambda: ledger.booked)
        await client.do("/stop")
        version = (await client.do("/history"))["version"]
        await client.do("/rewind", last=call)
        assert (await client.do("/history", version=version))["turns"] == []


async def test_history_gives_only_what_the_client_lacks(store):
    async with served(Agent(ScriptedModel("hi", repeat=True), store=store)) as client:
        for text in "abc":
            await client.say(text)
        first = await client.do("/history", last=2, version="")
        assert [it["prompt"]["text"] for it in first["turns"]] == ["b", "c"] and first[
            "has_earlier"
        ]
        assert "turns" not in await client.do("/history", version=first["version"])
        await client.say("d")
        known = [it["version"] for it in first["turns"]]
        turns = (await client.do("/history", version=first["version"], known=known))["turns"]
    assert ["prompt" in it for it in turns] == [True, False, False, True]


async def test_the_same_send_twice_is_one_call(store, ledger):
    async with served(trips.make_agent(store)) as client:
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(lambda: client.say("book a", id="1"))
        await client.say("book a", id="1")
        await client.say("book a", id="2")
    assert ledger() == ["book a"] * 2


async def test_listing_renaming_and_deleting(store, ledger):
    async with served(trips.make_agent(store)) as client:
        await client.ask("/ai-sdk", "An   earlier\none, " + "long " * 20, "other")
        call = (await client.do("/send", text="hold a"))["call"]
        await until(lambda: len(client.app.agent.model.requests) == 3)
        assert await titles(client) == ["hold a", "An earlier one, " + "long " * 8 + "lon…"]
        await client.do("/rename", title=" My\ttrip ")
        await client.do("/rename", 400, title=" ")
        assert (await titles(client))[0] == "My trip"
        await client.do("/delete")
        assert ledger() == ["book a", "unbook a"]
        assert (await client.turns(), len(await titles(client))) == ([], 1)
        assert (
            "Waiting"
            not in (await client.post("/follow", json={"conversation": "c", "call": call})).text
        )


async def test_nothing_that_a_guardrail_refused_or_removed_is_in_a_title(store):
    async def guard(text, context):
        return Reject("no") if "bad" in text else Rewrite("[card]")

    async with served(Agent(ScriptedModel("hi"), input_guardrails=[guard], store=store)) as client:
        assert (await client.do("/send", 422, text="bad"))["code"] == "input_rejected"
        assert await titles(client) == await client.turns() == []
        await client.say("4111 1111")
        assert await titles(client) == ["[card]"]


async def test_regenerating_runs_no_tool_and_replaces_the_answer_only_on_success(store):
    ledger, model = Ledger(), ScriptedModel(BOOK, "one", ["tw", ModelError("no")], "three")
    async with served(Agent(model, tools=[ledger.book], store=store)) as client:
        last = (await client.say("go"))["id"]
        failed = await client.follow((await client.do("/regenerate", last=last))["call"])
        assert (failed["state"], failed["replaces"]) == ("failed", last)
        assert outline((await client.turns())[0]) == ["book: ok", "one"]
        again = await client.follow((await client.do("/regenerate", last=last))["call"])
        [turn] = await client.turns()
        await client.do("/regenerate", 409, last="stale")
    assert outline(again) == outline(turn) == ["book: ok", "three"]
    assert ledger.standing == ["a"] and not model.requests[-1].tools


@pytest.mark.parametrize("inner", [False, True])
def test_passages_that_are_retrieved_again_after_a_crash_keep_their_numbers(inner):
    transcript, helper = Transcript("call"), ToolCall("1", "helper", {})
    search = ToolCall("2", "search", {})
    found = [RetrievedContents((Content(text),)) for text in ("lost", "again", "searched")]
    for event in (*found[:2], BeforeToolExecution(search), found[2]):
        transcript.take(SubAgentEvent(helper, event) if inner else event)
    shown = [it for part in transcript.parts for it in getattr(part, "passages", ())]
    assert [(it["number"], it["excerpt"]) for it in shown] == [(1, "again"), (2, "searched")]


async def test_a_regenerated_answer_shows_each_source_once():
    async def find(query):
        return [Content("Trains run hourly.")]

    model = ScriptedModel("Hourly [1].", ["Each hour ", Pause(0.1), "[1]."])
    async with served(Agent(model, retrieval=Retrieval([find]))) as client:
        first = await client.say("go")
        again = await client.follow((await client.do("/regenerate", last=first["id"]))["call"])
    assert [it["number"] for part in again["parts"] for it in part.get("sources", ())] == [1]


async def test_an_edit_tells_both_user_and_model_what_stands(store, ledger, tmp_path):
    (tmp_path / "a").touch()
    async with served(trips.make_agent(store)) as client:
        turn = {"last": (await client.say("mail a\nprivate words"))["id"]}
        await titles(client)
        refusal = await client.do("/send", 409, text="hello", replaces=turn)
        assert refusal["standing"] == [{"name": "mail", "arguments": {"to": "a"}}]
        assert ledger() == ["book a", "mail a"]
        await client.say("hello", replaces=turn | {"force": True})
        note, _ = await client.turns()
        assert (note["standing"], ledger()[2:]) == (refusal["standing"], ["unbook a"])
        assert await titles(client) == ["hello"]
    sent = " ".join(message.text for message in client.app.agent.model.requests[-1].messages)
    assert "still stand" in sent and "private words" not in sent


async def test_a_client_that_is_out_of_date_takes_nothing_back(store, ledger):
    async with served(trips.make_agent(store)) as client:
        first = await client.say("book a")
        await client.say("book b")
        assert (await client.do("/rewind", 409, last=first["id"]))["code"] == "out_of_date"
        body = body_for("/ai-sdk", "book a") | {"trigger": "regenerate-message"}
        body["messages"][0]["id"] = f"{first['id']}-user"
        assert (await client.post("/ai-sdk", json=body)).status_code == 409
    assert ledger() == ["book a", "book b"]


async def test_a_rewind_whose_undo_fails_keeps_its_turn(store, ledger):
    async with served(trips.make_agent(store)) as client:
        last = (await client.say("book stuck"))["id"]
        assert (await client.do("/rewind", 500, last=last))["effects"][0]["name"] == "book"
        [turn] = await client.turns()
    assert (turn["why"]["code"], outline(turn)[0]) == ("not_undone", "book: undo_failed")


async def test_a_turn_that_was_stored_from_outside_is_shown_and_regenerated(store):
    await store.add("web/owner/c", [UserMessage("go"), AssistantMessage("old")])
    async with served(Agent(ScriptedModel("new"), store=store)) as client:
        assert outline(await client.last_turn()) == ["old"]
        body = body_for("/ai-sdk") | {"trigger": "regenerate-message"}
        assert text_in(events_in((await client.post("/ai-sdk", json=body)).text)) == "new"
        assert [outline(it) for it in await client.turns()] == [["new"]]


class OwnStore:
    def __init__(self):
        self.kept = {}

    async def read(self, id):
        return self.kept.get(id, [])

    async def add(self, id, messages):
        self.kept[id] = [*self.kept.get(id, []), *messages]

    async def replace(self, id, messages):
        self.kept[id] = list(messages)

    async def delete(self, id):
        self.kept.pop(id, None)


async def test_a_store_with_four_methods(ledger):
    async with served(trips.make_agent(store := OwnStore())) as client:
        await client.ask("/ai-sdk", "book a")
        turn = await client.say("pay b")
        await client.do(
            "/approve", approval=tools_in(await client.last_turn())[1]["decision"], allow=True
        )
        await client.follow(turn["id"])
        history = await client.do("/history")
        assert [outline(it)[0] for it in history["turns"]] == ["book: ok"] * 2
        assert (history["can_rewind"], await titles(client)) == (False, ["book a"])
        body = body_for("/ai-sdk", "book a") | {"trigger": "regenerate-message"}
        assert (await client.post("/ai-sdk", json=body)).status_code == 501
        await client.do("/rewind", 501, last=turn["id"])
        assert asides(events_in((await client.ask("/ai-sdk", "key x")).text), "failed")
        assert (await client.last_turn())["why"]["reason"] == "bad_key"
        await client.do("/delete")
        assert (store.kept, await client.turns(), await titles(client)) == ({}, [], [])
    assert ledger() == ["book a", "book b", "pay b"]
