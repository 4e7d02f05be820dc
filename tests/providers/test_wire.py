"""Recorded Responses, Anthropic, Gemini and Bedrock traffic."""

import json
import re
from itertools import groupby
from urllib.parse import unquote

import pytest

from tests.support.protocols import ANTHROPIC, BEDROCK, CHAT, GEMINI, RESPONSES
from tests.support.requests import WEATHER, assert_acceptable, body_sent, request
from tests.support.server import reply
from tests.support.wire import body_of, case_named, cases, client_for, splits
from trio_agents import (
    AuthenticationError,
    ChatChunk,
    Citation,
    ContextLengthError,
    ModelError,
    ProviderPart,
    RateLimitError,
    ToolResultMessage,
    Usage,
    UserMessage,
    messages_from_json,
    messages_to_json,
)
from trio_agents.events import RawEvent

FOLDERS = {"openai-responses": RESPONSES, "anthropic": ANTHROPIC, "gemini": GEMINI}
FOLDERS |= {"bedrock": BEDROCK, "openai-chat": CHAT}


def recordings(*folders, wanted=lambda case: True):
    return [
        pytest.param(folder, *it.values, id=f"{folder}/{it.id}", marks=it.marks)
        for folder in folders
        for it in cases(folder)
        if it.values[0] is None or wanted(it.values[0])
    ]


async def chunk_of(folder, case, pieces=None, **options):
    async with client_for(case, pieces or [body_of(case)]) as client:
        model = FOLDERS[folder].open(http_client=client, retries=0, **options)
        if not case["stream"]:
            return ChatChunk.from_response(await model.chat(request()))
        async with model.stream(request()) as chunks:
            return sum([chunk async for chunk in chunks])


async def response_of(folder, name):
    return (await chunk_of(folder, case_named(folder, name))).to_response()


@pytest.mark.parametrize(("folder", "case"), recordings(*list(FOLDERS)[:4]))
async def test_a_recording_decodes_at_any_split(folder, case):
    expect, body, protocol = case["expect"], body_of(case), FOLDERS[folder]
    if "error" in expect:
        status, message = expect["error"]["status"], expect["error"]["message"]
        kinds = {401: AuthenticationError, 403: AuthenticationError, 429: RateLimitError}
        kind = ContextLengthError if "MASSIVE" in case.get("note", "") else kinds.get(status)
        kind = AuthenticationError if "Incorrect API key" in message else kind
        for pieces in splits(body):
            with pytest.raises(ModelError) as caught:
                await chunk_of(folder, case, pieces)
            assert (caught.value.status, caught.value.message) == (status, message)
            assert type(caught.value) is (kind or ModelError)
        return
    response, *others = [(await chunk_of(folder, case, it)).to_response() for it in splits(body)]
    assert others == [response] * len(others)
    text, thinking = expect["text"], expect["thinking"]
    if tagged := re.fullmatch(r"<think>(.*?)(?:</think>\s*|$)(.*)", text, re.DOTALL):
        thinking, text = tagged.groups()
    assert (response.text, response.thinking) == (text, thinking)
    assert response.refusal == expect.get("refusal", "")
    assert response.raw_finish_reason == expect["finish"]
    assert [(c.id, c.name, c.arguments, c.raw_arguments) for c in response.tool_calls] == [
        (c["id"] or "", c["name"], c["arguments"], c.get("arguments_raw", ""))
        for c in expect["tool_calls"]
    ]
    usage = response.usage
    given, made = usage.input_tokens, usage.output_tokens
    if protocol in (ANTHROPIC, BEDROCK):
        given -= usage.cached_tokens + usage.cache_write_tokens
    elif protocol is GEMINI:
        made -= usage.reasoning_tokens
        given -= last_number(body, "toolUsePromptTokenCount")
    assert (given, made) == (expect["input_tokens"] or 0, expect["output_tokens"] or 0)
    assert messages_from_json(messages_to_json([response.message])) == [response.message]
    if case["stream"] and len(body) < 30_000:
        decoder = protocol.open(http_client=client_for(case, [])).decoder()
        for at in range(len(body)):
            decoder.feed(body[at : at + 1])
        decoder.close()
        assert ChatChunk(decoder.take()).to_response().message.parts == response.message.parts


def last_number(body, key):
    _, found, rest = body.decode().rpartition(f'"{key}":')
    return json.JSONDecoder().raw_decode(rest.strip())[0] if found else 0


