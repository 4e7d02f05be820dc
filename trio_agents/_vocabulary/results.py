"""What a call is, and what came of it."""

from collections.abc import Mapping, Sequence
from typing import Any, Generic, Literal, TypeVar

from attrs import field, frozen

from .citations import cited_numbers
from .messages import AssistantMessage, Message, ToolCall, ToolResultMessage
from .requests import FinishReason, Usage

T_co = TypeVar("T_co", covariant=True)


@frozen
class Invocation:
    """One call. `parent_id` is the id of the call that it runs inside, `name` the agent's."""

    id: str
    parent_id: str | None = None
    conversation: str | None = None
    dependencies: Any = field(default=None, repr=False, eq=False)
    name: str | None = None
    metadata: Mapping[str, Any] = field(factory=dict, repr=False, eq=False)


@frozen
class Content:
    """A retrieved passage."""

    text: str
    source: str | None = field(default=None, kw_only=True)
    score: float | None = field(default=None, kw_only=True)
    metadata: Mapping[str, Any] = field(factory=dict, kw_only=True, hash=False)
    id: str | None = field(default=None, kw_only=True)


# Stands in `sources` for a number whose passage is no longer in the conversation.
NO_PASSAGE = Content("", metadata={"absent": True})


@frozen
class ToolExecution:
    """A tool call, what the model was told of it, and the value returned or the error raised."""

    call: ToolCall
    message: ToolResultMessage
    result: Any = None
    error: BaseException | None = None

    @property
    def name(self) -> str:
        return self.call.name


_STATES = {
    "standing": "was not undone",
    "in_doubt": "is in doubt",
    "incomplete": "failed in its commit action",
    "waiting": "cannot go on",
}


@frozen
class UnsettledEffect:
    """A tool call that needs someone's attention.

    It is `"standing"` because it was not undone, or `"in_doubt"`; or it is `"incomplete"` because
    its commit action has not succeeded; or it is `"waiting"` for a tool that is no longer there.
    """

    call: ToolCall
    state: Literal["standing", "in_doubt", "incomplete", "waiting"]
    idempotency_key: str
    result: Any = None
    error: BaseException | None = None

    def __str__(self) -> str:
        state = _STATES[self.state]
        reason = "it was cut off" if self.error is None else repr(self.error)
        return f"{self.call.name} (call {self.call.id}) {state}: {reason}"


@frozen
class Result(Generic[T_co]):
    """A committed call.

    Attributes:
        messages: Its turn, from the user's message on.
        agent: The name of the agent that answered, which after a handoff is not the first.
        call_id: The call's id, which also names its turn.
        replayed: Whether an earlier call with this id did the work, and this one only read it.
    """

    output: T_co
    usage: Usage
    messages: Sequence[Message]
    finish_reason: FinishReason
    tool_executions: Sequence[ToolExecution] = ()
    sources: Sequence[Content] = ()
    agent: str | None = field(default=None, kw_only=True, eq=False)
    call_id: str = field(default="", kw_only=True, eq=False)
    replayed: bool = field(default=False, kw_only=True, eq=False)

    @property
    def cited(self) -> dict[int, Content]:
        """The sources that the answer cites, as in `[1]`, by their numbers."""
        held = {n: each for n, each in enumerate(self.sources, 1) if each != NO_PASSAGE}
        return {number: held[number] for number in self._citations() if number in held}

    @property
    def miscited(self) -> list[int]:
        """The numbers that the answer cites, and that no passage has."""
        return sorted(set(self._citations()) - self.cited.keys())

    def _citations(self) -> list[int]:
        texts = [message.text for message in self.messages if type(message) is AssistantMessage]
        return cited_numbers("\n".join(texts), len(self.sources))


@frozen
class Outcome:
    """What came of a call that raised.

    Attributes:
        messages: Its turn, as history has it.
        undone: The tool runs whose effects were undone, those of inner calls too.
        standing: Those that are not `read_only`, may have acted, and were not undone.
        committed: Whether the call was kept although it raised.
    """

    messages: Sequence[Message]
    usage: Usage
    undone: Sequence[ToolExecution]
    standing: Sequence[ToolExecution]
    committed: bool = False


@frozen
class Rewound:
    """What a rewind did. `messages` are those of the turns that it dropped."""

    undone: Sequence[ToolExecution]
    standing: Sequence[ToolExecution]
    messages: Sequence[Message]
