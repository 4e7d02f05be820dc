"""LLM agents on Trio that are safe to stop."""

from typing import TYPE_CHECKING

from . import events
from ._front.agent import Agent, CallOptions
from ._front.declarations import Attachment, Conversation, Dependencies, prompt
from ._front.services import ServiceCall
from ._front.streams import EventStream, TextStream
from ._front.token_stream import TokenStream
from ._lazy import lazy_names
from ._models.protocol import FullModel, Model
from ._offload import offload
from ._runtime.limits import Limits
from ._tools.approval import Allow, ApprovalRequest, Deny, Edit, Park
from ._tools.context import ToolContext
from ._tools.tool import Tool, tool
from ._tools.toolbox import ToolSource
from ._vocabulary.chunks import ChatChunk
from ._vocabulary.errors import (
    AnswerError,
    AuthenticationError,
    BlockingComponentError,
    CallParkedError,
    CallStoppedError,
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
    OutputError,
    OutputRejectedError,
    RateLimitError,
    ReentrantCallError,
    RoundLimitError,
    SlowConsumerError,
    StoreError,
    ToolArgumentsError,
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
)
from ._vocabulary.requests import (
    ChatRequest,
    ChatResponse,
    ModelSettings,
    OutputSpec,
    ToolSpec,
    Usage,
)
from ._vocabulary.results import Content, Invocation, Result, ToolExecution, UnsettledEffect
from ._vocabulary.serialise import messages_from_json, messages_to_json

if TYPE_CHECKING:
    from ._front.calls import Calls
    from ._runtime.journal.entries import CallRecord, ToolRecord
    from ._runtime.journal.recovery import RecoveryReport
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "Calls": "._front.calls",
            "CallRecord": "._runtime.journal.entries",
            "RecoveryReport": "._runtime.journal.recovery",
            "ToolRecord": "._runtime.journal.entries",
        },
    )

__all__ = [
    "Agent",
    "Allow",
    "AnswerError",
    "ApprovalRequest",
    "AssistantMessage",
    "Attachment",
    "AuthenticationError",
    "BlockingComponentError",
    "CallOptions",
    "CallParkedError",
    "CallRecord",
    "CallStoppedError",
    "Calls",
    "ChatChunk",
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
    "LimitError",
    "Limits",
    "Listener",
    "Message",
    "MissingExtraError",
    "Model",
    "ModelConnectionError",
    "ModelError",
    "ModelSettings",
    "ModelTimeoutError",
    "OutputError",
    "OutputRejectedError",
    "OutputSpec",
    "Park",
    "ProviderPart",
    "RateLimitError",
    "RecoveryReport",
    "ReentrantCallError",
    "Result",
    "RoundLimitError",
    "ServiceCall",
    "SlowConsumerError",
    "StoreError",
    "SystemMessage",
    "Text",
    "TextStream",
    "Thinking",
    "TokenStream",
    "Tool",
    "ToolArgumentsError",
    "ToolCall",
    "ToolContext",
    "ToolError",
    "ToolExecution",
    "ToolRecord",
    "ToolResultMessage",
    "ToolSource",
    "ToolSpec",
    "ToolTimeoutError",
    "TrioAgentsError",
    "UnknownToolError",
    "UnsettledEffect",
    "UnsupportedFeatureError",
    "Usage",
    "UsageError",
    "UserMessage",
    "VisibleToolError",
    "events",
    "messages_from_json",
    "messages_to_json",
    "offload",
    "prompt",
    "tool",
]
