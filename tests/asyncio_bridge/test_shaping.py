"""The user's functions that shape the loop run on the caller's loop."""

import asyncio
import contextvars
import functools
import threading
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Protocol

import pytest
from attrs import evolve

from tests.asyncio_bridge.support import FOREVER, Shop, in_asyncio, until
from tests.support.bank import APPROVAL, charging
from trio_agents import (
    Agent,
    CallParkedError,
    CallStoppedError,
    DefinitionError,
    EventStream,
    InputRejectedError,
    Listener,
    ModelError,
    ReentrantCallError,
    TextStream,
    TokenStream,
    ToolContext,
    Usage,
    UsageError,
    VisibleToolError,
    tool,
)
from trio_agents.asyncio import AsyncioAgent, AsyncioStream
from trio_agents.events import Event, MessageTaken, ToolProgress
from trio_agents.guardrails import Reject, Reprompt
from trio_agents.testing import ScriptedModel, tool_call


@dataclass
class Trip:
    city: str
    days: int = 0


def last_said(request):
    return request.messages[-1].text


def test_it_has_all_that_an_agent_has():
    names = [name for name in dir(Agent(ScriptedModel())) if not name.startswith("_")]
    assert [name for name in names if not hasattr(AsyncioAgent(ScriptedModel()), name)] == []


@pytest.mark.parametrize(
    "options", [{"middleware": [object()]}, {"input_guardrails": print}, {"tools": [1]}]
)
def test_what_an_agent_refuses_is_refused(options):
    with pytest.raises(DefinitionError):
        AsyncioAgent(ScriptedModel(), **options)
    with pytest.raises(TypeError, match="sytem"):
        AsyncioAgent(ScriptedModel(), sytem="Be brief.")


@in_asyncio
async def test_middleware_awaits_proceed_and_its_context_variables_reach_the_tool():
    tenant, ended = contextvars.ContextVar("tenant", default=None), []
    span = contextvars.ContextVar("span", default=None)

    class Around:
        async def around_request(self, request, invocation, proceed):
            await shop.use()
            try:
                return await proceed(request)
            except ModelError:
                return await proceed(request)

        async def around_tool(self, call, context, proceed):
            await shop.use()
            tenant.set("acme")
            return (await proceed(evolve(call, arguments={"word": "b"}))).upper()

    class Spans(Listener):
        def on_tool_start(self, invocation, call):
            span.set(call.name)

        def on_tool_end(self, invocation, execution):
            ended.append(span.get())

    async def echo(word: str) -> str:
        await shop.use()
        return f"{tenant.get()} {word}"

    shop, model = Shop(), ScriptedModel(ModelError("down"), tool_call("echo", word="a"), last_said)
    agent = AsyncioAgent(model, tools=[echo], middleware=[Around()], listeners=[Spans()])
    assert ((await agent.run("go")).output, ended) == ("ACME B", ["echo"])


@in_asyncio
async def test_a_timeout_in_middleware_cancels_what_it_proceeds_with():
    class Impatient:
        async def around_request(self, request, invocation, proceed):
            try:
                async with asyncio.timeout(0.02):
                    return await proceed(request)
            except TimeoutError:
                assert model.open_streams == 0
                return await proceed(request)

    model = ScriptedModel(FOREVER, "Second try.")
    assert (await AsyncioAgent(model, middleware=[Impatient()]).run("go")).output == "Second try."


@in_asyncio
async def test_parking_passes_through_middleware_and_a_late_proceed_is_refused():
    kept = []

    class Around:
        async def around_tool(self, call, context, proceed):
            kept.append(functools.partial(proceed, call))
            return await proceed(call)

    shop = Shop()
    agent = shop.agent(APPROVAL, "Done.", middleware=[Around()])
    with pytest.raises(CallParkedError) as parked:
        await agent.run("go")
    await agent.resume(parked.value.call_id, True)
    with pytest.raises(CallStoppedError, match="too late"):
        await kept[-1]()
    assert shop.standing == [9000]


@in_asyncio
async def test_a_default_output_a_validator_and_typed_partial_values():
    async def validator(trip, invocation):
        await shop.use()
        return None if trip.days else Reprompt("How many days?")

    shop = Shop()
    model = ScriptedModel('{"city": "Rome"}', ['{"city": "Ro', 'me", "days": 3}'], repeat=True)
    agent = AsyncioAgent(model, output=Trip, output_validator=validator)
    assert (await agent.run("go")).output == Trip("Rome", 3)
    async with agent.stream("go") as stream:
        values = [value async for value in stream.partial_values(typed=True)]
    assert values[-2:] == [Trip("Ro"), Trip("Rome", 3)]


@in_asyncio
async def test_a_handoff_function_and_one_undo_for_both_agents():
    async def targets(invocation):
        await shop.use()
        return [shop.agent("", charging(2), ModelError("down"), name="billing")]

    shop = Shop()
    agent = shop.agent([charging(1), tool_call("transfer_to_billing")], handoffs=targets)
    with pytest.raises(ModelError, match="down"):
        await agent.run("go")
    assert (sorted(shop.charges.values()), shop.standing) == ([1, 2], [])


