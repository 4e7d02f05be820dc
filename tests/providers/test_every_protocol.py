"""The agent, its promises and its failures, over each protocol on real sockets."""

import json
import sys
from dataclasses import dataclass

import pytest
import trio
from attrs import evolve

from tests.support.protocols import ANTHROPIC, BEDROCK, CHAT, GEMINI, KEY, PROTOCOLS
from tests.support.requests import assert_acceptable, request
from tests.support.server import CLOSE, RESET, STALL, reply, serve, sse
from tests.support.trips import MODES, Ledger, assert_valid, by_run, by_text, said, statuses
from trio_agents import (
    Agent,
    AuthenticationError,
    IncompleteResponseError,
    ModelConnectionError,
    ModelError,
    ModelTimeoutError,
    RateLimitError,
    Usage,
)
from trio_agents.deltas import ToolCallDelta
from trio_agents.events import RawEvent
from trio_agents.stores import MemoryStore
from trio_agents.testing import cancellation_sweep

each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS, ids=repr)
BOOKINGS = [("book", {"item": "a"}), ("book", {"item": "b"})]


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr("trio_agents._http.retry.FIRST_DELAY", 0)


def trip(protocol):
    def respond(request):
        assert_acceptable(protocol, request.json)
        if b"booked b" in request.body:
            return protocol.answer("All ", "done.")(request)
        return protocol.answer("One ", "moment. ", calls=BOOKINGS)(request)

    return respond


async def read(model, into, arrived=None):
    async with model.stream(request()) as chunks:
        async for chunk in chunks:
            into += chunk.deltas
            if arrived is not None and chunk.text:
                arrived.set()


def text_of(deltas):
    return "".join(delta for delta in deltas if isinstance(delta, str))


@each_protocol
@pytest.mark.parametrize("mode", MODES)
async def test_an_agent_runs_parallel_tools_on_one_connection(protocol, mode):
    async with protocol.served(trip(protocol)) as (server, model):
        ledger = Ledger()
        result = await mode(Agent(model, system="Book.", tools=[ledger.book]), "go", [])
    assert (result.output, evolve(result.usage, cost=None)) == ("All done.", Usage(20, 10))
    assert sorted(ledger.standing) == ["a", "b"]
    assert server.accepted == 1


@each_protocol
@pytest.mark.parametrize("mode", [by_run, by_text])
async def test_the_sweep_and_the_turn_after_it(protocol, mode):
    """Wherever a call stops, it is undone, and any provider takes the history that it leaves."""

    async def scenario(point):
        ledger, store, received, result = Ledger(), MemoryStore(), [], None
        async with protocol.open(server.url) as model:
            with point:
                agent = Agent(model, tools=[ledger.book], store=store)
                result = await mode(agent, "go", received, conversation="c")
        await server.all_closed()
        assert_valid(history := await store.read("c"))
        if result is None:
            ledger.assert_all_undone()
            assert "ok" not in statuses(history)
            assert said(history) == "".join(received)
        else:
            assert sorted(ledger.standing) == ["a", "b"]
        histories[str([(type(m), m.text, getattr(m, "status", "")) for m in history])] = history

    histories = {}
    async with serve(trip(protocol)) as server:
        assert await cancellation_sweep(scenario) > 12
    assert len(histories) > 2
    for receiver in PROTOCOLS:
        async with receiver.served(receiver.answer("ok")) as (server, model):
            for history in histories.values():
                await (store := MemoryStore()).add("c", history)
                await Agent(model, store=store).run("and now?", conversation="c")
                assert_acceptable(receiver, server.requests[-1].json)


@each_protocol
async def test_a_streams_sum_is_the_whole_answer(protocol):
    answer = protocol.answer("é\u2028", "😀", calls=[*BOOKINGS, ("now", {})])
    async with protocol.served(answer) as (_, model), model.stream(request()) as chunks:
        total = sum([chunk async for chunk in chunks])
        assert total.to_response() == await model.chat(request())
    assert total.text == "é\u2028😀"


@each_protocol
async def test_a_character_split_between_two_events_is_rejoined(protocol):
    events = protocol.events(["a\ud83d", "\ude00b"], [])
    async with protocol.served(protocol.stream(*events)) as (_, model):
        await read(model, deltas := [])
    assert text_of(deltas) == "a😀b"


@each_protocol
async def test_what_is_not_mapped_arrives_raw(protocol):
    first, *rest = protocol.events(["hi"], [])
    steps = protocol.stream(first, protocol.unknown(), *rest)
    async with protocol.served(steps) as (_, model), Agent(model).stream("go") as events:
        [raw] = [event async for event in events if isinstance(event, RawEvent)]
    assert raw.provider == model.protocol
    assert "novelty" in str(raw.data)


