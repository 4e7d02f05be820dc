"""What each family of Claude takes, whether Anthropic, Vertex AI or Bedrock serves it."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from attrs import evolve

from .._vocabulary.errors import UnsupportedFeatureError
from .._vocabulary.messages import AssistantMessage, Message, Thinking
from .._vocabulary.requests import ChatRequest, ModelSettings
from ._encoding import Json, tool_choice
from ._history import open_turn
from ._model_tables import Table, look_up

BINDING_BETA = "thinking-binding-controls-2026-08-01"

_SMALLEST_BUDGET = 1024
_ROOM_AFTER_THINKING = 16384
# With room for the answer, the largest stays within every thinking model's 32,000 tokens.
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 4096, "high": 12288, "xhigh": 15360}


class ClaudeRules(NamedTuple):
    """The defaults are the newest family's."""

    #: The forms in which it takes `reasoning`. An effort becomes a budget where it must.
    reasoning: tuple[Literal["effort", "budget"], ...] = ("effort",)
    top_effort: str = "xhigh"
    #: The type of thinking that turns it off, if one does.
    off: Literal["disabled", "between_tools"] | None = None
    #: How many of `temperature` and `top_p` it takes at once.
    sampling: int = 0
    forced_tools: bool = False
    schema: bool = True
    #: The default `max_tokens`, which a budget of thinking may raise.
    max_tokens: int = 32000


_V4_7 = ClaudeRules(off="disabled", forced_tools=True)
_V4_6 = _V4_7._replace(reasoning=("effort", "budget"), top_effort="max", sampling=1)
_V4_5 = _V4_6._replace(reasoning=("budget",), max_tokens=16384)
_V4 = _V4_5._replace(sampling=2, schema=False)
_V3 = _V4._replace(reasoning=(), max_tokens=4096)
_END = r"(?![-.]?\d(?!\d))"  # No minor version follows, though a date may.
_MODELS: Table[ClaudeRules] = (
    (r"claude-3[-.]5", _V3._replace(max_tokens=8192)),
    (r"claude-3[-.]7", _V4),
    (r"claude-(instant|v?[123]\b)", _V3),
    (r"claude-(\w+-)?4[-.]1\b", _V4._replace(sampling=1)),
    (rf"claude-(\w+-)?4([-.]0\b|{_END})", _V4),
    (r"claude-(\w+-)?4[-.]5\b", _V4_5),
    (r"claude-(\w+-)?4[-.]6\b", _V4_6),
    (rf"claude-(opus-4[-.][78]|(opus|sonnet)-5{_END}|haiku-5[-.]5)", _V4_7),
    (r"claude-sonnet-5[-.]5\b", ClaudeRules(off="between_tools")),
    (rf"claude-(fable|mythos)-(5{_END}|preview)", ClaudeRules(forced_tools=True)),
)
# What the servers that imitate Anthropic's take.
_STAND_IN = _V4_5._replace(sampling=2)


