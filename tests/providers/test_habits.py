"""What models and compatible servers really send."""

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from tests.support.openai_chat import DONE, call_delta, delta
from tests.support.protocols import ANTHROPIC, BEDROCK, CHAT, RESPONSES, typed
from tests.support.requests import request
from tests.support.server import chunked
from tests.support.trips import MODES, Ledger, by_text
from tests.support.wire import replaying
from trio_agents import Agent, tool

COMPATIBLE = [(CHAT, "qwen3"), (RESPONSES, "qwen3"), (ANTHROPIC, "qwen3"), (BEDROCK, "zai.glm-5")]


@pytest.mark.parametrize(("protocol", "name"), COMPATIBLE, ids=repr)
@pytest.mark.parametrize("mode", MODES)
async def test_a_leading_think_block_is_thinking(protocol, name, mode):
    first = protocol.answer("<think>Book", " it.</think>", calls=[("book", {"item": "a"})])
    last = protocol.answer("\n<th", "ink>It is ", "done.</th", "ink>\n\n", "Booked.")
    async with protocol.served(first, last, name=name) as (server, model):
        agent, received = Agent(model, tools=[Ledger().book]), []
        result = await mode(agent, "go", received, conversation="c")
        await agent.run("thanks", conversation="c")
    assert (result.output, result.messages[-1].thinking) == ("Booked.", "It is done.")
    assert "".join(received) in ("", "Booked.")
    # The thinking that led to a call goes back as it came, and that of an answer does not.
    assert b"<think>Book it.</think>" in server.requests[1].body
    assert b"It is done" not in server.requests[2].body


@pytest.mark.parametrize(("protocol", "options"), [(ANTHROPIC, {}), (CHAT, {"profile": "openai"})])
async def test_a_model_that_has_no_such_tags_is_taken_at_its_word(protocol, options):
    async with protocol.served(protocol.answer("<think>a</think>"), **options) as (_, model):
        assert (await model.chat(request())).text == "<think>a</think>"


async def streamed(*events):
    async with replaying(events) as client:
        model = CHAT.open(name="qwen3", http_client=client)
        async with model.stream(request()) as chunks:
            return sum([chunk async for chunk in chunks])


@pytest.mark.parametrize(
    ("text", "thinking", "answer"),
    [
        ("<think>a < b</think> c </think>", "a < b", "c </think>"),
        ("<think></think>a", "", "a"),
        ("<think>cut off </thi", "cut off </thi", ""),
        (" <thin air", "", " <thin air"),
        ("<thi", "", "<thi"),
        ("Use <think>a</think>", "", "Use <think>a</think>"),
    ],
)
@given(cuts=st.sets(st.integers(0, 30), max_size=8))
def test_wherever_it_is_split(text, thinking, answer, cuts):
    cuts = sorted({0, *cuts, 99})
    events = [delta(content=text[a:b]) for a, b in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
    response = trio.run(streamed, *events, DONE).to_response()
    assert (response.thinking, response.text) == (thinking, answer)


def placeholder_then_arguments(protocol, pause):
    if protocol is CHAT:
        return [call_delta(0, "{}", "cancel", "c"), pause, call_delta(0, '{"who":"kim"}'), DONE]
    events = protocol.events([], [("c", "cancel", {"who": "kim"})])
    [placeholder] = [
        it for it in protocol.events([], [("c", "cancel", {})]) if b'"{}"' in it and b"elta" in it
    ]
    at = next(at for at, event in enumerate(events) if b"kim" in event)
    return [*events[:at], placeholder, pause, *events[at:]]


@pytest.mark.parametrize("protocol", [CHAT, RESPONSES, ANTHROPIC, BEDROCK], ids=repr)
async def test_no_tool_starts_on_a_placeholder(protocol):
    @tool(read_only=True)
    async def cancel(who: str = "everyone") -> str:
        ran.append(who)
        return "ok"

    ran, steps = [], protocol.stream(*placeholder_then_arguments(protocol, 0.02))
    async with protocol.served(steps, protocol.answer("ok")) as (_, model):
        await by_text(Agent(model, tools=[cancel]), "go", [])
    assert ran == ["kim"]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([(0, "{}", "f", "a")], [{}]),
        ([(0, "{ }", "f", "a"), (0, '{"n":', "f", "a"), (0, "{}"), (0, "}")], [{"n": {}}]),
        ([(0, "{}", "f", "a"), (1, "{}", "f", "b"), (0, '{"n":1}')], [{"n": 1}, {}]),
        ([(0, "{}", "f", "a"), (0, '{"n":1}', "f", "b")], [{}, {"n": 1}]),
        ([(None, "{}", "f"), (None, "{}", "f"), (None, '{"n":1}', "f")], [{}, {}, {"n": 1}]),
    ],
)
async def test_an_empty_object_may_also_be_all_the_arguments(steps, expected):
    chunk = await streamed(*[call_delta(*step) for step in steps], DONE)
    assert [call.arguments for call in chunk.to_response().tool_calls] == expected


async def test_a_call_that_claude_puts_in_the_start_of_a_stream():
    call = {"type": "tool_use", "id": "a", "name": "f", "input": {"n": 1}}
    start = typed("message_start", message={"content": [call], "container": {"id": "box"}})
    async with ANTHROPIC.served(chunked(start, typed("message_stop"))) as (_, model):
        response = await model.chat(request(max_tokens=30_000))
    assert [(it.name, it.arguments) for it in response.tool_calls] == [("f", {"n": 1})]
