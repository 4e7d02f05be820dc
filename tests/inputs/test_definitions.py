"""What does not fit a tool fails when it is defined."""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypedDict
from unittest.mock import Mock

import pytest
import trio

from trio_agents import Agent, DefinitionError, Tool, ToolContext, UsageError, events, tool
from trio_agents.testing import ScriptedModel, cancellation_sweep, tool_call


@dataclass
class Booking:
    id: str


class Row(TypedDict):
    id: str


class HasId(Protocol):
    id: str


def attach(how, gives, takes, *, as_result):
    async def book(seat): ...
    async def action(result, seat): ...

    book.__annotations__ = {"seat": int, "return": gives} if as_result else {"seat": gives}
    action.__annotations__ = {"result" if as_result else "seat": takes}
    getattr(Tool(book), how)(action)


@pytest.mark.parametrize("how", ["compensate", "on_commit"])
@pytest.mark.parametrize("as_result", [True, False])
@pytest.mark.parametrize(
    ("gives", "takes", "fits"),
    [
        (Booking, Booking | None, True),
        (Booking, HasId, True),
        (Booking, Any, True),
        (Any, Booking, True),
        (int, float, True),
        (Literal["a"], str, True),
        (Row, Mapping[str, object], True),
        (list[Booking], Sequence[Booking], True),
        (Booking, str, False),
        (Booking, dict[str, Any], False),
        (float, int, False),
        (None, str, False),
        (Literal["a"], Literal["b"], False),
        (list[int], Sequence[str], False),
        (Booking | None, int | None, False),
    ],
)
def test_an_action_must_fit_its_tools_types(how, as_result, gives, takes, fits):
    if fits:
        attach(how, gives, takes, as_result=as_result)
    else:
        with pytest.raises(DefinitionError, match="action of book takes"):
            attach(how, gives, takes, as_result=as_result)


def test_an_argument_that_may_be_none_and_one_from_a_schema():
    async def execute(arguments): ...
    async def undo(result, cents: str): ...

    with pytest.raises(DefinitionError, match="seat"):
        attach("compensate", str | None, str, as_result=False)
    schema = {"allOf": [{"properties": {"cents": {"type": "integer"}}}]}
    with pytest.raises(DefinitionError, match="cents as str"):
        Tool.from_schema("pay", schema, execute).compensate(undo)


def test_options_of_actions():
    class Desk:
        @tool(ends_call=True)
        def mail(self, to: str) -> str: ...
        @mail.compensate(idempotent=True, rewind_for=60)
        def recall(self, result): ...
        @mail.on_commit(idempotent=True)
        def send(self, result, to, context: ToolContext):
            return self, result, to, context

    mail = (desk := Desk()).mail
    assert (mail.ends_call, mail.compensator.idempotent, mail.compensator.rewind_for) == (
        True,
        True,
        60,
    )
    action = mail.commit_action
    assert action.function(1, **action.keywords({"to": "kim"}, 2)) == (desk, 1, "kim", 2)
    for options in ({"read_only": True}, {"external": True}):
        for how in ("compensate", "on_commit"):
            with pytest.raises(DefinitionError, match=next(iter(options))):
                getattr(tool(lambda: 1, name="t", **options), how)(lambda result: 1)
    with pytest.raises(DefinitionError, match="already"):
        mail.on_commit(lambda result: 1)
    for seconds in (0, True, "1"):
        with pytest.raises(DefinitionError, match="rewind_for"):
            tool(lambda: 1, name="t").compensate(rewind_for=seconds)(lambda result: 1)


async def annotated(arguments, *, call: ToolContext[int]):
    return arguments["cents"] > call.dependencies


@pytest.mark.parametrize(
    "predicate", [annotated, lambda given, it: given["cents"] > it.dependencies]
)
async def test_an_approval_predicate_may_take_the_context(predicate):
    async def deny(request):
        return False

    @tool(approval=predicate)
    async def pay(cents: int) -> None: ...

    model = ScriptedModel([tool_call("pay", cents=5), tool_call("pay", cents=500)], "Done.")
    result = await Agent(model, tools=[pay], approver=deny).run("go", dependencies=100)
    assert [it.message.status for it in result.tool_executions] == ["ok", "error"]


