"""Models of one's own, alone and in each wrapper."""

from contextlib import asynccontextmanager
from enum import StrEnum
from functools import partial

import pytest

from tests.support.trips import MODES, by_text
from trio_agents import Agent, AssistantMessage, ChatChunk, ChatResponse, Listener
from trio_agents.deltas import Finish
from trio_agents.routing import Fallback, Hedge, Limiter
from trio_agents.testing import ScriptedModel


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


class Label(StrEnum):
    SPAM = "spam"


class Classifier:
    async def chat(self, request):
        return ChatResponse(AssistantMessage(Label.SPAM))


@pytest.mark.parametrize(
    "model", [Classifier(), ScriptedModel(Label.SPAM), ScriptedModel(ChatChunk(Label.SPAM))]
)
async def test_text_of_a_subclass_of_str_reaches_the_reader(model):
    result = await by_text(Agent(model), "hi", received := [])
    assert (received, result.output) == (["spam"], "spam")


@pytest.mark.parametrize("mode", MODES)
async def test_listeners_are_given_the_model_itself(mode):
    class Watching(Listener):
        def on_model(self, invocation, model):
            seen.append(model)

    seen, model = [], Classifier()
    await mode(Agent(model, listeners=[Watching()]), "hi", [])
    assert seen == [model]
