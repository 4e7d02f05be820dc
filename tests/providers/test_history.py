"""Any history is made valid for any receiver."""

import json
import re

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.protocols import ANTHROPIC, BEDROCK, CHAT, GEMINI, PROTOCOLS, RESPONSES
from tests.support.requests import WEATHER, assert_acceptable, body_sent, request
from trio_agents import (
    AssistantMessage,
    ProviderPart,
    SystemMessage,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)

each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS, ids=repr)
HI = UserMessage("hi")

texts = st.sampled_from(["", " \n", "words"])
ids = st.sampled_from(["", "a", "b", "functions.f:0", "x" * 100])
parts = st.one_of(
    st.builds(Text, texts, extra=st.sampled_from([None, {"secret": 1}])),
    st.builds(Thinking, st.just("secret"), st.just("secret")),
    st.builds(ToolCall, ids, st.sampled_from(["f", "a.b"]), st.sampled_from([None, {"x": 1}])),
    st.just(ProviderPart({"secret": 1})),
)
messages = st.one_of(
    st.builds(SystemMessage, texts),
    st.builds(UserMessage, st.lists(texts, max_size=2)),
    st.builds(AssistantMessage, st.lists(parts, max_size=4), interrupted=st.booleans()),
    st.builds(ToolResultMessage, ids, st.just("f"), texts, st.sampled_from(["ok", "undone"])),
)


def words(body):
    return json.dumps(body).count("words")


@settings(max_examples=80)
@given(st.lists(messages, min_size=1, max_size=8))
def test_any_history_becomes_valid_and_loses_no_text(history):
    async def check():
        for protocol in PROTOCOLS:
            body = await body_sent(protocol, request(*history, tools=[WEATHER]))
            assert_acceptable(protocol, body)
            assert "secret" not in str(body)
            assert words(body) == sum(message.text.count("words") for message in history)

    trio.run(check)


@each_protocol
async def test_the_start_of_a_request_stays_the_same_as_history_grows(protocol):
    round = [AssistantMessage([ToolCall("a.b", "f")]), ToolResultMessage("a.b", "f", "x")]
    short, long = [
        (await body_sent(protocol, request(HI, *round * n)))[protocol.history] for n in (2, 3)
    ]
    assert long[: len(short)] == short


@each_protocol
async def test_interrupted_text_is_marked_once(protocol):
    cut = AssistantMessage([Text("One, "), Text("tw")], interrupted=True)
    body = json.dumps(await body_sent(protocol, request(HI, cut, HI)))
    assert "One, tw [interrupted]" in body
    assert body.count("[interrupted]") == 1


@pytest.mark.parametrize(
    ("protocol", "flag"),
    [
        (ANTHROPIC, '"is_error": true'),
        (BEDROCK, '"status": "error"'),
        (GEMINI, '"error": "undone"'),
    ],
)
async def test_a_result_that_did_not_stand_is_flagged(protocol, flag):
    call, result = ToolCall("a", "f"), ToolResultMessage("a", "f", "undone", "undone")
    assert flag in json.dumps(
        await body_sent(protocol, request(HI, AssistantMessage([call]), result))
    )


async def test_mistral_gets_its_ids_and_its_order():
    call, result = ToolCall("toolu_01AB", "f"), ToolResultMessage("toolu_01AB", "f", "x")
    history = request(HI, AssistantMessage([call]), result, HI, SystemMessage("Be brief."), HI)
    sent = (await body_sent(CHAT, history, profile="mistral"))["messages"]
    assert [it["role"] for it in sent] == [
        "system",
        "user",
        "assistant",
        "tool",
        "assistant",
        "user",
    ]
    assert re.fullmatch("[a-zA-Z0-9]{9}", sent[3]["tool_call_id"])
    assert sent[2]["tool_calls"][0]["id"] == sent[3]["tool_call_id"]


ROUND = [
    HI,
    AssistantMessage([ToolCall("a", "f"), ToolCall("b", "f")]),
    ToolResultMessage("b", "f", "second"),
    ToolResultMessage("a", "f", "first"),
]


async def test_another_models_tool_round_goes_on():
    _, calls, results = (await body_sent(GEMINI, request(*ROUND)))["contents"]
    assert [part.get("thoughtSignature") for part in calls["parts"]] == [
        "skip_thought_signature_validator",
        None,
    ]
    outputs = [part["functionResponse"]["response"]["output"] for part in results["parts"]]
    assert outputs == ["first", "second"]
    assert "thinking" not in await body_sent(ANTHROPIC, request(*ROUND, reasoning=2000))
    assert "thinking" in await body_sent(ANTHROPIC, request(*ROUND, HI, reasoning=2000))
    deepseek = await body_sent(CHAT, request(*ROUND), profile="deepseek")
    assert deepseek["messages"][1]["reasoning_content"] == ""


