"""Conversations, and calls inside calls."""

import pytest
import trio

from tests.support.trips import Ledger, statuses
from trio_agents import (
    Agent,
    CompensationError,
    LimitError,
    Limits,
    ModelError,
    ModelSettings,
    ReentrantCallError,
    SlowConsumerError,
    ToolContext,
    Usage,
    UsageError,
    VisibleToolError,
    events,
    tool,
)
from trio_agents.stores import MemoryStore
from trio_agents.testing import Pause, ScriptedModel, tool_call

DELEGATE = tool_call("delegate")


def booker(ledger, *last, **options):
    model = ScriptedModel(tool_call("book", item="a"), *(last or ["Booked."]), repeat=True)
    return Agent(model, tools=[ledger.book], **options)


def texts(messages):
    return [message.text for message in messages]


async def test_only_a_conversation_remembers():
    model = ScriptedModel("a", repeat=True)
    agent = Agent(model, system="Be brief.")
    for prompt, conversation in (("1", None), ("2", "c"), ("3", None), ("4", "c")):
        await agent.run(prompt, conversation=conversation)
    assert [texts(r.messages)[1:] for r in model.requests] == [["1"], ["2"], ["3"], ["2", "a", "4"]]
    assert texts(await agent.store.read("c")) == ["2", "a", "4", "a"]


async def test_calls_on_one_conversation_take_turns_in_order(autojump_clock):
    store = MemoryStore()

    async def ask(number):
        await trio.sleep(number)
        agent = Agent(ScriptedModel([Pause(10), f"a{number}"]), store=store)
        with trio.move_on_after(3 if number == 1 else 99):
            await agent.run(f"q{number}", conversation="c")

    async with trio.open_nursery() as nursery:
        for number in range(4):
            nursery.start_soon(ask, number)
    assert texts(await store.read("c")) == ["q0", "a0", "q2", "a2", "q3", "a3"]


@pytest.mark.parametrize(
    "options", [{"conversation": ""}, {"call_id": ""}, {"conversation": "c", "history": []}]
)
async def test_a_doubtful_id_is_refused(options):
    with pytest.raises(UsageError):
        await Agent(ScriptedModel()).run("go", **options)


async def test_settings_layer_and_a_forced_tool_is_forced_once():
    model = ScriptedModel(tool_call("book", item="a"), "ok")
    settings = ModelSettings(temperature=1, tool_choice="book", extra_body={"a": 1, "b": 1})
    agent = Agent(model, tools=[Ledger().book], settings=settings)
    await agent.run("go", settings=ModelSettings(temperature=0, extra_body={"b": 2}))
    first, second = [request.settings for request in model.requests]
    assert first == ModelSettings(temperature=0, tool_choice="book", extra_body={"a": 1, "b": 2})
    assert second.tool_choice == "auto"


@pytest.mark.parametrize("fails", [False, True])
async def test_inner_turns_and_effects_end_with_the_outermost_call(fails):
    ledger = Ledger()
    inner = booker(ledger)

    async def delegate() -> str:
        output = (await inner.run("inner", conversation="i")).output
        assert await inner.store.read("i") == []
        return output

    outer = Agent(ScriptedModel(DELEGATE, ModelError("x") if fails else "ok"), tools=[delegate])
    try:
        await outer.run("go", conversation="o")
    except ModelError:
        assert fails
    status = ["undone" if fails else "ok"]
    assert statuses(await inner.store.read("i")) == statuses(await outer.store.read("o")) == status
    assert ledger.standing == ([] if fails else ["a"])


async def test_inner_calls_share_a_conversation_by_turns():
    model = ScriptedModel("answer", repeat=True)
    inner = Agent(model)

    async def delegate() -> str:
        return (await inner.run("question", conversation="i")).output

    await Agent(ScriptedModel([DELEGATE, DELEGATE], DELEGATE, "ok"), tools=[delegate]).run("go")
    assert [len(request.messages) for request in model.requests] == [1, 3, 5]
    await inner.run("afterwards", conversation="i")
    assert len(await inner.store.read("i")) == 8


async def test_reentering_a_conversation_raises():
    async def delegate() -> str:
        return (await agent.run("again", conversation="c")).output

    agent = Agent(ScriptedModel(DELEGATE), tools=[delegate])
    with pytest.raises(ReentrantCallError):
        await agent.run("go", conversation="c")


