"""Turns a call's events into the blocks, rounds and tool calls that both protocols have."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal

from attrs import define, field, frozen

from .._vocabulary import events
from .._vocabulary.json import dumps
from .._vocabulary.messages import AssistantMessage, Citation, Text, ToolCall, ToolResultMessage
from .._vocabulary.results import Result
from ._failures import Refusal
from ._questions import Question

Block = Literal["text", "thinking"]

_EXCERPT = 300


@frozen
class ApprovalAsked:
    """It travels with the call's events, so that it follows the tool call that it is about."""

    call: ToolCall
    id: str


@define(eq=False)
class Shown:
    """A tool call as the client knows it. Models repeat and omit ids, so `id` is our own."""

    id: str
    name: str
    models_id: str
    call: ToolCall | None = None
    has_arguments: bool = False
    answered: bool = False
    # The calls of the agent that this tool runs, by the model's ids, while they have no result.
    waits_for: dict[str, "Shown"] = field(factory=dict)


class Narrator(ABC):
    """It does no I/O: events go in, and `take` gives the bytes that are due.

    Pieces of text that arrive between two takes go out as one.
    """

    headers: ClassVar[Mapping[str, str]] = {}

    def __init__(self, question: Question) -> None:
        self.question = question
        self.id = os.urandom(8).hex()
        self.size = 0
        self.round = 1
        self._count = 0
        self._frames: list[bytes] = []
        self._pieces: list[str] = []
        self._block: tuple[Block, str] | None = None
        self._drafts: dict[int, Shown] = {}
        self._unfinished: dict[Shown, None] = {}
        self._by_identity: dict[int, tuple[ToolCall, Shown]] = {}
        self._root = Shown("", "", "")
        self._model_done = False

    # What each protocol says in its own way.

    @abstractmethod
    def begin(self) -> None: ...
    @abstractmethod
    def _round_edge(self, starts: bool) -> None: ...
    @abstractmethod
    def _block_edge(self, kind: Block, id: str, starts: bool) -> None: ...
    @abstractmethod
    def _block_text(self, kind: Block, id: str, text: str) -> None: ...
    @abstractmethod
    def _tool_start(self, tool: Shown) -> None: ...
    @abstractmethod
    def _tool_arguments(self, tool: Shown, text: str) -> None: ...
    @abstractmethod
    def _tool_whole(self, tool: Shown) -> None: ...
    @abstractmethod
    def _tool_result(self, tool: Shown, message: ToolResultMessage) -> None: ...
    @abstractmethod
    def _aside(self, name: str, value: dict[str, Any]) -> None: ...
    @abstractmethod
    def _finish(self, outcome: Result[Any] | Refusal | None) -> None: ...

    def _approval(self, tool: Shown, id: str) -> None:
        self._about("approval", tool, approval=id)

    def _undone(self, tool: Shown) -> None:
        self._about("undone", tool)

    def _cut_off(self, tool: Shown) -> None:  # noqa: B027
        """The call ended before this tool had a result."""

    def _sources(self, sources: list[dict[str, Any]]) -> None:
        self._aside("sources", {"sources": sources})

    # Output.

    def _new_id(self) -> str:
        self._count += 1
        return f"{self.id}-{self._count}"

    def _send(self, event: dict[str, Any]) -> None:
        self._write(dumps(event))

    def _write(self, data: bytes) -> None:
        self._flush_text()
        self._frames.append(b"data: %s\n\n" % data)
        self.size += len(data)

    def _flush_text(self) -> None:
        if self._pieces and self._block is not None:
            text, self._pieces = "".join(self._pieces), []
            self._block_text(*self._block, text)

    @property
    def is_flowing(self) -> bool:
        """Whether the model is in the middle of text or of a tool call's arguments."""
        return self._block is not None or bool(self._unfinished)

    def take(self) -> bytes:
        self._flush_text()
        frames, self._frames, self.size = self._frames, [], 0
        return b"".join(frames)

    # Input.

    def write(self, kind: Block, text: str) -> None:
        if text:
            if self._block is None or self._block[0] != kind:
                self._end_block()
                self._block = kind, self._new_id()
                self._block_edge(*self._block, True)
            self._pieces.append(text)
            self.size += len(text)

    def _end_block(self) -> None:
        if self._block is not None:
            self._block_edge(*self._block, False)
            self._block = None

    def tell(self, event: object) -> None:
        match event:
            case str(text) | events.PartialResponse(text):
                self.write("text", text)
            case events.PartialThinking(text):
                self.write("thinking", text)
            case events.PartialToolCall(index, id, name, arguments):
                self._draft(index, id, name, arguments)
            case events.IntermediateResponse(response):
                self._end_block()
                self._cite(response.message)
                self._aside("model-done", {"round": self.round})
                self._model_done = True
            case events.RetrievedContents(contents) if contents:
                self._sources([_source(c.source, None, c.text) for c in contents])
            case events.FinalResponse(result):
                if result.messages and isinstance(last := result.messages[-1], AssistantMessage):
                    self._cite(last)
            case _:
                self._tell_of_tool(event, self._root)
        if self._model_done and not self._root.waits_for:
            self._end_round()
            self.round += 1
            self._round_edge(True)

    def _tell_of_tool(self, event: object, parent: Shown) -> None:
        match event:
            case events.CompleteToolCall(call):
                parent.waits_for[call.id] = self._show(call, drafted=parent is self._root)
            case ApprovalAsked(call, id):
                self._approval(self._show(call), id)
            case events.BeforeToolExecution(call):
                self._about("started", self._find(call, parent), parent=parent.id or None)
            case events.ToolProgress(call, progress):
                self._about("progress", self._find(call, parent), progress=progress)
            case events.SubAgentEvent(call, inner):
                self._tell_of_tool(inner, self._find(call, parent))
            case events.AfterToolExecution(execution):
                tool = self._find(execution.call, parent)
                tool.answered = True
                parent.waits_for.pop(execution.call.id, None)
                self._tool_result(tool, execution.message)
            case events.ToolCompensated(call):
                self._undone(self._show(call))

    def _about(self, what: str, tool: Shown, **more: object) -> None:
        arguments = tool.call.arguments if tool.call and what != "progress" else None
        value = {"toolCallId": tool.id, "name": tool.name, "arguments": arguments, **more}
        self._aside(f"tool-{what}", {key: it for key, it in value.items() if it is not None})

    def _draft(self, index: int, id: str, name: str, arguments: str) -> None:
        if (tool := self._drafts.get(index)) is None:
            tool = self._drafts[index] = Shown("", "", id)
        if not tool.id and name and not tool.has_arguments:
            tool.name = name
            self._announce(tool)
            self._unfinished[tool] = None
        tool.has_arguments = tool.has_arguments or bool(arguments)
        if tool.id and arguments and tool.call is None:
            self._tool_arguments(tool, arguments)

    def _announce(self, tool: Shown) -> None:
        self._end_block()
        tool.id = self._new_id()
        self._tool_start(tool)

    def _show(self, call: ToolCall, *, drafted: bool = True) -> Shown:
        """The client's view of this very call, announced now if it has not been."""
        if (known := self._by_identity.get(id(call))) is not None:
            return known[1]
        tool = self._draft_of(call) if drafted else None
        if tool is None:
            self._announce(tool := Shown("", call.name, call.id))
        self._unfinished.pop(tool, None)
        if not tool.has_arguments:
            text = call.raw_arguments if call.arguments is None else dumps(call.arguments).decode()
            self._tool_arguments(tool, text)
        tool.call = call
        self._by_identity[id(call)] = call, tool
        self._tool_whole(tool)
        return tool

    def _draft_of(self, call: ToolCall) -> Shown | None:
        """The one with its id, or else the first with its name."""
        first = None
        for tool in self._unfinished:
            if tool.name == call.name:
                if tool.models_id == call.id:
                    return tool
                first = first or tool
        return first

    def _find(self, call: ToolCall, parent: Shown) -> Shown:
        """Like `_show`, for a call whose arguments an approver may have changed."""
        tool = parent.waits_for.get(call.id) or self._show(call)
        self._by_identity[id(call)] = call, tool
        return tool

    def _cite(self, message: AssistantMessage) -> None:
        texts = [part for part in message.parts if type(part) is Text]
        cited: Iterable[Citation] = dict.fromkeys(it for text in texts for it in text.citations)
        if cited:
            self._sources([_source(it.url, it.title, it.quote or "") for it in cited])

    def _end_round(self) -> None:
        self._end_block()
        for tool in self._unfinished:
            self._tool_whole(tool)
        self._unfinished.clear()
        self._drafts.clear()
        self._model_done = False
        self._round_edge(False)

    def end(self, outcome: Result[Any] | Refusal | None) -> None:
        """Close all that is open. `None` is a call that was stopped and undone."""
        if isinstance(outcome, Refusal):
            self._aside("failed", {"code": outcome.code, **outcome.details})
        if not isinstance(outcome, Result):
            for _, tool in self._by_identity.values():
                if not tool.answered:
                    self._cut_off(tool)
        self._end_round()
        self._finish(outcome)


def _source(source: str | None, title: str | None, text: str) -> dict[str, Any]:
    url = source if source and source.lower().startswith(("https://", "http://")) else None
    return {"title": title or source or "", "url": url, "excerpt": text[:_EXCERPT]}
