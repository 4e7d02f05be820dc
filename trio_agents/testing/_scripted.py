"""A model that says what a test tells it to."""

import itertools
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any, Self, TypeAlias

import trio
from attrs import frozen

from .._models.output_modes import OutputMode
from .._models.protocol import whole_answer
from .._vocabulary.chunks import ChatChunk
from .._vocabulary.deltas import Delta, Finish, ToolCallDelta
from .._vocabulary.json import dumps
from .._vocabulary.messages import ToolCall
from .._vocabulary.requests import NO_SETTINGS, ChatRequest, ChatResponse, ModelSettings


@frozen
class Pause:
    """A delay in a scripted answer, on Trio's clock."""

    seconds: float


Step: TypeAlias = Delta | ToolCall | ChatChunk | Pause | BaseException
Answer: TypeAlias = Step | list[Step] | tuple[Step, ...]


def tool_call(name: str, /, **arguments: Any) -> ToolCall:
    """A step that calls a tool. The model gives it an id."""
    return ToolCall("", name, arguments)


class ScriptedModel:
    """Gives its answers in order, one for each request, and records the `requests`.

    An answer is a step or a list of steps, each of which is one chunk: text, a `tool_call`,
    any other delta, a `Pause`, or an exception to raise. It ends with a `Finish` unless it has
    one. An answer may also be a function of the request. With `repeat`, the script starts over
    when it runs out.
    """

    name = "scripted"
    output_mode: OutputMode = "native"

    def __init__(
        self,
        *answers: Answer | Callable[[ChatRequest], Answer],
        repeat: bool = False,
        settings: ModelSettings | None = None,
    ) -> None:
        self.requests: list[ChatRequest] = []
        self.open_streams = 0
        self.settings = settings or NO_SETTINGS
        self._answers = itertools.cycle(answers) if repeat else iter(answers)
        self._ids = itertools.count(1)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        """There is nothing to close."""

    async def chat(self, request: ChatRequest) -> ChatResponse:
        return await whole_answer(self.stream(request))

    @asynccontextmanager
    async def stream(self, request: ChatRequest) -> AsyncIterator[AsyncIterator[ChatChunk]]:
        await trio.lowlevel.checkpoint_if_cancelled()
        self.requests.append(request)
        answer = next(self._answers, None)
        if answer is None:
            raise AssertionError(f"the script has no answer for request {len(self.requests)}")
        if callable(answer):
            answer = answer(request)
        self.open_streams += 1
        try:
            chunks = _Playback(answer if isinstance(answer, list | tuple) else [answer], self._ids)
            chunks.first = await anext(chunks)
            yield chunks
        finally:
            self.open_streams -= 1


class _Playback:
    def __init__(self, steps: Iterable[Step], ids: "itertools.count[int]") -> None:
        self.first: ChatChunk | None = None
        self._steps = enumerate(steps)
        self._ids = ids
        self._finished = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ChatChunk:
        if (chunk := self.first) is not None:
            self.first = None
            return chunk
        await trio.lowlevel.checkpoint()
        for position, step in self._steps:
            if isinstance(step, Pause):
                await trio.sleep(step.seconds)
                continue
            if isinstance(step, BaseException):
                raise step
            if isinstance(step, ToolCall):
                text = (
                    step.raw_arguments if step.arguments is None else dumps(step.arguments).decode()
                )
                id = step.id or f"call_{next(self._ids)}"
                # Negative, so that it cannot meet the index of a delta in the script.
                step = ToolCallDelta(-1 - position, text, id, step.name, step.extra)
            if not isinstance(step, ChatChunk):
                step = ChatChunk(step if isinstance(step, str) else [step])
            self._finished = self._finished or any(type(d) is Finish for d in step.deltas)
            return step
        if self._finished:
            raise StopAsyncIteration
        self._finished = True
        return ChatChunk([Finish()])
