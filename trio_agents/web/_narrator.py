"""Says in a client's format what is new in a transcript. It does no I/O."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Set
from typing import Any, ClassVar

from attrs import define

from .._vocabulary.json import dumps
from .._vocabulary.results import Rewound
from ._conversations import Past
from ._failures import Refusal, named
from ._ids import new_id, round_of
from ._parts import UNFINISHED, ModelDone, Part, RoundStart, Sources, Steering, Tool, Words
from ._status import Status
from ._transcript import Transcript


class Narrator(ABC):
    """`begin`, any number of `catch_up`, and `end` or `fail`. `take` gives what is due."""

    headers: ClassVar[Mapping[str, str]] = {}
    transcript: Transcript

    def __init__(self) -> None:
        self._frames: list[bytes] = []

    @abstractmethod
    def begin(self, transcript: Transcript, rewound: Rewound | None, *, is_new: bool) -> None:
        """If the call `is_new`, the client has seen nothing of it."""

    @abstractmethod
    def catch_up(self) -> None: ...
    @abstractmethod
    def end(self) -> None:
        """The transcript's status tells how."""

    @abstractmethod
    def fail(self, refusal: Refusal) -> None:
        """The call did not begin, or cannot be followed any further."""

    def tell_of_waits(self) -> None:  # noqa: B027
        """The call is parked, and the stream stays open."""

    def needs_past(self) -> bool:
        return False

    def show_past(self, past: Past) -> None:  # noqa: B027
        """Replace all that the client has."""

    def _send(self, event: Mapping[str, Any]) -> None:
        self._frames.append(b"data: %s\n\n" % dumps(event))

    def take(self) -> bytes:
        frames, self._frames = self._frames, []
        return b"".join(frames)


@define
class Told:
    """How much of a part a client has."""

    pieces: int = 0
    is_whole: bool = False
    has_started: bool = False
    state: str | None = None
    decision_id: str | None = None


_RESULTS = ("ok", "error", "denied")


