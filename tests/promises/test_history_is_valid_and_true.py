"""Promise 6: each stored tool call has one result, and it says what really happened."""

from typing import Any

import pytest
import trio
import trio.testing

from tests.support.crashes import Remains, die_in_mid_response
from tests.support.parking import ask_later, pay
from tests.support.scripts import BOOK, PAY
from tests.support.shop import Shop, parked
from tests.support.trips import MODES, Ledger, assert_valid, by_events, by_text, said, statuses
from tests.support.world import booking, by_round
from trio_agents import (
    Agent,
    Allow,
    CallParkedError,
    Calls,
    Citation,
    Image,
    InputRejectedError,
    Limits,
    ModelError,
    Thinking,
    UserMessage,
    tool,
)
from trio_agents.deltas import PartialThinking, TextEnd, ThinkingEnd, ToolCallDelta
from trio_agents.guardrails import Reject, Retry, Rewrite
from trio_agents.testing import Pause, ScriptedModel, tool_call


async def test_nothing_is_stored_if_nothing_happened():
    agent = Agent(ScriptedModel(["unread", ModelError("down")]))
    with pytest.raises(ModelError):
        await agent.run("go", conversation="c")
    assert await agent.store.read("c") == []


async def test_stop_keeps_what_was_read_and_no_half_thinking():
    script = [PartialThinking("plan"), ThinkingEnd("sig"), "So ", BOOK, PartialThinking("half")]
    agent = Agent(ScriptedModel([*script, "unread", Pause(99)]), tools=[Ledger().book])
    async with agent.stream_text("go", conversation="c") as pieces:
        await anext(pieces)
        await trio.testing.wait_all_tasks_blocked()
        pieces.cancel()
        assert [piece async for piece in pieces] == []
    history = await agent.store.read("c")
    assert (said(history), statuses(history), history[1].interrupted) == ("So ", ["undone"], True)
    assert [p for p in history[1].parts if isinstance(p, Thinking)] == [Thinking("plan", "sig")]
    assert pieces.messages == history


async def test_a_stopped_answer_keeps_its_citations_and_drops_its_thinking(autojump_clock):
    cited = (Citation("https://example.com"),)
    steps = [PartialThinking("Hm."), ThinkingEnd("signed"), "Yes.", TextEnd(cited), Pause(9)]
    agent = Agent(ScriptedModel(steps))
    with trio.move_on_after(1):
        await by_events(agent, "go", [], conversation="c")
    [part] = (await agent.store.read("c"))[-1].parts
    assert (part.text, part.citations) == ("Yes.", cited)


async def read_one_then(agent, stop):
    async with agent.stream_text("go", conversation="c") as pieces:
        await anext(pieces)
        await trio.sleep(1)
        stop()
        with trio.CancelScope(shield=True):
            await trio.sleep(1)
            assert await anext(pieces, None) is None


async def test_a_reader_who_is_cancelled_before_a_failures_text_leaves_it_unstored(autojump_clock):
    agent = Agent(ScriptedModel(["a", "b", ModelError("down")]))
    with trio.CancelScope() as scope, pytest.raises(ModelError):
        await read_one_then(agent, scope.cancel)
    assert said(await agent.store.read("c")) == "a"


async def plain() -> None:
    await trio.sleep(9)


async def test_history_tells_a_tool_that_was_cut_short_from_one_that_never_began(autojump_clock):
    model = ScriptedModel(["Looking.", tool_call("plain"), tool_call("plain")])
    agent = Agent(model, tools=[plain], limits=Limits(tool_concurrency=1))
    with trio.move_on_after(1):
        await by_events(agent, "go", [], conversation="c")
    _, asked, first, second = await agent.store.read("c")
    assert ("partly run" in first.text, "did nothing" in second.text) == (True, True)
    assert not asked.interrupted


async def test_a_stopped_round_stores_only_the_tool_calls_that_started(autojump_clock):
    async def plain() -> None: ...

    model = ScriptedModel([BOOK, tool_call("plain"), Pause(99)])
    agent = Agent(model, tools=[Ledger().book, plain])
    async with agent.stream("go") as events:
        await trio.sleep(1)
    assert [call.name for call in events.messages[1].tool_calls] == ["book"]


async def test_history_says_whose_effect_was_undone():
    ledger = Ledger()
    helper = Agent(ScriptedModel(BOOK, "ok"), tools=[ledger.book]).as_tool("helper")
    model = ScriptedModel(
        tool_call("book", item="b"), tool_call("helper", task=""), ModelError("x")
    )
    agent = Agent(model, tools=[ledger.book, helper])
    with pytest.raises(ModelError):
        await agent.run("go", conversation="c")
    history = await agent.store.read("c")
    assert history[2].text.startswith("This call was undone")
    assert history[4].text.startswith("What this call did through book was undone")


