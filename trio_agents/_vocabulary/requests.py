"""One request to a model, and its answer."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from attrs import field, fields, frozen
from attrs.validators import instance_of, optional

from .messages import AssistantMessage, Citation, Message, Text, ToolCall

FinishReason: TypeAlias = Literal[
    "stop", "tool_calls", "length", "content_filter", "refusal", "interrupted", "paused"
]
Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh"]

# The values of `tool_choice` that leave a model free to answer.
NOT_FORCED = (None, "auto", "none")


@frozen
class Usage:
    """Token counts. `input_tokens` includes cached ones, and `output_tokens` reasoning ones.

    `cost` is in dollars, or `None` if the price of any of the tokens is unknown.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cost: float | None = None

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        if self is NO_USAGE:
            return other
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            _total_cost(self, other),
        )


def _total_cost(one: Usage, other: Usage) -> float | None:
    if one.cost is None:
        return None if one.total_tokens else other.cost
    if other.cost is None:
        return None if other.total_tokens else one.cost
    return one.cost + other.cost


NO_USAGE = Usage()


def _stop_sequences(stop: str | Iterable[str] | None) -> tuple[str, ...] | None:
    return None if stop is None else (stop,) if isinstance(stop, str) else tuple(stop)


@frozen(kw_only=True)
class ModelSettings:
    """Settings for a model, an agent or a call. `None` leaves the choice to the level above.

    `tool_choice` is `"auto"`, `"none"`, `"required"` or a tool's name. `reasoning` is an effort
    or a budget in tokens. `cache` turns prompt caching on or off; by default it is on for a request
    that has a `reuse`. `cache_ttl` is how many seconds a cached prompt should be kept.
    `provider_tools` are the provider's own tools, in its own format.
    """

    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None
    stop: tuple[str, ...] | None = field(default=None, converter=_stop_sequences)
    tool_choice: str | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Effort | int | None = None
    cache: bool | None = None
    cache_ttl: float | None = field(default=None, validator=optional(instance_of((int, float))))
    provider_tools: Sequence[Mapping[str, Any]] | None = None
    extra_body: Mapping[str, Any] | None = field(default=None, repr=False)
    extra_headers: Mapping[str, str] | None = field(default=None, repr=False)

    def __or__(self, other: "ModelSettings | None") -> "ModelSettings":
        """Lay `other` over these settings. The two `extra_` mappings merge by key."""
        if other is None or other is NO_SETTINGS:
            return self
        if self is NO_SETTINGS:
            return other
        merged = {}
        for setting in fields(ModelSettings):
            under, over = getattr(self, setting.name), getattr(other, setting.name)
            if isinstance(under, Mapping) and over is not None:
                over = {**under, **over}
            merged[setting.name] = under if over is None else over
        return ModelSettings(**merged)


NO_SETTINGS = ModelSettings()


@frozen
class ToolSpec:
    """A tool as the model sees it. `parameters` is a JSON Schema."""

    name: str
    description: str
    parameters: Mapping[str, Any]


@frozen
class OutputSpec:
    """The JSON Schema of an object that the answer must be.

    It is `strict` if every object in it is closed and requires all its properties.
    """

    name: str
    schema: Mapping[str, Any]
    strict: bool = False


@frozen
class Reuse:
    """What later requests will share with this one, so that a provider can cache it.

    Each of `prefixes` (ascending, at most three) counts the leading messages, the system message
    included, that a later request is expected to begin with, after the same tools. `key` is an
    opaque hash that is the same for all the requests of a conversation.
    """

    prefixes: tuple[int, ...]
    key: str | None = None


@frozen
class ChatRequest:
    """Everything that a model is sent."""

    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = field(default=(), kw_only=True)
    settings: ModelSettings = field(default=NO_SETTINGS, kw_only=True)
    output: OutputSpec | None = field(default=None, kw_only=True)
    reuse: Reuse | None = field(default=None, kw_only=True)


@frozen
class ChatResponse:
    """A model's whole answer.

    `raw_finish_reason` is the provider's own word, and `max_tokens` the limit that the caller set.
    `model` is the model that answered and `id` the answer's id, where the provider tells them.
    """

    message: AssistantMessage
    finish_reason: FinishReason = "stop"
    usage: Usage = NO_USAGE
    refusal: str = ""
    raw_finish_reason: str | None = None
    model: str = ""
    max_tokens: int | None = None
    id: str = ""

    @property
    def text(self) -> str:
        return self.message.text

    @property
    def thinking(self) -> str:
        return self.message.thinking

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self.message.tool_calls

    @property
    def citations(self) -> list[Citation]:
        parts = self.message.parts
        return [cited for part in parts if type(part) is Text for cited in part.citations]