class ProtocolNarrator(Narrator):
    """What AG-UI and the AI SDK have in common: rounds, blocks of text, and tool calls.

    A client that goes on after a decision has the tool calls `known`, with the results of those
    `answered`, and all else of their rounds.
    """

    def __init__(self, known: Set[str] = frozenset(), answered: Set[str] = frozenset()) -> None:
        super().__init__()
        self._known, self._answered = known, answered
        self._known_rounds = max(map(round_of, known), default=0)
        self._told: dict[Part, Told] = {}
        self._round: int | None = None
        self._has_begun = False

    # What each protocol says in its own way.

    @abstractmethod
    def _start(self) -> None: ...
    @abstractmethod
    def _round_edge(self, number: int, starts: bool) -> None: ...
    @abstractmethod
    def _words_edge(self, words: Words, starts: bool) -> None: ...
    @abstractmethod
    def _words_text(self, words: Words, text: str) -> None: ...
    @abstractmethod
    def _steering(self, part: Steering) -> None: ...
    @abstractmethod
    def _sources(self, part: Sources) -> None: ...
    @abstractmethod
    def _tool_start(self, tool: Tool) -> None: ...
    @abstractmethod
    def _tool_arguments(self, tool: Tool, text: str) -> None: ...
    @abstractmethod
    def _tool_whole(self, tool: Tool) -> None: ...
    @abstractmethod
    def _tool_result(self, tool: Tool) -> None: ...
    @abstractmethod
    def _aside(self, name: str, value: dict[str, Any], keep_as: str | None = None) -> None:
        """One that is to be kept with the message has an id."""

    @abstractmethod
    def _take_back(self) -> None:
        """The client has parts of this round that have been dropped."""

    @abstractmethod
    def _pause(self, waiting: list[Tool]) -> None:
        """End the stream, with these tool calls waiting for the client."""

    @abstractmethod
    def _finish(self, outcome: Status | Refusal) -> None:
        """A status is that of a call that has committed or was stopped."""

    # From the transcript.

    def begin(self, transcript: Transcript, rewound: Rewound | None, *, is_new: bool) -> None:
        self.transcript, self._has_begun = transcript, True
        self._start()
        if rewound is not None:
            told = {"undone": named(rewound.undone), "standing": named(rewound.standing)}
            self._aside("rewound", told, "rewound")

    def _close_dropped(self) -> bool:
        """Whether the client had any."""
        dropped, self.transcript.dropped = self.transcript.dropped, []
        had = [it for it in dropped if it in self._told and it.round > self._known_rounds]
        for part in had:
            self._close(part)
            del self._told[part]
        return bool(had)

    def catch_up(self) -> None:
        transcript = self.transcript
        if transcript.dropped and self._close_dropped():
            self._take_back()
        changed, transcript.changed = transcript.changed, {}
        for part in changed:
            if isinstance(part, Tool):
                self._tell_of_tool(part)
            elif part.round > self._known_rounds or self._is_new_in_known_round(part):
                self._tell(part)

    def _is_new_in_known_round(self, part: Part) -> bool:
        is_inner = isinstance(part, Sources) and part.parent is not None
        return is_inner and part.round == self._known_rounds and part.id not in self._known

    def _tell(self, part: Part) -> None:
        told = self._told.get(part)
        if isinstance(part, Words):
            if told is None:
                told = self._told[part] = Told()
                self._words_edge(part, True)
            if told.pieces < len(part.pieces):
                self._words_text(part, "".join(part.pieces[told.pieces :]))
                told.pieces = len(part.pieces)
            if part.is_whole:
                self._close(part)
        elif told is None:
            self._told[part] = Told(is_whole=True)
            match part:
                case RoundStart():
                    self._end_round()
                    self._round = part.round
                    self._round_edge(part.round, True)
                case ModelDone():
                    self._aside("model-done", {"round": part.round})
                case Steering():
                    self._steering(part)
                case Sources():
                    self._sources(part)

    def _close(self, part: Part) -> None:
        if not (told := self._told[part]).is_whole:
            told.is_whole = True
            if isinstance(part, Words):
                self._words_edge(part, False)
            elif isinstance(part, Tool):
                self._tool_whole(part)

    def _first_word_of(self, tool: Tool) -> Told:
        is_earlier = tool.round < self._known_rounds
        if is_earlier or tool.id in self._known:
            has_result = is_earlier or tool.id in self._answered
            return Told(is_whole=True, has_started=has_result, state="ok" if has_result else None)
        self._tool_start(tool)
        return Told()

    def _tell_of_tool(self, tool: Tool) -> None:
        if (told := self._told.get(tool)) is None:
            told = self._told[tool] = self._first_word_of(tool)
        if not told.is_whole:
            text, call = "".join(tool.pieces[told.pieces :]), tool.call
            if call is not None and not told.pieces:
                text = (
                    call.raw_arguments if call.arguments is None else dumps(call.arguments).decode()
                )
            if text:
                self._tool_arguments(tool, text)
            told.pieces = len(tool.pieces)
            if call is not None or tool.state not in UNFINISHED:
                self._close(tool)
        if tool.has_started and not told.has_started:
            told.has_started = True
            self._about("started", tool, parent=tool.parent and tool.parent.id)
        for progress in tool.progress if told.state is None else ():
            self._about("progress", tool, progress=progress)
        tool.progress.clear()
        is_news = tool.state != told.state and not (tool.state in _RESULTS and told.state == "ok")
        if is_news and tool.state not in UNFINISHED:
            told.state = tool.state
            self._tool_result(tool)
            if tool.state == "undone" and not tool.inner:
                self._about("undone", tool, keep_as=f"{tool.id}-undone")

    def _about(self, what: str, tool: Tool, keep_as: str | None = None, **more: object) -> None:
        arguments = tool.arguments if what != "progress" else None
        value = {"toolCallId": tool.id, "name": tool.name, "arguments": arguments, **more}
        kept = {key: it for key, it in value.items() if it is not None}
        self._aside(f"tool-{what}", kept, keep_as)

    def tell_of_waits(self) -> None:
        self.catch_up()
        for tool in self.transcript.tools:
            told, wait = self._told[tool], tool.wait
            if wait is not None and (id := tool.decision_id) != told.decision_id:
                told.decision_id = id
                self._about(wait.need, tool, None, **{str(wait.need): id})

    def _end_round(self) -> None:
        if self._round is not None:
            self._round_edge(self._round, False)
            self._round = None

    def _close_all(self) -> None:
        for part in self._told:
            self._close(part)
        self._end_round()

    def end(self) -> None:
        self.tell_of_waits()
        status, failure = self.transcript.status, self.transcript.failure()
        waiting = [it for it in self.transcript.tools if it.decision_id]
        if waiting and status.state == "waiting":
            self._close_all()
            return self._pause(waiting)
        if failure is None:
            self._close_all()
            return self._finish(status)
        is_benign = failure.code in ("stopped", "incomplete")
        name = failure.code if is_benign else "failed"
        self._aside(name, failure.as_json(), name)
        self._close_all()
        self._finish(status if is_benign else failure)

    def fail(self, refusal: Refusal) -> None:
        if not self._has_begun:
            self.begin(Transcript(new_id()), None, is_new=True)
        self._aside("failed", refusal.as_json(), "failed")
        self._close_all()
        self._finish(refusal)
