"""Promise 9: half an answer is never a short success."""

import pytest

from tests.support.scripts import BOOK
from tests.support.trips import MODES, Ledger, assert_valid, by_text
from trio_agents import (
    Agent,
    ChatChunk,
    IncompleteAnswerError,
    IncompleteResponseError,
    ModelSettings,
    ToolCall,
)
from trio_agents.deltas import Finish
from trio_agents.testing import Pause, ScriptedModel


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("reason", ["length", "content_filter", "refusal"])
async def test_a_cut_off_answer_is_an_error(mode, reason):
    ledger = Ledger()
    cut = ["Half", ToolCall("id", "book", None, '{"item": "b'), Finish(reason)]
    agent = Agent(ScriptedModel(BOOK, cut, repeat=True), tools=[ledger.book])
    with pytest.raises(IncompleteAnswerError) as caught:
        await mode(agent, "go", [], settings=ModelSettings(max_tokens=5))
    assert (caught.value.text, ledger.ran, ledger.undone) == ("Half", ["a"], ["a"])
    result = await mode(agent, "go", [], accept_incomplete=True)
    assert (result.output, result.finish_reason) == ("Half", reason)
    assert_valid(result.messages)


@pytest.mark.parametrize("level", ["model", "agent", "call", None])
async def test_a_token_limit_that_the_caller_set_is_no_error(level):
    at = {level: ModelSettings(max_tokens=5)}
    model = ScriptedModel(["Half", Finish("length")], settings=at.get("model"))
    call = Agent(model, settings=at.get("agent")).run("go", settings=at.get("call"))
    if level is None:
        with pytest.raises(IncompleteAnswerError):
            await call
    else:
        assert (await call).finish_reason == "length"


async def test_a_stream_of_ones_own_that_just_ends_is_cut_off():
    class Abrupt(ScriptedModel):
        def stream(self, request):
            return self

        def __aiter__(self):
            self.chunks = [ChatChunk("half")]
            return self

        async def __anext__(self):
            if not self.chunks:
                raise StopAsyncIteration
            return self.chunks.pop()

    with pytest.raises(IncompleteResponseError):
        await by_text(Agent(Abrupt()), "go", [])


async def test_an_accepted_cut_off_waits_for_the_tools_that_had_started(autojump_clock):
    ledger = Ledger(seconds=3)
    agent = Agent(ScriptedModel([BOOK, Pause(1), Finish("length")]), tools=[ledger.book])
    result = await MODES[2](agent, "go", [], accept_incomplete=True)
    assert (result.messages[-1].text, ledger.standing) == ("booked a", ["a"])
