"""What comes out of a call on a durable store, where two things meet."""

import pytest
import trio

from tests.durable.world import by_round
from trio_agents import Agent, ChatChunk
from trio_agents._runtime.reader import channel_of
from trio_agents.testing import Pause, ScriptedModel, tool_call


async def test_an_error_beside_a_cancellation_in_a_tools_nursery_comes_out_alone(file):
    async def fail_on_the_way_out():
        try:
            await trio.sleep_forever()
        finally:
            raise OSError("not closed")

    async def work() -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(fail_on_the_way_out)
            scope.cancel()
            await trio.sleep_forever()

    async with file.store() as store:
        agent = Agent(by_round(tool_call("work")), tools=[work], store=store)
        with pytest.raises(ExceptionGroup) as caught, trio.CancelScope() as scope:
            await agent.run("go")
    assert ([type(it) for it in caught.value.exceptions], file.open_rows()) == ([OSError], 0)


async def test_text_that_an_edge_takes_in_bulk_counts_as_read(file):
    model = ScriptedModel([ChatChunk(["a", "b"]), Pause(1000)])
    async with file.store() as store:
        async with Agent(model, store=store).stream_text("go", conversation="c") as pieces:
            assert [await anext(pieces), channel_of(pieces).take()] == ["a", "b"]
        assert (await store.read("c"))[-1].text == "ab"