class Claude:
    """Unless it is Claude `for_certain`, a model with another name is a stand-in for one."""

    def __init__(self, name: str, *, for_certain: bool = False) -> None:
        self.name = name
        self.is_stand_in = not for_certain and "claude" not in name.lower()
        self.rules = _STAND_IN if self.is_stand_in else look_up(_MODELS, name, ClaudeRules())

    def thinking(self, settings: ModelSettings, messages: Sequence[Message]) -> Json:
        """The request's `thinking` and `output_config` fields, where it needs them."""
        reasoning, rules = settings.reasoning, self.rules
        self._check_sampling(settings)
        if reasoning is None or (reasoning in ("none", 0) and not rules.reasoning):
            return {}
        if reasoning in ("none", 0):
            if rules.off is None:
                raise UnsupportedFeatureError(f"{self.name} cannot turn its reasoning off")
            return {"thinking": {"type": rules.off}}
        if not rules.reasoning:
            raise UnsupportedFeatureError(f"{self.name} has no reasoning")
        if settings.temperature not in (None, 1):
            raise UnsupportedFeatureError(f"{self.name} takes no temperature while it reasons")
        if (budget := self._budget(settings)) is None:
            effort = {"minimal": "low", "xhigh": rules.top_effort}.get(str(reasoning), reasoning)
            thinking = {"type": "adaptive", "display": "summarized"}
            return {"thinking": thinking, "output_config": {"effort": effort}}
        if _began_without_thinking(messages):
            return {}
        return {"thinking": {"type": "enabled", "budget_tokens": budget}}

    def _check_sampling(self, settings: ModelSettings) -> None:
        given = [it for it in (settings.temperature, settings.top_p) if it is not None]
        if not self.rules.sampling and set(given) - {1}:
            raise UnsupportedFeatureError(f"{self.name} takes no temperature or top_p")
        if self.rules.sampling == 1 and len(given) == 2:
            raise UnsupportedFeatureError(f"{self.name} takes temperature or top_p, but not both")

    def _budget(self, settings: ModelSettings) -> int | None:
        """The budget of thinking, if the request is to have one."""
        reasoning, limit, forms = settings.reasoning, settings.max_tokens, self.rules.reasoning
        if reasoning in (None, "none", 0) or not forms:
            return None
        if isinstance(reasoning, int):
            if "budget" not in forms:
                raise UnsupportedFeatureError(
                    f"{self.name} takes reasoning as an effort, not a budget"
                )
            budget = reasoning
        elif "effort" in forms:
            return None
        elif reasoning not in _BUDGETS:
            raise UnsupportedFeatureError(f"reasoning must be one of {', '.join(_BUDGETS)}")
        else:
            budget = _BUDGETS[reasoning]
            budget = max(min(budget, limit // 2), _SMALLEST_BUDGET) if limit else budget
        if budget < _SMALLEST_BUDGET or (limit and budget >= limit):
            raise UnsupportedFeatureError(
                f"{self.name} needs a reasoning budget of at least {_SMALLEST_BUDGET} tokens, "
                "and a max_tokens above it"
            )
        return budget

    def max_tokens(self, settings: ModelSettings) -> int:
        """The caller's limit, or one that leaves room for an answer after the thinking."""
        if settings.max_tokens is not None:
            return settings.max_tokens
        budget, usual = self._budget(settings), self.rules.max_tokens
        return usual if budget is None else max(usual, budget + _ROOM_AFTER_THINKING)

    def tool_choice(self, request: ChatRequest, fields: Json) -> str | None:
        if "budget_tokens" in fields.get("thinking", ()):
            return tool_choice(request, f"while it reasons, {self.name}")
        return tool_choice(request, None if self.rules.forced_tools else self.name)


def _began_without_thinking(messages: Sequence[Message]) -> bool:
    """A turn that another model began cannot go on with budgeted thinking."""
    first = next(iter(open_turn(messages)), None)
    return type(first) is AssistantMessage and not any(
        type(part) is Thinking and (part.signature or part.extra) for part in first.parts
    )


def without_stale_thinking(request: ChatRequest) -> ChatRequest:
    """With its reasoning off Claude cannot be asked to skip stale blocks, so none is sent."""

    def unthinking(messages: Iterable[Message]) -> Iterable[Message]:
        for message in messages:
            if type(message) is AssistantMessage:
                parts = [part for part in message.parts if type(part) is not Thinking]
                message = evolve(message, parts=parts)
            yield message

    if request.settings.reasoning not in ("none", 0):
        return request
    return evolve(request, messages=list(unthinking(request.messages)))


def skip_stale_thinking(fields: Json) -> bool:
    """Ask the server to skip stale blocks, if it can be. The request must name `BINDING_BETA`."""
    thinking = fields.setdefault("thinking", {"type": "adaptive"})
    if can := thinking["type"] == "adaptive":
        thinking["block_binding"] = {"prefix_mismatch_behavior": "drop_block"}
    return bool(can)