NEEDED_BACK = {
    *("signature", "thinking", "thoughtSignature", "encrypted_content", "phase", "reasoning"),
    *("call_id", "tool_call_id", "tool_use_id", "toolUseId", "input", "args", "arguments"),
}


def needed_back(value):
    if isinstance(value, list):
        return [found for item in value for found in needed_back(item)]
    if not isinstance(value, dict):
        return []
    found = []
    for key, inner in sorted(value.items()):
        if key == "arguments":
            inner = json.loads(inner)
        elif key == "reasoning_content" and "reasoning" in value:  # That client sends both.
            continue
        elif key == "reasoning_content":
            key = "reasoning"
        elif key == "thoughtSignature":  # Google's SDK sends it in the other base64 alphabet.
            inner = inner.replace("-", "+").replace("_", "/")
        found += [(key, inner)] if key in NEEDED_BACK else needed_back(inner)
    return found


@pytest.mark.parametrize(("folder", "case"), recordings(*FOLDERS, wanted=lambda c: "follows" in c))
async def test_a_tool_round_goes_back_as_it_was_recorded(folder, case):
    protocol, message = FOLDERS[folder], (await response_of(folder, case["follows"])).message
    results = [ToolResultMessage(call.id, call.name, "done") for call in message.tool_calls]
    body = await body_sent(protocol, request(UserMessage("hi"), message, *results, tools=[WEATHER]))
    ours = needed_back(body[protocol.history])
    theirs = needed_back(case["request"]["body"][protocol.history])
    assert ours
    assert ours == theirs[-len(ours) :]
    assert dict(ours).keys() == dict(theirs).keys()
    assert_acceptable(protocol, body)


@pytest.mark.parametrize(
    ("folder", "case"), recordings(*FOLDERS, wanted=lambda case: "error" not in case["expect"])
)
async def test_any_recorded_answer_goes_on_with_any_provider(folder, case):
    message = (await chunk_of(folder, case)).to_response().message
    results = [ToolResultMessage(call.id, call.name, "done") for call in message.tool_calls]
    history = request(UserMessage("hi"), message, *results, UserMessage("and?"), tools=[WEATHER])
    secrets = [part.signature for part in message.parts if getattr(part, "signature", None)]
    for protocol in FOLDERS.values():
        body = await body_sent(protocol, history)
        assert_acceptable(protocol, body)
        goes_back = protocol is FOLDERS[folder] and bool(message.text or results)
        assert [secret in str(body) for secret in secrets] == [goes_back] * len(secrets)


@pytest.mark.parametrize(
    ("folder", "name", "reason"),
    [
        ("anthropic", "anthropic-stream-length", "length"),
        ("anthropic", "anthropic-finish-stop-sequence-empty", "stop"),
        ("openai-responses", "openai-stream-length-broken-args", "length"),
        ("openai-responses", "openai-stream-refusal", "refusal"),
        ("openai-responses", "chatgpt-stream-tool", "tool_calls"),
        ("gemini", "google-finish-safety-empty", "content_filter"),
        ("gemini", "google-stream-parallel-tools-empty-args", "tool_calls"),
        ("gemini", "vertex-finish-unexpected-tool-call-empty-args", "interrupted"),
        ("bedrock", "bedrock-stream-finish-guardrail-intervened", "content_filter"),
        ("bedrock", "bedrock-length", "length"),
    ],
)
async def test_finish_reasons(folder, name, reason):
    assert (await response_of(folder, name)).finish_reason == reason


@pytest.mark.parametrize(
    ("folder", "name", "field", "start"),
    [
        ("anthropic", "anthropic-stream-citations", "quote", "The Ruby programming"),
        ("anthropic", "anthropic-citations", "title", "facts"),
        ("bedrock", "bedrock-citations", "quote", "The Ruby programming"),
        ("bedrock", "bedrock-stream-server-tool-citations", "url", "https://www.ruby-lang.org"),
        ("gemini", "google-stream-server-tool-citations-2", "title", "sa.gov"),
        ("openai-responses", "openai-stream-server-tool-citations", "title", "tmp8l5"),
    ],
)
async def test_citations(folder, name, field, start):
    [first, *_] = (await response_of(folder, name)).citations
    assert isinstance(first, Citation)
    assert getattr(first, field).startswith(start)


