"""A dead call goes on from where its record has it."""

import pytest
import trio

from tests.support.crashes import Remains, die_in_mid_response
from tests.support.scripts import BOOK, HANG
from tests.support.trips import Ledger, assert_valid, by_events, by_text, said, statuses
from tests.support.world import booking, by_round, die_during
from trio_agents import Agent, Calls, ChatChunk, Edit, Thinking, ToolCall, UsageError, tool
from trio_agents.deltas import Finish, PartialThinking, ThinkingEnd, ToolCallDelta
from trio_agents.testing import Pause, ScriptedModel, tool_call

GATE = Pause(999)


async def test_a_call_that_died_before_any_tool_needs_its_prompt(file):
    agent = Agent(ScriptedModel(HANG), store=file.store())
    agent.model.requests.append(None)  # So that it dies in its first round.
    async with die_during(agent, call_id="id"):
        pass
    async with file.store() as store:
        agent = Agent(ScriptedModel("hi"), store=store)
        with pytest.raises(UsageError, match="run it with its prompt"):
            await agent.resume("id")
        assert (await agent.run("go", call_id="id")).output == "hi"


async def test_a_call_that_died_before_any_tool_has_its_result_kept_when_it_goes_on(file):
    remains = Remains(file)
    async with file.store() as store:
        await Agent(ScriptedModel(remains.then("lost")), store=store).run("go", call_id="id")
    async with remains.store() as store:
        agent = Agent(ScriptedModel("first", "second"), store=store)
        assert [(await agent.run("go", call_id="id")).output for _ in range(2)] == ["first"] * 2


async def test_a_response_with_no_tool_started_is_asked_for_again(file):
    @tool(read_only=True)
    async def look() -> None: ...

    remains, model = Remains(file), ScriptedModel("Done.")
    async with file.store() as store:
        first = by_round(tool_call("look"), ["Half", Pause(1000)])
        async with Agent(first, tools=[look], store=store).stream_text(
            "go", call_id="id"
        ) as pieces:
            await anext(pieces)
            remains.take()
    async with remains.store() as store:
        result = await Agent(model, tools=[look], store=store).resume("id")
    assert (said(result.messages), len(result.messages), len(model.requests)) == ("Done.", 4, 1)


async def test_a_response_that_was_arriving_ends_with_the_tools_that_had_started(file, world):
    mail = tool(lambda: pytest.fail("it was never started"), name="mail")
    thoughts = [PartialThinking("signed"), ThinkingEnd("s"), PartialThinking("unsigned")]
    response = [*thoughts, "Booking.", tool_call("mail"), booking("a")]
    response.append(ToolCallDelta(0, '{"item', "half", "book"))
    await die_in_mid_response(file, world, response, tools=[world.book, mail])
    async with file.store() as store:
        agent = Agent(ScriptedModel("Done."), tools=[world.book, mail], store=store)
        result = await agent.resume("id")
    assert_valid(result.messages)
    asked = result.messages[1]
    assert [it.text for it in asked.parts if type(it) is Thinking] == ["signed"]
    assert (asked.text, [it.name for it in asked.tool_calls]) == ("Booking.", ["book"])
    assert len(world.lines("book")) == 1


class Gated(ScriptedModel):
    """Its answer stands still at each `Pause`, until a tool lets it go on."""

    def __init__(self, monkeypatch, *answers):
        super().__init__(*answers)
        self.gate, sleep = trio.Semaphore(0), trio.sleep
        monkeypatch.setattr(
            trio, "sleep", lambda it: self.gate.acquire() if it == 999 else sleep(it)
        )


async def test_what_a_response_said_after_its_first_tool_started_is_kept(file, monkeypatch):
    @tool(read_only=True)
    async def look() -> str:
        model.gate.release()
        return "seen"

    remains, start = Remains(file), ChatChunk([ToolCallDelta(0, "{}", "x", "look"), "Then"])
    first = [start, GATE, " more.", BOOK]
    model = Gated(monkeypatch, first, remains.then("lost"))
    async with file.store() as store:
        agent = Agent(model, tools=[look, Ledger().book], store=store)
        before = await by_text(agent, "go", [], call_id="id")
    async with remains.store() as store:
        after = await Agent(ScriptedModel("ok"), tools=[Ledger().book], store=store).resume("id")
    assert after.messages[:-1] == before.messages[:-1]
    assert said(after.messages) == "Then more.ok"


