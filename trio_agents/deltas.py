"""What a `ChatChunk` holds, for those who write a model. A plain `str` is a piece of text."""

from ._vocabulary.deltas import Delta, Finish, Origin, TextEnd, ThinkingEnd, ToolCallDelta
from ._vocabulary.events import PartialThinking, RawEvent
from ._vocabulary.messages import ProviderPart
from ._vocabulary.requests import Usage

__all__ = [
    "Delta",
    "Finish",
    "Origin",
    "PartialThinking",
    "ProviderPart",
    "RawEvent",
    "TextEnd",
    "ThinkingEnd",
    "ToolCallDelta",
    "Usage",
]
