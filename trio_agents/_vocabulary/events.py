"""What a reader of `Agent.stream` sees."""

from collections.abc import Sequence
from typing import Any, Generic, TypeAlias, TypeVar

from attrs import frozen

from .messages import ToolCall, UserMessage
from .requests import ChatResponse
from .results import Content, Result, T_co, ToolExecution

T = TypeVar("T")


@frozen
class PartialResponse:
    """A piece of the answer's text."""

    text: str


@frozen
class PartialThinking:
    """A piece of the model's reasoning."""

    text: str


@frozen
class PartialToolCall:
    """A piece of the arguments of the round's tool call at `index`."""

    index: int
    id: str
    name: str
    arguments: str


@frozen
class CompleteToolCall:
    """A tool call's arguments are whole."""

    call: ToolCall


@frozen
class BeforeToolExecution:
    """A tool is about to start."""

    call: ToolCall


@frozen
class AfterToolExecution:
    """A tool call has its result, which may be an error that goes back to the model."""

    execution: ToolExecution


@frozen
class IntermediateResponse:
    """A round ended, and another will follow."""

    response: ChatResponse


@frozen
class RoundRestarted:
    """The model is asked again for the round that was under way. Drop what it had said in it."""


@frozen
class Handoff:
    """The agent named `agent` goes on with the call."""

    agent: str


@frozen
class MessageTaken:
    """A message that was sent into the call goes to the model with its next request."""

    message: UserMessage


@frozen
class RetrievedContents:
    """The passages that the model is given."""

    contents: Sequence[Content]


@frozen
class ToolCompensated:
    """An effect was undone. `result` is what the tool had returned."""

    call: ToolCall
    result: Any = None


@frozen
class RawEvent:
    """Something that the provider sent, and that no other event stands for."""

    provider: str
    data: Any


@frozen
class ToolProgress:
    """What a running tool reported through `ToolContext.progress`."""

    call: ToolCall
    progress: Any


@frozen
class SubAgentEvent:
    """An event of the agent that `call` runs as a tool."""

    call: ToolCall
    event: "Event[Any]"


@frozen
class FinalResponse(Generic[T_co]):
    """The call has committed."""

    result: Result[T_co]


Event: TypeAlias = (
    PartialResponse
    | PartialThinking
    | PartialToolCall
    | CompleteToolCall
    | BeforeToolExecution
    | AfterToolExecution
    | IntermediateResponse
    | RoundRestarted
    | Handoff
    | MessageTaken
    | RetrievedContents
    | ToolCompensated
    | RawEvent
    | ToolProgress
    | SubAgentEvent
    | FinalResponse[T]
)
