from contextlib import asynccontextmanager

import pytest
import trio

from tests.support.protocols import ANTHROPIC
from tests.support.requests import request
from tests.support.server import STALL
from tests.support.trips import MODES
from trio_agents import Agent, ModelError, Usage
from trio_agents.routing import Hedge
from trio_agents.testing import Pause, ScriptedModel


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("first", "second", "output", "seconds", "requests"),
    [
        ([Pause(0.5), "a", Pause(9), "!"], "b", "a!", 9.5, 1),
        ([Pause(9), "a"], [Pause(2), "b"], "b", 3, 2),
        ([Pause(2), "a"], [Pause(9), "b"], "a", 2, 2),
        ([Usage(5), Pause(9), "a"], "b", "b", 1, 2),
        ([Pause(2), ModelError("down")], [Pause(3), "b"], "b", 4, 2),
        ([Pause(5), "a"], ModelError("down"), "a", 5, 2),
    ],
)
async def test_the_first_content_wins(
    mode, first, second, output, seconds, requests, autojump_clock
):
    model = ScriptedModel(first, second)
    result = await mode(Agent(Hedge(model, delay=1)), "go", [])
    assert (result.output, trio.current_time(), len(model.requests)) == (output, seconds, requests)
    assert model.open_streams == 0


async def test_the_loser_is_cancelled_while_the_winner_streams():
    stalls = ANTHROPIC.stream(*ANTHROPIC.unfinished(), STALL)
    async with ANTHROPIC.served(stalls) as (server, slow):

        class Backup(ScriptedModel):
            @asynccontextmanager
            async def stream(self, request):
                while not server.requests:  # noqa: ASYNC110
                    await trio.sleep(0.001)
                async with super().stream(request) as chunks:
                    yield chunks

        async with Hedge(slow, Backup("quick"), delay=0).stream(request()) as chunks:
            await server.all_closed()
            assert (await anext(chunks)).text == "quick"


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("answers", "notes"),
    [
        ([ModelError("one")], 0),
        ([[Pause(2), ModelError("one")], [Pause(2), ModelError("two")]], 1),
        ([["Half", ModelError("one")]], 0),
    ],
)
async def test_one_error_comes_out_as_itself(mode, answers, notes, autojump_clock):
    model = ScriptedModel(*answers)
    with pytest.raises(ModelError, match="one") as caught:
        await mode(Agent(Hedge(model, delay=1)), "go", [])
    assert len(model.requests) == len(answers)
    assert not notes or "two" in caught.value.__notes__[-1]


async def test_an_error_in_the_readers_block_comes_out_as_itself():
    model = ScriptedModel(["a", "b"])
    with pytest.raises(KeyError):
        async with Hedge(model, delay=1).stream(request()):
            raise KeyError
    assert model.open_streams == 0


async def test_a_stream_may_hold_tasks_of_its_own(autojump_clock):
    class WithNursery(ScriptedModel):
        @asynccontextmanager
        async def stream(self, request):
            async with trio.open_nursery() as nursery, super().stream(request) as chunks:
                nursery.start_soon(trio.sleep_forever)
                yield chunks
                nursery.cancel_scope.cancel()

    model = WithNursery([Pause(9), "a"], ["b", Pause(1), "c"])
    assert (await Hedge(model, delay=1).chat(request())).text == "bc"
