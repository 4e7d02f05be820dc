"""Marks for caching go where the next request will find them."""

import json

import pytest

from tests.support.protocols import ANTHROPIC, BEDROCK, CHAT, GEMINI, RESPONSES
from tests.support.requests import WEATHER, body_sent, request
from trio_agents import (
    AssistantMessage,
    Document,
    ModelSettings,
    OutputSpec,
    Reuse,
    SystemMessage,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    Usage,
    UserMessage,
)

OPENROUTER = {"profile": "openrouter", "name": "anthropic/claude-sonnet-5.6"}
MARKING = [(ANTHROPIC, {}), (BEDROCK, {}), (CHAT, OPENROUTER)]
each_marking = pytest.mark.parametrize(("protocol", "options"), MARKING, ids=repr)
SYSTEM = SystemMessage("Be brief.")


def blocks_and_marks(body):
    """The prompt's blocks with no marks, and how many of them come up to each mark."""
    blocks, marks = [], []
    tools = body.get("tools") or body.get("toolConfig", {}).get("tools", [])
    said = [
        it for m in body["messages"] for it in [*listed(m["content"]), *m.get("tool_calls", ())]
    ]
    for block in [*tools, *body.get("system", ()), *said]:
        if "cachePoint" not in block:
            blocks.append(json.dumps({k: v for k, v in block.items() if k != "cache_control"}))
        if block.keys() & {"cachePoint", "cache_control"}:
            marks.append(len(blocks))
    assert len(marks) <= 4
    return blocks, marks


def listed(content):
    return [{"text": content}] if isinstance(content, str) else content or []


async def marked(protocol, options, asked):
    blocks, marks = blocks_and_marks(await body_sent(protocol, asked, **options))
    return [blocks[count - 1] for count in marks]


def round_of(number, calls=1):
    made = [ToolCall(f"c{number}_{at}", "weather") for at in range(calls)]
    said = AssistantMessage([Thinking("another's"), Text("Wait."), *made])
    return [said, *[ToolResultMessage(call.id, call.name, f"rain {call.id}") for call in made]]


@each_marking
@pytest.mark.parametrize(
    ("cache", "reuse", "on"),
    [
        (None, None, False),
        (None, Reuse((2,)), True),
        (False, Reuse((2,)), False),
        (True, None, True),
    ],
)
async def test_caching_is_on_when_a_prefix_will_come_again(protocol, options, cache, reuse, on):
    asked = request(SYSTEM, UserMessage("hi"), cache=cache, reuse=reuse)
    assert len(await marked(protocol, options, asked)) == 2 * on


@each_marking
@pytest.mark.parametrize("output_mode", [None, "prompt"])
@pytest.mark.parametrize("system", [[], [SYSTEM]])
async def test_no_mark_is_on_passages_that_history_drops(protocol, options, output_mode, system):
    history = [*system, UserMessage("one"), *round_of(0), AssistantMessage("the answer")]
    asked = request(
        *history,
        UserMessage("passages, and two"),
        tools=[WEATHER],
        output=OutputSpec("a", {"type": "object", "properties": {}}),
        reuse=Reuse((len(history),)),
    )
    assert (
        "the answer" in (await marked(protocol, options | {"output_mode": output_mode}, asked))[-1]
    )


@each_marking
async def test_a_prefix_that_repair_joins_to_what_follows_ends_earlier(protocol, options):
    asked = request(SYSTEM, UserMessage("summary"), UserMessage("passages"), reuse=Reuse((2,)))
    assert "passages" not in str(await marked(protocol, options, asked))


@each_marking
@pytest.mark.parametrize(("rounds", "calls"), [(3, 1), (2, 30), (12, 1)])
@pytest.mark.parametrize("retrieval", [False, True])
async def test_each_request_reads_all_that_the_last_one_left(
    protocol, options, rounds, calls, retrieval
):
    """By Anthropic's rules: a mark finds a cached prefix within 20 blocks before it."""
    history, cached, last_length = [SYSTEM], set(), 0
    for turn in range(3):
        question, work = UserMessage(f"question {turn}"), []
        sent = UserMessage(f"passages, and question {turn}") if retrieval else question
        for number in range(rounds + 1):
            messages = [*history, sent, *work]
            reuse = Reuse((len(history), len(messages)) if retrieval else (len(messages),))
            body = await body_sent(
                protocol, request(*messages, tools=[WEATHER], reuse=reuse), **options
            )
            blocks, marks = blocks_and_marks(body)
            there = [len(it) for it in cached if tuple(blocks[: len(it)]) == it]
            assert not cached or any(0 <= mark - max(there) < 20 for mark in marks)
            assert not number or max(there) == last_length  # No prefix has changed.
            cached |= {tuple(blocks[:mark]) for mark in marks}
            last_length = len(blocks)
            work += round_of(f"{turn}_{number}", calls) if number < rounds else []
        history += question, *work, AssistantMessage("the answer")


