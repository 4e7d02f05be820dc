import asyncio
import json
from contextlib import suppress

import pytest
import trio

pytest.importorskip("opentelemetry.sdk")

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.trace import SpanKind, StatusCode

from tests.support.bank import APPROVAL, charging, mailing
from tests.support.openai_chat import answer
from tests.support.protocols import BEDROCK, CHAT, PROTOCOLS
from tests.support.requests import recording
from tests.support.server import reply, serve
from tests.support.trips import MODES, Ledger
from trio_agents import (
    Agent,
    CallParkedError,
    CompensationError,
    Content,
    ModelError,
    ModelSettings,
    Usage,
    tool,
)
from trio_agents.asyncio import AsyncioAgent
from trio_agents.otel import OpenTelemetry
from trio_agents.providers import OpenAIChat, OpenAIModeration
from trio_agents.rag import Retrieval
from trio_agents.testing import Pause, ScriptedModel, cancellation_sweep, tool_call


class Backend(SpanProcessor):
    def __init__(self):
        self.started, self.spans = 0, []
        self.traces = TracerProvider(shutdown_on_exit=False)
        self.traces.add_span_processor(self)
        self.reader = InMemoryMetricReader()
        self.meters = MeterProvider([self.reader], shutdown_on_exit=False)
        self.span = self.traces.get_tracer("test").start_as_current_span

    def on_start(self, span, parent_context=None):
        self.started += 1

    def on_end(self, span):
        self.spans.append(span)

    def listeners(self, **options):
        return [OpenTelemetry(tracer_provider=self.traces, meter_provider=self.meters, **options)]

    def named(self, name):
        return [span for span in self.spans if span.name.startswith(name)]

    def paths(self):
        assert self.started == len(self.spans), "a span was left open"
        by_id = {span.context.span_id: span for span in self.spans}

        def path(span):
            return f"{path(by_id[span.parent.span_id])} > {span.name}" if span.parent else span.name

        return sorted(map(path, self.spans))

    def points(self, name):
        [scope] = self.reader.get_metrics_data().resource_metrics[0].scope_metrics
        return [p for m in scope.metrics if m.name == name for p in m.data.data_points]


@pytest.fixture(autouse=True)
def no_listener_fails(caplog):
    yield
    messages = [record.getMessage() for record in caplog.get_records("call")]
    assert not [text for text in messages if "was not undone" not in text]


@pytest.mark.parametrize("mode", MODES)
async def test_every_span_closes_wherever_the_call_stops(mode):
    async def scenario(point):
        backend, ledger, result = Backend(), Ledger(), None
        model = ScriptedModel([tool_call("book", item="a"), tool_call("book", item="b")], "done")
        agent = Agent(model, tools=[ledger.book], listeners=backend.listeners())
        with point:
            result = await mode(agent, "go", [])
        assert all(path.count(">") == 1 for path in backend.paths()[1:])
        assert len(backend.named("undo_tool book")) == len(ledger.undone)
        assert len(backend.named("execute_tool book")) == len(ledger.ran)
        assert all(span.status.status_code is StatusCode.UNSET for span in backend.spans)
        [call] = backend.named("invoke_agent")
        assert call.attributes["trio_agents.outcome"] == ("committed" if result else "cancelled")

    assert await cancellation_sweep(scenario) > 10


async def test_parents_across_tasks_threads_and_nested_calls():
    backend, ledger = Backend(), Ledger()
    inner = Agent(
        ScriptedModel(tool_call("book", item="a"), "ok"),
        name="inner",
        tools=[ledger.book],
        listeners=backend.listeners(),
    )

    def in_thread() -> str:
        with backend.span("sql"):
            return inner.run_sync("go").output

    @tool(read_only=True)
    async def eager() -> str:
        with backend.span("http"):
            return "ok"

    async def retrieve(query):
        with backend.span("search"):
            return [Content("a passage")]

    model = ScriptedModel(
        [tool_call("eager"), Pause(0.001), tool_call("in_thread")], ModelError("x")
    )
    agent = Agent(
        model,
        name="outer",
        tools=[in_thread, eager],
        retrieval=Retrieval([retrieve]),
        listeners=backend.listeners(),
    )
    with backend.span("request"), pytest.raises(ModelError):
        await MODES[1](agent, "go", [])
    nested = " > execute_tool in_thread > sql > invoke_agent inner"
    assert [path.removeprefix("request > invoke_agent outer") for path in backend.paths()[1:]] == [
        "",
        " > chat scripted",
        " > chat scripted",
        " > execute_tool eager",
        " > execute_tool eager > http",
        " > execute_tool in_thread",
        " > execute_tool in_thread > sql",
        nested,
        nested + " > chat scripted",
        nested + " > chat scripted",
        nested + " > execute_tool book",
        " > retrieval",
        " > retrieval > search",
        " > undo_tool book",
    ]


