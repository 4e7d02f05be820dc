"""The steps by which an answer grows. A plain `str` is a piece of its text."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from attrs import frozen

from .events import PartialThinking, RawEvent
from .messages import Citation, ProviderPart
from .requests import FinishReason, Usage


@frozen
class TextEnd:
    """Closes the open text part, or an empty one."""

    citations: tuple[Citation, ...] = ()
    extra: Mapping[str, Any] | None = None


@frozen
class ThinkingEnd:
    """Closes the open thinking part, or an empty one. Only then has it a signature."""

    signature: str | None = None
    extra: Mapping[str, Any] | None = None


@frozen
class ToolCallDelta:
    """More of the tool call at `index`. Arguments are appended; other fields are set once."""

    index: int
    arguments: str = ""
    id: str = ""
    name: str = ""
    extra: Mapping[str, Any] | None = None


@frozen
class Origin:
    """Who answers, under which token limit of the caller's, and the provider's id of the answer."""

    provider: str
    model: str = ""
    max_tokens: int | None = None
    id: str = ""


@frozen
class Finish:
    """The answer is over. With no `reason`, it follows from what the answer holds."""

    reason: FinishReason | None = None
    raw_reason: str | None = None
    refusal: str = ""


# The last `Origin`, `Usage` and `Finish` win: providers report running totals.
Delta: TypeAlias = (
    str
    | TextEnd
    | PartialThinking
    | ThinkingEnd
    | ToolCallDelta
    | ProviderPart
    | RawEvent
    | Origin
    | Usage
    | Finish
)
