"""All that can happen in a tree of calls. Stored data depends on these names and fields.

A key is a path. The outermost call is `()`, its second round `(2,)`, and the first tool call of
that round `(2, 0)`. The first call inside that tool is `(2, 0, 0)`, and so on. A call that is
inside a call but in no tool, such as one in a transaction, is under round 0: `(0, 0, 0)`.
"""

import time
from typing import Any, Literal, TypeAlias, final

from msgspec import Struct, field

from .._vocabulary.messages import (
    AssistantMessage,
    Message,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)
from .._vocabulary.requests import FinishReason, Usage
from .._vocabulary.results import Content
from .values import Failure, Returned, Value

Key: TypeAlias = tuple[int, ...]
# Whose dependencies something ran on: its agent's, those of the call around it, or the call's own.
Lender: TypeAlias = Literal["none", "agent", "outer", "call"]
Data: TypeAlias = dict[str, Any]


# Structs, as a call makes dozens, and every program imports them all.
class _Timed(Struct, frozen=True, kw_only=True):
    at: float = field(default_factory=time.time)


class Fact(_Timed, frozen=True):
    key: Key


# Of a call.


class Began(Fact, frozen=True):
    """`token` is random, and is the id of the call's turn. Its idempotency keys begin with `keys`.

    `store` numbers the agent's store among those of this tree, and `lasting` tells whether what
    that store keeps outlasts the process. `options` are those that can be stored, and the call
    can be resumed by any worker if they are `complete`. An `attached` call ends with its worker.
    """

    id: str
    token: str
    keys: str = ""
    agent: str | None = None
    parent_id: str | None = None
    conversation: str | None = None
    store: int | None = None
    lasting: bool = False
    has_id: bool = False
    attempt: int = 1
    fingerprint: str = ""
    history: int = 0
    metadata: Data = field(default_factory=dict)
    dependencies: Lender = "none"
    options: Data = field(default_factory=dict)
    complete: bool = False
    background: bool = False
    attached: bool = False


class JournaledIn(Fact, frozen=True):
    """These facts are kept in the persistent store with this number."""

    store: int


class StillStands(Fact, frozen=True):
    """An earlier attempt at this `call_id` ran a tool that nothing could undo."""

    call: ToolCall
    message: ToolResultMessage
    idempotency_key: str


@final
class Prompted(Fact, frozen=True):
    """The user's message has passed the checks. With none, the call goes on from its history."""

    message: UserMessage | None


class Reopened(Fact, frozen=True):
    """The call answers again the stored turn `turn`, which but for its answer is `messages`."""

    turn: str
    messages: tuple[Message, ...]
    details: Data


class Retrieved(Fact, frozen=True):
    """`message`, if there is one, goes to the model in the place of the user's."""

    sources: tuple[Content, ...]
    message: UserMessage | None = None


class Summarised(Fact, frozen=True):
    """A window has put `text` in the place of the conversation up to and with the turn `turn`."""

    turn: str
    text: str


class Overflowed(Fact, frozen=True):
    """The model's context holds no more than this many tokens, by our estimate."""

    tokens: int


class Steered(Fact, frozen=True):
    """A further message waits for the next request."""

    message: UserMessage
    id: str = ""


class HandedOff(Fact, frozen=True):
    agent: str


class Spent(Fact, frozen=True):
    """The total so far, with that of the calls inside."""

    usage: Usage


class Answered(Fact, frozen=True):
    """The work is done. The output is the result of the tool run `run`, or else is in the text."""

    finish_reason: FinishReason
    run: Key | None = None


@final
class Stopped(Fact, frozen=True):
    """A call or a tool run is given up, so all that it did is to be undone."""

    reason: Literal["cancelled", "failed", "crashed", "expired", "rewound"] = "cancelled"
    error: Failure | None = None


@final
class Parked(Fact, frozen=True):
    """It is undone at `until`. From `retry_at`, any worker may go on with it by itself.

    `in_memory` is what a store of live values keeps for the runtime meanwhile. No other keeps it.
    """

    until: float
    retry_at: float | None = None
    error: Failure | None = None
    in_memory: object = None


