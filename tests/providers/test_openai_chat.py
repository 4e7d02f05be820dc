"""OpenAIChat against a server that misbehaves."""

import logging
import traceback
from contextlib import asynccontextmanager

import httpx
import pytest
import trio

from tests.support.openai_chat import DONE, answer, call_delta, delta
from tests.support.server import CLOSE, RESET, STALL, chunked, head, reply, serve, sse
from tests.support.trips import MODES, Ledger, by_text
from tests.support.wire import replaying
from trio_agents import (
    Agent,
    AuthenticationError,
    ChatRequest,
    Document,
    Image,
    IncompleteResponseError,
    ModelConnectionError,
    ModelError,
    ModelSettings,
    ModelTimeoutError,
    RateLimitError,
    UserMessage,
)
from trio_agents.providers import OpenAIChat

REQUEST = ChatRequest([UserMessage("hi")])
SOON = {"retry-after-ms": "1"}


@asynccontextmanager
async def talking(*replies, **options):
    async with serve(*replies) as server, OpenAIChat("m", base_url=server.url, **options) as model:
        yield model, server


async def streamed(model):
    async with model.stream(REQUEST) as chunks:
        return sum([chunk async for chunk in chunks]).to_response()


async def whole(model):
    return await model.chat(REQUEST)


async def decoded(*events):
    async with replaying(events) as client:
        return await streamed(OpenAIChat("m", api_key="k", http_client=client, retries=0))


async def test_the_request():
    settings = ModelSettings(
        max_tokens=5, stop="x", extra_body={"seed": 1}, extra_headers={"a": "b"}
    )
    files = ["see", Image(b"x", "image/png"), Document(b"y", "application/pdf", name="a.pdf")]
    async with talking(answer("ok"), api_key=" key\n", settings=settings) as (model, server):
        await Agent(model, system="s").run(files, settings=ModelSettings(temperature=0))
    [request] = server.requests
    assert (request.path, request.headers["a"]) == ("/chat/completions", "b")
    assert request.headers["authorization"] == "Bearer key"
    pdf = {"filename": "a.pdf", "file_data": "data:application/pdf;base64,eQ=="}
    content = [
        {"type": "text", "text": "see"},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,eA=="}},
        {"type": "file", "file": pdf},
    ]
    assert request.json == {
        "model": "m",
        "messages": [{"role": "system", "content": "s"}, {"role": "user", "content": content}],
        "temperature": 0,
        "max_tokens": 5,
        "stop": ["x"],
        "seed": 1,
    }


@pytest.mark.parametrize("ask", [whole, streamed])
@pytest.mark.parametrize(
    ("status", "headers", "waits"),
    [
        *[(status, {}, [(0.375, 0.5), (0.75, 1)]) for status in (408, 409, 429, 500, 503)],
        (429, {"retry-after": "7"}, [(7, 7)] * 2),
        (429, {"retry-after": "121"}, []),
        (400, {}, []),
        (401, {}, []),
        (400, {"x-should-retry": "true", "retry-after-ms": "2000"}, [(2, 2)] * 2),
        (500, {"x-should-retry": "false"}, []),
        (307, {"location": "/elsewhere"}, []),
    ],
)
async def test_retries(ask, status, headers, waits, autojump_clock):
    times = []

    def respond(request):
        times.append(trio.current_time())
        return httpx.Response(status, headers=headers, json={"error": {"message": "no"}})

    async with httpx.AsyncClient(transport=httpx.MockTransport(respond)) as client:
        with pytest.raises(ModelError) as caught:
            await ask(OpenAIChat("m", api_key="k", http_client=client))
    assert (caught.value.status, len(times)) == (status, len(waits) + 1)
    for at, (least, most) in enumerate(waits):
        assert least <= times[at + 1] - times[at] <= most


