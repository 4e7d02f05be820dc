"""`Cassette` and `block_requests`."""

import json

import httpx
import pytest
import trio

from tests.providers.test_every_protocol import trip
from tests.providers.test_wire import FOLDERS, recordings
from tests.support.protocols import CHAT, GEMINI, KEY, PROTOCOLS
from tests.support.requests import body_sent, request
from tests.support.server import reply, serve
from tests.support.trips import MODES, Ledger, by_run, by_text
from tests.support.wire import body_of, client_for
from trio_agents import (
    Agent,
    ContextLengthError,
    DefinitionError,
    FormatError,
    ModelError,
    UsageError,
    UserMessage,
)
from trio_agents.routing import Fallback
from trio_agents.testing import (
    Cassette,
    RequestBlockedError,
    ScriptedModel,
    block_requests,
    cancellation_sweep,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cassettes" / "trip.json"


@pytest.mark.parametrize("protocol", PROTOCOLS, ids=repr)
@pytest.mark.parametrize("recorded_by", [by_run, by_text])
async def test_a_call_is_replayed_in_every_mode_with_no_server(protocol, recorded_by, path):
    async with serve(trip(protocol)) as server, Cassette(protocol.open(server.url), path) as model:
        first = await recorded_by(Agent(model, tools=[Ledger().book]), "go", [])
    for mode in MODES:
        with block_requests():
            async with Cassette(protocol.open(api_key="another"), path) as model:
                again = await mode(Agent(model, tools=[(ledger := Ledger()).book]), "go", [])
        assert (again.output, again.usage) == (first.output, first.usage)
        assert sorted(ledger.standing) == ["a", "b"]
    assert KEY not in path.read_text()


@pytest.mark.parametrize(
    ("folder", "case"),
    recordings(*FOLDERS, wanted=lambda case: case["stream"] and "error" not in case["expect"]),
)
async def test_every_kind_of_chunk_comes_back_equal(folder, case, path):
    async def chunks_of(model):
        async with Cassette(model, path).stream(request()) as chunks:
            return [chunk async for chunk in chunks]

    body = body_of(case)
    async with client_for(case, [body[:900], body[900:]]) as client:
        live = await chunks_of(FOLDERS[folder].open(http_client=client))
    with block_requests():
        assert await chunks_of(FOLDERS[folder].open()) == live


@pytest.mark.parametrize("mode", [by_run, by_text])
async def test_it_records_and_replays_in_the_sweep(mode, path):
    async def scenario(point):
        ledger, result = Ledger(), None
        async with Cassette(GEMINI.open(server.url), path) as model:
            with point:
                result = await mode(Agent(model, tools=[ledger.book]), "go", [])
        assert sorted(ledger.standing) == ["a", "b"] * (result is not None)

    async with serve(trip(GEMINI)) as server:
        await cancellation_sweep(scenario)
        await server.all_closed()
    with block_requests():
        assert await cancellation_sweep(scenario) > 8


async def test_a_model_named_by_a_string_needs_no_key_to_replay(path, monkeypatch):
    async with serve(CHAT.answer("ok")) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        async with Cassette("openai:m", path) as model:
            await model.chat(request())
        await server.all_closed()
    monkeypatch.delenv("OPENAI_BASE_URL")
    assert (await Cassette("openai:m", path).chat(request())).text == "ok"


async def test_a_request_that_came_twice_has_both_answers(path):
    for model in (ScriptedModel("one", "two"), ScriptedModel()):
        cassette = Cassette(model, path)
        assert [(await cassette.chat(request())).text for _ in range(2)] == ["one", "two"]


async def test_keys_in_settings_are_neither_stored_nor_matched(path):
    def asking(key):
        tools = [{"type": "mcp", "authorization_token": key}]
        return request(extra_headers={"a": key}, extra_body={"api_key": key}, provider_tools=tools)

    await Cassette(ScriptedModel("ok"), path).chat(asking("one-secret"))
    assert (await Cassette(ScriptedModel(), path).chat(asking("another"))).text == "ok"
    assert "one-secret" not in path.read_text()


async def test_only_a_failure_that_always_comes_is_recorded(path):
    cassette = Cassette(ScriptedModel(ModelError("busy"), ContextLengthError("too long")), path)
    with pytest.raises(ModelError, match="busy"):
        await cassette.chat(request())
    for model in (cassette, None):
        with pytest.raises(ContextLengthError, match="too long"):
            await (model or Cassette(ScriptedModel(), path)).chat(request())


async def test_what_is_missing_or_damaged_is_named(path):
    with pytest.raises(DefinitionError, match="no cassette"):
        Cassette(ScriptedModel(), path, record=False)
    await Cassette(ScriptedModel("ok"), path).chat(request())
    cassette = Cassette(ScriptedModel("new"), path, record=False)
    for changed in (request(UserMessage("bye")), request(temperature=0)):
        with pytest.raises(UsageError, match="no answer to the request"):
            await cassette.chat(changed)
    for text in ("<<<<<<< HEAD", json.dumps({"version": 9})):
        path.write_text(text)
        with pytest.raises(FormatError, match=r"trip\.json"):
            Cassette(ScriptedModel(), path)


@pytest.mark.parametrize("client", ["own", "proxied", "lent"])
async def test_a_blocked_request_reaches_no_server_and_no_fallback(client, monkeypatch):
    async with serve(CHAT.answer("ok")) as server, httpx.AsyncClient(trust_env=False) as lent:
        monkeypatch.setenv("no_proxy", "other.test")
        monkeypatch.setenv("http_proxy", server.url * (client == "proxied"))
        model = CHAT.open(server.url, http_client=lent if client == "lent" else None)
        async with Fallback(model, ScriptedModel("hidden")) as model:
            with block_requests():
                with pytest.raises(RequestBlockedError, match=r"127\.0\.0\.1"):
                    await by_text(Agent(model), "go", [])
                with pytest.raises(RequestBlockedError):
                    await trio.to_thread.run_sync(Agent(model).run_sync, "go")
                assert await body_sent(CHAT, request())  # A mock transport is no real request.
            assert not server.accepted
            with block_requests(allow=["127.0.0.1"]):
                assert (await model.chat(request())).text == "ok"
            server.replies = [reply(CHAT.whole("free", []))]
            assert (await model.chat(request())).text == "free"
