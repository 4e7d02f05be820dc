"""Ollama answers a prompt that it has cut short as if nothing were wrong."""

import pytest

from tests.support.protocols import CHAT
from tests.support.trips import MODES
from trio_agents import Agent, ContextLengthError


@pytest.mark.parametrize("mode", MODES)
async def test_an_answer_to_fewer_tokens_than_words_is_an_error(mode):
    async with CHAT.served(CHAT.answer("Yes."), profile="ollama") as (_, model):
        assert (await mode(Agent(model), "word " * 200, [])).output == "Yes."
        with pytest.raises(ContextLengthError, match="only 10 tokens of a prompt of 300 words"):
            await mode(Agent(model), "word " * 300, [])