@pytest.mark.parametrize(
    ("ask", "steps", "error"),
    [
        (whole, reply({"error": {"message": "slow"}}, 429), RateLimitError),
        (whole, [STALL], ModelTimeoutError),
        (whole, [RESET], ModelConnectionError),
        (whole, reply(b"<html>Welcome</html>"), ModelError),
        (whole, reply({"choices": []}), ModelError),
        (whole, reply([1]), ModelError),
        (whole, reply({"error": "with status 200"}), ModelError),
        (streamed, reply(b"<html>Welcome</html>"), ModelError),
        (streamed, reply({"hello": 1}), ModelError),
        (streamed, chunked(sse("not json")), ModelError),
        (streamed, chunked(sse({"choices": [{"delta": {"content": 5}}]})), ModelError),
        (streamed, chunked(sse("boom", "error")), ModelError),
        (streamed, chunked(sse({"error": {"code": 429, "message": "x"}})), RateLimitError),
        (streamed, chunked(delta(content="half"), STALL), ModelTimeoutError),
        (streamed, chunked(delta(content="half")), IncompleteResponseError),
        (streamed, chunked(delta(content="half"), CLOSE), IncompleteResponseError),
        (streamed, chunked(delta("error", content="half"), DONE), IncompleteResponseError),
        (streamed, [head(200), delta(content="half"), CLOSE], IncompleteResponseError),
    ],
)
async def test_each_failure_has_its_error(ask, steps, error):
    timeout = httpx.Timeout(10, read=0.03 if error is ModelTimeoutError else 10)
    async with talking(steps, retries=0, timeout=timeout) as (model, _):
        with pytest.raises(ModelError) as caught:
            await ask(model)
    assert type(caught.value) is error


@pytest.mark.parametrize(
    "steps",
    [
        chunked(delta(content="ok"), DONE),
        chunked(delta("stop", content="ok"), CLOSE),
        reply({"choices": [{"message": {"content": "ok"}}]}),
        chunked(delta(content="ok"), sse("x", "ping"), DONE, content_type="application/json"),
    ],
)
async def test_odd_but_whole_streams(steps):
    async with talking(steps, retries=0) as (model, _):
        assert (await streamed(model)).text == "ok"


async def test_a_stream_is_retried_only_until_it_has_given_content(monkeypatch):
    monkeypatch.setattr("trio_agents._http.retry.FIRST_DELAY", 0)
    received = []
    replies = chunked(delta(role="assistant"), CLOSE), chunked(delta(content="half"), CLOSE)
    async with talking(*replies, answer("again"), retries=5) as (model, server):
        with pytest.raises(IncompleteResponseError):
            await by_text(Agent(model), "go", received)
    assert (received, len(server.requests)) == (["half"], 2)


@pytest.mark.parametrize("mode", MODES)
async def test_a_500_after_a_charge_does_not_charge_again(mode):
    ledger, booking = Ledger(), answer(calls=[("book", {"item": "a"})])
    async with talking(booking, reply({}, 500, SOON), answer("ok")) as (model, server):
        await mode(Agent(model, tools=[ledger.book]), "go", [])
    assert (ledger.ran, server.accepted) == (["a"], 1)
    assert server.requests[1].body == server.requests[2].body


@pytest.mark.parametrize("stock", [False, True])
async def test_leaving_a_stream_hangs_up_and_the_next_turn_is_valid(stock):
    first = chunked(delta(content="Hi"), call_delta(0, '{"item":', "book", "x"), STALL)
    async with (
        httpx.AsyncClient() as client,
        talking(first, answer("ok"), http_client=client if stock else None) as (model, server),
    ):
        agent = Agent(model, tools=[Ledger().book])
        async with agent.stream_text("go", conversation="c") as pieces:
            await anext(pieces)
        await server.all_closed()
        await agent.run("again", conversation="c")
    assert server.requests[1].json["messages"][1] == {
        "role": "assistant",
        "content": "Hi [interrupted]",
    }


async def test_the_stall_timer_does_not_count_waits_on_the_reader(mock_clock):
    more = trio.Event()
    steps = chunked(delta(content="a"), more.wait, delta("stop", content="b"), DONE)
    async with talking(steps, timeout=5) as (model, _), model.stream(REQUEST) as chunks:
        first = await anext(chunks)
        mock_clock.jump(1000)
        more.set()
        assert sum([chunk async for chunk in chunks], first).text == "ab"