def test_parents_across_the_asyncio_bridge():
    backend = Backend()

    async def look() -> str:
        with backend.span("http"):
            return "ok"

    async def main():
        model = ScriptedModel(tool_call("look"), "done")
        with backend.span("request"):
            await AsyncioAgent(model, tools=[look], listeners=backend.listeners()).run("go")

    asyncio.run(main())
    assert "request > invoke_agent > execute_tool look > http" in backend.paths()


async def test_concurrent_calls_keep_their_own_traces():
    backend = Backend()
    agent = Agent(ScriptedModel("hi", repeat=True), listeners=backend.listeners())
    async with trio.open_nursery() as nursery:
        for _ in range(5):
            nursery.start_soon(agent.run, "go")
    assert backend.paths() == ["invoke_agent"] * 5 + ["invoke_agent > chat scripted"] * 5
    assert len({span.context.trace_id for span in backend.spans}) == 5


@pytest.mark.parametrize("mode", MODES)
async def test_a_request_and_its_metrics(mode):
    backend, busy = Backend(), reply({"error": {"message": "busy"}}, 429, {"retry-after": "0"})
    async with (
        serve(busy, answer("hi")) as server,
        OpenAIChat("m", base_url=server.url, settings=ModelSettings(temperature=0.0)) as model,
    ):
        await mode(Agent(model, listeners=backend.listeners()), "go", [], conversation="c")
    [span] = backend.named("chat m")
    assert span.kind is SpanKind.CLIENT
    assert [event.name for event in span.events] == ["trio_agents.retry"]
    assert dict(span.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.conversation.id": "c",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "m",
        "gen_ai.request.temperature": 0.0,
        "gen_ai.response.model": "m",
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 5,
        "server.address": "127.0.0.1",
        "server.port": int(server.url.rpartition(":")[2]),
    }
    tokens = backend.points("gen_ai.client.token.usage")
    assert {p.attributes["gen_ai.token.type"]: p.sum for p in tokens} == {"input": 10, "output": 5}
    durations = backend.points("gen_ai.client.operation.duration")
    assert {p.attributes["gen_ai.operation.name"] for p in durations} == {"chat", "invoke_agent"}
    assert not any("gen_ai.conversation.id" in point.attributes for point in durations)


@pytest.mark.parametrize("content", [False, True])
async def test_content_only_on_request(content):
    backend, ledger = Backend(), Ledger(undo_fails=["secret item"])

    async def retrieve(query):
        return [Content("secret passage")]

    model = ScriptedModel(
        ["secret text", tool_call("book", item="secret item")], ModelError("secret")
    )
    agent = Agent(
        model,
        system="secret system",
        tools=[ledger.book],
        retrieval=Retrieval([retrieve]),
        listeners=backend.listeners(content=content),
    )
    with pytest.raises(CompensationError):
        await agent.run("secret prompt")
    assert all(("secret" in span.to_json()) == content for span in backend.spans)
    assert {span.name: span.attributes.get("error.type") for span in backend.spans} == {
        "retrieval": None,
        "execute_tool book": None,
        "chat scripted": "ModelError",
        "undo_tool book": "OSError",
        "invoke_agent": "CompensationError",
    }
    [unsettled] = backend.points("trio_agents.unsettled_effects")
    assert (unsettled.value, unsettled.attributes["trio_agents.state"]) == (1, "standing")
    if content:
        sent = json.loads(backend.named("chat")[1].attributes["gen_ai.input.messages"])
        assert [message["role"] for message in sent] == ["system", "user", "assistant", "tool"]
        assert sent[3]["parts"][0]["response"] == "booked secret item"