@dataclass
class City:
    name: str
    people: int


@each_protocol
@pytest.mark.parametrize("output_mode", [None, "tool", "prompt"])
async def test_structured_output(protocol, output_mode):
    fields = {"name": "Ulm", "people": 130}
    answer = protocol.answer(json.dumps(fields))
    if output_mode == "tool":
        answer = protocol.answer(calls=[("final_answer", fields)])
    async with protocol.served(answer, output_mode=output_mode) as (server, model):
        assert (await Agent(model).run("go", output=City)).output == City("Ulm", 130)
    assert b"people" in server.requests[0].body


@each_protocol
@pytest.mark.parametrize(
    ("status", "kind", "retryable"),
    [(400, ModelError, False), (429, RateLimitError, True), (503, ModelError, True)],
)
async def test_an_error_in_mid_stream_follows_its_text(protocol, status, kind, retryable):
    half, arrived = protocol.unfinished("Hal", "f"), trio.Event()
    steps = protocol.stream(b"".join(half[:-1]), arrived.wait, half[-1] + protocol.failure(status))
    async with protocol.served(steps) as (server, model):
        with pytest.raises(ModelError) as caught:
            await read(model, deltas := [], arrived)
    error = caught.value
    assert (type(error), error.message, error.status) == (kind, "it broke", 200)
    assert error.retryable == retryable
    assert (text_of(deltas), len(server.requests)) == ("Half", 1)


@each_protocol
async def test_overload_and_throttling_before_any_content_are_retried(protocol):
    throttled = reply({"message": "slow down"}, 429, {"retry-after": "0"})
    overloaded = protocol.stream(*protocol.unfinished(), protocol.failure(503))
    async with protocol.served(throttled, overloaded, protocol.answer("ok")) as (server, model):
        await read(model, deltas := [])
    assert (text_of(deltas), len(server.requests)) == ("ok", 3)


@each_protocol
@pytest.mark.parametrize(
    "end", [[], [CLOSE], [RESET], [STALL]], ids=["end", "cut", "reset", "stall"]
)
async def test_half_an_answer_is_an_error(protocol, end):
    stalls, deltas, arrived = end == [STALL], [], trio.Event()
    steps = protocol.stream(b"".join(protocol.unfinished("Half")), arrived.wait, *end)
    async with protocol.served(steps, timeout=0.1 if stalls else 30, retries=5) as (_, model):
        with pytest.raises(ModelTimeoutError if stalls else IncompleteResponseError):
            await read(model, deltas, arrived)
    assert text_of(deltas) == "Half"


@each_protocol
@pytest.mark.parametrize("body", [b"<html>Sign in</html>", {"unrelated": 1}, [1], b""])
async def test_a_reply_that_is_not_the_protocol(protocol, body):
    async with protocol.served(reply(body), retries=0) as (_, model):
        with pytest.raises(ModelError):
            await model.chat(request())
        with pytest.raises(ModelError):
            await read(model, [])


@each_protocol
async def test_a_key_follows_no_redirect_and_is_in_no_error(protocol):
    async with serve(protocol.answer("ok")) as other:
        moved = reply(b"", 307, {"location": other.url})
        async with protocol.served(moved, reply({"message": f"{KEY} is wrong"}, 401)) as (
            server,
            model,
        ):
            with pytest.raises(ModelError, match="redirect"):
                await model.chat(request())
            with pytest.raises(AuthenticationError) as caught:
                await model.chat(request())
    assert not other.accepted
    assert KEY in str(server.requests[0].headers)
    assert KEY not in f"{caught.value!r} {caught.value} {model!r} {server.requests[0].path}"


@pytest.mark.parametrize("at", [2, 9, 20, -10, -1])
async def test_a_bad_checksum(at):
    *good, bad = map(bytearray, BEDROCK.unfinished("Good", "bad"))
    bad[at] ^= 1
    async with BEDROCK.served(BEDROCK.stream(b"".join([*good, bad]))) as (_, model):
        with pytest.raises(ModelConnectionError, match="checksum"):
            await read(model, deltas := [])
    assert text_of(deltas) == "Good"


async def test_geminis_error_outside_any_event():
    error = json.dumps({"error": {"code": 429, "message": "it broke"}}, indent=2).encode()
    async with GEMINI.served(GEMINI.stream(*GEMINI.unfinished("Half"), error + b"\n")) as (
        _server,
        model,
    ):
        with pytest.raises(RateLimitError, match="it broke"):
            await read(model, [])