async def test_text_that_grew_between_two_early_tools_is_kept_whole(file, monkeypatch):
    @tool(read_only=True)
    async def look() -> str:
        model.gate.release()
        await crashed.wait()
        return "seen"

    @tool(read_only=True)
    async def crash() -> None:
        remains.take()
        crashed.set()

    remains, crashed = Remains(file), trio.Event()
    start = ChatChunk([ToolCallDelta(0, "{}", "x", "look"), "Then"])
    model = Gated(monkeypatch, [start, GATE, " more.", tool_call("crash")], "lost")
    async with file.store() as store:
        await by_text(Agent(model, tools=[look, crash], store=store), "go", [], call_id="id")
    async with remains.store() as store:
        result = await Agent(ScriptedModel("ok"), store=store).resume("id")
    assert said(result.messages) == "Then more.ok"


async def test_tool_calls_that_came_with_one_id_are_resumed_with_their_own(file, monkeypatch):
    @tool(read_only=True)
    async def look(last: bool) -> str:
        if last:
            remains.take()
            model.gate.release()
        return "seen"

    remains, twins = Remains(file), [ToolCall("x", "look", {"last": it}) for it in (False, True)]
    model = Gated(monkeypatch, [*twins, GATE], "lost")
    async with file.store() as store:
        before = await by_text(Agent(model, tools=[look], store=store), "go", [], call_id="id")
    async with remains.store() as store:
        after = await Agent(ScriptedModel("ok"), store=store).resume("id")
    assert after.messages[1].tool_calls == before.messages[1].tool_calls


async def test_a_stream_resumes_with_paused_rounds_edits_and_an_unfinished_tool(file):
    def build(store, wait):
        @tool(approval=True, read_only=True)
        async def look(at: str) -> object:
            model.requests.append(None)
            await trio.sleep(wait)
            return at

        async def edit(request):
            assert wait, "it was approved before the crash"
            return Edit({"at": "b"})

        first = ["Searching.", Finish("paused")]
        model = by_round(first, [tool_call("look", at="a"), tool_call("mail")], "Done.")
        mail = tool(lambda: "sent", name="mail")
        return Agent(model, tools=[look, mail], store=store, approver=edit)

    agent = build(file.store(), 1000)
    async with die_during(agent, call_id="id"):
        with trio.fail_after(30):
            while "state='ran'" not in str(await Calls(agent.store).get("id")):  # noqa: ASYNC110
                await trio.sleep(0.005)
    async with file.store() as store:
        result = await by_events(build(store, 0), "go", [], call_id="id")
    assert result.messages[1].text == "Searching."
    assert [it.result for it in result.tool_executions] == ["b", "sent"]
    assert statuses(result.messages) == ["ok", "ok"]


async def test_an_unfinished_tool_that_is_listed_for_each_call_runs_again(file):
    @tool(read_only=True)
    async def look() -> str:
        if not runs:
            remains.take()
        runs.append(None)
        return "seen"

    async def tools(invocation):
        return [look]

    remains, runs = Remains(file), []
    for place in (file, remains):
        async with place.store() as store:
            agent = Agent(by_round(tool_call("look"), "ok"), tools=tools, store=store)
            assert statuses((await agent.run("go", call_id="id")).messages) == ["ok"]
    assert len(runs) == 2


async def test_resuming_a_dead_workers_calls_does_not_read_them_all_for_each(file, world):
    async def run(prompt):
        await dying.run(prompt, call_id=(id := next(unused)), conversation=id)

    ids, read = [str(number) for number in range(20)], []
    unused = iter(ids)
    dying = Agent(by_round(booking("a"), Pause(1000)), tools=[world.book], store=file.store())
    async with die_during(dying, calls=len(ids), run=run):
        pass
    async with file.store() as store:
        agent = Agent(by_round(booking("a"), "Done."), tools=[world.book], store=store)
        load, store.load = store.load, lambda calls: read.extend(calls) or load(calls)
        for id in ids:
            await agent.resume(id)
    assert len(read) <= 4 * len(ids)
