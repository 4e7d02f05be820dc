"""A stored call, for the people and programs that look after it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from attrs import field, frozen

from .._vocabulary.messages import ToolCall, ToolResultMessage, UserMessage
from .._vocabulary.requests import NO_USAGE, Usage
from . import details, facts, history
from .entries import RunEntry
from .ledger import Ledger

ToolState: TypeAlias = Literal[
    "awaiting_approval",
    "awaiting_answer",
    "not_run",
    "started",
    "ran",
    "standing",
    "in_doubt",
    "undone",
    "undo_failed",
    "action_pending",
    "action_failed",
]
RecordState: TypeAlias = Literal[
    "running", "dead", "resumable", "parked", "unsettled", "committed", "undone"
]


@frozen
class ToolRecord:
    """A tool call as it is on record. `result` is plain JSON.

    Only a tool with a compensator is `standing`, `in_doubt` or `undo_failed`. While its call is
    live, `in_doubt` means that it is still running. The two `action_` states are those of a commit
    action, once the call has committed.

    Attributes:
        approver: Who is to decide on it, as `Park` was told.
        decision: `"allow"`, `"edit"`, `"deny"` or `"answer"`, once someone has decided.
        inside: The id of the tool call that it ran in, if it is an inner call's.
        message: What history says of it, or would say if the call ended now.
        stands: Whether it may have changed something, and that has not been taken back.
    """

    call: ToolCall
    state: ToolState
    idempotency_key: str | None = None
    compensator: str | None = None
    result: Any = None
    error: str | None = None
    agent: str | None = None
    approver: str | None = None
    decision: str | None = None
    decided_by: str | None = None
    inside: str | None = None
    message: ToolResultMessage | None = field(default=None, eq=False, repr=False)
    stands: bool = field(default=False, eq=False)


@frozen
class TimelineEntry:
    """Something that happened at the Unix time `at`, and who asked for it, if anyone is known."""

    at: float
    text: str
    by: str | None = None


@frozen
class CallRecord:
    """A call as it is on record. Times are Unix times.

    `state` is one of these:

    - `running`: a live process works on it.
    - `dead`: its process has gone, and the next recovery undoes it.
    - `resumable`: its process has gone, and it may be resumed until it `expires`.
    - `parked`: it waits until it `expires`. Once it is `decided`, it no longer expires.
    - `unsettled`: something of it is in doubt or failed to undo.
    - `committed`: it has happened. `unsettled` lists any commit action that has not.
    - `undone`: it is over.

    `error` is the one that stopped or parked it, or why its record cannot be read, and
    `error_kind` is the name of its class. `stopped` is why it was given up: `cancelled`, `failed`,
    `crashed`, `expired` or `rewound`. From `due`, any worker may go on with it. `message` is the
    whole prompt, and `queued` has the messages sent in that the model has not been given yet.
    A call that has ended `has_turn` if it left one in its conversation, and is `resolved` if a
    person has seen to what was left.
    """

    id: str
    state: RecordState
    agent: str | None
    conversation: str | None
    attempt: int
    updated: float
    expires: float | None
    tools: Sequence[ToolRecord]
    prompt: str | None = None
    metadata: Mapping[str, Any] = field(factory=dict, hash=False)
    usage: Usage = NO_USAGE
    error: str | None = None
    background: bool = False
    timeline: Sequence[TimelineEntry] = field(default=(), eq=False, repr=False)
    error_kind: str | None = None
    stopped: str | None = None
    due: float | None = field(default=None, eq=False)
    has_turn: bool = field(default=False, eq=False)
    message: UserMessage | None = field(default=None, eq=False, repr=False)
    queued: Sequence[UserMessage] = field(default=(), eq=False, repr=False)
    resolved: bool = field(default=False, eq=False)

    @property
    def unsettled(self) -> list[ToolRecord]:
        """The effects that have not been undone, or of a committed call its unfinished actions."""
        states = ("standing", "in_doubt", "undo_failed")
        wanted = ("action_pending", "action_failed") if self.state == "committed" else states
        return [it for it in self.tools if it.state in wanted and self.state != "undone"]

    @property
    def waiting(self) -> list[ToolRecord]:
        """The tool calls on which nobody has decided yet."""
        return [it for it in self.tools if it.state in ("awaiting_approval", "awaiting_answer")]

    @property
    def decided(self) -> bool:
        """Whether it is parked on decisions that have all been made, and so needs only a worker."""
        made = any(it.decision and it.state == "not_run" for it in self.tools)
        return self.state == "parked" and made and not self.waiting


def _tool_state(run: RunEntry, ledger: Ledger) -> ToolState:
    call = ledger.call_of(run)
    if run.action in ("pending", "failed") and call.committed and not ledger.resolved:
        return "action_pending" if run.action == "pending" else "action_failed"
    if run.effect is not None:
        return run.effect
    if run.action == "dropped":
        return "undone"
    if run.started is not None:
        return "ran" if run.message or run.returned else "started"
    if run.waiting and run.awaits_decision and not (run.decided or call.dropped):
        return "awaiting_answer" if run.waiting.external else "awaiting_approval"
    return "not_run"


def tool_records(ledger: Ledger, missing: Mapping[facts.Key, str]) -> Iterator[ToolRecord]:
    """`missing` says why the code of a tool run cannot be found."""
    for run in ledger.runs_under(()):
        if run.is_touched:
            started, ended, waiting, decided = run.started, run.ended, run.waiting, run.decided
            is_inner = len(run.key) > 2 and run.key[-5] > 0
            yield ToolRecord(
                waiting.call if waiting and not started else run.ran_as,
                _tool_state(run, ledger),
                started and started.idempotency_key,
                started and started.compensator,
                ended and ended.result and ended.result.plain(),
                missing.get(run.key) or (run.error and run.error.text),
                (started and started.agent) or (waiting and waiting.agent),
                waiting and waiting.approver,
                decided and decided.verdict,
                decided and decided.by,
                ledger.run(run.key[:-3]).request.id if is_inner else None,
                history.true_result(run),
                details.stands(run),
            )


def timeline(ledger: Ledger) -> Iterator[TimelineEntry]:
    for fact in ledger.facts:
        if text := _in_words(fact, ledger):
            yield TimelineEntry(fact.at, text, getattr(fact, "by", None))


def _in_words(fact: facts.Fact, ledger: Ledger) -> str | None:
    name = ""
    if len(fact.key) % 3 == 2:
        # A round that was asked again has forgotten the tool calls that it had.
        run = ledger.round(fact.key[:-1]).runs.get(fact.key[-1])
        name = run.ran_as.name if run else "a tool"
    match fact:
        case facts.Began():
            return f"{fact.agent or 'the call'} began"
        case facts.Asked():
            return f"round {fact.key[-1]} asked the model"
        case facts.Steered():
            return "a message was sent in"
        case facts.HandedOff():
            return f"handed to {fact.agent}"
        case facts.Waiting():
            return f"{name} waits for {'its answer' if fact.external else 'approval'}"
        case facts.Decided():
            return f"{name}: {fact.verdict}"
        case facts.ToolStarted():
            return f"{name} started"
        case facts.ToolEnded():
            return f"{name}: {fact.outcome.replace('_', ' ')}"
        case facts.UndoEnded():
            return f"{name} was not undone: {fact.error.text}" if fact.error else f"{name} undone"
        case facts.ActionEnded():
            return f"commit action of {name}: {fact.error.text if fact.error else 'done'}"
        case facts.Stopped(key=()):
            return f"stopped: {fact.error.text if fact.error else fact.reason}"
        case facts.Parked():
            return f"parked: {fact.error.text}" if fact.error else "parked"
        case facts.Intervened():
            return f"asked to {fact.action}"
        case facts.Resumed() | facts.Committed() | facts.Resolved():
            return type(fact).__name__.lower()
    return None