async def test_a_tools_own_compensator_replaces_the_inner_ones():
    ledger, own = Ledger(), []

    @tool
    async def delegate() -> str:
        return (await booker(ledger).run("inner")).output

    delegate.compensate(own.append)
    with pytest.raises(ModelError):
        await Agent(ScriptedModel(DELEGATE, ModelError("x")), tools=[delegate]).run("go")
    assert (own, ledger.undone) == (["Booked."], [])


async def test_a_tool_that_raises_undoes_its_inner_calls():
    ledger = Ledger()

    async def delegate() -> str:
        await booker(ledger).run("inner")
        raise VisibleToolError("changed my mind")

    result = await Agent(ScriptedModel(DELEGATE, "ok"), tools=[delegate]).run("go")
    assert (result.messages[2].text, ledger.undone) == ("changed my mind", ["a"])


async def test_cancellation_reaches_an_inner_call_through_the_grace(autojump_clock):
    ledger = Ledger()

    @tool
    async def delegate() -> str:
        return (await booker(ledger, Pause(99)).run("inner")).output

    @delegate.compensate(when_unknown=True)
    async def settle(result):
        assert result is None

    with trio.move_on_after(1) as scope:
        await Agent(ScriptedModel(DELEGATE), tools=[delegate]).run("go")
    assert (scope.cancelled_caught, trio.current_time(), ledger.undone) == (True, 1, ["a"])


async def test_a_tool_cannot_hide_an_inner_failed_undo():
    ledger = Ledger(undo_fails=["a"])

    async def delegate() -> str:
        try:
            return (await booker(ledger, ModelError("x")).run("inner")).output
        except Exception:
            return "never mind"

    with pytest.raises(CompensationError) as caught:
        await Agent(ScriptedModel(DELEGATE, "ok"), tools=[delegate]).run("go")
    assert len(caught.value.effects) == 1
    assert isinstance(caught.value.__cause__, ModelError)


async def test_nested_threads_do_not_wait_on_their_own_limiter():
    limiter = trio.CapacityLimiter(1)

    def leaf() -> str:
        return "leaf"

    def delegate() -> str:
        inner = Agent(ScriptedModel(tool_call("leaf"), "in"), tools=[leaf], thread_limiter=limiter)
        return inner.run_sync("inner").output

    with trio.fail_after(20):
        outer = Agent(ScriptedModel(DELEGATE, "ok"), tools=[delegate], thread_limiter=limiter)
        assert (await outer.run("go")).tool_executions[0].result == "in"


class TestAgentsAsTools:
    ASK = tool_call("helper", task="look")

    async def test_ids_usage_dependencies_and_events_cross_over(self):
        seen = []

        async def look(context: ToolContext) -> str:
            seen.append(context.invocation)

        inner = Agent(ScriptedModel(tool_call("look"), ["found", Usage(1, 2)]), tools=[look])
        outer = Agent(
            ScriptedModel(self.ASK, ["ok", Usage(10, 20)]), tools=[inner.as_tool("helper")]
        )
        async with outer.stream("go", call_id="outer", dependencies="db") as stream:
            inside = [e.event async for e in stream if isinstance(e, events.SubAgentEvent)]
        assert (seen[0].parent_id, seen[0].dependencies) == ("outer", "db")
        assert events.PartialResponse("found") in inside
        assert stream.result.usage == Usage(11, 22)

    async def test_its_events_do_not_pile_up(self, autojump_clock):
        inner = Agent(ScriptedModel(["word"] * 10_000), limits=Limits(buffer=5))
        outer = Agent(
            ScriptedModel(self.ASK), tools=[inner.as_tool("helper")], limits=Limits(buffer=9)
        )
        got = []
        with pytest.raises(SlowConsumerError):
            async with outer.stream("go") as stream:
                await trio.sleep(100)
                async for event in stream:
                    got.append(event)
        assert len(got) == 9

    @pytest.mark.parametrize("limits", [Limits(tokens=25), Limits(tool_calls=1), Limits(depth=0)])
    async def test_limits_cover_the_whole_tree(self, limits):
        ledger = Ledger()
        inner = booker(ledger, ["Booked.", Usage(10, 10)])
        model = ScriptedModel([self.ASK, Usage(5, 5)], "ok")
        with pytest.raises(LimitError):
            await Agent(model, tools=[inner.as_tool("helper")], limits=limits).run("go")
        assert not ledger.standing
