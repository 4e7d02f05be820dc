"""The events of `Agent.stream`. They suit `match`, and more may be added."""

from ._vocabulary.events import (
    AfterToolExecution,
    BeforeToolExecution,
    CompleteToolCall,
    Event,
    FinalResponse,
    IntermediateResponse,
    PartialResponse,
    PartialThinking,
    PartialToolCall,
    RawEvent,
    RetrievedContents,
    SubAgentEvent,
    ToolCompensated,
    ToolProgress,
)

__all__ = [
    "AfterToolExecution",
    "BeforeToolExecution",
    "CompleteToolCall",
    "Event",
    "FinalResponse",
    "IntermediateResponse",
    "PartialResponse",
    "PartialThinking",
    "PartialToolCall",
    "RawEvent",
    "RetrievedContents",
    "SubAgentEvent",
    "ToolCompensated",
    "ToolProgress",
]
