"""An answer that comes as a call of the answer tool, with no arguments."""

import pytest

from tests.support.protocols import ANTHROPIC, PROTOCOLS, typed
from tests.support.requests import request
from trio_agents import OutputSpec

ASKED = request(output=OutputSpec("filters", {"type": "object"}))


@pytest.mark.parametrize("protocol", PROTOCOLS, ids=repr)
async def test_an_empty_object_is_an_answer(protocol):
    answer = protocol.answer(calls=[("final_answer", {})])
    async with protocol.served(answer, output_mode="tool") as (_, model):
        assert (await model.chat(ASKED)).text == "{}"


@pytest.mark.parametrize(("reason", "text"), [("tool_use", "{}"), ("max_tokens", "")])
async def test_no_arguments_are_an_empty_object_unless_they_were_cut_off(reason, text):
    call = {"type": "tool_use", "id": "toolu_1", "name": "final_answer", "input": {}}
    steps = ANTHROPIC.stream(
        typed("content_block_start", index=0, content_block=call),
        typed("content_block_stop", index=0),
        typed("message_delta", delta={"stop_reason": reason}) + typed("message_stop"),
    )
    async with (
        ANTHROPIC.served(steps, output_mode="tool") as (_, model),
        model.stream(ASKED) as chunks,
    ):
        assert "".join([chunk.text async for chunk in chunks]) == text
