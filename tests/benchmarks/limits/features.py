"""Undo retries, handoffs, steering, long work and background calls."""

import itertools

import trio
from pytest import raises

import trio_agents as ta
from trio_agents import Agent
from trio_agents.events import PartialResponse, ToolProgress
from trio_agents.memory import TokenWindow, estimate_tokens
from trio_agents.stores import MemoryStore
from trio_agents.testing import Pause, ScriptedModel, tool_call

from .trials import MIB, booking, read, row, scripted, takes


@row("A call's `metadata`")
async def _():
    await scripted("a").run("go", metadata={"a": "x" * (16_384 - 8)})
    deep = {}
    for _ in range(100_000):
        deep = {"a": deep}
    for metadata in ({"a": "x" * (16_384 - 7)}, deep):
        with raises(ta.UsageError):
            await scripted("a").run("go", metadata=metadata)


@row("Messages sent into one call")
async def _():
    async with scripted(["a", Pause(999)]).stream_text("go") as pieces:
        for _ in range(1000):
            await pieces.send("more")
        with raises(ta.LimitError):
            await pieces.send("more")


@row("Handoffs in one call")
async def _():
    back = scripted(tool_call("transfer_to_a"), name="b", handoffs=lambda: [first])
    first = scripted(tool_call("transfer_to_b"), name="a", handoffs=[back])
    with raises(ta.RoundLimitError):
        await first.run("go")
    assert len(first.model.requests + back.model.requests) == 25


@row("Retries of an `idempotent` compensator or commit action")
async def _():
    async def fail(result: None) -> None:
        tries.append(trio.current_time())
        raise OSError

    async def book() -> None: ...

    pauses = [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5, 5, 5, 5]
    for attach, last, error in (
        (ta.Tool.compensate, ta.ModelError("down"), ta.CompensationError),
        (ta.Tool.on_commit, "Done.", ta.OnCommitError),
    ):
        tries, tool = [], ta.tool(book)
        attach(tool, fail, idempotent=True)
        agent = scripted(tool_call("book"), last, tools=[tool])
        with takes(sum(pauses)), raises(error):
            await agent.run("go")
        assert [round(b - a, 1) for a, b in itertools.pairwise(tries)] == pauses
        await agent.recover()
        assert len(tries) == len(pauses) + 2


async def dump() -> str:
    return "x" * 10 * MIB


@row("Tool results in a request")
async def _():
    def answer(request):
        if sum(map(estimate_tokens, request.messages)) > 100_000:
            return ta.ContextLengthError("too long")
        return tool_call("dump") if len(request.messages) == 1 else "Done."

    for window in (TokenWindow(100_000), None):
        agent = scripted(answer, tools=[dump], window=window)
        result = await agent.run("go")
        assert len(result.tool_executions[0].message.text) == 10 * MIB
        assert "read_tool_result" in agent.model.requests[-1].messages[-1].text
        assert len(agent.model.requests) <= (2 if window else 10)


@row("What one `read_tool_result` gives")
async def _():
    read_on = tool_call("read_tool_result", id="call_1")
    agent = scripted(tool_call("dump"), read_on, "Done.", tools=[dump], window=TokenWindow(8000))
    page = (await agent.run("go")).tool_executions[-1].message.text
    assert 0.9 < page.count("x") / (8000 * 3 / 8) <= 1


@row("A background call's events, kept as they came")
async def _():
    async def report(context: ta.ToolContext) -> None:
        for number in range(40_000):
            await context.progress(str(number))

    agent = scripted(tool_call("report"), ["x"] * 60_000, tools=[report], name="a")
    async with agent.background() as runner:
        handle = await runner.start("go")
        async with handle.events() as events:  # It holds nothing up.
            await handle.result()
            seen = [event async for _, event in events]
    text = [it.text for it in seen if type(it) is PartialResponse]
    assert "".join(text) == "x" * 60_000 and 16_384 <= len(text) <= 2 * 16_384 + 9
    assert not any(type(it) is ToolProgress for it in seen)


@row("Its thinking and progress, for other workers and later readers")
async def _():
    async def report(count: int, size: int, context: ta.ToolContext) -> None:
        for _ in range(count):
            await context.progress("x" * size)

    for count, size, most in ((40_000, 1, 16_384), (2000, MIB, 16)):
        agent = scripted(tool_call("report", count=count, size=size), "a", tools=[report], name="a")
        async with agent.background() as runner:
            began = trio.current_time()
            await (handle := await runner.start("go")).result()
            ticks = (trio.current_time() - began) / 0.08
            seen = await read(handle.events())
        assert 0 < sum(type(it) is ToolProgress for _, it in seen) <= most + ticks + 1


@row("A background call's pause after a retryable error")
async def _():
    def down(request):
        asked.append(trio.current_time())
        return ta.ModelError("down", retryable=True)

    asked, book, store = [], booking(ledger := []), MemoryStore(resumable_for=200)
    model = ScriptedModel(tool_call("book"), *[down] * 99)
    async with Agent(model, tools=[book], store=store, name="a").background() as runner:
        with takes(183, within=2, idle=0), raises(ta.ModelError):
            await (await runner.start("go")).result()
    assert [round(b - a) for a, b in itertools.pairwise(asked)] == [1, 2, 4, 8, 16, 32, 60, 60]
    assert not ledger