async def test_the_callers_own_marks_count_towards_the_limit():
    theirs = [{"type": "web_search_20250305", "name": "s", "cache_control": {"type": "ephemeral"}}]
    history = SYSTEM, UserMessage("a"), AssistantMessage("b"), UserMessage("c")
    asked = request(*history, tools=[WEATHER], provider_tools=theirs, reuse=Reuse((2, 3, 4)))
    assert len(await marked(ANTHROPIC, {}, asked)) == 4


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("us.anthropic.claude-sonnet-5-6", 3),
        ("anthropic.claude-3-haiku-20240307-v1:0", 0),
        ("us.amazon.nova-2-lite-v1:0", 1),
        ("us.amazon.ergo-1.0", 1),
        ("meta.llama3-1-8b", 0),
        ("arn:aws:bedrock:us-east-1:1:application-inference-profile/a", 0),
    ],
)
async def test_bedrock_marks_only_where_a_model_takes_it(name, count):
    asked = request(SYSTEM, UserMessage("hi"), *round_of(0), tools=[WEATHER], reuse=Reuse((4,)))
    assert len(await marked(BEDROCK, {"name": name, "streaming": False}, asked)) == count


async def test_no_cache_point_follows_a_document():
    asked = request(UserMessage(["Read.", Document(b"a", "text/plain")]), reuse=Reuse((1,)))
    assert await marked(BEDROCK, {}, asked) == ['{"text": "Read."}']


@each_marking
@pytest.mark.parametrize(("seconds", "hours"), [(300, 0), (301, 2)])
async def test_a_lifetime(protocol, options, seconds, hours):
    asked = request(SYSTEM, UserMessage("hi"), cache=True, cache_ttl=seconds)
    assert str(await body_sent(protocol, asked, **options)).count("'ttl': '1h'") == hours
    with pytest.raises(TypeError, match="cache_ttl"):
        ModelSettings(cache_ttl="1h")


KEYED, OFF = {"prompt_cache_key": "k"}, {"prompt_cache_options": {"mode": "explicit"}}
REUSED = {"reuse": Reuse((1,), "k")}


@pytest.mark.parametrize(
    ("protocol", "profile", "name", "asked", "fields"),
    [
        (CHAT, "openai", "gpt-4o", REUSED, KEYED),
        (CHAT, "openai", "gpt-4o", {}, {}),
        (CHAT, "azure", "ours", REUSED, KEYED),
        (CHAT, "groq", "any", REUSED, {}),
        (CHAT, None, "qwen3", REUSED, {}),
        (GEMINI, None, "gemini-3.8-flash", REUSED, {}),
        (RESPONSES, "openai", "gpt-6-luna", REUSED, KEYED),
        (RESPONSES, "openai", "gpt-6-luna", {}, OFF),
        (RESPONSES, "openai", "gpt-6-luna", {**REUSED, "cache": False}, OFF),
        (RESPONSES, "openai", "gpt-6-luna", {"cache": True}, {}),
        (RESPONSES, "openai", "gpt-6-luna", {**REUSED, "cache_ttl": 3600},
         KEYED | {"prompt_cache_options": {"ttl": "12h"}}),
        (CHAT, "openai", "gpt-5.2", {**REUSED, "cache_ttl": 3600},
         KEYED | {"prompt_cache_retention": "24h"}),
    ],
)  # fmt: skip
async def test_vendors_that_cache_by_themselves(protocol, profile, name, asked, fields):
    options = {"profile": profile} if profile else {}
    body = await body_sent(protocol, request(**asked), name=name, **options)
    assert {key: value for key, value in body.items() if "cache" in key} == fields


@pytest.mark.parametrize(
    ("one", "other", "cost"),
    [
        (Usage(1, cost=0.5), Usage(1, cost=0.25), 0.75),
        (Usage(1, cost=0.5), Usage(), 0.5),
        (Usage(1, cost=0.5), Usage(0, 1), None),
        (Usage(), Usage(), None),
    ],
)
def test_a_sum_has_a_cost_only_if_all_its_tokens_have(one, other, cost):
    assert (one + other).cost == (other + one).cost == cost