@in_asyncio
async def test_a_generator_tool_and_an_approval_predicate_given_on_the_call():
    closed = []

    async def is_risky(arguments, context: ToolContext[str]):
        await shop.use()
        return context.dependencies != "admin"

    @tool(approval=is_risky)
    async def count(up_to: int) -> AsyncIterator[str]:
        try:
            for number in range(up_to):
                await shop.use()
                yield str(number)
        finally:
            closed.append(asyncio.get_running_loop())

    shop = Shop()
    agent = shop.agent(tool_call("count", up_to=3), last_said, tools=[])
    async with agent.stream("go", tools=[count], dependencies="admin") as events:
        progress = [event.progress async for event in events if type(event) is ToolProgress]
    assert (progress, events.output) == (["0", "1", "2"], "012")
    assert closed == [asyncio.get_running_loop()]
    with pytest.raises(CallParkedError):
        await agent.run("go", tools=[count], dependencies="guest")


@in_asyncio
async def test_a_lambdas_coroutine_runs_on_the_loop_too():
    async def fetch(value):
        await shop.use()
        return value

    async def fails() -> str:
        raise VisibleToolError("no")

    shop = Shop()
    model = ScriptedModel([tool_call("look"), tool_call("fails")], "Done.")
    agent = AsyncioAgent(
        model,
        system=lambda invocation: fetch("Be brief."),
        tools=[tool(lambda: fetch("seen"), name="look"), fails],
        on_tool_error=lambda error, call: fetch("handled"),
    )
    await agent.run("go")
    texts = [message.text for message in model.requests[1].messages]
    assert (texts[0], texts[-2:]) == ("Be brief.", ["seen", "handled"])


@in_asyncio
async def test_a_guardrail_asks_the_model():
    async def is_polite(text, context):
        return None if await context.ask(f"Polite? {text}") == "yes" else Reject("rude")

    model = ScriptedModel(["yes", Usage(1, 1)], ["Hello.", Usage(1, 1)], "no")
    agent = AsyncioAgent(model, input_guardrails=[is_polite])
    assert (await agent.run("Hi")).usage.total_tokens == 4
    with pytest.raises(InputRejectedError):
        await agent.run("Oi")


@pytest.mark.parametrize("answer_is_ready", [False, True])
@in_asyncio
async def test_a_message_is_sent_into_a_stream(answer_is_ready):
    words = [f"{number} " for number in range(1000)]
    agent = AsyncioAgent(ScriptedModel(["One", ". "], words))
    async with agent.stream("go", conversation="c") as events:
        first = await anext(events)
        await asyncio.sleep(0.05 * answer_is_ready)
        await events.send("More.")
        rest = [event async for event in events]
        with pytest.raises(CallStoppedError, match="too late"):
            await events.send("Late.")
    assert [event.message.text for event in rest if type(event) is MessageTaken] == ["More."]
    assert "".join([getattr(it, "text", "") for it in (first, *rest)]) == "One. " + "".join(words)
    assert [message.text for message in events.messages][1:] == ["One. ", "More.", "".join(words)]


class Planner(Protocol):
    async def plan(self, wish: str) -> Trip: ...
    def plan_now(self, wish: str) -> Trip: ...
    def text(self, wish: str) -> TextStream: ...
    def events(self, wish: str) -> EventStream[Trip]: ...
    def own_text(self, wish: str) -> AsyncioStream[str, str]: ...
    def own_events(self, wish: str) -> AsyncioStream[Event[Trip], Trip]: ...
    def tokens(self, wish: str) -> TokenStream: ...


ROME = ['{"city": ', '"Rome"}']


@in_asyncio
async def test_a_service():
    shop, tokens = Shop(), []
    planner = shop.agent(charging(1), ROME).implement(Planner)
    assert await planner.plan("south") == Trip("Rome")
    for method in planner.text, planner.own_text:
        async with method("south") as pieces:
            assert [piece async for piece in pieces] == ROME
    for method in planner.events, planner.own_events:
        async with method("south") as events:
            assert [event async for event in events][-1].result.output == Trip("Rome")
    stream = planner.tokens("south").on_tool_executed(shop.use)
    await stream.on_partial_response(lambda it: tokens.append((it, threading.get_ident()))).run()
    assert tokens == [(piece, threading.get_ident()) for piece in ROME]
    with pytest.raises(ReentrantCallError, match="inside asyncio"):
        planner.plan_now("south")
    assert shop.standing == [1] * 6


@pytest.mark.parametrize("method", ["plan", "plan_now"])
@in_asyncio
async def test_a_services_method_is_a_tool_whose_call_is_undone_with_the_outer(method):
    shop = Shop()
    planner = shop.agent(charging(1), ROME).implement(Planner)
    agent = shop.agent(tool_call(method, wish="x"), FOREVER, tools=[getattr(planner, method)])
    task = asyncio.create_task(agent.run("go"))
    await until(lambda: len(agent.model.requests) == 2 or task.done())
    task.cancel()
    await asyncio.wait([task])
    assert (task.cancelled(), len(shop.refunds), shop.standing) == (True, 1, [])


def test_blocking_callers_share_one_loop():
    loops, tokens = [], []

    async def look() -> None:
        loops.append(asyncio.get_running_loop())

    agent = AsyncioAgent(ScriptedModel(tool_call("look"), ROME, repeat=True), tools=[look])
    assert agent.run_sync("go", output=Trip).output == Trip("Rome")
    assert agent.implement(Planner).plan_now("go") == Trip("Rome")
    agent.implement(Planner).tokens("go").on_partial_response(tokens.append).run_sync()
    assert (len(loops), len(set(loops)), tokens) == (3, 1, ROME)


async def test_blocking_inside_trio_is_refused():
    with pytest.raises(UsageError, match="inside Trio"):
        AsyncioAgent(ScriptedModel()).run_sync("go")
