"""A large file is encoded once for a call, and that copy goes with the call."""

import base64
import pickle
from contextlib import suppress

import httpx
import pytest

from tests.support.protocols import CHAT, PROTOCOLS
from tests.support.requests import body_sent, request
from tests.support.server import serve
from trio_agents import Agent, Image, Invocation, ModelError, UserMessage
from trio_agents._http import body
from trio_agents._vocabulary.listening import Observer, current_observer

each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS, ids=repr)


async def look() -> str:
    """Look closer."""
    return "a river"


@each_protocol
@pytest.mark.parametrize("last_status", [200, 400])
async def test_a_call_encodes_a_file_once_and_keeps_no_copy(protocol, last_status, monkeypatch):
    image, encoded, kept = Image(bytes(30_000), "image/png"), [], []
    as_base64 = body._as_base64
    monkeypatch.setattr(body, "_as_base64", lambda it: encoded.append(it) or as_base64(it))

    def answer(sent):
        assert base64.b64encode(image.data) in sent.content
        if b"a river" in sent.content:
            return httpx.Response(last_status, json=protocol.whole("ok", []))
        return httpx.Response(200, json=protocol.whole("", [("call_1", "look", {})]))

    async with httpx.AsyncClient(transport=httpx.MockTransport(answer), trust_env=False) as client:
        model = protocol.open(http_client=client)
        encode = model.encode
        model.encode = lambda asked, stream: (
            kept.append(current_observer.get()) or encode(asked, stream)
        )
        with suppress(ModelError):
            await Agent(model, tools=[look]).run(image, conversation="kept")
    assert encoded == [image.data]
    assert [observer.memo for observer in kept] == [{}, {}]


@each_protocol
async def test_a_file_that_left_the_window_is_forgotten(protocol):
    observer = Observer(Invocation("call"), {}, None)
    current_observer.set(observer)
    for fill in b"abc":
        data = bytes([fill]) * 20_000
        asked = request(UserMessage(Image(data, "image/png")))
        assert base64.b64encode(data).decode() in str(await body_sent(protocol, asked))
        assert len(observer.memo) == 1


async def test_a_request_with_a_large_file_can_be_pickled_in_every_round():
    class Recording:
        async def chat(self, asked):
            assert pickle.loads(pickle.dumps(asked)) == asked
            return await model.chat(asked)

    async with CHAT.served(CHAT.answer(calls=[("look", {})]), CHAT.answer("ok")) as (_, model):
        result = await Agent(Recording(), tools=[look]).run(Image(bytes(30_000), "image/png"))
    assert result.output == "ok"


async def test_a_body_in_pieces_passes_through_a_proxy(monkeypatch):
    asked = request(UserMessage(Image(bytes(range(256)) * 1000, "image/png")))
    async with serve(CHAT.answer("ok")) as proxy, serve(CHAT.answer("direct")) as server:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "other.test")
        async with CHAT.open(server.url) as model:
            assert (await model.chat(asked)).text == "ok"
    assert proxy.requests[0].json == await body_sent(CHAT, asked)
