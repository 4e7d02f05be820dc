"""One turn as a list of parts, which a call's events build up. It does no I/O.

Each client's format is a view of it: a narrator takes the parts that have changed, and says what
is new in them. So a replay is told as things are now, and not as they went.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeVar

from .._vocabulary import events
from .._vocabulary.messages import AssistantMessage, Text, ToolCall, UserMessage
from .._vocabulary.passages import with_more
from .._vocabulary.results import NO_PASSAGE, Content, Result
from ._failures import INCOMPLETE, NOT_UNDONE, Refusal
from ._parts import (
    UNFINISHED,
    UNSETTLED,
    ModelDone,
    Part,
    RoundStart,
    Sources,
    Steering,
    Tool,
    Words,
    passage,
)
from ._status import RUNNING, Status

P = TypeVar("P", bound=Part)


class Transcript:
    """`call` is the id of the call that it shows.

    Attributes:
        changed: The parts that are new or different, in the order of their first change.
        dropped: Those that have been taken out, as their round was asked for again.
        queued: Messages that were sent in, and that the model has not been given yet.
        replaces: The call whose answer this one is to replace.
    """

    prompt: UserMessage | None = None
    at: float | None = None
    status: Status = RUNNING
    result: Result[Any] | None = None
    queued: Iterable[UserMessage] = ()
    replaces: str | None = None
    is_stored: bool = False

    def __init__(self, call: str) -> None:
        self.call, self.round = call, 0
        self.parts: list[Part] = []
        self.tools: list[Tool] = []
        self.changed: dict[Part, None] = {}
        self.dropped: list[Part] = []
        self._counts = Counter[str]()
        self._words: Words | None = None
        self._drafts: dict[int, Tool] = {}
        self._by_models_id: dict[str, Tool] = {}
        self._unanswered: set[Tool] = set()
        self._sources: dict[Tool | None, Sequence[Content]] = {}
        self._model_is_done = False
        self.next_round()

    @property
    def is_flowing(self) -> bool:
        """Whether the model is in the middle of text or of a tool call's arguments."""
        return self._words is not None or any(it.call is None for it in self._drafts.values())

    def failure(self) -> Refusal | None:
        """Why it has ended badly or waits, with all that is left standing."""
        cause, unsettled = self.status.cause, self._innermost(UNSETTLED)
        if cause is None:
            return None
        effects = [
            _named(it) | {"state": "in_doubt" if it.state == "in_doubt" else "standing"}
            for it in unsettled
        ]
        effects += [_named(it) | {"state": "incomplete"} for it in self.tools if it.is_incomplete]
        has_ended_badly = self.status.is_final and cause is not INCOMPLETE
        standing = [_named(it) for it in self.tools if it.stands and it.state not in UNSETTLED]
        return Refusal.of(
            NOT_UNDONE if unsettled and self.status.is_final else cause,
            reference=self.call,
            after=cause.message if unsettled else None,
            effects=effects or None,
            standing=standing if standing and has_ended_badly else None,
            committed=self.status.state == "committed" or None,
        )

    def _innermost(self, states: Iterable[str]) -> list[Tool]:
        """A sub-agent's tool has the state of the tools within it."""
        found = [it for it in self.tools if it.state in states]
        outer = {it.parent for it in found}
        return [it for it in found if it not in outer]

    # Building.

    def _add(self, part: P) -> P:
        self.parts.append(part)
        self.changed[part] = None
        return part

    def _id(self, kind: str) -> str:
        """Each kind is counted apart, as a replay may lack old thinking."""
        self._counts[kind] += 1
        return f"{self.call}-{self.round}{kind}{self._counts[kind] - 1}"

    def next_round(self) -> None:
        self.end_words()
        self.round, self._model_is_done = self.round + 1, False
        self._counts, self._drafts, self._unanswered = Counter(), {}, set()
        self._add(RoundStart(self._id("r"), self.round))

    def write(self, kind: Literal["text", "thinking"], text: str) -> None:
        if not text:
            return
        if (words := self._words) is None or words.kind != kind:
            self._model_speaks()
            id = self._id("t" if kind == "text" else "h")
            words = self._words = self._add(Words(id, self.round, kind))
        words.pieces.append(text)
        self.changed[words] = None

    def end_words(self, *, is_cut: bool = False) -> None:
        if (words := self._words) is not None:
            words.is_whole, words.is_cut, self._words = True, is_cut, None
            self.changed[words] = None

    def _model_speaks(self) -> None:
        self.end_words()
        if self._model_is_done:  # A worker died before it had posted the last result.
            self.next_round()

    def add_tool(self, name: str, models_id: str, parent: Tool | None = None) -> Tool:
        if parent is None:
            self._model_speaks()
            tool = Tool(self._id("_"), self.round, name, models_id)
            self._unanswered.add(tool)
        else:
            tool = Tool(f"{parent.id}_{parent.inner}", parent.round, name, models_id, parent)
            parent.inner += 1
        self.tools.append(tool)
        return self._add(tool)

    def complete(self, call: ToolCall, parent: Tool | None = None) -> Tool:
        tool = (None if parent else self._draft_of(call)) or self.add_tool(call.name, "", parent)
        tool.call, self._by_models_id[call.id] = call, tool
        self.changed[tool] = None
        return tool

    def add_sources(self, contents: Sequence[Content], parent: Tool | None) -> None:
        """They get the numbers by which the model was told to cite them."""
        self._sources[parent], numbers = with_more(self._sources.get(parent, ()), contents)
        if found := _numbered(zip(numbers, contents, strict=True)):
            self._add(Sources(self._id("s"), self.round, found, parent))

    def _open_with_sources(self, contents: Sequence[Content], parent: Tool | None) -> None:
        """A call that is resumed or regenerated retrieves again, and numbers from 1 again."""
        shown = (it for it in self.parts if isinstance(it, Sources) and it.parent is parent)
        if (part := next((it for it in shown if "number" in it.passages[0]), None)) is None:
            return self.add_sources(contents, parent)
        self._sources[parent] = (*contents, *self._sources[parent][len(contents) :])
        later = [it for it in part.passages if it["number"] > len(contents)]
        part.passages = [*_numbered(enumerate(contents, 1)), *later]
        self.changed[part] = None

    def cite(self, message: AssistantMessage) -> None:
        texts = [part for part in message.parts if type(part) is Text]
        if cited := dict.fromkeys(it for text in texts for it in text.citations):
            self._add(Sources(self._id("s"), self.round, [*map(passage, cited)]))

    def steer(self, message: UserMessage) -> None:
        self._model_speaks()
        self._add(Steering(self._id("u"), self.round, message))

    # Events.

    def take(self, event: object) -> None:
        match event:
            case events.PartialResponse():
                return self.write("text", event.text)
            case events.PartialThinking():
                return self.write("thinking", event.text)
            case events.PartialToolCall():
                return self._draft(event)
            case events.IntermediateResponse(response):
                self.end_words()
                self.cite(response.message)
                self._add(ModelDone(self._id("d"), self.round))
                self._model_is_done = True
            case events.MessageTaken(message):
                self.steer(message)
            case events.RoundRestarted():
                self._restart()
            case events.FinalResponse(result):
                self.result = result
                if result.messages and isinstance(last := result.messages[-1], AssistantMessage):
                    if result.replayed:
                        self._finish_with(last)
                    self.cite(last)
            case _:
                self._take_of_tool(event, None)
        if self._model_is_done and not self._unanswered:
            self.next_round()

    def _finish_with(self, answer: AssistantMessage) -> None:
        """A result that comes from the record may be ahead of the events that a worker posts."""
        if any(it.round == self.round for it in self.tools) and not answer.tool_calls:
            self.next_round()
        words = [it for it in self.parts if isinstance(it, Words) and it.round == self.round]
        shown = "".join([it.text for it in words if it.kind == "text"])
        if not answer.text.startswith(shown):
            self._restart()
            shown = ""
        self.write("text", answer.text[len(shown) :])

    def _take_of_tool(self, event: object, parent: Tool | None) -> None:
        match event:
            case events.CompleteToolCall(call):
                self.complete(call, parent)
            case events.BeforeToolExecution(call):
                tool = self._touch(call, parent)
                tool.state, tool.has_started, tool.wait = "running", True, None
            case events.ToolProgress(call, progress):
                self._touch(call, parent).progress.append(progress)
            case events.SubAgentEvent(call, inner):
                self._take_of_tool(inner, self._find(call, parent))
            case events.RetrievedContents(contents):
                if any(it.parent is parent and it.state == "running" for it in self.tools):
                    self.add_sources(contents, parent)  # A search tool has found them.
                else:
                    self._open_with_sources(contents, parent)
            case events.AfterToolExecution(execution):
                (tool := self._touch(execution.call, parent)).answer(execution.message)
                tool.call = execution.call
                self._unanswered.discard(tool)
            case events.ToolCompensated(call):
                self._undo(call)

    def _find(self, call: ToolCall, parent: Tool | None) -> Tool:
        return self._by_models_id.get(call.id) or self.complete(call, parent)

    def _touch(self, call: ToolCall, parent: Tool | None) -> Tool:
        self.changed[tool := self._find(call, parent)] = None
        return tool

    def _undo(self, call: ToolCall) -> None:
        """Effects are undone newest first, which tells apart those with the same id."""
        same = (it for it in reversed(self.tools) if it.call == call and it.state != "undone")
        tool: Tool | None = next(same, None) or self._find(call, None)
        while tool is not None:
            tool.state, tool.stands = "undone", False
            self.changed[tool] = None
            # A sub-agent that is still at work has only given up one of its tools.
            tool = tool.parent if tool.parent and tool.parent.state not in UNFINISHED else None

    def _draft(self, event: events.PartialToolCall) -> None:
        if self._model_is_done:
            self.next_round()
        if (tool := self._drafts.get(event.index)) is None:
            if not event.name:
                return
            tool = self._drafts[event.index] = self.add_tool(event.name, event.id)
        if event.arguments and tool.call is None:
            tool.pieces.append(event.arguments)
            self.changed[tool] = None

    def _draft_of(self, call: ToolCall) -> Tool | None:
        """The one with its id, or else the first with its name."""
        drafts = [it for it in self._drafts.values() if it.call is None and it.name == call.name]
        return next((it for it in drafts if it.models_id == call.id), next(iter(drafts), None))

    def _restart(self) -> None:
        def is_void(part: Part) -> bool:
            is_unstarted = isinstance(part, Tool) and part.state == "requested"
            return part.round == self.round and (isinstance(part, Words) or is_unstarted)

        void = dict.fromkeys(filter(is_void, self.parts))
        self.dropped += void
        self.parts = [it for it in self.parts if it not in void]
        self.tools = [it for it in self.tools if it not in void]
        self.changed = {it: None for it in self.changed if it not in void}
        self._by_models_id = {id: it for id, it in self._by_models_id.items() if it not in void}
        self._unanswered -= void.keys()
        self._words, self._drafts, self._model_is_done = None, {}, False
        kept = [it for it in self.tools if it.round == self.round and it.parent is None]
        self._counts["_"] = max([int(it.id.rpartition("_")[2]) + 1 for it in kept], default=0)


def _numbered(contents: Iterable[tuple[int, Content]]) -> list[dict[str, Any]]:
    return [{"number": number, **passage(it)} for number, it in contents if it != NO_PASSAGE]


def _named(tool: Tool) -> dict[str, Any]:
    return {"name": tool.name, "arguments": tool.arguments}