class Resumed(Fact, frozen=True):
    """A worker has taken the call over, to go on with it."""


@final
class Committed(Fact, frozen=True):
    """`error` is the one that the call raised although it was kept."""

    error: Failure | None = None


class TurnStored(Fact, frozen=True):
    """The call's turn is in its conversation, for now or for good."""

    final: bool


class Rewinding(Fact, frozen=True):
    """The calls inside this one are committed ones, taken back with these turns."""

    turns: tuple[str, ...]
    note: UserMessage | None = None


class CameLate(Fact, frozen=True):
    """These facts are results that a worker got after it had lost the call `call_id`."""

    call_id: str


class Inside(Fact, frozen=True):
    """This id belongs to a call inside the call `call_id`, whose record has its facts."""

    call_id: str
    token: str


class Resolved(Fact, frozen=True):
    """Someone has settled by hand what was left."""

    by: str | None = None


class Intervened(Fact, frozen=True):
    """Someone has asked for this to be done with the call."""

    action: Literal["retry", "abandon", "stop"]
    by: str | None = None


# Of a round.


class Asked(Fact, frozen=True):
    """The model is asked. If it had been before, what it had said in this round is dropped."""


class Responding(Fact, frozen=True):
    """The response so far, from its part `start` on, without tool calls or half-made thinking."""

    start: int
    message: AssistantMessage


class Responded(Fact, frozen=True):
    """The whole response, without any text that is held back. It replaces an earlier one."""

    message: AssistantMessage
    finish_reason: FinishReason
    # The tools that middleware had taken out of the request.
    withheld: tuple[str, ...] = ()


class Delivered(Fact, frozen=True):
    """How many characters of the round's text the reader has had."""

    characters: int


class RoundEnded(Fact, frozen=True):
    """An answer that is `rejected` is asked for again, and is no part of a committed turn."""

    rejected: bool = False


# Of a tool run.


class ToolRequested(Fact, frozen=True):
    """A tool call is whole, while the response is not."""

    call: ToolCall


@final
class Waiting(Fact, frozen=True):
    """`call` waits for approval, or for its result if it is `external`."""

    call: ToolCall
    until: float
    agent: str | None = None
    external: bool = False
    approver: str | None = None


@final
class Decided(Fact, frozen=True):
    verdict: Literal["allow", "edit", "deny", "answer"]
    arguments: Data | None = None
    reason: str = ""
    answer: Returned | None = None
    by: str | None = None


@final
class ToolStarted(Fact, frozen=True):
    """The intent, which is durable before the tool starts. `call` is given if it was changed.

    `compensator` and `commit_action` are qualified names. A tool that `delegates` is an agent.
    """

    idempotency_key: str
    call: ToolCall | None = None
    agent: str | None = None
    dependencies: Lender = "none"
    arguments: Value | None = None
    compensator: str | None = None
    commit_action: str | None = None
    rewind_for: float | None = None
    read_only: bool = False
    delegates: bool = False


class Remembered(Fact, frozen=True):
    value: Value


ToolOutcome: TypeAlias = Literal[
    "returned", "not_started", "did_nothing", "failed", "interrupted", "abandoned", "suspended"
]


@final
class ToolEnded(Fact, frozen=True):
    """An `abandoned` tool's thread still ran. A `suspended` one has a call inside that parked."""

    outcome: ToolOutcome
    result: Returned | None = None
    error: Failure | None = None


class ToolAnswered(Fact, frozen=True):
    """What the model is told, and the error that it is told of."""

    message: ToolResultMessage
    error: Failure | None = None


class LeftStanding(Fact, frozen=True):
    """A rewind cannot take this back, and is not to try."""


@final
class UndoEnded(Fact, frozen=True):
    """With an error, the compensator raised it, or could not be `started`."""

    error: Failure | None = None
    started: bool = True


@final
class ActionEnded(Fact, frozen=True):
    """The same, for a commit action."""

    error: Failure | None = None
    started: bool = True
