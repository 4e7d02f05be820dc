"""Replies that fuzzing has found."""

import json

import pytest

from tests.support.protocols import GEMINI, RESPONSES
from tests.support.server import reply
from trio_agents import ChatRequest, IncompleteResponseError, UserMessage

GO = ChatRequest([UserMessage("go")])


async def test_gemini_takes_no_answer_from_outside_the_events():
    body = b"\n" + json.dumps(GEMINI.whole("a", []), indent=1).encode()
    async with GEMINI.served(GEMINI.stream(body), retries=0) as (_, model):
        with pytest.raises(IncompleteResponseError):
            await model.stream(GO).__aenter__()


async def test_a_long_status_is_not_quoted_whole():
    async with RESPONSES.served(reply({"output": [], "status": "x" * 9999})) as (_, model):
        with pytest.raises(IncompleteResponseError, match=r"ended as x{80}$"):
            await model.chat(GO)
