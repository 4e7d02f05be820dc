"""What servers send. Recorded traffic in ../shared/wire adds to the seeds where it is present."""

import json
import re
import struct
from contextlib import suppress
from functools import partial
from zlib import crc32

import httpx
import trio

import trio_agents as ta
from tests.support import protocols
from tests.support.wire import SHARED, body_of
from trio_agents import providers, rag
from trio_agents._http.exchange import Exchange
from trio_agents._http.failures import error_from_response
from trio_agents._http.sse import SSEDecoder
from trio_agents._vocabulary.assembly import ResponseBuilder
from trio_agents.mcp._lines import Lines
from trio_agents.providers._bedrock.frames import FrameDecoder, text_headers

from .mutation import pieces


class Replay(httpx.AsyncBaseTransport, httpx.AsyncByteStream):
    """Answers with the `status` and the `body` that it was last given."""

    status, body = 200, b""

    async def handle_async_request(self, request):
        self._rest = iter(pieces(self.body, 6))
        label = "application/json" if self.body.startswith((b"{", b"[")) else "text/event-stream"
        return httpx.Response(self.status, headers={"content-type": label}, stream=self)

    def __aiter__(self):
        return self

    async def __anext__(self):
        for piece in self._rest:
            return piece
        raise StopAsyncIteration


SERVER = Replay()
OPTIONS = {"http_client": httpx.AsyncClient(transport=SERVER), "retries": 0, "api_key": "k"}
NAMES = ["openai-chat", "openai-responses", "anthropic", "gemini", "bedrock"]
PROTOCOLS = dict(zip(NAMES, protocols.PROTOCOLS, strict=True))
MODELS = {name: protocol.open(**OPTIONS) for name, protocol in PROTOCOLS.items()}
GO = ta.UserMessage("go")


def recorded(protocol):
    files = sorted((SHARED / "wire" / protocol).glob("*.json"))
    return [body_of(json.loads(file.read_bytes())) for file in files]


async def send_back(messages, models):
    """History must encode for any provider. The server refuses it, so nothing is decoded."""
    SERVER.status, SERVER.body = 400, b""
    for model in models:
        with suppress(ta.ModelError, ta.UsageError):
            await model.chat(ta.ChatRequest([GO, *messages, GO]))


async def answer(name, data):
    """What a decoder lets through must assemble, be stored, and encode again."""
    model, request = MODELS[name], ta.ChatRequest([GO])
    SERVER.status = 400 if data.startswith(b'{"error') and len(data) % 2 else 200
    is_whole = data.startswith(b"{")
    SERVER.body = framed(data) if name == "bedrock" and not is_whole else data
    try:
        if is_whole:
            response = await model.chat(request)
        else:
            builder = ResponseBuilder()
            async with model.stream(request) as chunks:
                async for chunk in chunks:
                    builder.extend(chunk.deltas)
                    for draft in builder.drafts.values():
                        draft.is_whole()
            response = builder.response()
    except ta.ModelError as error:
        assert isinstance(error.message + (error.code or ""), str)
        assert len(str(error)) < 20_000, "the error's message has no bound"
        return
    (response.text + response.thinking + response.refusal).encode()
    assert type((response.usage + response.usage).total_tokens) is int
    results = [ta.ToolResultMessage(it.id + "", it.name + "", "ok") for it in response.tool_calls]
    stored = ta.messages_from_json(ta.messages_to_json([response.message, *results]))
    await send_back(stored, [model, MODELS[NAMES[len(data) % 5]]])


def framed(lines):
    """Bedrock's events from lines of text, with the checksums that a fuzzer could not guess."""
    frames = []
    for line in lines.split(b"\n"):
        kind, _, payload = line.partition(b" ")
        message = b"exception" if kind.endswith(b"Exception") else b"event"
        headers = b"".join(
            bytes([len(key)]) + key + struct.pack(">BH", 7, len(value)) + value
            for key, value in [(b":%s-type" % message, kind[:999]), (b":message-type", message)]
        )
        headers = headers if kind[:1].isalpha() else kind
        prelude = struct.pack(">II", len(headers) + len(payload) + 16, len(headers))
        frame = prelude + crc32(prelude).to_bytes(4) + headers + payload
        frames.append(frame + crc32(frame).to_bytes(4))
    return b"".join(frames)


def unframed(data):
    lines = []
    for raw, payload in FrameDecoder().feed(data):
        headers = text_headers(raw)
        kind = headers.get(":event-type") or headers[":exception-type"]
        lines.append(kind.encode() + b" " + payload)
    return b"\n".join(lines)


