"""One request to the model, and the tools that it asks for."""

import os
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import trio
from attrs import evolve
from trio.lowlevel import checkpoint_if_cancelled

from .._ledger import facts
from .._ledger.entries import CLEAN_ENDS, RoundEntry, RunEntry
from .._ledger.facts import Key, Lender
from .._models.protocol import ask, count, lent_nursery
from .._tools.toolbox import Toolbox
from .._vocabulary import errors, events
from .._vocabulary.assembly import ResponseBuilder
from .._vocabulary.chunks import ChatChunk
from .._vocabulary.deltas import ToolCallDelta
from .._vocabulary.messages import AssistantMessage, Text, Thinking, ToolCall
from .._vocabulary.requests import ChatRequest, ChatResponse
from .answers import check_not_cut_off
from .call import Call
from .checks import HeldForModeration, Take
from .handoffs import is_transfer
from .plan import Plan
from .tool_run import ToolRun


class Round:
    """No chunk is looked at before `cleared` is set, and no tool starts early unless it `may`.

    `text_start` is where its text begins in the stream.
    """

    _builder: ResponseBuilder | None = None
    _streamed: ChatResponse | None = None  # The last response that the model itself gave.
    _withheld: tuple[str, ...] = ()
    _idle: trio.Event | None = None
    _active = 0
    _holds_back = False
    _is_sequential = False

    def __init__(
        self,
        call: Call[Any],
        plan: Plan,
        toolbox: Toolbox,
        key: Key,
        lender: Lender,
        cleared: trio.Event | None = None,
        *,
        may_start_early: bool = False,
    ) -> None:
        self._call, self._plan, self._all_tools, self.key = call, plan, toolbox, key
        self._toolbox, self._lender = toolbox, lender
        self._cleared, self._may_start_early = cleared, may_start_early
        self.holds_text = bool(
            plan.output_guardrails or (plan.output_validator and not plan.output)
        )
        self.text_start = call.channel.text_sent if call.channel else 0
        self._positions: dict[int, int] = {}
        self._launched: set[int] = set()
        self._queue: list[RunEntry] = []

    @property
    def entry(self) -> RoundEntry:
        return self._call.log.ledger.round(self.key)

    @property
    def has_sent_text(self) -> bool:
        return self._call.channel is not None and self._call.channel.text_sent > self.text_start

    @property
    def can_start_over(self) -> bool:
        return not (self.has_sent_text or self._launched)

    # Asking.

    async def ask(self, request: ChatRequest) -> ChatResponse:
        """The response, with a distinct id on each tool call. It is recorded unless cut off."""
        call = self._call
        await checkpoint_if_cancelled()
        proceed: Callable[[ChatRequest], Awaitable[ChatResponse]] = self._ask_model
        for around in reversed(self._plan.around_request):
            proceed = partial(_through, around, call, proceed)
        response = await proceed(request)
        if self._cleared is not None and not self._cleared.is_set():
            await self._cleared.wait()
        if self._plan.around_request:
            await self._take_from_middleware(response)
        check_not_cut_off(self._plan, response)
        tool_calls, runs = response.tool_calls, self.entry.runs
        late = [at for at in range(len(tool_calls)) if at not in runs]
        if tool_calls:
            response = self._with_our_ids(response, tool_calls)
        self.record(response, with_text=not self.holds_text)
        if late and call.wants_events and response.finish_reason in CLEAN_ENDS:
            await call.emit(*[events.CompleteToolCall(runs[at].request) for at in late])
        return response

    def record(self, response: ChatResponse, *, with_text: bool) -> None:
        message = response.message if with_text else with_text_of(response, "").message
        self._call.log.add(
            facts.Responded(self.key, message, response.finish_reason, self._withheld)
        )
        self._builder = self._streamed = None

    async def _ask_model(self, request: ChatRequest) -> ChatResponse:
        call = self._call
        if self._builder is not None:
            await self._start_over()
        if self._plan.around_request:
            offered = {spec.name for spec in request.tools}
            self._withhold([name for name in self._all_tools.by_name if name not in offered])
        streams = call.channel is not None or "on_chunk" in call.observer.hooks
        self._streamed = await ask(self._plan.model, request, self._stream if streams else None)
        return self._streamed

    def _withhold(self, names: Sequence[str]) -> None:
        """A tool that middleware has taken out of the request does not run."""
        self._withheld, self._toolbox = tuple(names), self._all_tools
        if names:
            tools = [it for name, it in self._all_tools.by_name.items() if name not in names]
            self._toolbox = Toolbox(tools, has_approver=True)

    async def _start_over(self) -> None:
        if not self.can_start_over:
            error = errors.UsageError(
                "middleware cannot replace or repeat a response once its text is delivered or one "
                "of its tools has started"
            )
            self._call.fail(error)
            raise error
        had_begun = self._builder is not None and bool(self._builder.message().parts)
        self._builder, self._positions = None, {}
        self._call.log.add(facts.Asked(self.key))
        if had_begun:
            await self._call.emit(events.RoundRestarted())

    async def _take_from_middleware(self, response: object) -> None:
        if not isinstance(response, ChatResponse):
            raise errors.UsageError(
                f"around_request gave a {type(response).__name__}, not a ChatResponse"
            )
        if self._streamed is None or response.message != self._streamed.message:
            if self._builder is not None:
                await self._start_over()
            if self._call.channel is not None:
                self._builder = ResponseBuilder()
                await self._take(ChatChunk.from_response(response))

    async def _stream(self, request: ChatRequest) -> ChatResponse:
        self._builder = builder = ResponseBuilder()
        try:
            if self._cleared is None or self._cleared.is_set():
                await self._read(request, self._take)
            else:
                held = HeldForModeration(self._cleared, self._take, self._call.limits.buffer)
                self._call.spawn(held.release, "held for moderation")
                async with held:
                    await self._read(request, held.take)
            if builder.finish is None:
                raise errors.IncompleteResponseError("the model's stream ended with no Finish")
        except BaseException:  # What the vendor has reported so far is billed all the same.
            origin = builder.origin
            await count(self._plan.model, request, builder.usage, origin.provider, origin.model)
            raise
        return builder.response()

    async def _read(self, request: ChatRequest, take: Take) -> None:
        loan = lent_nursery.set(self._call.nursery)
        async with self._plan.model.stream(request) as chunks:
            lent_nursery.reset(loan)  # Tools start from here, and their tasks may outlive the call.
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
        news: list[object] = []
        whole: list[RunEntry] = []
        shown = (str, events.PartialThinking, events.RawEvent) if call.wants_events else (str,)
        for kind, alike in groupby(deltas, type):
            if kind is ToolCallDelta:
                for delta in alike:
                    builder.add(delta)
                    if (run := self._grow_call(builder, delta, news)) is not None:
                        whole.append(run)
                continue
            same = list(alike)
            builder.extend(["".join(same)] if kind is str else same)
            # Thinking and raw events too can quote what an output guardrail would refuse.
            if not self.holds_text and issubclass(kind, shown):
                news += same
        if news and call.channel is not None:
            await call.channel.send(news)
        if builder.finish is None and self._may_start_early:
            for run in filter(self._is_safe_early, whole):
                self._launch(run)

    def _grow_call(
        self, builder: ResponseBuilder, delta: ToolCallDelta, news: list[object]
    ) -> RunEntry | None:
        """The tool call's run, if this delta has made it whole."""
        draft, wants_events = builder.drafts[delta.index], self._call.wants_events
        position, runs = (
            self._positions.setdefault(delta.index, len(self._positions)),
            self.entry.runs,
        )
        if wants_events:
            news.append(events.PartialToolCall(position, draft.id, draft.name, delta.arguments))
        if position in runs or not (draft.name and draft.is_whole()):
            return None
        request = self._admit(draft.call())
        self._call.log.add(facts.ToolRequested((*self.key, position), request))
        if wants_events:
            news.append(events.CompleteToolCall(request))
        return runs[position]

    def _admit(self, request: ToolCall) -> ToolCall:
        """Count it, and give it an id that no other has in this round, or in another call here."""
        for call in self._call.lineage():
            call.tool_calls += 1
            if call.tool_calls > call.limits.tool_calls:
                limit = call.limits.tool_calls
                raise errors.LimitError(f"the call passed Limits.tool_calls ({limit})")
        ids = self._call.log.tool_call_rounds
        taken = ids.get(request.id)
        if not request.id or (taken and not self._may_share_ids_with(taken)):
            request = evolve(request, id=f"call_{os.urandom(12).hex()}")
        ids[request.id] = self.entry
        return request

    def _may_share_ids_with(self, round: RoundEntry) -> bool:
        """Some models number each round's calls anew. A decision by id must mean one tool call."""
        is_earlier = round is not self.entry and round.key[:-1] == self.key[:-1]
        return is_earlier and not any(run.waiting for run in round.runs.values())

    def _with_our_ids(self, response: ChatResponse, tool_calls: list[ToolCall]) -> ChatResponse:
        runs, ids = self.entry.runs, []
        for position, tool_call in enumerate(tool_calls):
            ours = runs[position].request if position in runs else self._admit(tool_call)
            if ours.arguments != tool_call.arguments:
                raise errors.ModelError(
                    f"the arguments of {tool_call.name} went on after their end"
                )
            ids.append(ours.id)
        if ids == [tool_call.id for tool_call in tool_calls]:
            return response
        parts = [
            evolve(part, id=ids.pop(0)) if type(part) is ToolCall else part
            for part in response.message.parts
        ]
        return evolve(response, message=evolve(response.message, parts=parts))

    def note_progress(self) -> None:
        """Add the response so far to the ledger."""
        if self._builder is None:
            return
        message, known = self._builder.message(), self.entry.parts
        parts = [
            part
            for part in message.parts
            if (type(part) is Text and not self.holds_text)
            or (type(part) is Thinking and (part.signature or part.extra))
        ]
        pairs = enumerate(zip(parts, known, strict=False))
        same = next((at for at, (new, old) in pairs if new != old), len(known))
        if parts[same:] or message.provider != self.entry.provider:
            news = AssistantMessage(parts[same:], provider=message.provider)
            self._call.log.add(facts.Responding(self.key, same, news))

    # Its tools.

    def _concurrency(self, run: RunEntry) -> int | None:
        """From a `sequential` tool on, the round's tools run one at a time."""
        tool = self._toolbox.by_name.get(run.request.name)
        self._is_sequential |= tool is not None and tool.sequential
        return 1 if self._is_sequential else self._call.limits.tool_concurrency

    def _is_safe_early(self, run: RunEntry) -> bool:
        tool = self._toolbox.by_name.get(run.request.name)
        in_turn = self._concurrency(run) != 1 or len(self._launched) == run.key[-1]
        safe = tool is not None and (self._plan.eager_tools or tool.read_only or tool.compensator)
        # After a crash, the next agent would not know what else this one was about to ask for.
        return bool(in_turn and safe) and not is_transfer(run.request.name)

    def _launch(self, run: RunEntry) -> None:
        self._launched.add(run.key[-1])
        limit = self._concurrency(run)
        if limit is not None and self._active >= limit:
            return self._queue.append(run)
        self._active += 1
        self._call.spawn(partial(self._run_from, run), run.request.name)

    async def _run_from(self, run: RunEntry) -> None:
        """Run one tool, and then any that `Limits.tool_concurrency` has kept waiting."""
        while True:
            await ToolRun(self._call, self._plan, self._toolbox, run, self._lender).run()
            self._call.park_if_idle()
            if self._concurrency(run) == 1 and not _is_done(run):
                self._queue.clear()  # They run strictly in order, so they wait with it.
                self._may_start_early, self._holds_back = False, True
            if self._queue:
                await trio.lowlevel.checkpoint()
            if not self._queue or (self._is_sequential and self._active > 1):
                break
            run = self._queue.pop(0)
        self._active -= 1
        if not self._active and self._idle is not None:
            self._idle.set()

    async def run_tools(self) -> bool:
        """Start the tools that waited for the round's clean end. Gives whether all are done."""
        entry = self.entry
        if entry.response is not None and entry.response.withheld:
            self._withhold(entry.response.withheld)
        for run in entry.runs_to_finish():
            if not (_is_done(run) or run.key[-1] in self._launched or self._holds_back):
                self._launch(run)
        await self.wait_for_tools()
        return all(map(_is_done, entry.runs_to_finish()))

    async def wait_for_tools(self) -> None:
        if self._active:
            self._idle = trio.Event()
            await self._idle.wait()


def _is_done(run: RunEntry) -> bool:
    return run.message is not None or run.stopped


async def _through(
    around: Callable[..., Awaitable[ChatResponse]],
    call: Call[Any],
    proceed: object,
    request: ChatRequest,
) -> ChatResponse:
    return await around(request, call.invocation, proceed)


def with_text_of(response: ChatResponse, text: str) -> ChatResponse:
    """The response with `text` as all that the model said."""
    if text == response.text and text:
        return response
    parts = [part for part in response.message.parts if type(part) is not Text]
    message = evolve(response.message, parts=[*parts, Text(text)] if text else parts)
    return evolve(response, message=message)
