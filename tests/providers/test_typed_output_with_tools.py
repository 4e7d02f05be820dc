"""Tools beside an output schema, on servers where the schema is a grammar."""

import json
from dataclasses import dataclass

import pytest

from tests.support.protocols import ANTHROPIC, CHAT, RESPONSES
from tests.support.requests import WEATHER, body_sent, request
from tests.support.server import reply, serve
from tests.support.trips import Ledger, by_events, by_run
from trio_agents import Agent, IncompleteAnswerError, OutputSpec, Usage
from trio_agents.testing import cancellation_sweep

each_protocol = pytest.mark.parametrize("protocol", [CHAT, RESPONSES, ANTHROPIC], ids=repr)


@dataclass
class Trip:
    booked: bool


def has_schema(body):
    return bool(body.keys() & {"response_format", "text", "output_config"})


def grammar_server(protocol, draft="It is booked."):
    def respond(sent):
        booked = b"booked a" in sent.body
        if has_schema(sent.json):
            return protocol.answer('{"booked":', json.dumps(booked), "}")(sent)
        if booked:
            return protocol.answer(draft)(sent)
        return protocol.answer(calls=[("book", {"item": "a"})])(sent)

    return respond


@each_protocol
@pytest.mark.parametrize("mode", [by_run, by_events])
async def test_the_tool_runs_and_no_reader_sees_the_draft(protocol, mode):
    ledger, received = Ledger(), []
    async with protocol.served(grammar_server(protocol), name="qwen3") as (server, model):
        result = await mode(Agent(model, tools=[ledger.book]), "go", received, output=Trip)
    assert (result.output, ledger.ran, result.usage) == (Trip(True), ["a"], Usage(30, 15))
    assert "It is booked." not in str([received, result.messages])
    shapes = [("tools" in it.json, has_schema(it.json)) for it in server.requests]
    assert shapes == [(True, False), (True, False), (False, True)]
    assert b"It is booked." in server.requests[2].body


@pytest.mark.parametrize("mode", [by_run, by_events])
@pytest.mark.parametrize(("draft", "requests"), [('{"booked": true}', 2), ('{"done": true}', 3)])
async def test_a_draft_that_is_the_answer_is_not_asked_for_again(mode, draft, requests):
    async with CHAT.served(grammar_server(CHAT, draft), name="qwen3") as (server, model):
        result = await mode(Agent(model, tools=[Ledger().book]), "go", [], output=Trip)
    assert (result.output, len(server.requests)) == (Trip(True), requests)


async def test_a_model_that_keeps_writing_wrong_json_gets_the_grammar():
    async with CHAT.served(grammar_server(CHAT, '{"booked": "y"}'), name="qwen3") as (_, model):
        assert (await Agent(model, tools=[Ledger().book]).run("go", output=Trip)).output.booked


async def test_no_answer_is_made_from_a_cut_off_draft_or_a_written_call():
    cut = reply({"choices": [{"message": {"content": "Let me"}, "finish_reason": "length"}]})
    written = '<tool_call>{"name": "weather", "arguments": {}}</tool_call>'
    async with CHAT.served(cut, CHAT.answer(written), name="qwen3") as (server, model):
        with pytest.raises(IncompleteAnswerError):
            await Agent(model, tools=[Ledger().book]).run("go", output=Trip)
        assert (await model.chat(request(tools=[WEATHER], output=SPEC))).text == written
    assert len(server.requests) == 2


SPEC = OutputSpec("a", {"type": "object", "properties": {"n": {"type": "integer"}}})


@pytest.mark.parametrize(
    ("options", "at_once"),
    [
        *[({"profile": it, "name": "gpt-4o"}, False) for it in ("ollama", "llamacpp", "vllm")],
        *[({"profile": it, "name": "ours"}, True) for it in ("azure", "mistral", "xai")],
        ({"profile": "openrouter", "name": "openai/gpt-oss-20b"}, False),
        ({"profile": "openrouter", "name": "anthropic/claude-sonnet-5.6"}, True),
        ({"name": "gpt-4o"}, True),
    ],
)
async def test_which_servers_get_both_at_once(options, at_once):
    body = await body_sent(CHAT, request(tools=[WEATHER], output=SPEC), **options)
    assert has_schema(body) == at_once


@pytest.mark.parametrize("mode", [by_run, by_events])
async def test_the_sweep(mode):
    async def scenario(point):
        ledger, result = Ledger(), None
        async with CHAT.open(server.url, name="qwen3") as model:
            with point:
                result = await mode(Agent(model, tools=[ledger.book]), "go", [], output=Trip)
        await server.all_closed()
        assert list(ledger.standing) == ["a"] * (result is not None)

    async with serve(grammar_server(CHAT)) as server:
        assert await cancellation_sweep(scenario) > 15
