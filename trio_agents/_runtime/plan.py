"""What the loop is given: an agent's parts, and one call's input."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from attrs import frozen

from .._models.protocol import FullModel
from .._tools.approval import Approver
from .._tools.toolbox import ToolSupply
from .._typing.output import OutputType
from .._vocabulary.messages import Message, ToolCall, UserMessage
from .._vocabulary.requests import ModelSettings
from .._vocabulary.results import Content, Invocation, Result
from ..guardrails import InputGuardrail, Moderator, OutputGuardrail
from ..stores._protocol import Store

if TYPE_CHECKING:
    from .call import Call

System: TypeAlias = str | Callable[[Invocation], str | Awaitable[str]] | None
# It returns what to tell the model, or `None` for the default. If it raises, the call fails.
ErrorHandler: TypeAlias = Callable[[Exception, ToolCall], str | Awaitable[str | None] | None]


class Window(Protocol):
    """Chooses what of a conversation each request holds. The store is not changed."""

    async def shape(
        self, messages: Sequence[Message], invocation: Invocation, /
    ) -> Sequence[Message]: ...


class Augmenter(Protocol):
    """Retrieval, as the loop sees it: the message to send in the user's place, and its sources."""

    async def augment(
        self, message: UserMessage, history: Sequence[Message], invocation: Invocation, /
    ) -> tuple[UserMessage, Sequence[Content]]: ...


class Durability(Protocol):
    """What a durable store adds, as the loop sees it."""

    async def begin(self, call: "Call[Any]", question: "Question") -> Result[Any] | None:
        """Give the call its journal, and the rounds of an earlier life. Or its stored result."""


@frozen(kw_only=True)
class Plan:
    model: FullModel
    tools: ToolSupply
    store: Store
    window: Window | None
    retrieval: Augmenter | None
    input_guardrails: Sequence[InputGuardrail]
    output_guardrails: Sequence[OutputGuardrail]
    moderation: Moderator | None
    approver: Approver | None
    on_tool_error: ErrorHandler | None
    on_argument_error: ErrorHandler | None
    eager_tools: bool
    durability: Durability | None = None


@frozen
class Question:
    """If the call `resumes`, its message is in the journal."""

    message: UserMessage
    system: System
    history: Sequence[Message]
    output: OutputType[Any] | None
    settings: ModelSettings
    accept_incomplete: bool
    has_id: bool = False
    resumes: bool = False
