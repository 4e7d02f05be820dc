"""Refusals that have a cure, and the class of those that have none."""

import json
from dataclasses import dataclass

import pytest
import trio

from tests.support.openai_chat import delta
from tests.support.protocols import ANTHROPIC, BEDROCK, CHAT, GEMINI, RESPONSES
from tests.support.requests import WEATHER, Retries, body_sent, request
from tests.support.server import chunked, reply, sse
from tests.support.trips import MODES, Ledger, by_events, by_run
from trio_agents import (
    Agent,
    AssistantMessage,
    AuthenticationError,
    ContextLengthError,
    ModelError,
    ModelSettings,
    RateLimitError,
    Reuse,
    Text,
    Thinking,
    ToolSpec,
    UserMessage,
)
from trio_agents.guardrails import Rewrite

each_claude = pytest.mark.parametrize("protocol", [ANTHROPIC, BEDROCK], ids=repr)
STALE = "Invalid `signature`. The block is bound to a different conversation."


def refusing(protocol, when, message, *pieces, status=400):
    def respond(sent):
        if when(sent):
            return reply({"error": {"message": message}}, status)
        return protocol.answer(*pieces or ["ok"])(sent)

    return respond


@dataclass
class Wide:
    text: str


@each_claude
@pytest.mark.parametrize("mode", [by_run, by_events])
async def test_a_schema_that_is_too_complex_is_refused_once(protocol, mode):
    def is_native(sent):
        return b"json_schema" in sent.body

    server = refusing(protocol, is_native, "Schema is too complex.", '{"text": "a"}')
    async with protocol.served(server, retries=0) as (server, model):
        agent = Agent(model, listeners=[listener := Retries()])
        for _ in range(3):
            assert (await mode(agent, "go", [], output=Wide)).output == Wide("a")
        assert (len(server.requests), len(listener.seen)) == (4, 1)
        server.replies = [protocol.answer('{"value": 1}')]
        await mode(agent, "go", [], output=int)
    assert is_native(server.requests[-1])


def thoughtful(model):
    said = AssistantMessage([Thinking("hm", "stale"), Text("Yes")], provider=model.provider)
    return UserMessage("hi"), said, UserMessage("and?")


@each_claude
@pytest.mark.parametrize("reasoning", [None, "low", "none"])
async def test_stale_thinking_is_refused_once(protocol, reasoning):
    def is_stale(sent):
        asks_to_skip = b"block_binding" in sent.body
        assert not asks_to_skip or b'"adaptive"' in sent.body
        assert not asks_to_skip or "thinking-binding" in f"{sent.headers} {sent.body}"
        assert "the-callers" in f"{sent.headers} {sent.body}"
        return b'"stale"' in sent.body and not asks_to_skip

    own = {"extra_headers": {"Anthropic-Beta": "the-callers"}}
    if protocol is BEDROCK:
        own = {"extra_body": {"additionalModelRequestFields": {"anthropic_beta": ["the-callers"]}}}
    name = "us.anthropic." * (protocol is BEDROCK) + "claude-sonnet-5-5"
    server = refusing(protocol, is_stale, STALE)
    async with protocol.served(server, name=name, retries=0) as (server, model):
        for _ in range(3):
            await model.chat(request(*thoughtful(model), reasoning=reasoning, **own))
    assert len(server.requests) == 4


async def test_requests_that_were_refused_together_are_all_cured():
    async def ask():
        assert (await model.chat(request(*thoughtful(model)))).text == "ok"

    server = refusing(ANTHROPIC, lambda sent: b"drop_block" not in sent.body, STALE)
    async with ANTHROPIC.served(server, retries=0) as (_, model), trio.open_nursery() as nursery:
        for _ in range(5):
            nursery.start_soon(ask)


async def test_a_cure_that_does_not_work_is_tried_once():
    async with ANTHROPIC.served(refusing(ANTHROPIC, bool, STALE)) as (server, model):
        with pytest.raises(ModelError, match="different conversation"):
            await model.chat(request(*thoughtful(model)))
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("protocol", "message"),
    [
        (ANTHROPIC, "tools.1.custom.input_schema: JSON schema is invalid."),
        (BEDROCK, "The model returned the following errors: tools.1.custom.input_schema: no"),
        (CHAT, "Invalid schema for function 'odd_one': no."),
        (RESPONSES, "Invalid schema for function 'odd_one': no."),
        (GEMINI, "GenerateContentRequest.tools[0].function_declarations[1].parameters.x: no"),
    ],
    ids=repr,
)
async def test_a_tool_whose_schema_is_refused_has_it_in_its_description(protocol, message):
    odd = ToolSpec("odd.one", "", {"type": "object", "properties": {"a": {"x-unheard-of": 1}}})
    server = refusing(protocol, lambda sent: b'"x-unheard-of"' in sent.body, message)
    async with protocol.served(server, retries=0) as (server, model):
        for _ in range(2):
            await model.chat(request(tools=[WEATHER, odd]))
    assert len(server.requests) == 3
    assert b"x-unheard-of" in server.requests[2].body
    assert b'"city":{"type":"string"}' in server.requests[2].body


@pytest.mark.parametrize(
    ("protocol", "field"),
    [(ANTHROPIC, "cache_control"), (BEDROCK, "cachePoint"), (CHAT, "prompt_cache_key")],
    ids=repr,
)
async def test_a_server_that_refuses_caching_is_asked_without(protocol, field):
    server = refusing(protocol, lambda sent: field.encode() in sent.body, f"{field}: not permitted")
    async with protocol.served(server, retries=0) as (server, model):
        for _ in range(2):
            await model.chat(request(reuse=Reuse((1,), "key")))
    assert len(server.requests) == 3


