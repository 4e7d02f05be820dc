"""A model of one's own that an agent takes is taken by each wrapper too."""

from contextlib import asynccontextmanager
from functools import partial

import pytest

from tests.support.trips import by_text
from trio_agents import Agent, ChatChunk
from trio_agents.deltas import Finish
from trio_agents.routing import Fallback, Hedge, Limiter


class Iterable:
    """Its stream is for `async for`, and has no `__anext__`."""

    async def chat(self, request):
        raise AssertionError("it is to be streamed")

    @asynccontextmanager
    async def stream(self, request):
        yield self

    async def __aiter__(self):
        yield ChatChunk("Hel")
        yield ChatChunk(["lo", Finish()])


@pytest.mark.parametrize("wrap", [lambda it: it, Fallback, partial(Hedge, delay=60), Limiter])
async def test_a_stream_need_not_be_its_own_iterator(wrap):
    result = await by_text(Agent(wrap(Iterable())), "hi", received := [])
    assert (received, result.output) == (["Hel", "lo"], "Hello")