@pytest.mark.parametrize(
    ("folder", "name"),
    [
        ("anthropic", "anthropic-stream-thinking-server-tool"),
        ("bedrock", "bedrock-stream-server-tool-citations"),
        ("gemini", "google-stream-thinking-server-tool"),
        ("openai-responses", "openai-stream-server-tool-citations"),
    ],
)
async def test_a_provider_side_tool_is_shown_and_goes_back_but_is_no_call(folder, name):
    chunk = await chunk_of(folder, case_named(folder, name))
    message = chunk.to_response().message
    parts = [part.data for part in message.parts if isinstance(part, ProviderPart)]
    assert parts
    assert not message.tool_calls
    assert all(RawEvent(folder, data) in chunk.deltas for data in parts)
    history = request(UserMessage("hi"), message, UserMessage("and?"))
    body = json.dumps(await body_sent(FOLDERS[folder], history))
    assert all(json.dumps(data) in body for data in parts)


async def test_usage_has_one_meaning():
    assert (await response_of("bedrock", "bedrock-cache-read-cache-write")).usage == Usage(
        1951, 121, cached_tokens=1712, cache_write_tokens=236
    )
    usage = (await response_of("gemini", "google-stream-thinking-server-tool")).usage
    assert (usage.total_tokens, usage.reasoning_tokens) == (1347, 56)


async def test_geminis_retry_delay_is_read_from_the_body():
    with pytest.raises(RateLimitError) as caught:
        await response_of("gemini", "google-error-429")
    assert caught.value.retry_after == 48


async def test_xais_reasoning_counts_as_output():
    [case] = [it.values[1] for it in recordings("openai-chat", wanted=is_xais_reasoning)][:1]
    if case is None:
        pytest.skip("no recordings")
    usage = (await chunk_of("openai-chat", case, profile="xai")).to_response().usage
    assert usage.total_tokens == last_number(body_of(case), "total_tokens")


def is_xais_reasoning(case):
    return case["vendor"] == "xai" and last_number(body_of(case), "reasoning_tokens")


def as_reply(protocol, turn):
    """A turn of a recorded request, as the reply that it once was."""
    if protocol is CHAT:
        return {"choices": [{"message": turn, "finish_reason": "stop"}]}
    if protocol is RESPONSES:
        return {"status": "completed", "output": [{"type": "message", **it} for it in turn]}
    if protocol is GEMINI:
        return {"candidates": [{"content": turn, "finishReason": "STOP"}]}
    if protocol is BEDROCK:
        return {"output": {"message": turn}, "stopReason": "end_turn"}
    return {"content": turn["content"], "stop_reason": "end_turn"}


def model_turns(folder, case):
    body = case["request"]["body"] or {}
    history = body.get(FOLDERS[folder].history)
    if "error" in case["expect"] or not isinstance(history, list):
        return []
    if folder != "openai-responses":
        return [it for it in history if it.get("role") in ("assistant", "model")]
    runs = groupby(
        history, lambda it: it.get("role", "assistant") == "assistant" and "output" not in it
    )
    return [list(items) for is_models, items in runs if is_models]


def leaves(value, key=None):
    """Each value with its key. Clients differ in where they put text, and in what is optional."""
    if isinstance(value, dict):
        return {leaf for key, inner in value.items() for leaf in leaves(inner, key)}
    if isinstance(value, list):
        return {leaf for item in value for leaf in leaves(item, key)}
    if key == "arguments":
        return leaves(json.loads(value))
    if value in (None, "") or key in ("role", "status", "type"):
        return set()
    value = re.sub(r"(?<=</think>)\s+", "", value) if isinstance(value, str) else value
    return {({"content": "text", "reasoning_content": "reasoning"}.get(key, key), value)}


@pytest.mark.parametrize(
    ("folder", "case"),
    [it for it in recordings(*FOLDERS) if it.values[1] is None or model_turns(*it.values)],
)
async def test_all_that_a_recorded_client_sent_back_we_send_back(folder, case):
    protocol = FOLDERS[folder]
    options = {"profile": "mistral"} if case["vendor"] == "mistral" else {}
    if protocol is BEDROCK:
        options = {"name": unquote(case["request"]["path"].split("/")[2])}
    for turn in model_turns(folder, case):
        async with protocol.served(reply(as_reply(protocol, turn)), **options) as (server, model):
            message = (await model.chat(request())).message
            await model.chat(request(UserMessage("hi"), message, tools=[WEATHER]))
        missing = leaves(turn) - leaves(server.requests[1].json[protocol.history])
        # With nothing stored, an item's id goes back only after its reasoning.
        assert not {it for it in missing if it[0] != "id" or not it[1].startswith("fc_")}
