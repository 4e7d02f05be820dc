"""One request to the model, and the tools that it asks for."""

import os
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any

import trio
from attrs import evolve
from trio.lowlevel import checkpoint_if_cancelled

from .._models.protocol import ask
from .._tools.toolbox import Toolbox
from .._vocabulary.assembly import ResponseBuilder
from .._vocabulary.chunks import ChatChunk
from .._vocabulary.deltas import ToolCallDelta
from .._vocabulary.errors import IncompleteResponseError, LimitError, ModelError
from .._vocabulary.events import CompleteToolCall, PartialThinking, PartialToolCall, RawEvent
from .._vocabulary.messages import AssistantMessage, Text, ToolCall
from .._vocabulary.requests import ChatRequest, ChatResponse
from .call import Call
from .checks import HeldForModeration, Take
from .plan import Plan
from .tool_run import ToolRun

# A provider that has "paused" its own tools goes on when it is sent its response back.
CLEAN_ENDS = ("stop", "tool_calls", "paused")


class Round:
    """`runs` has the tool calls by position. `text_start` is where its text begins in the stream.

    No chunk is looked at before `cleared` is set, and no tool starts unless `may_run_tools`.
    """

    def __init__(
        self,
        call: Call[Any],
        plan: Plan,
        toolbox: Toolbox,
        number: int,
        cleared: trio.Event | None,
    ) -> None:
        self.runs: dict[int, ToolRun] = {}
        self.response: ChatResponse | None = None
        self.text_start = call.channel.text_sent if call.channel else 0
        self.may_run_tools = number < call.limits.rounds
        self.restored = self.rejected = False
        self._call = call
        self._plan = plan
        self._toolbox = toolbox
        self.number = number
        self._cleared = cleared
        self.holds_text = bool(plan.output_guardrails)
        self._builder: ResponseBuilder | None = None
        self._positions: dict[int, int] = {}
        self._ids: set[str] = set()
        self._queue: list[ToolRun] = []
        self.launched: set[int] = set()
        self._active = 0
        self._idle: trio.Event | None = None

    async def ask(self, request: ChatRequest) -> ChatResponse:
        """The response, with a distinct id on each tool call."""
        call = self._call
        await checkpoint_if_cancelled()
        streams = call.channel is not None or "on_chunk" in call.observer.hooks
        response = await ask(self._plan.model, request, self._stream if streams else None)
        if self._cleared is not None and not self._cleared.is_set():
            await self._cleared.wait()
        if tool_calls := response.tool_calls:
            late = [self._admit(at, it) for at, it in enumerate(tool_calls) if at not in self.runs]
            for position, tool_call in enumerate(tool_calls):
                if self.runs[position].request.arguments != tool_call.arguments:
                    raise ModelError(f"the arguments of {tool_call.name} went on after their end")
            response = self._with_our_ids(response, tool_calls)
            if call.wants_events and response.finish_reason in CLEAN_ENDS:
                await call.emit(*[CompleteToolCall(run.request) for run in late])
        self.response, self._builder = response, None
        return response

    async def _stream(self, request: ChatRequest) -> ChatResponse:
        self._builder = builder = ResponseBuilder()
        if self._cleared is None or self._cleared.is_set():
            await self._read(request, self._take)
        else:
            async with HeldForModeration(self._call, self._cleared, self._take) as held:
                await self._read(request, held.take)
        if builder.finish is None:
            raise IncompleteResponseError("the model's stream ended with no Finish")
        return builder.response()

    async def _read(self, request: ChatRequest, take: Take) -> None:
        async with self._plan.model.stream(request) as chunks:
            async for chunk in chunks:
                await take(chunk)
                await checkpoint_if_cancelled()

    async def _take(self, chunk: ChatChunk) -> None:
        call, channel, builder = self._call, self._call.channel, self._builder
        assert builder is not None
        if channel is not None and not channel.began:
            channel.begin()
        if call.observer.hooks:
            call.observer.notify("on_chunk", chunk)
        deltas: Sequence[Any] = chunk.deltas
        try:
            text = "".join(deltas)
        except TypeError:
            await self._take_mixed(builder, deltas)
        else:
            builder.add(text)
            if channel and not self.holds_text and not channel.offer_text(deltas, len(text)):
                await channel.send(deltas)

    async def _take_mixed(self, builder: ResponseBuilder, deltas: Sequence[Any]) -> None:
        call = self._call
        events: list[object] = []
        whole: list[int] = []
        shown = (str, PartialThinking, RawEvent) if call.wants_events else (str,)
        for kind, alike in groupby(deltas, type):
            if kind is ToolCallDelta:
                for delta in alike:
                    builder.add(delta)
                    if (position := self._grow_call(builder, delta, events)) is not None:
                        whole.append(position)
                continue
            same = list(alike)
            builder.extend(["".join(same)] if kind is str else same)
            # Thinking and raw events too can quote what an output guardrail would refuse.
            if not self.holds_text and issubclass(kind, shown):
                events += same
        if events and call.channel is not None:
            await call.channel.send(events)
        if builder.finish is None:
            for position in whole:
                if self._may_start_early(position):
                    self._launch(position)

    def _grow_call(
        self, builder: ResponseBuilder, delta: ToolCallDelta, events: list[object]
    ) -> int | None:
        """The tool call's position, if this delta has made it whole."""
        draft, wants_events = builder.drafts[delta.index], self._call.wants_events
        position = self._positions.setdefault(delta.index, len(self._positions))
        if wants_events:
            events.append(PartialToolCall(position, draft.id, draft.name, delta.arguments))
        if position in self.runs or not (draft.name and draft.is_whole()):
            return None
        run = self._admit(position, draft.call())
        if wants_events:
            events.append(CompleteToolCall(run.request))
        return position

    def _admit(self, position: int, request: ToolCall) -> ToolRun:
        for call in self._call.lineage():
            call.tool_calls += 1
            if call.tool_calls > call.limits.tool_calls:
                raise LimitError(f"the call passed Limits.tool_calls ({call.limits.tool_calls})")
        if not request.id or request.id in self._ids:
            request = evolve(request, id=f"call_{os.urandom(12).hex()}")
        self._ids.add(request.id)
        run = self.runs[position] = ToolRun(
            self._call, self._plan, request, f"{self.number}.{position}"
        )
        return run

    def _with_our_ids(self, response: ChatResponse, tool_calls: list[ToolCall]) -> ChatResponse:
        ids = [self.runs[position].request.id for position in range(len(tool_calls))]
        if ids == [tool_call.id for tool_call in tool_calls]:
            return response
        parts = [
            evolve(part, id=ids.pop(0)) if type(part) is ToolCall else part
            for part in response.message.parts
        ]
        return evolve(response, message=evolve(response.message, parts=parts))

    def _may_start_early(self, position: int) -> bool:
        tool = self._toolbox.by_name.get(self.runs[position].request.name)
        in_turn = self._call.limits.tool_concurrency != 1 or len(self.launched) == position
        safe = tool is not None and (self._plan.eager_tools or tool.read_only or tool.compensator)
        return bool(self.may_run_tools and in_turn and safe)

    def _launch(self, position: int) -> None:
        self.launched.add(position)
        self._queue.append(self.runs[position])
        limit = self._call.limits.tool_concurrency
        if limit is None or self._active < limit:
            self._active += 1
            run = self._queue.pop(0)
            self._call.spawn(partial(self._run_from, run), run.request.name)

    async def _run_from(self, run: ToolRun) -> None:
        """Run one tool, and then any that `Limits.tool_concurrency` has kept waiting."""
        await run.run(self._toolbox)
        while self._queue:
            await trio.lowlevel.checkpoint()
            if self._queue:
                await self._queue.pop(0).run(self._toolbox)
        self._active -= 1
        if not self._active and self._idle is not None:
            self._idle.set()

    async def run_tools(self) -> None:
        """Start the tools that waited for the round's clean end, and wait for all of them."""
        for position in sorted(self.runs.keys() - self.launched):
            self._launch(position)
        await self.wait_for_tools()
        self._call.journal.park_if_held(self._call)

    async def resume(self, toolbox: Toolbox) -> None:
        """Finish a round that was restored from a journal."""
        self._toolbox = toolbox
        await self.run_tools()

    async def wait_for_tools(self) -> None:
        if self._active:
            self._idle = trio.Event()
            await self._idle.wait()

    def replace_text(self, text: str) -> ChatResponse:
        """Make `text` all that the model said in this round."""
        assert self.response is not None
        message = self.response.message
        parts = [part for part in message.parts if type(part) is not Text]
        message = evolve(message, parts=[*parts, Text(text)] if text else parts)
        self.response = evolve(self.response, message=message)
        return self.response

    def message_so_far(self) -> AssistantMessage:
        if self.response is not None:
            return self.response.message
        return self._builder.message() if self._builder else AssistantMessage(())
