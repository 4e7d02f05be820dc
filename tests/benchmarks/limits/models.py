"""Providers, their connections, and the models that wrap them."""

import gzip
import json
import os
import socket
import ssl
import struct
import zlib
from functools import partial

import trio
import trustme
from pytest import raises

import trio_agents as ta
from tests.support.protocols import ANTHROPIC, BEDROCK, CHAT, PROTOCOLS
from tests.support.server import head, reply, serve
from trio_agents import Agent, ChatRequest, ModelError, UserMessage
from trio_agents.routing import Decider, Fallback, Limiter
from trio_agents.testing import Pause, ScriptedModel

from .trials import KIB, MIB, background, later, read, row, sending, takes, together, until

OK = b"HTTP/1.1 200 OK\r\n"
GO = ChatRequest([UserMessage("go")])


async def text_from(model, streamed):
    if streamed:
        return "".join(await read(Agent(model).stream_text("go")))
    return (await Agent(model).run("go")).output


async def refusal(start, filler, *, streamed=False, protocol=CHAT):
    """The error for a server that never stops sending."""
    async with sending(start, filler) as url, protocol.open(url, retries=0) as model:
        with raises(ModelError) as caught:
            await text_from(model, streamed)
    return caught.value


async def passes(steps, *, streamed=False, protocol=CHAT):
    async with protocol.served(steps, retries=0) as (_, model):
        return await text_from(model, streamed)


@row("A response's headers")
async def _():
    assert await passes(reply(CHAT.whole("a", []), headers={"a": "b" * 99 * KIB})) == "a"
    for start, filler in ((OK, b"a: b\r\n"), (OK + b"a: ", b"b"), (b"", head(100))):
        error = await refusal(start, filler)
        assert type(error) is ta.ModelConnectionError and "headers pass" in str(error)


@row("A reply that is not streamed")
async def _():
    assert str(64 * MIB) in str(await refusal(OK + b"\r\n", b" "))
    assert len(await passes(CHAT.answer("x" * 63 * MIB))) == 63 * MIB


@row("Compression of a reply")
async def _():
    packer = zlib.compressobj(wbits=31)
    bomb = b"".join(packer.compress(b" " * MIB) for _ in range(1000)) + packer.flush()
    for body, layers in ((bomb, "gzip"), (gzip.compress(bomb), "gzip, gzip")):
        await refusal(reply(body, headers={"content-encoding": layers})[0], b"")
    body = gzip.compress(json.dumps(CHAT.whole("a", [])).encode())
    assert await passes(reply(body, headers={"content-encoding": "gzip"})) == "a"


@row("One server-sent event")
async def _():
    assert str(32 * MIB) in str(await refusal(OK + b"\r\ndata: ", b"x", streamed=True))
    assert len(await passes(CHAT.answer("x" * 31 * MIB), streamed=True)) == 31 * MIB


@row("One Bedrock event")
async def _():
    prelude = struct.pack(">II", 32 * MIB + 1, 0)
    start = OK + b"\r\n" + prelude + zlib.crc32(prelude).to_bytes(4)
    assert "impossible" in str(await refusal(start, b"", streamed=True, protocol=BEDROCK))
    text = await passes(BEDROCK.answer("x" * 31 * MIB), streamed=True, protocol=BEDROCK)
    assert len(text) == 31 * MIB


@row("One streamed reply")
async def _():
    first, words, last = CHAT.events(["x" * 64_000], [])
    assert str(256 * MIB) in str(await refusal(OK + b"\r\n", words, streamed=True))
    count = 255 * MIB // len(words)
    text = await passes([OK + b"\r\n", first, *[words] * count, last], streamed=True)
    assert len(text) == 64_000 * count


@row("An error reply")
async def _():
    error = await refusal(head(500), b"x")
    assert error.status == 500 and "xx" not in error.message
    error = await refusal(reply({"error": "x" * (MIB - 20)}, 400)[0], b"")
    assert error.message == "x" * 2000


@row("Nesting of a reply")
async def _():
    deep = b'{"a":' + b"[" * 10**6
    for protocol in PROTOCOLS:
        await refusal(reply(deep)[0], b"", protocol=protocol)
        if protocol is not BEDROCK:
            await refusal(OK + b"\r\ndata: %s\n\n" % deep, b"", streamed=True, protocol=protocol)


@row("Connecting, and each later wait on the socket")
async def _():
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"https://127.0.0.1:{mute.getsockname()[1]}"
        with takes(10, idle=1), raises(ta.ModelTimeoutError):
            await CHAT.open(url, retries=0).chat(GO)
    for start in (b"", OK + b"\r\n" + b"".join(CHAT.unfinished("a"))):
        with takes(600):
            assert type(await refusal(start, b"", streamed=True)) is ta.ModelTimeoutError


@row("Retries of one request")
async def _():
    async with CHAT.served(*[reply(b"down", status) for status in range(500, 504)]) as (_, model):
        with takes(1.3125, within=0.1875), raises(ModelError, match="502"):
            await model.chat(GO)


@row("The delay before a retry")
async def _():
    async with CHAT.served(reply(b"down", 500), retries=25) as (_, model):
        most = 0.5 + 1 + 2 + 4 + 21 * 8
        with takes(most * 7 / 8, within=most / 8), raises(ModelError):
            await model.chat(GO)