@pytest.mark.parametrize("guarded", [False, True])
async def test_a_retried_answer_stays_in_a_stopped_turn_if_it_was_read(autojump_clock, guarded):
    async def guard(text, context):
        return Retry("no") if text == "not json" else None

    model = ScriptedModel("not json", [Pause(1 if guarded else 9), "1"])
    agent = Agent(model, output_guardrails=[guard] * guarded)
    with trio.move_on_after(5):
        async with agent.stream("x", output=int, conversation="c") as events:
            async for event in events:
                if getattr(event, "text", "") == "1":
                    break
    assert said(await agent.store.read("c")) == ("1" if guarded else "not json")


@pytest.mark.parametrize("mode", MODES)
async def test_missing_and_repeated_ids_are_made_distinct(mode):
    calls = [
        ToolCallDelta(at, f'{{"item": "{at}"}}', id, "book") for at, id in enumerate(["", "x", "x"])
    ]
    result = await mode(Agent(ScriptedModel(calls, "ok"), tools=[Ledger().book]), "go", [])
    assert_valid(result.messages)
    assert len({call.id for call in result.messages[1].tool_calls} - {""}) == 3


async def test_results_with_files_and_results_that_cannot_be_written():
    picture, circle = Image(b"x", "image/png"), []
    circle.append(circle)

    async def look() -> list:
        return ["see", picture, {"n": 1}]

    async def loop() -> list:
        return circle

    agent = Agent(ScriptedModel(tool_call("look"), tool_call("loop")), tools=[look, loop])
    with pytest.raises(ValueError, match="holds itself"):
        await agent.run("go", conversation="c")
    history = await agent.store.read("c")
    assert history[2].parts == ("see", picture, '{"n":1}')
    assert "could not be recorded" in history[4].text


async def test_a_tool_that_changes_its_arguments_does_not_change_history():
    async def send(payload: dict[str, Any]) -> None:
        payload["headers"]["authorization"] = "secret"

    model = ScriptedModel(tool_call("send", payload={"headers": {}}), "ok")
    assert "secret" not in repr(await Agent(model, tools=[send]).run("go"))


async def test_only_a_prompt_that_passed_the_guardrails_is_stored(file, world):
    async def redact(text, context):
        return Reject("no") if "bad" in text else Rewrite("a card")

    async with file.store() as store:
        with pytest.raises(InputRejectedError):
            await world.trip(store, input_guardrails=[redact]).run("bad 4111", call_id="bad")
        with pytest.raises(CallParkedError):
            await Shop(store, input_guardrails=[redact]).agent.run("card 4111", call_id="id")
        assert "4111" not in str(file.sql("SELECT data FROM trio_agents_facts"))
        result = await Shop(store).agent.resume("id", Allow())
    assert result.messages[0] == UserMessage("a card")


async def test_text_that_no_output_guardrail_has_passed_is_not_journaled(file, world):
    async def redact(text, context):
        return Rewrite("redacted")

    options = {"tools": [world.book], "output_guardrails": [redact]}
    await die_in_mid_response(file, world, ["Card 4111x.", booking("a")], **options)
    steps = str(file.sql("SELECT data FROM trio_agents_facts"))
    assert "ToolEnded" in steps and "4111x" not in steps


async def test_history_keeps_the_text_that_a_dead_stream_had_delivered(file):
    remains = Remains(file)
    mail = tool(lambda: "sent", name="mail")
    model = by_round(["Mailing.", tool_call("mail")], remains.then("lost"))
    async with file.store() as store:
        await by_text(Agent(model, tools=[mail], store=store), "go", [], conversation="c")
    async with remains.store() as store:
        await Agent(ScriptedModel(), store=store).recover()
        assert said(await store.read("c")) == "Mailing."


async def test_history_gains_no_unread_text_from_a_stream_that_resumes_and_fails(file):
    model = by_round(["Unread.", PAY], ["Read.", ModelError("down")])
    async with file.store() as store:
        agent = Agent(model, tools=[pay], store=store, approver=ask_later)
        await parked(agent, conversation="c")
        await Calls(store).decide("id", Allow())
        with pytest.raises(ModelError):
            await by_text(agent, "go", [], call_id="id", conversation="c")
        assert said(await store.read("c")) == "Read."


async def test_history_has_only_the_text_that_each_lifes_reader_got(file):
    remains, read, crashed = Remains(file), trio.Event(), trio.Event()

    async def mail() -> None:
        await read.wait()

    def crash(request):
        remains.take()
        crashed.set()
        return "lost"

    first, ids = ["Seen. ", "Never read", tool_call("mail")], {"call_id": "id", "conversation": "c"}
    async with file.store() as store:
        agent = Agent(by_round(first, crash), tools=[mail], store=store)
        async with agent.stream_text("go", **ids) as pieces:
            await anext(pieces)
            read.set()
            await crashed.wait()
    async with remains.store() as store:
        agent = Agent(by_round(first, ["Again", ModelError("down")]), tools=[mail], store=store)
        with pytest.raises(ModelError):
            await by_text(agent, "go", [], **ids)
        assert said(await store.read("c")) == "Seen. Again"