async def test_bedrock_gets_tool_blocks_only_beside_tools():
    [declared] = (await body_sent(BEDROCK, request(*ROUND)))["toolConfig"]["tools"]
    assert declared["toolSpec"]["name"] == "f"
    body = await body_sent(BEDROCK, request(*ROUND, tools=[WEATHER], tool_choice="none"))
    assert not re.search("toolConfig|toolUse|toolResult", str(body))
    assert "second" in str(body)
    assert_acceptable(BEDROCK, body)


def own(protocol, *parts, **options):
    return AssistantMessage(parts, provider=protocol.open().provider, **options)


async def test_one_makers_signature_does_not_reach_another_on_bedrock():
    history = request(HI, own(BEDROCK, Thinking("hm", "signed"), Text("Yes")), HI)
    assert "signed" in str(await body_sent(BEDROCK, history))
    assert "signed" not in str(await body_sent(BEDROCK, history, name="us.amazon.nova-pro-v1:0"))


@pytest.mark.parametrize("protocol", [ANTHROPIC, BEDROCK, GEMINI, RESPONSES], ids=repr)
async def test_unsigned_thinking_is_not_replayed(protocol):
    history = request(HI, own(protocol, Thinking("half a thought"), Text("Yes")), HI)
    assert "half a thought" not in str(await body_sent(protocol, history))


async def test_a_provider_side_call_that_was_cut_off_goes_back_only_within_its_turn():
    search = ProviderPart({"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}})
    for parts in ([Text("Searching"), search], [search]):
        cut = own(ANTHROPIC, *parts)
        assert "web_search" in str(await body_sent(ANTHROPIC, request(HI, cut)))
        body = await body_sent(ANTHROPIC, request(HI, cut, HI))
        assert "web_search" not in str(body)
        assert_acceptable(ANTHROPIC, body)


async def test_responses_sends_an_items_id_only_after_its_reasoning():
    text = Text("Yes", extra={"id": "msg_1", "phase": "commentary"})
    reasoning = Thinking("", "sealed", {"id": "rs_1", "summary": []})
    alone = (await body_sent(RESPONSES, request(HI, own(RESPONSES, text))))["input"]
    assert alone[1] == {
        "type": "message",
        "role": "assistant",
        "content": "Yes",
        "phase": "commentary",
    }
    both = (await body_sent(RESPONSES, request(HI, own(RESPONSES, reasoning, text))))["input"]
    assert [item.get("id") for item in both] == [None, "rs_1", "msg_1"]


async def test_a_citation_goes_back_only_with_its_search():
    text = Text("Yes", extra={"citations": [{"encrypted_index": "sealed"}]})
    found = ProviderPart({"type": "web_search_tool_result", "tool_use_id": "s", "content": []})
    for parts in ([text], [found, text]):
        body = await body_sent(ANTHROPIC, request(HI, own(ANTHROPIC, *parts), HI))
        assert ("sealed" in str(body)) == (found in parts)


async def test_a_provider_side_call_that_was_cut_off_stays_out_of_a_later_round_of_many_calls():
    search = ProviderPart({"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}})
    calls = AssistantMessage([ToolCall(id, "f") for id in "abc"])
    results = [ToolResultMessage(id, "f", "x") for id in "abc"]
    history = request(HI, own(ANTHROPIC, Text("Searching"), search), HI, calls, *results)
    assert "web_search" not in str(await body_sent(ANTHROPIC, history))


@pytest.mark.parametrize("protocol", [ANTHROPIC, BEDROCK], ids=repr)
async def test_claude_gets_no_message_that_ends_in_thinking(protocol):
    parts = Thinking("hm", "early"), ToolCall("a", "f"), Thinking("and", "late")
    history = request(HI, own(protocol, *parts), ToolResultMessage("a", "f", "x"), HI)
    body = str(await body_sent(protocol, history))
    assert ("early" in body, "late" in body) == (True, False)


async def test_responses_gets_no_encrypted_reasoning_of_a_round_that_was_stopped():
    parts = (
        Thinking("", "sealed", {"id": "rs_1", "summary": []}),
        Text("Booking", extra={"id": "msg_1"}),
        ToolCall("a", "f", extra={"id": "fc_1"}),
    )
    stopped = own(RESPONSES, *parts, interrupted=True)
    body = await body_sent(RESPONSES, request(HI, stopped, ToolResultMessage("a", "f", "x"), HI))
    assert [item.get("id") for item in body["input"]] == [None] * 5