def throttled(seconds):
    return reply(b"slow down", 429, {"retry-after": seconds})


@row("A `Retry-After` that is waited for")
async def _():
    async with CHAT.served(throttled(120), throttled(121)) as (_, model):
        with takes(120), raises(ta.RateLimitError) as caught:
            await model.chat(GO)
    assert caught.value.retry_after == 121


@row("Idle connections to one server")
async def _():
    crowd = trio.Event()

    def held(request):
        if len(server.requests) == 1100:
            crowd.set()
        return [crowd.wait, *CHAT.answer("a")(request)]

    async with CHAT.served(held) as (server, model):
        await together(partial(model.chat, GO), 1100)
        await trio.sleep(0.2)
        assert server.open == 1024
        later(30, "monotonic")
        await model.chat(GO)
        await trio.sleep(0.2)
        assert (server.open, server.accepted) == (1, 1101)


@row("TLS handshakes at once, for one model")
async def _():
    authority, greeted, go_on = trustme.CA(), [], trio.Event()
    authority.cert_pem.write_to_path(path := "authority.pem")
    os.environ["SSL_CERT_FILE"] = path
    authority.issue_cert("127.0.0.1").configure_cert(tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))

    async def hold(stream):
        greeted.append(await stream.socket.recv(1, socket.MSG_PEEK))
        await go_on.wait()
        await server.handle(stream)

    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    model = CHAT.open(f"https://127.0.0.1:{listener.socket.getsockname()[1]}")
    async with serve(CHAT.answer("a"), tls=tls) as server, background() as nursery:
        nursery.start_soon(trio.serve_listeners, hold, [listener])
        nursery.start_soon(together, partial(model.chat, GO), 100)
        await until(lambda: len(greeted) == 100)  # Each gave its turn up, as no reply came.
        go_on.set()
        await until(lambda: len(server.requests) == 100)


@row("An output schema that Claude enforces")
async def _():
    async def is_enforced(count, schema, *, required=True, **more):
        names = [f"field{number}" for number in range(count)]
        whole = {"type": "object", "properties": dict.fromkeys(names, schema), **more}
        output = ta.OutputSpec("a", whole | {"required": names * required})
        async with ANTHROPIC.served(ANTHROPIC.answer("{}")) as (server, model):
            await model.chat(ChatRequest(GO.messages, output=output))
        body = server.requests[0].json
        assert ("output_config" in body) != ("field0" in json.dumps(body.get("system")))
        return "output_config" in body

    number, union = {"type": "integer"}, {"type": ["integer", "null"]}
    assert [await is_enforced(n, number, required=False) for n in (24, 25)] == [True, False]
    assert [await is_enforced(n, union) for n in (16, 17)] == [True, False]
    tree = {"$ref": "#/$defs/Tree"}
    assert not await is_enforced(1, tree, **{"$defs": {"Tree": {"type": "array", "items": tree}}})


@row("A retry's delay while a `Fallback` has another model")
async def _():
    async with CHAT.served(throttled(2), throttled(2.1), retries=9) as (_, model):
        with takes(2):
            assert (await Fallback(model, ScriptedModel("next")).chat(GO)).text == "next"


@row("Failures running of a `Fallback`'s model")
async def _():
    first = ScriptedModel(ModelError("down", status=500, retryable=True), repeat=True)
    model = Fallback(first, ScriptedModel("next", repeat=True))
    with takes(30):
        for wait, asked in ((0, 1), (0, 2), (0, 3), (29, 3), (1, 4), (0, 4)):
            await trio.sleep(wait)
            await model.chat(GO)
            assert len(first.requests) == asked


@row("Requests under a `Limiter`")
async def _():
    slow = ScriptedModel([Pause(1), "a"], repeat=True)
    for seconds, limit in ((100, {"concurrency": 10}), (541, {"requests_per_minute": 100})):
        with takes(seconds, idle=0):
            await together(partial(Limiter(slow, **limit).chat, GO), 1000)


@row("One request's tokens under a `Limiter`")
async def _():
    model = Limiter(ScriptedModel("a", repeat=True), tokens_per_minute=1000)
    for seconds, size in ((0, 100), (60, 10**6), (60, 100)):
        with takes(seconds):
            await model.chat(ChatRequest([UserMessage("x" * size)]))


@row("The pause that one 429 puts on a `Limiter`")
async def _():
    model = Limiter(ScriptedModel(ta.RateLimitError("slow down", retry_after=1e6), "a"))
    with takes(120):
        with raises(ta.RateLimitError):
            await model.chat(GO)
        await model.chat(GO)


@row("What a `Decider` shows its model")
async def _():
    decider = Decider(model := ScriptedModel("a"), {"a": "anything"})
    await decider(ChatRequest([UserMessage(f"{n}{'x' * MIB}{n}") for n in range(10)]))
    shown = [it["user"] for it in json.loads(model.requests[0].messages[-1].text)]
    assert shown == [f"{n}{'x' * 999} [...] {'x' * 999}{n}" for n in range(6, 10)]


@row("Decisions that a `Decider` keeps")
async def _():
    decider = Decider(model := ScriptedModel("a", repeat=True), {"a": "anything"})
    for number in (*range(4097), 1, 0):
        await decider(ChatRequest([UserMessage(str(number))]))
    assert len(model.requests) == 4098
