"""What the ledger knows of each call, round and tool run. Only `Ledger.apply` changes these."""

from collections.abc import Iterator
from typing import Literal, TypeAlias, final

from attrs import define, evolve, field

from .._vocabulary.messages import (
    AssistantMessage,
    AssistantPart,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)
from .._vocabulary.requests import NO_USAGE, Usage
from .._vocabulary.results import Content
from . import facts
from .facts import Key
from .values import Failure, Value

EffectState: TypeAlias = Literal["standing", "in_doubt", "undone", "undo_failed"]
ActionState: TypeAlias = Literal["pending", "done", "failed", "dropped"]

# A provider that has "paused" its own tools goes on when it is sent its response back.
CLEAN_ENDS = ("stop", "tool_calls", "paused")


@final
@define(eq=False)
class RunEntry:
    """One tool call.

    Attributes:
        effect: What has become of it, if it has a compensator and may have acted.
        action: What has become of its commit action, once it has returned.
        attempt: How the last try at its compensator or commit action went wrong.
        order: Its place among the runs of the tree, by when they ended.
        through: The runs of its inner calls that had not been given up when it returned.
        replaces: The effects among those for which its own compensator answers.
        doubted: Whether it was in doubt when it was started again.
    """

    key: Key
    request: ToolCall
    waiting: facts.Waiting | None = None
    decided: facts.Decided | None = None
    started: facts.ToolStarted | None = None
    remembered: Value | None = None
    ended: facts.ToolEnded | None = None
    message: ToolResultMessage | None = None
    told_of: Failure | None = None
    effect: EffectState | None = None
    action: ActionState | None = None
    attempt: facts.UndoEnded | facts.ActionEnded | None = None
    order: float = float("inf")
    through: tuple["RunEntry", ...] = ()
    replaces: tuple["RunEntry", ...] = ()
    is_replaced: bool = False
    doubted: bool = False
    stopped: bool = False
    calls: list["CallEntry"] = field(factory=list)

    @property
    def ran_as(self) -> ToolCall:
        return (self.started and self.started.call) or self.request

    @property
    def returned(self) -> bool:
        return self.ended is not None and self.ended.outcome == "returned"

    @property
    def awaits_decision(self) -> bool:
        """Whether it is parked on someone's word, given yet or not."""
        return self.waiting is not None and not (self.started or self.message or self.stopped)

    @property
    def is_touched(self) -> bool:
        return bool(self.started or self.message or self.waiting)

    @property
    def is_unsettled(self) -> bool:
        return self.effect in ("standing", "in_doubt", "undo_failed") and not self.is_replaced

    @property
    def error(self) -> Failure | None:
        """The latest, of the tool or of what came after it."""
        return (self.attempt and self.attempt.error) or (self.ended and self.ended.error)

    def runs_within(self) -> Iterator["RunEntry"]:
        """Those of its inner calls, and then itself."""
        for call in self.calls:
            yield from call.runs_within()
        yield self


@define(eq=False)
class RoundEntry:
    """`steering` has the messages that came between the round before and this one."""

    key: Key
    steering: tuple[UserMessage, ...] = ()
    asked_at: int = 0  # Its place among the facts.
    parts: tuple[AssistantPart, ...] = ()
    provider: str = ""
    response: facts.Responded | None = None
    runs: dict[int, RunEntry] = field(factory=dict)
    delivered: int = 0
    ended: bool = False
    rejected: bool = False

    @property
    def number(self) -> int:
        return self.key[-1]

    def runs_in_order(self) -> list[RunEntry]:
        """Of a response that is not whole, only those that something was done about."""
        if self.response:
            return [*self.runs.values()]
        return [run for _, run in sorted(self.runs.items()) if run.is_touched]

    def runs_to_finish(self) -> list[RunEntry]:
        """No tool starts on the word of a response that was cut off."""
        clean = self.response is not None and self.response.finish_reason in CLEAN_ENDS
        runs = self.runs_in_order()
        return runs if clean else [run for run in runs if run.is_touched]

    def message(self) -> AssistantMessage:
        if self.response is not None:
            return self.response.message
        calls = [run.request for run in self.runs_in_order()]
        return AssistantMessage([*self.parts, *calls], provider=self.provider)

    def take_tool_calls(self, message: AssistantMessage) -> None:
        for position, call in enumerate(message.tool_calls):
            if (run := self.runs.get(position)) is None:
                self.runs[position] = RunEntry((*self.key, position), call)
            elif call.extra is not run.request.extra:
                run.request = evolve(run.request, extra=call.extra)
        self.runs = dict(sorted(self.runs.items()))


@define(eq=False)
class CallEntry:
    """One call. It is `dropped` once it, or anything around it, has been given up.

    `earlier` is what stands from earlier attempts, and `calls` has the inner calls that are in
    none of its tools.
    """

    key: Key
    began: facts.Began
    agent: str | None
    earlier: tuple[facts.StillStands, ...] = ()
    prompted: facts.Prompted | None = None
    reopened: facts.Reopened | None = None
    augmented: UserMessage | None = None
    sources: tuple[Content, ...] = ()
    summary: facts.Summarised | None = None
    context_tokens: int | None = None
    queued: tuple[UserMessage, ...] = ()
    messages_sent: int = 0
    rounds: list[RoundEntry] = field(factory=list)
    calls: list["CallEntry"] = field(factory=list)
    usage: Usage = NO_USAGE
    answered: facts.Answered | None = None
    stopped: facts.Stopped | None = None
    dropped: bool = False
    committed: facts.Committed | None = None
    turn_stored: facts.TurnStored | None = None

    @property
    def prompt(self) -> UserMessage | None:
        return self.prompted and self.prompted.message

    def own_runs(self) -> list[RunEntry]:
        return [run for round in self.rounds for run in round.runs_in_order()]

    def inner_calls(self) -> list["CallEntry"]:
        """Those directly inside it or its tools."""
        runs = [run for round in self.rounds for run in round.runs.values()]
        return [*self.calls, *[call for run in runs for call in run.calls]]

    def calls_within(self) -> Iterator["CallEntry"]:
        """Itself, and all the calls inside it."""
        yield self
        for call in self.inner_calls():
            yield from call.calls_within()

    def runs_within(self) -> Iterator[RunEntry]:
        for call in self.calls:
            yield from call.runs_within()
        for round in self.rounds:
            for position in sorted(round.runs):
                run = round.runs[position]
                if run.calls:
                    yield from run.runs_within()
                else:
                    yield run