@pytest.mark.parametrize(
    "steps",
    [
        [(None, '{"n":', "f", "a"), (None, "1}"), (None, '{"n":2}', "f", "b")],
        [(0, '{"n":1}', "f", "a"), (0, '{"n":2}', "f", "b")],
        [(0, '{"n":', "f", "a"), (0, "1}", "f", "a"), (1, '{"n":2}', "f", "a")],
        [(None, '{"n":1}', "f"), (None, '{"n":2}', "f")],
        [(0, "", "f", "a"), (1, '{"n":', "f", "b"), (0, '{"n":1}', "", ""), (1, "2}")],
        [(0, '{"n":', "f", "a"), (0, "1}", None, "fresh"), (1, {"n": 2}, "f", "b")],
    ],
)
async def test_tool_call_deltas_with_poor_labels(steps):
    response = await decoded(*[call_delta(*step) for step in steps], DONE)
    assert [(c.name, c.arguments) for c in response.tool_calls] == [
        ("f", {"n": 1}),
        ("f", {"n": 2}),
    ]


async def test_awkward_text_and_running_usage():
    pieces = ["a\u2028b", "\ud83d", "\ude00", "\ud83d"]
    usages = [sse({"choices": [], "usage": {"completion_tokens": n}}) for n in (1, 2, 3)]
    response = await decoded(*[delta(content=piece) for piece in pieces], *usages, DONE)
    assert (response.text, response.usage.output_tokens) == ("a\u2028b\U0001f600\ufffd", 3)


async def test_signatures_go_back_to_their_provider():
    details = [{"type": "reasoning.text", "index": 0, "text": text} for text in ("a", "b")]
    signed = {"type": "reasoning.text", "index": 0, "signature": "sig"}
    function = {"name": "book", "arguments": '{"item":"a"}'}
    call = {
        "id": "x",
        "function": function,
        "extra_content": {"google": {"thought_signature": "g"}},
    }
    steps = [*(delta(reasoning_details=[d]) for d in [*details, signed]), delta(tool_calls=[call])]
    async with talking(chunked(*steps, DONE), answer("ok")) as (model, server):
        await by_text(Agent(model, tools=[Ledger().book]), "go", [])
    sent = server.requests[1].json["messages"][1]
    assert sent["reasoning_details"] == [{**signed, "text": "ab"}]
    assert sent["tool_calls"][0]["extra_content"] == call["extra_content"]


async def test_an_answer_through_a_tool():
    steps = answer("Sure.", calls=[("final_answer", {"value": [1]})])
    async with talking(steps, output_mode="tool") as (model, server):
        for mode in MODES[:2]:
            assert (await mode(Agent(model), "go", [], output=list[int])).output == [1]
    assert server.requests[0].json["tool_choice"] == "required"


@pytest.mark.parametrize("ask", [whole, streamed])
async def test_a_key_is_never_shown(ask, caplog):
    key = "sk-" + "very-secret"
    caplog.set_level(logging.DEBUG)
    async with talking(reply({"error": {"message": f"Bad key {key}"}}, 401), api_key=key) as (
        model,
        _,
    ):
        with pytest.raises(AuthenticationError) as caught:
            await ask(model)
    shown = [
        repr(model),
        repr(caught.value),
        caplog.text,
        *traceback.format_exception(caught.value),
    ]
    assert key not in "".join(shown)


async def test_an_endless_reply_is_refused(monkeypatch):
    monkeypatch.setattr("trio_agents.providers._answer.MAX_STREAM_BYTES", 1000)
    with pytest.raises(ModelError, match="passes 1000"):
        await decoded(*[delta(content="x")] * 100)
    async with replaying([bytes(2**20)] * 65) as client:
        with pytest.raises(ModelError, match="passes"):
            await whole(OpenAIChat("m", api_key="k", http_client=client))
