"""Tools beside an output schema, where the schema is a grammar that admits no tool call.

The model is first asked with its tools and no schema. If it calls a tool, that is the response.
If it answers, the answer is a draft, and it is asked again with the schema and no tools.
"""

import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Self

from attrs import evolve

from .._vocabulary.chunks import ChatChunk
from .._vocabulary.deltas import ToolCallDelta
from .._vocabulary.json import loads
from .._vocabulary.messages import AssistantMessage, UserMessage
from .._vocabulary.requests import ChatRequest, ChatResponse, Usage
from .output_modes import json_instruction
from .protocol import Begun, ChunkStream

_WRITTEN_CALL = re.compile(r'<tool_call>|<function=|\[TOOL_CALLS\]|"name":.{,200}"arguments":')


async def chat_in_two_steps(
    chat: Callable[[ChatRequest], Awaitable[ChatResponse]], request: ChatRequest
) -> ChatResponse:
    draft = await chat(evolve(request, output=None))
    if (second := _second_request(request, draft)) is None:
        return draft
    answer = await chat(second)
    return evolve(answer, usage=draft.usage + answer.usage)


@asynccontextmanager
async def stream_in_two_steps(
    stream: Callable[[ChatRequest], ChunkStream], request: ChatRequest
) -> AsyncIterator[AsyncIterator[ChatChunk]]:
    """No reader sees a draft, so entry waits for a tool call or for the answer."""
    held = ChatChunk()
    async with stream(evolve(request, output=None)) as chunks:
        async for chunk in chunks:
            held += chunk
            if ToolCallDelta in map(type, chunk.deltas):
                yield Begun(held, chunks)
                return
    draft = held.to_response()
    if (second := _second_request(request, draft)) is None:
        yield Begun(held)
        return
    async with stream(second) as chunks:
        yield Begun(ChatChunk([draft.usage]), _WithUsage(chunks, draft.usage))


def _second_request(request: ChatRequest, draft: ChatResponse) -> ChatRequest | None:
    """None if the first response stands: it is a call, a failure, or already the answer."""
    assert request.output is not None
    if draft.finish_reason != "stop" or _is_the_answer(request, draft.text):
        return None
    if _WRITTEN_CALL.search(draft.text):
        return None  # An answer made from this would lack the tool's result. The agent asks again.
    more = AssistantMessage(draft.text), UserMessage(json_instruction(request.output))
    settings = evolve(request.settings, tool_choice=None, provider_tools=None)
    return evolve(request, messages=[*request.messages, *more], tools=(), settings=settings)


def _is_the_answer(request: ChatRequest, text: str) -> bool:
    assert request.output is not None
    if [type(it) for it in request.messages[-2:]] == [AssistantMessage, UserMessage]:
        return False  # It may correct an invalid answer, and only the grammar makes sure of that.
    try:
        value = loads(text)
    except ValueError:
        return False
    schema = request.output.schema
    required, known = set(schema.get("required", ())), schema.get("properties", {}).keys()
    return type(value) is dict and required <= value.keys() <= known


class _WithUsage:
    """Adds the draft's tokens to each running total."""

    def __init__(self, chunks: AsyncIterator[ChatChunk], spent: Usage) -> None:
        self._chunks = chunks
        self._spent = spent

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ChatChunk:
        deltas = (await anext(self._chunks)).deltas
        return ChatChunk([self._spent + it if type(it) is Usage else it for it in deltas])
