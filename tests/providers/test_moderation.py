"""`OpenAIModeration`, against a server on loopback that speaks in the SDK's types."""

import pytest
import trio

from tests.support.server import STALL, reply, serve
from tests.support.trips import MODES, Ledger
from trio_agents import (
    Agent,
    AuthenticationError,
    Document,
    Image,
    InputRejectedError,
    Listener,
    ModelError,
    UnsupportedFeatureError,
    UserMessage,
)
from trio_agents.providers._moderation import OpenAIModeration
from trio_agents.testing import ScriptedModel, cancellation_sweep, tool_call

CATEGORIES = [
    *("harassment", "harassment/threatening", "hate", "hate/threatening", "illicit"),
    *("illicit/violent", "self-harm", "self-harm/instructions", "self-harm/intent"),
    *("sexual", "sexual/minors", "violence", "violence/graphic"),
]
PICTURES = [Image(b"png", "image/png"), Image(url="https://example.com/a.png")]


def verdict(*flagged):
    result = {
        "flagged": bool(flagged),
        "categories": {name: name in flagged for name in CATEGORIES},
        "category_scores": {name: float(name in flagged) for name in CATEGORIES},
        "category_applied_input_types": {name: ["text"] for name in CATEGORIES},
    }
    return {"id": "modr-1", "model": "omni-moderation-latest", "results": [result]}


async def moderate(content, *replies, **options):
    async with (
        serve(*replies) as server,
        OpenAIModeration(base_url=server.url, api_key="sk-secret-key", **options) as moderation,
    ):
        return await moderation.moderate(UserMessage(content)), server.requests


class Watch(Listener):
    def __init__(self):
        self.seen = []

    def on_service_start(self, invocation, kind, name):
        self.seen.append((kind, name))

    def on_service_end(self, invocation, kind, name, error):
        self.seen.append(error)


async def test_clean_text_passes():
    outcome, [request] = await moderate("hello", reply(verdict()))
    assert outcome is None
    assert request.path == "/moderations"
    assert request.headers["authorization"] == "Bearer sk-secret-key"
    assert request.json == {"model": "omni-moderation-latest", "input": "hello"}


async def test_every_image_is_checked_in_a_request_of_its_own():
    replies = reply(verdict()), reply(verdict("violence", "hate"))
    outcome, requests = await moderate(["look", *PICTURES], *replies)
    assert outcome.reason.endswith(": hate, violence")
    assert [request.json["input"] for request in requests] == [
        [
            {"type": "text", "text": "look"},
            {"type": "image_url", "image_url": {"url": "data:image/png;base64,cG5n"}},
        ],
        [{"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}],
    ]


async def test_both_sides_fit_the_sdks_types():
    types = pytest.importorskip("openai.types")
    from pydantic import TypeAdapter

    types.ModerationCreateResponse.model_validate(verdict("hate"), strict=True)
    _, requests = await moderate(["look", *PICTURES], reply(verdict()))
    parts = TypeAdapter(list[types.ModerationMultiModalInputParam])
    for request in requests:
        assert request.json.keys() == types.ModerationCreateParams.__annotations__.keys()
        assert parts.validate_python(request.json["input"]) == request.json["input"]


@pytest.mark.parametrize("kind", ["text/plain", "application/json"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_document_is_read_as_the_model_will_read_it(kind, encoding):
    document = Document('"Größe"'.encode(encoding), kind)
    _, requests = await moderate(document, reply(verdict()), pass_documents=True)
    assert [request.json["input"] for request in requests] == ['"Größe"']


async def test_a_document_is_read_or_refused():
    _, [request] = await moderate(["a", Document(b"b", "text/plain")], reply(verdict()))
    assert request.json["input"] == "a\n\nb"
    pdf = ["a", Document(b"%PDF", "application/pdf")]
    with pytest.raises(UnsupportedFeatureError, match="pass_documents"):
        await moderate(pdf, reply(verdict()))
    _, [request] = await moderate(pdf, reply(verdict()), pass_documents=True)
    assert request.json["input"] == "a"


@pytest.mark.parametrize(
    "body", [b"<html>", {}, {"results": []}, {"results": [{}]}, {"results": [{"flagged": None}]}]
)
async def test_a_reply_with_no_verdict_is_an_error(body):
    with pytest.raises(ModelError):
        await moderate("hello", reply(body))


async def test_the_key_stays_out_of_errors():
    with pytest.raises(AuthenticationError) as caught:
        await moderate("hello", reply({"error": {"message": "bad sk-secret-key"}}, 401))
    assert "sk-secret-key" not in str(caught.value)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("answer", "failure"),
    [(reply(verdict("hate")), InputRejectedError), (reply({}, 500), ModelError)],
)
async def test_nothing_happens_unless_it_passes(mode, answer, failure):
    ledger, watch, received = Ledger(), Watch(), []
    model = ScriptedModel(["Sure.", tool_call("book", item="a")], "done")
    async with serve(answer) as server, OpenAIModeration(base_url=server.url, retries=0) as judge:
        agent = Agent(model, tools=[ledger.book], moderation=judge, listeners=[watch])
        with pytest.raises(failure) as caught:
            await mode(agent, "go", received, conversation="c")
    assert (ledger.ran, received, await agent.store.read("c")) == ([], [], [])
    ended_with = caught.value if failure is ModelError else None
    assert watch.seen == [("moderation", "omni-moderation-latest"), ended_with]


async def test_cancelling_aborts_the_request():
    async def cancel():
        scope.cancel()

    watch = Watch()
    async with serve([cancel, STALL]) as server, OpenAIModeration(base_url=server.url) as judge:
        with trio.CancelScope() as scope:
            await Agent(ScriptedModel("hi"), moderation=judge, listeners=[watch]).run("go")
        await server.all_closed()
    assert isinstance(watch.seen[1], trio.Cancelled)


async def test_no_tool_runs_wherever_a_flagged_call_stops():
    async def scenario(point):
        ledger = Ledger()
        async with OpenAIModeration(base_url=server.url) as judge:
            model = ScriptedModel(tool_call("book", item="a"), "done")
            try:
                with point:
                    await Agent(model, tools=[ledger.book], moderation=judge).run("go")
                assert point.fired
            except InputRejectedError:
                pass
        await server.all_closed()
        assert not ledger.ran

    async with serve(reply(verdict("hate"))) as server:
        assert await cancellation_sweep(scenario) > 5
