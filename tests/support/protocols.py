"""The five chat protocols as a server speaks them, for `tests.support.server`."""

import json
import struct
from contextlib import asynccontextmanager
from zlib import crc32

from trio_agents import providers

from . import openai_chat
from .server import chunked, reply, serve, sse

KEY = "a-key-for-tests"
NAMED = {"model": "served-1", "id": "answer-1"}


class Protocol:
    """`events` and `whole` tell of text pieces and `(name, arguments)` calls, in 10 + 5 tokens."""

    content_type = "text/event-stream"
    history = "messages"

    def __init__(self, kind, model_name):
        self.kind, self.model_name = kind, model_name

    def __repr__(self):
        return self.kind

    def open(self, url="http://127.0.0.1:1", name=None, **options):
        make = getattr(providers, self.kind)
        return make(name or self.model_name, base_url=url, **{"api_key": KEY, **options})

    @asynccontextmanager
    async def served(self, *replies, **options):
        """A server with these replies, and a model that asks it."""
        async with serve(*replies) as server, self.open(server.url, **options) as model:
            yield server, model

    def streams(self, request):
        return request.json.get("stream") or "stream" in request.path

    def stream(self, *steps):
        return chunked(*steps, content_type=self.content_type)

    def answer(self, *pieces, calls=()):
        calls = [(f"{name}_{len(str(a))}_{at}", name, a) for at, (name, a) in enumerate(calls)]

        def respond(request):
            if self.streams(request):
                *early, last = self.events(pieces, calls)
                return self.stream(b"".join(early), last) if early else self.stream(last)
            return reply(self.whole("".join(pieces), calls))

        return respond

    def unfinished(self, *pieces):
        """The events of an answer, as far as its last piece of text."""
        events = self.events([*pieces, "THE REST"], [])
        return events[: next(at for at, event in enumerate(events) if b"THE REST" in event)]


class Chat(Protocol):
    def events(self, pieces, calls):
        events = [sse({"choices": [{"index": 0, "delta": {"role": "assistant"}}], **NAMED})]
        events += [openai_chat.delta(content=piece) for piece in pieces]
        for at, (id, name, arguments) in enumerate(calls):
            events.append(openai_chat.call_delta(at, json.dumps(arguments), name, id))
        usage = sse({"choices": [], "usage": openai_chat.USAGE})
        return [*events, openai_chat.delta("stop") + usage + openai_chat.DONE]

    def whole(self, text, calls):
        made = [{"id": i, "function": {"name": n, "arguments": json.dumps(a)}} for i, n, a in calls]
        choice = {"message": {"content": text, "tool_calls": made}, "finish_reason": "stop"}
        return {"choices": [choice], "usage": openai_chat.USAGE, **NAMED}

    def failure(self, status):
        return sse({"error": {"message": "it broke", "code": status}})

    def unknown(self):
        return sse({"novelty": 1})


def typed(kind, **fields):
    return sse({"type": kind, **fields}, kind)


class Responses(Protocol):
    history = "input"

    def events(self, pieces, calls):
        whole = self.whole("".join(pieces), calls)
        events = [typed("response.created", response={"output": []})]
        for at, item in enumerate(whole["output"]):
            place = {"output_index": at, "item_id": item["id"]}
            if item["type"] == "message":
                begun, kind, deltas = {**item, "content": []}, "output_text", pieces
            else:
                begun, kind = {**item, "arguments": ""}, "function_call_arguments"
                deltas = [item["arguments"]]
            events.append(typed("response.output_item.added", item=begun, output_index=at))
            events += [typed(f"response.{kind}.delta", delta=it, **place) for it in deltas]
            events.append(typed("response.output_item.done", item=item, output_index=at))
        return [*events, typed("response.completed", response=whole)]

    def whole(self, text, calls):
        content = [{"type": "output_text", "text": text, "annotations": []}]
        output = [{"type": "message", "id": "msg_1", "content": content}] if text else []
        for id, name, arguments in calls:
            call = {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": name}
            output.append({**call, "arguments": json.dumps(arguments)})
        usage = {"input_tokens": 10, "output_tokens": 5}
        return {"status": "completed", "output": output, "usage": usage, **NAMED}

    def failure(self, status):
        code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(status, "server_error")
        error = {"code": code, "message": "it broke"}
        return typed("response.failed", response={"status": "failed", "error": error})

    def unknown(self):
        return typed("response.novelty", novelty=1)


class Messages(Protocol):
    def events(self, pieces, calls):
        usage = {"input_tokens": 10, "output_tokens": 1}
        events = [typed("message_start", message={"content": [], "usage": usage, **NAMED})]
        for at, block in enumerate(self.whole("".join(pieces), calls)["content"]):
            if block["type"] == "text":
                begun = {**block, "text": ""}
                deltas = [{"type": "text_delta", "text": piece} for piece in pieces]
            else:
                begun = {**block, "input": {}}
                deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
            events.append(typed("content_block_start", index=at, content_block=begun))
            events += [typed("content_block_delta", index=at, delta=delta) for delta in deltas]
            events.append(typed("content_block_stop", index=at))
        end = typed("message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": 5})
        return [*events, end + typed("message_stop")]

    def whole(self, text, calls):
        content = [{"type": "text", "text": text}] if text else []
        content += [{"type": "tool_use", "id": i, "name": n, "input": a} for i, n, a in calls]
        usage = {"input_tokens": 10, "output_tokens": 5}
        return {"content": content, "stop_reason": "end_turn", "usage": usage, **NAMED}

    def failure(self, status):
        kind = {400: "invalid_request", 429: "rate_limit"}.get(status, "overloaded")
        return typed("error", error={"type": f"{kind}_error", "message": "it broke"})

    def unknown(self):
        return typed("novelty", novelty=1)