def answers(name):
    protocol, calls = PROTOCOLS[name], [("c", "f", {"a": [1, "b"]})]
    events = protocol.events(["a", "b"], calls)
    made = [b"".join(events), events[0] + protocol.unknown() + protocol.failure(429)]
    for body in [*made, json.dumps(protocol.whole("a", calls)).encode(), *recorded(name)]:
        body = unframed(body) if name == "bedrock" and not body.startswith(b"{") else body
        # Signatures and long runs of deltas would leave no room for a recording's end.
        body = re.sub(rb"([\w+/=-]{24})[\w+/=-]{40,}", rb"\1", body)
        if len(body) > 8000 and not body.startswith(b"{"):
            mark = b"\n" if name == "bedrock" else b"\n\n"
            body = body[:3000].rpartition(mark)[0] + mark + body[-5000:].partition(mark)[2]
        yield body


class Recorded:
    def __init__(self, data):
        self.rest = iter(pieces(data))

    async def receive(self, patience):
        return next(self.rest, b"")

    async def send(self, data, patience): ...
    def end_response(self): ...
    def close(self): ...


def events_by_the_standard(data):
    events, lines = [], []
    for line in re.split(rb"\r\n|\r|\n", data.removeprefix(b"\xef\xbb\xbf"))[:-1]:
        field, _, value = line.partition(b":")
        if field == b"data":
            lines.append(value.removeprefix(b" "))
        elif not line:
            events, lines = events + [b"\n".join(lines)] * any(lines), []
    return events


def http(data):
    """A response's framing, error and Retry-After, both kinds of event, and MCP's lines."""

    async def read():
        exchange = Exchange(httpx.Request("POST", "http://unused"), Recorded(data), id)
        response, body = await exchange.start(b""), b""
        while piece := await exchange.read():
            body += piece
        error = error_from_response(response, body)
        assert 0 <= (error.retry_after or 0) < float("inf")

    with suppress(StopIteration, httpx.TransportError):
        read().send(None)
    decoder = SSEDecoder()
    events = [event for piece in pieces(data) for event in decoder.feed(piece)]
    assert events == SSEDecoder().feed(data)
    assert [event for _, event in events] == events_by_the_standard(data)
    with suppress(ta.ModelError):
        frames = FrameDecoder()
        for piece in pieces(data):
            list(frames.feed(piece))
    lines = Lines()
    found = [line for piece in pieces(data) for line in lines.feed(piece)]
    assert found == [line + b"\n" for line in data.split(b"\n")[:-1] if line.strip()]


def responses():
    yield b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\na\r\n0\r\nx: y\r\n\r\n"
    yield b"HTTP/1.1 100 X\r\n\r\nHTTP/1.1 307 X\r\nlocation: /\r\ncontent-length: 1\r\n\r\na"
    yield b"\xef\xbb\xbfdata: a\r\n\r\n: b\n\nevent: c\ndata\ndata:d\r\rdata: e\n\ndata: f\n\n"
    yield protocols.aws_event("a") * 2
    advice = [b"retry-after: Sat, 02 Jan 2027 03:04:05 GMT", b"retry-after-ms: 1.5"]
    errors = [it for name in NAMES for it in recorded(name) if b'"error"' in it[:30]]
    for at, body in enumerate([b'{"error":{"message":"too many tokens","code":1}}', b"a", *errors]):
        yield b"HTTP/1.1 429 X\r\n%s\r\nx-should-retry: true\r\n\r\n%s" % (advice[at % 2], body)


EMBEDDER, RERANKER = rag.OpenAIEmbeddings(**OPTIONS), rag.CohereReranker(**OPTIONS)
SEARCH, MODERATION = rag.TavilySearch(**OPTIONS), providers.OpenAIModeration(**OPTIONS)


async def services(data):
    """Embeddings, reranking, web search and moderation."""
    SERVER.status, SERVER.body = 200, data
    with suppress(ta.ModelError):
        [vector] = await EMBEDDER.embed(["a"])
        assert all(type(number) in (int, float) for number in vector), "a vector of other things"
    with suppress(ta.ModelError):
        await RERANKER("a", [ta.Content("a"), ta.Content("b"), ta.Content("c")])
    with suppress(ta.ModelError):
        for content in await SEARCH("a"):
            assert isinstance(content.text + (content.source or ""), str)
            assert isinstance(content.score, int | float | None), "a score that is no number"
    with suppress(ta.ModelError):
        await MODERATION.moderate(GO)


def service_replies():
    yield b'{"data":[{"index":0,"embedding":[0.5,1]}],"usage":{"prompt_tokens":1}}'
    yield b'{"data":[{"embedding":"AACAPwAAgD8="}]}'
    yield b'{"results":[{"index":1,"relevance_score":0.5},{"index":0,"relevance_score":0.1}]}'
    yield b'{"answer":"a","results":[{"content":"b","url":"c","score":0.5,"title":"d"}]}'
    yield b'{"results":[{"flagged":true,"categories":{"hate":true}}]}'
    yield from recorded("cohere-rerank") + recorded("tavily")


TARGETS = {
    "http": (http, responses),
    "services": (partial(trio.run, services), service_replies),
    **{name: (partial(trio.run, answer, name), partial(answers, name)) for name in NAMES},
}
