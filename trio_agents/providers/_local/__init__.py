"""A real model on this machine, with no server to set up and no key."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from os import PathLike, fspath
from typing import Any, Self

import trio
from attrs import evolve

from ..._models.output_modes import OutputMode, without_output_schema
from ..._models.protocol import whole_answer
from ..._models.think_tags import ThinkTags
from ..._vocabulary.chunks import ChatChunk
from ..._vocabulary.deltas import Delta, Finish, Origin
from ..._vocabulary.errors import DefinitionError
from ..._vocabulary.requests import NO_SETTINGS, ChatRequest, ChatResponse, ModelSettings, Usage
from .engine import Engine, Replies
from .grammar import grammar_for, has_had_its_rounds, offered_tools
from .parser import CallParser
from .template import render

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
# A small model can repeat itself until its context is full.
DEFAULT_MAX_TOKENS = 2048


def _encode(request: ChatRequest) -> dict[str, Any]:
    settings, grammar = request.settings, grammar_for(request)
    messages = without_output_schema(request, "prompt").messages
    return {
        "messages": render(messages, offered_tools(request), wants_json=request.output is not None),
        "grammar": grammar,
        "grammar_type": grammar and "lark",
        "temperature": settings.temperature or 0,
        "top_p": settings.top_p,
        "max_tokens": settings.max_tokens or DEFAULT_MAX_TOKENS,
        "stop_seqs": settings.stop or None,
        **(settings.extra_body or {}),
    }


class LocalModel:
    """Runs a ChatML model on the CPU, in a child process. It needs the `local` extra.

    `name` is a Hugging Face repository or a folder. Entering the model, or else its first request,
    downloads and loads it, and tells of that on stderr unless `progress=False`. Leaving the last
    block frees its memory. Requests take turns, and cancelling one stops its generation. After
    `tool_rounds` rounds in which a tool succeeded, the model must answer.
    """

    output_mode: OutputMode = "native"

    def __init__(
        self,
        name: str | PathLike[str] = DEFAULT_MODEL,
        *,
        settings: ModelSettings | None = None,
        tool_rounds: int = 1,
        progress: bool = True,
    ) -> None:
        if tool_rounds < 1:
            raise DefinitionError("tool_rounds must be 1 or more")
        self._tool_rounds = tool_rounds
        self.name = fspath(name)
        self.settings = settings or NO_SETTINGS
        self._engine = Engine(self.name, progress=progress)
        self._entered: list[None] = []  # One for each open block, in any thread.

    def __repr__(self) -> str:
        return f"LocalModel({self.name!r})"

    async def __aenter__(self) -> Self:
        await self._engine.start()
        self._entered.append(None)
        return self

    async def __aexit__(self, *exception: object) -> None:
        del self._entered[-1:]
        if not self._entered:
            await self.aclose()

    async def aclose(self) -> None:
        """End the child process, even under cancellation."""
        await self._engine.stop()

    async def chat(self, request: ChatRequest) -> ChatResponse:
        """Ask for a whole answer."""
        return await whole_answer(self.stream(request))

    @asynccontextmanager
    async def stream(self, request: ChatRequest) -> AsyncIterator[AsyncIterator[ChatChunk]]:
        """Ask for a stream. Entry waits for the first chunk, and leaving stops the generation."""
        settings = self.settings | request.settings
        is_free = settings.tool_choice in (None, "auto")
        if is_free and has_had_its_rounds(request.messages, self._tool_rounds):
            settings = evolve(settings, tool_choice="none")
        request = evolve(request, settings=settings)
        parser = CallParser(
            has_tools=bool(offered_tools(request)), json_answer=request.output is not None
        )
        async with self._engine.ask(_encode(request)) as replies:
            origin = Origin("local", self.name, request.settings.max_tokens)
            chunks = _Chunks(replies, parser, origin)
            await chunks.fill()
            yield chunks


class _Chunks:
    def __init__(self, replies: Replies, parser: CallParser, origin: Origin) -> None:
        self._replies, self._parser = replies, parser
        self._deltas: list[Delta] = [origin]
        self._tags = ThinkTags()
        self._finished = False

    async def fill(self) -> None:
        """Wait for one more delta."""
        known = len(self._deltas)
        while len(self._deltas) == known:
            for reply in await self._replies.receive():
                if "text" in reply:
                    self._deltas += self._tags(self._parser.feed(reply["text"]))
                else:
                    reason, self._finished = reply["finish"], True
                    finish = Finish("stop" if reason == "stop" else "length", reason)
                    self._deltas += self._tags(
                        [*self._parser.end(), Usage(*reply["usage"]), finish]
                    )

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ChatChunk:
        await trio.lowlevel.checkpoint_if_cancelled()
        if not self._deltas:
            if self._finished:
                raise StopAsyncIteration
            await self.fill()
        chunk, self._deltas = ChatChunk(self._deltas), []
        return chunk