class GenerateContent(Protocol):
    history = "contents"

    def events(self, pieces, calls):
        parts = [{"text": piece} for piece in pieces] + self._calls(calls)
        events = [sse({"candidates": [{"content": {"parts": [part]}}]}) for part in parts]
        return [*events, sse(self.whole("", []))]

    def _calls(self, calls):
        return [{"functionCall": {"name": name, "args": args}} for _, name, args in calls]

    def whole(self, text, calls):
        content = {"role": "model", "parts": [{"text": text}, *self._calls(calls)]}
        return {
            "candidates": [{"content": content, "finishReason": "STOP"}],
            "usageMetadata": {"promptTokenCount": 10, "candidatesTokenCount": 5},
            "modelVersion": NAMED["model"],
            "responseId": NAMED["id"],
        }

    def failure(self, status):
        return sse({"error": {"code": status, "message": "it broke", "status": "SOMETHING"}})

    def unknown(self):
        return sse({"novelty": 1})


def frame(payload, headers):
    """One message of an AWS event stream."""
    head = b"".join(
        struct.pack(f">B{len(k)}sBH", len(k), k.encode(), 7, len(v)) + v.encode()
        for k, v in headers.items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", len(head) + len(body) + 16, len(head))
    message = prelude + crc32(prelude).to_bytes(4) + head + body
    return message + crc32(message).to_bytes(4)


def aws_event(kind, **fields):
    headers = {":event-type": kind, ":content-type": "application/json", ":message-type": "event"}
    return frame(fields, headers)


class Converse(Protocol):
    content_type = "application/vnd.amazon.eventstream"

    def events(self, pieces, calls):
        events = [aws_event("messageStart", role="assistant")]
        whole = self.whole("".join(pieces), calls)
        for at, block in enumerate(whole["output"]["message"]["content"]):
            place, deltas = {"contentBlockIndex": at}, [{"text": piece} for piece in pieces]
            if call := block.get("toolUse"):
                deltas = [{"toolUse": {"input": json.dumps(call.pop("input"))}}]
                events.append(aws_event("contentBlockStart", start=block, **place))
            events += [aws_event("contentBlockDelta", delta=delta, **place) for delta in deltas]
            events.append(aws_event("contentBlockStop", **place))
        end = aws_event("messageStop", stopReason="end_turn")
        return [*events, end + aws_event("metadata", usage=whole["usage"])]

    def whole(self, text, calls):
        content = [{"text": text}] if text else []
        content += [{"toolUse": {"toolUseId": i, "name": n, "input": a}} for i, n, a in calls]
        return {
            "output": {"message": {"role": "assistant", "content": content}},
            "stopReason": "end_turn",
            "usage": {"inputTokens": 10, "outputTokens": 5},
        }

    def failure(self, status):
        kind = {400: "validation", 429: "throttling"}.get(status, "serviceUnavailable")
        headers = {":exception-type": f"{kind}Exception", ":message-type": "exception"}
        return frame({"message": "it broke"}, headers)

    def unknown(self):
        return aws_event("novelty", novelty=1)


CHAT = Chat("OpenAIChat", "gpt-5")
RESPONSES = Responses("OpenAIResponses", "gpt-5")
ANTHROPIC = Messages("Anthropic", "claude-sonnet-4-5")
GEMINI = GenerateContent("Gemini", "gemini-3-flash")
BEDROCK = Converse("Bedrock", "us.anthropic.claude-sonnet-4-5-20250929-v1:0")
PROTOCOLS = [CHAT, RESPONSES, ANTHROPIC, GEMINI, BEDROCK]