async def test_geminis_bad_key_and_blocked_prompt():
    error = {"code": 400, "message": "bad key", "details": [{"reason": "API_KEY_INVALID"}]}
    blocked = reply({"promptFeedback": {"blockReason": "SAFETY"}})
    async with GEMINI.served(reply({"error": error}, 400), blocked) as (_, model):
        with pytest.raises(AuthenticationError):
            await model.chat(request())
        assert (await model.chat(request())).finish_reason == "content_filter"


async def test_a_paused_provider_side_tool_goes_on():
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
    paused = reply({"content": [search], "stop_reason": "pause_turn"})
    done = reply({"content": [found, {"type": "text", "text": "Yes."}], "stop_reason": "end_turn"})
    async with ANTHROPIC.served(paused, done) as (server, model):
        agent = Agent(model)
        assert (await agent.run("go", conversation="c")).output == "Yes."
        await agent.run("and?", conversation="c")
    _, resumed, later = [it.json["messages"] for it in server.requests]
    marked = {**search, "cache_control": {"type": "ephemeral"}}
    assert resumed[-1] == {"role": "assistant", "content": [marked]}
    assert later[1]["content"][:2] == [search, found]


@pytest.mark.parametrize("protocol", [ANTHROPIC, BEDROCK], ids=repr)
async def test_a_call_with_no_arguments_is_whole_only_once_another_block_starts(protocol):
    events = protocol.events([], [("a", "first", {}), ("b", "last", {})])
    steps = protocol.stream(*[event for event in events if b'"{}"' not in event])
    async with protocol.served(steps) as (_, model):
        await read(model, deltas := [])
    given = [(it.index, it.arguments) for it in deltas if isinstance(it, ToolCallDelta)]
    assert given == [(0, ""), (0, "{}"), (1, "")]


async def test_the_command_line_opens_a_provider_by_name():
    async with serve(ANTHROPIC.answer("Hello ", "there.")) as server:
        command = [sys.executable, "-m", "trio_agents", "chat", "--model", "anthropic:m"]
        command += ["--base-url", server.url, "hi"]
        done = await trio.run_process(command, stdin=b"", capture_stdout=True)
    assert done.stdout.strip() == b"Hello there."


@each_protocol
@pytest.mark.parametrize("events", [[], [{"detail": "it broke"}], [{"trouble": "it broke"}]])
async def test_a_stream_with_no_answer_in_it_is_an_error(protocol, events):
    ends = [sse({"type": "message_stop"})] * (protocol is ANTHROPIC) + [sse("[DONE]")]
    steps = protocol.stream(b"".join([*map(sse, events), *ends]))
    async with protocol.served(steps, retries=0) as (_, model):
        with pytest.raises(ModelError, match="it broke" if events and protocol is CHAT else None):
            await read(model, [])


async def test_a_gateways_error_after_some_text():
    steps = CHAT.stream(
        *CHAT.unfinished("a"), sse({"message": "it broke", "code": 400}), sse("[DONE]")
    )
    async with CHAT.served(steps) as (_, model):
        with pytest.raises(ModelError, match="it broke"):
            await read(model, [])


@each_protocol
async def test_an_infinite_count_of_tokens(protocol):
    body = json.dumps(protocol.whole("ok", [])).replace("10", "1e999").encode()
    async with protocol.served(reply(body)) as (_, model):
        with pytest.raises(ModelError, match="not the expected protocol"):
            await model.chat(request())


async def test_a_redirect_to_what_is_no_address_and_a_key_in_an_errors_code():
    moved = reply(b"", 307, {"location": "mailto:x"})
    async with CHAT.served(moved, reply({"code": KEY, "message": "no"}, 401)) as (_, model):
        with pytest.raises(ModelError, match="redirect"):
            await model.chat(request())
        with pytest.raises(AuthenticationError) as caught:
            await model.chat(request())
    assert caught.value.code == "[key]"


@pytest.mark.parametrize("status", [200, 401])
async def test_a_long_key_is_hidden_where_the_message_is_cut(status):
    key = "-".join(map(str, range(1000)))
    async with BEDROCK.served(reply(f"Bad key {key}".encode(), status), api_key=key) as (_, model):
        with pytest.raises(ModelError, match=r"Bad key \[key\]") as caught:
            await model.chat(request())
    assert key[:20] not in repr(caught.value)


@pytest.mark.parametrize("ending", ["\xa0", "\n"])
async def test_a_header_with_an_illegal_character_is_not_quoted(ending):
    async with CHAT.served(CHAT.answer("ok")) as (_, model):
        with pytest.raises(ModelError, match="illegal character") as caught:
            await model.chat(request(extra_headers={"x-gateway-key": f"another-key{ending}"}))
    assert "another-key" not in repr(caught.value)
