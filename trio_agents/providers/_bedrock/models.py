"""What each maker's models take on Bedrock. Claude has its own table too."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ..._models.output_modes import OutputMode
from ..._vocabulary.errors import UnsupportedFeatureError
from ..._vocabulary.messages import Message
from ..._vocabulary.requests import ModelSettings
from .._claude import Claude
from .._encoding import Json
from .._model_tables import Table, look_up

MODEL_FIELDS = "additionalModelRequestFields"


class BedrockRules(NamedTuple):
    """The defaults ask for nothing that any model is known to refuse."""

    output_mode: OutputMode = "prompt"
    #: Of `"stop"`, `"sampling"`, `"forced_tools"`, `"citations"` and the kinds of file.
    lacks: tuple[str, ...] = ("audio", "video", "citations")
    #: The kinds of file that may be inside a tool's result. Others follow it.
    in_results: tuple[str, ...] = ()
    #: Whether a result has a `status`.
    status: bool = False
    #: Where it takes cache points: `"tools"`, `"system"`, `"messages"`, and after `"results"`.
    cache_points: tuple[str, ...] = ()
    cache_hour: bool = False
    #: The field that asks it to reason, if it is not Claude.
    reasoning: Literal["reasoningConfig", "reasoning_effort", "reasoning"] | None = None


def _lacking(*features: str, **rules: object) -> BedrockRules:
    return BedrockRules(lacks=(*BedrockRules().lacks, *features), **rules)  # type: ignore[arg-type]


_CLAUDE = BedrockRules(
    "native",
    lacks=("audio", "video"),
    in_results=("image", "document"),
    status=True,
    cache_points=("tools", "system", "messages", "results"),
    cache_hour=True,
)
_NOVA = BedrockRules(
    "tool", ("citations",), ("image", "video"), status=True, cache_points=("system", "messages")
)
_MODELS: Table[BedrockRules] = (
    (r"claude-(instant|v2|3-(5-)?sonnet|3-haiku|3-opus)", _CLAUDE._replace(cache_points=())),
    (r"claude-(3|(opus|sonnet)-4(-1)?-\d{8})", _CLAUDE._replace(cache_hour=False)),
    (r"claude-fable-5", _CLAUDE._replace(output_mode="tool")),
    (r"claude", _CLAUDE),
    (r"amazon\.nova-(micro|lite|pro|premier)", _NOVA),
    (r"amazon\.nova", _NOVA._replace(reasoning="reasoningConfig")),
    (r"amazon\.ergo", _lacking(in_results=("image",), status=True, cache_points=("system",))),
    (r"openai\.gpt-oss", _lacking("stop", reasoning="reasoning_effort")),
    (r"openai\.", _lacking("stop", "sampling", "document", reasoning="reasoning")),
    (r"xai\.", _lacking("stop", "sampling", reasoning="reasoning")),
    (r"meta\.", _lacking("forced_tools", in_results=("image", "document"))),
    (r"cohere\.|ai21\.|writer\.", _lacking("forced_tools")),
    (r"mistral\.(pixtral|mixtral|mistral-(7b|small-24|large-24))", BedrockRules()),
    (r"deepseek\.r1", BedrockRules()),
    (r"(mistral|deepseek|qwen|google|zai|moonshot(ai)?|minimax|nvidia)\.", _lacking("stop")),
    # An application's inference profile, or a provisioned model, may be of any maker.
    (r"^arn:[^.]*$", _CLAUDE._replace(output_mode="prompt", lacks=())),
)


class Family:
    """What a model's id tells of it. An ARN may tell nothing."""

    def __init__(self, name: str) -> None:
        makers = re.findall(r"([a-z][a-z0-9]*)\.(?=[a-z])", name)  # After any region.
        self.name = name
        self.maker: str = makers[-1] if makers else ""
        self.rules = look_up(_MODELS, name, BedrockRules(lacks=()))
        self.claude = Claude(name) if "claude" in name else None
        self.output_mode = self.rules.output_mode
        if self.claude and not self.claude.rules.schema:
            self.output_mode = "tool"

    def check(self, settings: ModelSettings) -> None:
        lacks = self.rules.lacks
        if settings.stop and "stop" in lacks:
            raise UnsupportedFeatureError(f"{self.name} takes no stop sequences")
        if "sampling" in lacks and {settings.temperature, settings.top_p} != {None}:
            raise UnsupportedFeatureError(f"{self.name} takes no temperature or top_p")

    def max_tokens(self, settings: ModelSettings) -> int | None:
        return self.claude.max_tokens(settings) if self.claude else settings.max_tokens

    def reasoning(self, settings: ModelSettings, messages: Sequence[Message]) -> Json:
        """The fields that ask this maker's models to reason."""
        reasoning, form = settings.reasoning, self.rules.reasoning
        if self.claude or (not self.maker and isinstance(reasoning, int)):
            return (self.claude or Claude(self.name)).thinking(settings, messages)
        if form == "reasoning" and isinstance(reasoning, str):
            return {form: {"effort": "low" if reasoning == "minimal" else reasoning}}
        if reasoning in (None, "none", 0):
            return {}
        if form is None or not isinstance(reasoning, str):
            raise UnsupportedFeatureError(
                f"reasoning={reasoning!r} has no known form for {self.name}; "
                f"put the model's own fields in extra_body, under {MODEL_FIELDS}"
            )
        effort = {"minimal": "low", "xhigh": "high"}.get(reasoning, reasoning)
        if form == "reasoning_effort":
            return {form: effort}
        if effort == "high" and {settings.temperature, settings.top_p, settings.max_tokens} != {
            None
        }:
            raise UnsupportedFeatureError(
                f"at a high effort, {self.name} takes no temperature, top_p or max_tokens"
            )
        return {form: {"type": "enabled", "maxReasoningEffort": effort}}

    def cache_places(self, settings: ModelSettings) -> tuple[str, ...]:
        """A model whose id tells nothing gets cache points only if the caller asks for them."""
        is_known = self.claude or self.maker
        return self.rules.cache_points if is_known or settings.cache else ()
