"""What a provider sends, and the rules of order that vendors hold a history to."""

import json
import re
from itertools import pairwise

import httpx

from trio_agents import ChatRequest, Listener, ModelSettings, ToolSpec, UserMessage

from .protocols import ANTHROPIC, BEDROCK, CHAT, GEMINI, RESPONSES

WEATHER = ToolSpec(
    "weather", "Get the weather.", {"type": "object", "properties": {"city": {"type": "string"}}}
)


def request(*messages, tools=(), output=None, reuse=None, **settings):
    messages = messages or [UserMessage("hi")]
    chosen = ModelSettings(**settings)
    return ChatRequest(messages, tools=tools, output=output, reuse=reuse, settings=chosen)


class Retries(Listener):
    """The error and the delay of each request that is sent again."""

    def __init__(self):
        self.seen = []

    def on_retry(self, invocation, error, delay):
        self.seen.append((error, delay))


def recording(protocol, sent):
    """A client that adds each request to `sent`, and answers "ok"."""

    def answer(request):
        sent.append(request)
        return httpx.Response(200, json=protocol.whole("ok", []))

    return httpx.AsyncClient(transport=httpx.MockTransport(answer), trust_env=False)


async def body_sent(protocol, request, **options):
    async with recording(protocol, sent := []) as client:
        await protocol.open(http_client=client, **options).chat(request)
    return json.loads(sent[0].content)


def _turns(protocol, body):
    """Each message as its role, its calls, its results and its texts."""
    for it in body[protocol.history]:
        blocks = it.get("content") or it.get("parts") or []
        blocks = [{"text": blocks}] if isinstance(blocks, str) else blocks
        texts = [block["text"] for block in blocks if "text" in block and len(block) <= 2]

        def found(kind, field, blocks=blocks):
            return [
                block[kind][field]
                for block in blocks
                if kind in block and "type" not in block[kind]
            ]

        if protocol is CHAT:
            calls = [call["id"] for call in it.get("tool_calls", ())]
            results = [it["tool_call_id"]] if it["role"] == "tool" else []
        elif protocol is RESPONSES:
            calls = [it["call_id"]] if it.get("type") == "function_call" else []
            results = [it["call_id"]] if it.get("type") == "function_call_output" else []
        elif protocol is ANTHROPIC:
            calls = [block["id"] for block in blocks if block["type"] == "tool_use"]
            results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        elif protocol is GEMINI:
            calls, results = found("functionCall", "name"), found("functionResponse", "name")
        else:
            calls, results = found("toolUse", "toolUseId"), found("toolResult", "toolUseId")
        yield it.get("role"), calls, results, texts, blocks


def assert_acceptable(protocol, body):
    turns, waiting, ids = list(_turns(protocol, body)), [], []
    for role, calls, results, *_ in turns:
        assert results == waiting[: len(results)]
        del waiting[: len(results)]
        assert not waiting or results or (protocol is RESPONSES and role != "user")
        waiting += calls
        ids += calls
    assert not waiting
    assert all(ids)
    if protocol in (ANTHROPIC, BEDROCK, RESPONSES):
        assert len(set(ids)) == len(ids)
    if protocol in (ANTHROPIC, BEDROCK):
        assert all(re.fullmatch("[a-zA-Z0-9_-]{1,64}", id) for id in ids)
    if protocol in (ANTHROPIC, BEDROCK, GEMINI):
        assert turns[0][0] == "user"
        assert all(one[0] != other[0] for one, other in pairwise(turns))
        for _, _, results, texts, blocks in turns:
            assert blocks
            assert all(text.strip() for text in texts) or protocol is GEMINI
            assert not (results and texts) or protocol is ANTHROPIC