async def test_a_model_that_does_not_chat():
    backend, verdict = Backend(), reply({"results": [{"flagged": False, "categories": {}}]})
    async with serve(verdict) as server, OpenAIModeration("m", base_url=server.url) as moderation:
        agent = Agent(ScriptedModel("hi"), moderation=moderation, listeners=backend.listeners())
        await agent.run("go")
    assert backend.paths()[1:] == ["invoke_agent > chat scripted", "invoke_agent > moderation m"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("protocol", PROTOCOLS, ids=repr)
async def test_the_model_that_answered_and_the_answers_id(protocol, mode):
    backend = Backend()
    async with protocol.served(protocol.answer("hi")) as (_, model):
        await mode(Agent(model, listeners=backend.listeners()), "go", [])
    [told] = [span.attributes for span in backend.named("chat")]
    expected = (model.name, None) if protocol is BEDROCK else ("served-1", "answer-1")
    assert (told["gen_ai.response.model"], told.get("gen_ai.response.id")) == expected
    assert (told["gen_ai.request.model"], told["server.address"]) == (model.name, "127.0.0.1")


@pytest.mark.parametrize(
    ("host", "name"),
    [("a.openai.azure.com", "azure.ai.openai"), ("api.groq.com", "groq"), ("a.test", "openai")],
)
async def test_a_vendor_is_known_by_its_host(host, name):
    backend = Backend()
    async with recording(CHAT, []) as client:
        model = CHAT.open(f"https://{host}/v1", http_client=client)
        await Agent(model, listeners=backend.listeners()).run("go")
    [told] = [span.attributes for span in backend.named("chat")]
    assert (told["gen_ai.provider.name"], told["server.port"]) == (name, 443)


@pytest.mark.parametrize("cost", [0.25, None])
async def test_a_cost_is_reported_where_it_is_known(cost):
    backend = Backend()
    await Agent(ScriptedModel(["hi", Usage(9, 1, cost=cost)]), listeners=backend.listeners()).run(
        ""
    )
    assert [span.attributes.get("trio_agents.usage.cost") for span in backend.spans] == [cost] * 2
    assert [point.value for point in backend.points("trio_agents.cost")] == [cost] * bool(cost)


def outcomes(backend):
    spans = backend.named("invoke_agent")
    return [(span.name.split()[-1], span.attributes["trio_agents.outcome"]) for span in spans]


@pytest.mark.parametrize(
    ("last", "inner", "outer"),
    [("Done.", "committed", "committed"), (ModelError("down"), "undone", "failed")],
)
async def test_an_inner_call_has_the_outcome_of_the_outermost(last, inner, outer, bank):
    backend = Backend()
    helper = bank.agent([charging(5), Usage(9, 1, cost=0.25)], "Paid.", name="helper").as_tool()
    asked = tool_call("helper", task="pay")
    agent = bank.agent(asked, last, tools=[helper], listeners=backend.listeners())
    with suppress(ModelError):
        await agent.run("go")
    assert outcomes(backend) == [("helper", inner), ("shop", outer)]
    assert [it.attributes["trio_agents.usage.cost"] for it in backend.named("invoke")] == [0.25] * 2
    [tool_span] = backend.named("execute_tool helper")
    assert backend.named("invoke_agent helper")[0].end_time <= tool_span.end_time


async def test_parking_replaying_and_commit_actions_are_told_apart(bank):
    backend = Backend()
    agent = bank.agent([mailing("ada"), APPROVAL], "Done.", listeners=backend.listeners())
    with pytest.raises(CallParkedError):
        await agent.run("go", call_id="id")
    await agent.resume("id", True)
    await agent.run("go", call_id="id")
    assert [outcome for _, outcome in outcomes(backend)] == ["parked", "committed", "replayed"]
    assert backend.paths().count("invoke_agent shop > commit_tool mail") == 1