@pytest.mark.parametrize("predicate", [lambda: True, lambda a, b, c: True])
def test_a_predicate_that_cannot_be_called(predicate):
    with pytest.raises(DefinitionError, match="approval predicate"):
        tool(lambda: 1, name="t", approval=predicate)


async def test_wrong_or_missing_dependencies_fail_before_the_model_is_asked():
    async def find(context: ToolContext[Booking]): ...
    async def optional(context: ToolContext[Booking | None]): ...
    async def by_protocol(context: ToolContext[HasId]): ...

    model = ScriptedModel("Hello.", repeat=True)
    with pytest.raises(DefinitionError, match=r"find needs .*Booking, but got a str"):
        Agent(model, tools=[find], dependencies="db")
    for function, given in ((find, None), (find, 3), (by_protocol, None), (optional, 3)):
        with pytest.raises(DefinitionError, match="dependencies="):
            await Agent(model, tools=[function]).run("go", dependencies=given)
    assert not model.requests
    for function, given in ((find, Booking("1")), (find, Mock()), (optional, None)):
        assert (await Agent(model, tools=[function]).run("go", dependencies=given)).output


@pytest.mark.parametrize(
    ("items", "total"),
    [(["a", "b"], "ab"), ([[1], [2]], [1, 2]), ([1, 2.5], 3.5), ([{"a": 1}], {"a": 1}), ([], None)],
)
async def test_a_generators_items_are_progress_and_their_sum_is_the_result(items, total):
    class Reader:
        @tool
        async def read(self, context: ToolContext):
            assert context.call.name == "read"
            for item in items:
                yield item

    agent = Agent(ScriptedModel(tool_call("read"), "Done.", repeat=True), tools=[Reader().read])
    async with agent.stream("go") as stream:
        progress = [it.progress async for it in stream if isinstance(it, events.ToolProgress)]
    assert (progress, stream.result.tool_executions[0].result) == (items, total)
    assert (await agent.run("go")).tool_executions[0].result == total


async def test_a_generator_can_be_called_as_written_and_its_items_must_add_up():
    @tool
    async def read():
        yield {"a": 1}
        yield {"b": 2}

    assert [item async for item in read()] == [{"a": 1}, {"b": 2}]
    with pytest.raises(UsageError, match="cannot be added"):
        await Agent(ScriptedModel(tool_call("read")), tools=[read]).run("go")


async def test_a_generator_is_closed_and_undone_wherever_the_call_is_cancelled(autojump_clock):
    async def scenario(cancel_here):
        standing, open_ = [], []

        @tool
        async def book() -> AsyncIterator[str]:
            open_.append(1)
            try:
                standing.append("ab")
                yield "a"
                await trio.lowlevel.checkpoint()
                yield "b"
            finally:
                open_.pop()

        @book.compensate
        async def cancel(result: str):
            standing.remove(result)

        stream = Agent(ScriptedModel(tool_call("book"), "Done."), tools=[book]).stream("go")
        with cancel_here:
            async with stream:
                async for _ in stream:
                    pass
        assert not open_ and bool(standing) == stream.committed

    await cancellation_sweep(scenario)


async def test_parameters_may_go_by_position_and_a_context_may_come_first():
    async def typed(context: ToolContext, a: int, b: int = 2, /, c: int = 3):
        return [context.dependencies, a, b, c]

    async def execute(context: ToolContext, arguments):
        return [context.dependencies, arguments]

    class Source:
        async def list_tools(self, invocation):
            return [typed, Tool.from_schema("raw", {}, execute)]

    model = ScriptedModel([tool_call("typed", c=5, a=1), tool_call("raw", a=1)], "Done.")
    result = await Agent(model, tools=[Source()]).run("go", dependencies="db")
    assert [it.result for it in result.tool_executions] == [["db", 1, 2, 5], ["db", {"a": 1}]]
    with pytest.raises(DefinitionError, match="must take the dict"):
        Tool.from_schema("raw", {}, trio.sleep_forever)