async def test_a_container_goes_back_until_it_has_expired():
    ran = ANTHROPIC.whole("Ran.", []) | {"container": {"id": "box_1", "expires_at": "2099"}}
    gone = reply({"error": {"message": "Container not found: box_1"}}, 404)
    code = ModelSettings(provider_tools=[{"type": "code_execution_20260120", "name": "run"}])
    ok = ANTHROPIC.answer("ok")
    async with ANTHROPIC.served(reply(ran), ok, ok, gone, ok, retries=0) as (server, model):
        agent = Agent(model)
        for settings in (code, code, None, code, code):
            await agent.run("go", conversation="c", settings=settings)
    sent = [it.json.get("container") for it in server.requests]
    assert sent == [None, "box_1", None, "box_1", None, None]
    assert "box_1" not in str([it.json["messages"] for it in server.requests])


def groq_error(generation, message="Tool call validation failed: it does not match"):
    return {
        "error": {"message": message, "code": "tool_use_failed", "failed_generation": generation}
    }


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("in_stream", [False, True])
async def test_a_call_that_groq_refuses_goes_back_to_the_model(mode, in_stream):
    def refuse(sent):
        error = groq_error(json.dumps({"name": "book", "arguments": {"thing": "a"}}))
        if in_stream and sent.json.get("stream"):
            return chunked(delta(reasoning="Hm."), sse(error, "error"))
        return reply(error, 400)

    ledger = Ledger()
    replies = refuse, CHAT.answer(calls=[("book", {"item": "a"})]), CHAT.answer("ok")
    async with CHAT.served(*replies, profile="groq", retries=0) as (server, model):
        assert (await mode(Agent(model, tools=[ledger.book]), "go", [])).output == "ok"
    told = server.requests[1].json["messages"][-1]
    assert (told["role"], "item" in told["content"], ledger.ran) == ("tool", True, ["a"])


@pytest.mark.parametrize(
    "error",
    [
        groq_error('<function=book{"item"'),
        groq_error('{"name": "book", "arguments": {"item": "a"}}', "Tool choice is none"),
    ],
)
async def test_what_groq_refuses_for_another_reason_is_retried_and_never_run(error):
    ledger, refusal = Ledger(), reply(error, 400, {"retry-after-ms": "1"})
    async with CHAT.served(refusal, CHAT.answer("ok"), profile="groq") as (_, model):
        assert (await Agent(model, tools=[ledger.book]).run("go")).output == "ok"
    assert not ledger.ran


async def test_openais_refusal_of_tools_names_the_cure_behind_a_gateway():
    message = "Function tools with reasoning_effort are not supported in /v1/chat/completions."
    async with CHAT.served(refusing(CHAT, bool, message)) as (_, model):
        with pytest.raises(ModelError, match="OpenAIResponses"):
            await model.chat(request(tools=[WEATHER]))


async def test_reasoning_keeps_no_id_once_a_guardrail_has_rewritten_its_message():
    async def redact(text, context):
        return Rewrite("[card]")

    thought = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "x"}
    answer = RESPONSES.whole("4111", [])
    answer["output"].insert(0, thought)
    async with RESPONSES.served(reply(answer)) as (server, model):
        for guardrails in ([], [redact]):
            agent = Agent(model, output_guardrails=guardrails)
            for _ in range(2):
                await agent.run("go", conversation="c")
    kept, rewritten = (it.json["input"][1:3] for it in server.requests[1::2])
    assert [item.get("id") for item in kept + rewritten] == ["rs_1", "msg_1", None, None]
    assert rewritten[0]["encrypted_content"] == "x"


async def test_a_model_with_no_reasoning_is_not_asked_to_stop():
    body = await body_sent(RESPONSES, request(reasoning="none"), name="gpt-4o", profile="openai")
    assert not body.keys() & {"reasoning", "include"}


# fmt: off
ERRORS = [
    (429, {"code": "insufficient_quota", "message": "You exceeded your quota."}, ModelError),
    (429, {"code": "project_spend_limit_exceeded", "message": "No."}, ModelError),
    (429, {"message": "Your team has used all available credits."}, ModelError),
    (429, {"message": "You exceeded your current quota, please check your plan."}, RateLimitError),
    (429, {"message": "Too many tokens, please wait before trying again."}, RateLimitError),
    (400, {"message": "Incorrect API key provided."}, AuthenticationError),
    (400, {"type": "exceed_context_size_error", "message": "No."}, ContextLengthError),
    (500, {"message": "Context size has been exceeded."}, ContextLengthError),
    (400, {"message": "the input length exceeds the context length"}, ContextLengthError),
    (400, {"message": "prompt too long; exceeded max context length by 9"}, ContextLengthError),
    (400, {"message": "The decoder prompt (length 9) is longer than the maximum model length of 8"},
     ContextLengthError),
    (400, {"message": "Please reduce the length of the messages."}, ContextLengthError),
    (400, {"message": "Input is too long for requested model."}, ContextLengthError),
    (400, {"message": "Provider returned error", "metadata": {"raw": "prompt is too long: 9 > 8"}},
     ContextLengthError),
]
# fmt: on


@pytest.mark.parametrize(("status", "error", "kind"), ERRORS)
async def test_an_error_has_its_class(status, error, kind):
    async with CHAT.served(reply({"error": error}, status), retries=0) as (_, model):
        with pytest.raises(ModelError) as caught:
            await model.chat(request())
    assert (type(caught.value), caught.value.retryable) == (kind, kind is RateLimitError)
