"""`Limits`, tools, and what a model writes."""

import time
from dataclasses import dataclass
from decimal import Decimal
from functools import partial

import trio
from pytest import raises

import trio_agents as ta
from trio_agents import Agent, LimitError, Limits, ToolCall
from trio_agents.guardrails import Reject
from trio_agents.stores import Lease, MemoryStore
from trio_agents.testing import Pause, ScriptedModel, tool_call

from .trials import MIB, Gauge, background, booking, nothing, row, scripted, takes, until


@row("`rounds`")
async def _():
    await scripted(*[tool_call("nothing")] * 24, "Done.", tools=[nothing]).run("go")
    agent = scripted(tool_call("nothing"), tools=[nothing])
    with raises(ta.RoundLimitError):
        await agent.run("go")
    assert len(agent.model.requests) == 25


@row("`output_retries`")
async def _():
    async def refuse(*about):
        return Reject("no")

    assert (await scripted("a", "a", "1").run("go", output=int)).output == 1
    with raises(ta.OutputError):
        await scripted("a", "a", "a", "1").run("go", output=int)
    with raises(ta.OutputRejectedError):
        await scripted("a", output_guardrails=[refuse]).run("go")


@row("`tool_concurrency`")
async def _():
    order = []

    async def wait(number: int) -> None:
        order.append(number)
        await trio.sleep(1)

    agent = scripted([tool_call("wait", number=n) for n in range(30)], "Done.", tools=[wait])
    with takes(1):
        await agent.run("go")
    with takes(30):
        await agent.run("go", limits=Limits(tool_concurrency=1))
    assert order[30:] == list(range(30))


@row("`tool_calls`")
async def _():
    await scripted([tool_call("nothing")] * 10_000, "Done.", tools=[nothing]).run("go")
    inner = scripted([tool_call("nothing")] * 10_000, "Done.", tools=[nothing])
    with raises(LimitError):
        await scripted(tool_call("inner", task="a"), tools=[inner.as_tool("inner")]).run("go")


@row("`tokens`")
async def _():
    inner = scripted(["a", ta.Usage(60, 40)]).as_tool("inner")
    agent = scripted([tool_call("inner", task="a"), ta.Usage(1, 0)], "Done.", tools=[inner])
    await agent.run("go", limits=Limits(tokens=101))
    with raises(LimitError):
        await agent.run("go", limits=Limits(tokens=100))


@row("`cost`")
async def _():
    inner = scripted(["a", ta.Usage(3, 0)]).as_tool("inner")
    rounds = [tool_call("inner", task="a"), ta.Usage(1, 0)], "Done."
    agent = scripted(*rounds, tools=[inner], prices={"scripted": ta.Price(input=250_000, output=0)})
    await agent.run("go", limits=Limits(cost=1))
    with raises(LimitError):
        await agent.run("go", limits=Limits(cost=0.99))
    with raises(ta.UnsupportedFeatureError):
        await scripted("a").run("go", limits=Limits(cost=1))


@row("`depth`")
async def _():
    async def deeper() -> None:
        await agent.run("go")

    agent = scripted(tool_call("deeper"), tools=[deeper])
    with raises(LimitError):
        await agent.run("go")
    assert len(agent.model.requests) == 1 + 16


@row("`grace`")
async def _():
    with takes(5.9), trio.move_on_after(1):
        await scripted(tool_call("book"), tools=[booking([], seconds=5.9)]).run("go")
    with takes(6), raises(ta.CompensationError) as caught, trio.move_on_after(1):
        await scripted(tool_call("book"), tools=[booking([], seconds=999)]).run("go")
    assert caught.value.effects[0].state == "in_doubt"


@row("`undo_timeout`")
async def _():
    book = booking([], undo_seconds=999)
    with takes(30), raises(ta.CompensationError):
        await scripted(tool_call("book"), ta.ModelError("down"), tools=[book]).run("go")


@row("`store_timeout`")
async def _():
    class Stalling(MemoryStore):
        async def add(self, conversation, messages):
            if conversation == "lands":
                await super().add(conversation, messages)
            await trio.sleep_forever()

    agent = scripted("a", store=Stalling())
    with takes(30):
        await agent.run("go", conversation="lands")
    with takes(30), raises(ta.StoreError):
        await agent.run("go", conversation="lost")


@row("`wait_timeout`")
async def _():
    store = MemoryStore()
    await store.lock(Lease(), "taken", None)
    with takes(600, within=1, idle=0), raises(ta.BusyError):
        await scripted("a", store=store).run("go", conversation="taken")
    agent = scripted(Pause(9999), store=store)
    async with background() as nursery:
        nursery.start_soon(partial(agent.run, "go", call_id="1"))
        await until(lambda: agent.model.requests)
        with takes(600, within=1, idle=0), raises(ta.BusyError):
            await agent.run("go", call_id="1")


