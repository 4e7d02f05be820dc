"""Promise 10: an error comes out as itself, with any others attached to it."""

import pytest
import trio
import trio.testing

from tests.support.scripts import book
from tests.support.trips import MODES, Ledger
from trio_agents import Agent, CompensationError
from trio_agents.testing import ScriptedModel, tool_call


@pytest.mark.parametrize("mode", MODES)
async def test_the_first_tool_failure_comes_out_with_the_rest_attached(mode, autojump_clock):
    async def first() -> str:
        await trio.sleep(1)
        raise KeyError("secret")

    async def second() -> str:
        try:
            await trio.sleep_forever()
        finally:
            raise OSError("cleanup")

    agent = Agent(ScriptedModel([tool_call("first"), tool_call("second")]), tools=[first, second])
    with pytest.raises(KeyError) as caught:
        await mode(agent, "go", [], conversation="c")
    assert [type(error) for error in caught.value.other_errors] == [OSError]
    assert repr(caught.value.other_errors[0]) in caught.value.__notes__[0]
    assert "secret" not in repr(await agent.store.read("c"))


async def test_an_error_in_the_block_comes_out_as_itself_or_as_the_cause():
    for undo_fails, kind in (([], ZeroDivisionError), (["a"], CompensationError)):
        ledger = Ledger(undo_fails)
        agent = Agent(ScriptedModel(book("a"), "Done."), tools=[ledger.book])
        with pytest.raises(kind) as caught:
            async with agent.stream_text("go") as pieces:
                await anext(pieces)
                raise ZeroDivisionError
        assert isinstance(caught.value.__cause__ or caught.value, ZeroDivisionError)
        assert ledger.standing == undo_fails


async def test_a_stop_iteration_from_a_tool_is_not_the_end_of_the_stream():
    async def empty() -> str:
        raise StopAsyncIteration

    with pytest.raises(RuntimeError) as caught:
        await MODES[2](Agent(ScriptedModel(tool_call("empty")), tools=[empty]), "go", [])
    assert isinstance(caught.value.__cause__, StopAsyncIteration)


async def test_a_compensation_error_that_names_no_effect_comes_out_as_itself():
    with pytest.raises(CompensationError):
        await Agent(ScriptedModel(CompensationError([]))).run("go")
