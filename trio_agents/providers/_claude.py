"""What each generation of Claude takes, whether Anthropic or Bedrock serves it."""

import re
from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

from .._models.output_modes import without_output_schema
from .._vocabulary.errors import ModelError, UnsupportedFeatureError
from .._vocabulary.json import dumps
from .._vocabulary.messages import AssistantMessage, Message, Thinking
from .._vocabulary.requests import ChatRequest, ModelSettings
from ._encoding import Json, tool_choice
from ._history import open_turn

BINDING_BETA = "thinking-binding-controls-2026-08-01"

_NAME = re.compile(r"claude-(?:([a-z]+)-)?(\d)(?:[-.](\d)(?!\d))?")
_SMALLEST_BUDGET = 1024
# With room for the answer, the largest stays within every thinking model's 32,000 tokens.
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 4096, "high": 12288, "xhigh": 15360}


class Claude:
    """A name that tells no version, as on a compatible server, is taken for Claude 4.5."""

    def __init__(self, name: str) -> None:
        found = _NAME.search(name.lower())
        self.name = name
        self.line = (found and found[1]) or ""
        self.version = (int(found[2]), int(found[3] or 0)) if found else (4, 5)
        self.has_schema_mode = self.version >= (4, 5)
        storyteller = self.line in ("fable", "mythos")
        latest = self.version >= (5, 5) and self.line != "haiku"
        self._always_thinks = storyteller or latest
        self._takes_no_forcing = latest or (storyteller and self.version >= (5, 1))

    def thinking(self, settings: ModelSettings, messages: Sequence[Message]) -> Json:
        """The request's `thinking` and `output_config` fields, where it needs them."""
        reasoning = settings.reasoning
        if self.version >= (4, 7) and {settings.temperature, settings.top_p} - {None, 1}:
            raise UnsupportedFeatureError(f"{self.name} takes no temperature or top_p")
        if reasoning is None:
            return {}
        if reasoning in ("none", 0):
            if (self.line, self.version) == ("sonnet", (5, 5)):
                return {"thinking": {"type": "between_tools"}}
            if self._always_thinks:
                raise UnsupportedFeatureError(f"{self.name} cannot turn its reasoning off")
            return {"thinking": {"type": "disabled"}} if self.version >= (3, 7) else {}
        if self.version < (3, 7):
            raise UnsupportedFeatureError(f"{self.name} has no reasoning")
        if settings.temperature not in (None, 1):
            raise UnsupportedFeatureError(f"{self.name} takes no temperature while it reasons")
        if isinstance(reasoning, str) and self.version >= (4, 6):
            top = "xhigh" if self.version >= (4, 7) else "max"
            effort = {"minimal": "low", "xhigh": top}.get(reasoning, reasoning)
            thinking = {"type": "adaptive", "display": "summarized"}
            return {"thinking": thinking, "output_config": {"effort": effort}}
        budget = self._budget(reasoning, settings.max_tokens)
        if _began_without_thinking(messages):
            return {}
        return {"thinking": {"type": "enabled", "budget_tokens": budget}}

    def _budget(self, reasoning: str | int, limit: int | None) -> int:
        if self.version >= (4, 7):
            raise UnsupportedFeatureError(f"{self.name} takes reasoning as an effort, not a budget")
        if isinstance(reasoning, int):
            budget = reasoning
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

    def max_tokens(self, settings: ModelSettings, fields: Json) -> int:
        """The caller's limit, or one that leaves room for an answer after the thinking."""
        if settings.max_tokens is not None:
            return settings.max_tokens
        if self.version >= (4, 6):
            return 32000
        room = 16384 if self.version >= (3, 7) else 8192 if self.version >= (3, 5) else 4096
        return room + int(fields.get("thinking", {}).get("budget_tokens", 0))

    def tool_choice(self, request: ChatRequest, fields: Json) -> str | None:
        if "budget_tokens" in fields.get("thinking", ()):
            return tool_choice(request, f"while it reasons, {self.name}")
        return tool_choice(request, self.name if self._takes_no_forcing else None)


def _began_without_thinking(messages: Sequence[Message]) -> bool:
    """A turn that another model began cannot go on with budgeted thinking."""
    first = next(iter(open_turn(messages)), None)
    return type(first) is AssistantMessage and not any(
        type(part) is Thinking and (part.signature or part.extra) for part in first.parts
    )


def has_stale_thinking(error: ModelError) -> bool:
    """Newer models refuse thinking once anything before it has changed, as an undo changes it."""
    return error.status == 400 and "bound to a different conversation" in error.message


def drop_stale_thinking(fields: Json) -> None:
    """Ask the server to skip such blocks. The request must name `BINDING_BETA`."""
    thinking = fields.setdefault("thinking", {"type": "adaptive"})
    thinking["block_binding"] = {"prefix_mismatch_behavior": "drop_block"}


def native_schema(request: ChatRequest) -> tuple[ChatRequest, Json | None]:
    """The output's schema as Claude can enforce it, or else the request with it in the prompt."""
    if request.output is None:
        return request, None
    try:
        return request, _Closer().close_root(request.output.schema)
    except (_Inexpressible, CycleError):
        return without_output_schema(request, "prompt"), None


class _Inexpressible(Exception):
    pass


_KEPT = ("type", "enum", "const", "title", "description", "required")
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "uri", "uuid")
_MAX_OPTIONAL, _MAX_UNIONS = 24, 16


class _Closer:
    """Closes each object, and moves the constraints that Claude refuses into descriptions."""

    def __init__(self) -> None:
        self._optional = self._unions = 0
        self._references: list[str] = []

    def close_root(self, schema: Mapping[str, Any]) -> Json:
        root, definitions, uses = dict(schema), {}, dict[str, list[str]]()
        for name, definition in root.pop("$defs", {}).items():
            self._references = uses[name] = []
            definitions[name] = self._close(definition)
        TopologicalSorter(uses).prepare()  # Recursion is refused.
        closed = self._close(root)
        if self._optional > _MAX_OPTIONAL or self._unions > _MAX_UNIONS:
            raise _Inexpressible
        return {**closed, "$defs": definitions} if definitions else closed

    def _close(self, schema: Any) -> Json:
        if not isinstance(schema, Mapping) or schema.keys() & {"prefixItems", "allOf"}:
            raise _Inexpressible
        if reference := schema.get("$ref"):
            if not reference.startswith("#/$defs/"):
                raise _Inexpressible
            self._references.append(reference.removeprefix("#/$defs/"))
            return {"$ref": reference}
        rest = dict(schema)
        closed = {key: rest.pop(key) for key in _KEPT if key in rest}
        if variants := rest.pop("anyOf", None) or rest.pop("oneOf", None):
            closed["anyOf"] = [self._close(variant) for variant in variants]
        if not closed.keys() & {"type", "anyOf", "enum", "const"}:
            raise _Inexpressible
        self._unions += "anyOf" in closed or isinstance(closed.get("type"), list)
        if "object" in closed.get("type", ""):
            if "properties" not in rest or rest.pop("additionalProperties", None):
                raise _Inexpressible
            properties = {name: self._close(it) for name, it in rest.pop("properties").items()}
            closed.update(properties=properties, additionalProperties=False)
            self._optional += len(properties) - len(closed.get("required", ()))
        if "items" in rest:
            closed["items"] = self._close(rest.pop("items"))
        if rest.get("format") in _FORMATS:
            closed["format"] = rest.pop("format")
        if rest:
            closed["description"] = (
                f"{closed.get('description', '')} {dumps(rest).decode()}".strip()
            )
        return closed