async def made_while_unread(piece, count):
    """How many pieces the model gets to write before anyone reads. None may be dropped."""
    made = []

    class Counted(list):
        def __iter__(self):
            return (made.append(None) or piece for _ in range(count))

    with takes(59):
        async with Agent(ScriptedModel(Counted())).stream_text("go") as pieces:
            await trio.sleep(59)
            ahead = len(made)
            assert sum([len(it) async for it in pieces]) == len(piece) * count
    return ahead


@row("`buffer`")
async def _():
    assert await made_while_unread("x", 30_000) in (16_384, 16_385)


@row("`buffer_bytes`")
async def _():
    assert await made_while_unread("x" * MIB, 50) in (16, 17)


@row("`slow_consumer_timeout`")
async def _():
    for seconds, limits in ((60, Limits()), (0, Limits(slow_consumer_timeout=0))):
        ledger = []
        agent = scripted(tool_call("book"), ["x" * MIB] * 1000, tools=[booking(ledger)])
        with takes(seconds + 0.1), raises(ta.SlowConsumerError):
            async with agent.stream_text("go", limits=limits) as pieces:
                await trio.sleep(seconds + 0.1)
                assert not ledger
                [piece async for piece in pieces]


@row("A tool's name")
async def _():
    ta.tool(nothing, name="a" * 128)
    with raises(ta.DefinitionError):
        ta.tool(nothing, name="a" * 129)


@row("A tool's time")
async def _():
    @ta.tool(timeout=7)
    async def wait() -> None:
        await trio.sleep_forever()

    with takes(7), raises(ta.ToolTimeoutError):
        await scripted(tool_call("wait"), "Done.", tools=[wait]).run("go")


@row("Threads for plain tools, at each depth")
async def _():
    def block() -> None:
        with gauge:
            time.sleep(0.5)

    gauge = Gauge()
    result = await scripted([tool_call("block")] * 80, "Done.", tools=[block]).run("go")
    assert (gauge.most, len(result.tool_executions)) == (40, 80)


async def told(function, arguments):
    """The result that the model gets for this text as the function's arguments."""
    agent = scripted(ToolCall("", function.__name__, None, arguments), "Done.", tools=[function])
    return (await agent.run("go")).tool_executions[0].message


def nested(depth):
    return "[" * depth + "]" * depth


@row("Nesting of a tool's arguments")
async def _():
    for depth in (200, 201, *range(900, 1600, 2), 10**6):
        message = await told(nothing, f'{{"value":{nested(depth - 1)}}}')
        assert message.status == ("ok" if depth == 200 else "error")


@dataclass
class Left:
    inner: "Left | Right | None"


@dataclass
class Right:
    inner: "Left | Right | None"


@row("Nesting of typed arguments and output")
async def _():
    await scripted('{"inner":' * 100 + "null" + "}" * 100).run("go", output=Left)
    for depth in (100, 1000, 10**6):
        with raises(ta.OutputError):
            await scripted('{"inner":' * depth + "1" + "}" * depth).run("go", output=Left)


@row("Digits of a JSON number for a `Decimal`; size of a float for an `int`")
async def _():
    async def pay(amount: Decimal = Decimal(0), count: int = 0) -> None: ...

    for name, fits, too_fine in (
        ("amount", "1.23456789012345", "1.234567890123456"),
        ("count", f"{2**53 - 1}.0", f"{2**53 + 1}.0"),
    ):
        assert (await told(pay, f'{{"{name}": {fits}}}')).status == "ok"
        assert (await told(pay, f'{{"{name}": {too_fine}}}')).status == "error"


@row("Faults reported for one wrong value")
async def _():
    async def add(numbers: dict[str, list[int]]) -> None: ...

    message = await told(add, f'{{"numbers":{{"{"k" * MIB}":{[[]] * 10**6}}}}}')
    assert message.text.count("expected integer") == 10 and len(message.text) < 10_100


async def last_partial_value(*pieces):
    """With the answer's output, which is judged whole."""
    steps = [step for piece in pieces for step in (piece, Pause(0))]
    agent = scripted(steps, limits=Limits(output_retries=0))
    values = []
    try:
        async with agent.stream("go", output=list[object]) as events:
            async for value in events.partial_values():
                values.append(value)
        return values[-1], events.output
    except ta.OutputError:
        return values[-1], None


@row("Nesting in a partial JSON value")
async def _():
    last, output = await last_partial_value("[1,", nested(199), ",2]")
    assert last == output
    last, output = await last_partial_value("[1,", nested(200), ",2]")
    assert (len(last), len(output)) == (2, 3)
    assert (await last_partial_value("[1,", "[" * 10**6))[1] is None


@row("A number in a partial JSON value")
async def _():
    assert await last_partial_value("[1,", "1" * 4300, "]") == ([1, int("1" * 4300)],) * 2
    for digits in (["1" * 4301], ["1" * 100] * 10_000):
        assert await last_partial_value("[1,", *digits, "]") == ([1], None)
