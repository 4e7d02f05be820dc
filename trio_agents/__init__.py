"""LLM agents on Trio that are safe to stop."""

from typing import TYPE_CHECKING

from . import events
from ._calling.options import CallOptions
from ._calling.streams import EventStream, TextStream
from ._front.agent import Agent, AgentOptions
from ._front.calls import Calls
from ._front.declarations import Attachment, Conversation, Dependencies, prompt
from ._front.services import ServiceCall
from ._front.token_stream import TokenStream
from ._front.transaction import Transaction, transaction
from ._lazy import lazy_names
from ._ledger.records import CallRecord, TimelineEntry, ToolRecord
from ._models.prices import Price
from ._models.protocol import ChatModel, FullModel, Model, StreamingModel
from ._offload import offload
from ._runtime.limits import Limits
from ._runtime.outcome import outcome_of
from ._runtime.plan import Augmenter, Middleware, RequestMiddleware, ToolMiddleware, Window
from ._runtime.recovery import RecoveryReport
from ._signals import cancel_on_signals
from ._tools.approval import Allow, Answer, ApprovalRequest, Approver, Deny, Edit, Keep, Park
from ._tools.context import ToolContext
from ._tools.tool import Tool, tool
from ._tools.toolbox import ToolSource
from ._typing.registry import register_type
from ._vocabulary.chunks import ChatChunk
from ._vocabulary.errors import (
    AnswerError,
    AuthenticationError,
    BlockingComponentError,
    BusyError,
    CallParkedError,
    CallStoppedError,
    CannotRewindError,
    ClaimLostError,
    CommitUnknownError,
    CompensationError,
    ContextLengthError,
    DefinitionError,
    FormatError,
    GuardrailError,
    IncompleteAnswerError,
    IncompleteResponseError,
    InputRejectedError,
    LimitError,
    MissingExtraError,
    ModelConnectionError,
    ModelError,
    ModelTimeoutError,
    OnCommitError,
    OutputError,
    OutputRejectedError,
    RateLimitError,
    ReentrantCallError,
    RoundLimitError,
    SlowConsumerError,
    StoreError,
    ToolArgumentsError,
    ToolDeniedError,
    ToolError,
    ToolTimeoutError,
    TrioAgentsError,
    UnknownToolError,
    UnsupportedFeatureError,
    UsageError,
    VisibleToolError,
)
from ._vocabulary.listening import Listener
from ._vocabulary.messages import (
    AssistantMessage,
    Audio,
    Citation,
    Document,
    Image,
    Message,
    ProviderPart,
    SystemMessage,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    Video,
)
from ._vocabulary.requests import (
    ChatRequest,
    ChatResponse,
    ModelSettings,
    OutputSpec,
    Reuse,
    ToolSpec,
    Usage,
)
from ._vocabulary.results import (
    Content,
    Invocation,
    Outcome,
    Result,
    Rewound,
    ToolExecution,
    UnsettledEffect,
)
from ._vocabulary.serialise import messages_from_json, messages_to_json

if TYPE_CHECKING:
    from ._background.handle import CallHandle
    from ._background.runner import Runner
else:
    __getattr__ = lazy_names(
        __name__, {"CallHandle": "._background.handle", "Runner": "._background.runner"}
    )

__all__ = [
    "Agent",
    "AgentOptions",
    "Allow",
    "Answer",
    "AnswerError",
    "ApprovalRequest",
    "Approver",
    "AssistantMessage",
    "Attachment",
    "Audio",
    "Augmenter",
    "AuthenticationError",
    "BlockingComponentError",
    "BusyError",
    "CallHandle",
    "CallOptions",
    "CallParkedError",
    "CallRecord",
    "CallStoppedError",
    "Calls",
    "CannotRewindError",
    "ChatChunk",
    "ChatModel",
    "ChatRequest",
    "ChatResponse",
    "Citation",
    "ClaimLostError",
    "CommitUnknownError",
    "CompensationError",
    "Content",
    "ContextLengthError",
    "Conversation",
    "DefinitionError",
    "Deny",
    "Dependencies",
    "Document",
    "Edit",
    "EventStream",
    "FormatError",
    "FullModel",
    "GuardrailError",
    "Image",
    "IncompleteAnswerError",
    "IncompleteResponseError",
    "InputRejectedError",
    "Invocation",
    "Keep",
    "LimitError",
    "Limits",
    "Listener",
    "Message",
    "Middleware",
    "MissingExtraError",
    "Model",
    "ModelConnectionError",
    "ModelError",
    "ModelSettings",
    "ModelTimeoutError",
    "OnCommitError",
    "Outcome",
    "OutputError",
    "OutputRejectedError",
    "OutputSpec",
    "Park",
    "Price",
    "ProviderPart",
    "RateLimitError",
    "RecoveryReport",
    "ReentrantCallError",
    "RequestMiddleware",
    "Result",
    "Reuse",
    "Rewound",
    "RoundLimitError",
    "Runner",
    "ServiceCall",
    "SlowConsumerError",
    "StoreError",
    "StreamingModel",
    "SystemMessage",
    "Text",
    "TextStream",
    "Thinking",
    "TimelineEntry",
    "TokenStream",
    "Tool",
    "ToolArgumentsError",
    "ToolCall",
    "ToolContext",
    "ToolDeniedError",
    "ToolError",
    "ToolExecution",
    "ToolMiddleware",
    "ToolRecord",
    "ToolResultMessage",
    "ToolSource",
    "ToolSpec",
    "ToolTimeoutError",
    "Transaction",
    "TrioAgentsError",
    "UnknownToolError",
    "UnsettledEffect",
    "UnsupportedFeatureError",
    "Usage",
    "UsageError",
    "UserMessage",
    "Video",
    "VisibleToolError",
    "Window",
    "cancel_on_signals",
    "events",
    "messages_from_json",
    "messages_to_json",
    "offload",
    "outcome_of",
    "prompt",
    "register_type",
    "tool",
    "transaction",
]
