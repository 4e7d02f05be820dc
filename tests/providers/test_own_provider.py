"""A provider, a model and a wrapper of one's own, from the public names alone."""

import json
from contextlib import asynccontextmanager

import pytest

from tests.support.requests import request
from tests.support.server import chunked, reply, serve, sse
from tests.support.trips import MODES, by_events, by_run
from trio_agents import (
    Agent,
    BlockingComponentError,
    ChatChunk,
    DefinitionError,
    IncompleteResponseError,
)
from trio_agents.deltas import Finish
from trio_agents.providers import EventStreamDecoder, HTTPModel, HTTPRequest, repair_history
from trio_agents.routing import Fallback, Wrapper
from trio_agents.testing import ScriptedModel

each_mode = pytest.mark.parametrize("mode", MODES)


class AcmeDecoder(EventStreamDecoder):
    def event(self, name, data):
        if name == b"done":
            self.finish, self.ended = Finish(), True
        else:
            self.out.append(data.decode())

    def whole(self, body):
        self.out.append(json.loads(body)["said"])


class Acme(HTTPModel):
    protocol = "acme"

    def encode(self, request, stream):
        lines = [it.text for it in repair_history(request.messages, self.provider)]
        return HTTPRequest("/say", {"lines": lines, "live": stream})

    def decoder(self):
        return AcmeDecoder()


@each_mode
async def test_a_provider_gets_retries_and_keys(mode):
    def answer(sent):
        if sent.json["live"]:
            return chunked(sse("o"), sse("k"), sse("-", "done"))
        return reply({"said": "ok"})

    async with (
        serve(reply({}, 503, {"retry-after-ms": "1"}), answer) as server,
        Acme("a", base_url=server.url, api_key="k", key_header="X-Acme") as model,
    ):
        assert (await mode(Agent(model), "go", [])).output == "ok"
    assert [(it.headers["x-acme"], it.json["lines"]) for it in server.requests] == [
        ("k", ["go"])
    ] * 2


class FromAGenerator:
    closed = 0

    def __init__(self, *deltas):
        self.deltas = deltas

    async def stream(self, request):
        try:
            for delta in self.deltas:
                yield ChatChunk([delta])
        finally:
            self.closed += 1


class FromAContextManager(FromAGenerator):
    @asynccontextmanager
    async def stream(self, request):
        async with ScriptedModel(list(self.deltas)).stream(request) as chunks:
            yield chunks


@pytest.mark.parametrize("mode", [by_run, by_events])
@pytest.mark.parametrize("kind", [FromAGenerator, FromAContextManager])
@pytest.mark.parametrize("wrap", [lambda model: model, Fallback])
async def test_a_model_that_only_streams(mode, kind, wrap):
    model = wrap(kind('{"value":', " 1}", Finish()))
    assert (await mode(Agent(model), "go", [], output=int)).output == 1


@each_mode
async def test_such_a_stream_is_closed_and_must_finish(mode):
    with pytest.raises(IncompleteResponseError):
        await mode(Agent(model := FromAGenerator("half")), "go", [])
    assert model.closed == 1


def test_what_is_no_model_is_refused():
    class Blocking:
        def stream(self, request):
            yield ChatChunk("a")

    with pytest.raises(BlockingComponentError, match="plain generator"):
        Agent(Blocking())
    with pytest.raises(DefinitionError, match="chat method or a stream method"):
        Agent(object())


class ByChat(Wrapper):
    async def chat(self, asked):
        return await self.models[0].chat(request())


class ByStream(Wrapper):
    def stream(self, asked):
        return self.models[0].stream(request())


@each_mode
@pytest.mark.parametrize(("kind", "seen"), [(Wrapper, "secret"), (ByChat, "hi"), (ByStream, "hi")])
async def test_no_mode_goes_around_a_wrapper(mode, kind, seen):
    async with kind(ScriptedModel(lambda asked: asked.messages[-1].text)) as model:
        assert (await mode(Agent(model), "secret", [])).output == seen


@pytest.mark.parametrize(
    "option",
    [{"settings": {"top_p": 1}}, {"output_mode": "json"}, {"timeout": "5"}, {"http_client": 1}],
)
def test_a_wrong_option_is_named_at_once(option):
    with pytest.raises(DefinitionError, match=next(iter(option))):
        Acme("m", base_url="http://127.0.0.1", **option)


async def test_what_is_no_model_is_told_what_it_lacks():
    class Terse:
        async def chat(self, request):
            return "Hi."

    with pytest.raises(DefinitionError, match="ChatResponse, not str"):
        await Agent(Terse()).run("Hi")
    with pytest.raises(DefinitionError, match="open_model"):
        Agent("openai:gpt-6-luna")
