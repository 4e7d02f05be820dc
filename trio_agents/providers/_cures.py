"""Refusals that have a known cure. A model remembers each, so it is refused only once."""

import re
from hashlib import sha256

from attrs import evolve

from .._models.output_modes import without_output_schema
from .._vocabulary.errors import ModelError
from .._vocabulary.json import dumps
from .._vocabulary.listening import logger
from .._vocabulary.requests import ChatRequest, ToolSpec
from ._caching import is_caching
from ._schemas import any_object

_MAX_REMEMBERED = 10_000

_OUTPUT_SCHEMA = (
    r"schema is too complex|compiled grammar is too large|support the outputConfig"
    r"|JSON schema conversion failed"
)
# Newer Claude models refuse thinking once anything before it has changed, as an undo changes it.
_STALE_THINKING = r"bound to a different conversation"
_CACHING = r"cache_control|cachePoint|prompt_cache_|prompt caching"
_CONTAINER = r"Container not found|container.{,80}expired"
# How Anthropic, Google and OpenAI point at a tool's schema.
_TOOL_AT = (
    r"(?:tools\.|function_declarations\[)(\d+)\]?\."
    r"(?:(?:custom\.)?input_schema|toolSpec\.inputSchema|parameters)"
)
_TOOL_NAMED = r"Invalid schema for function '([\w-]+)'"


class Cures:
    """What one model has learnt. Encoders read the flags, and `apply` does the rest."""

    def __init__(self) -> None:
        self.stale_thinking = False
        self.no_caching = False
        self._refused: dict[bytes, None] = {}  # Digests of schemas and containers, oldest first.

    def learn(self, error: ModelError, request: ChatRequest, container: str | None) -> bool:
        """Take a refusal of this request, and say whether it is of a kind that has a cure."""

        def says(pattern: str) -> re.Match[str] | None:
            return re.search(pattern, error.message, re.IGNORECASE)

        if error.status not in (200, 400, 403, 404, 422):
            return False
        if says(_STALE_THINKING):
            self.stale_thinking = True
        elif request.output is not None and says(_OUTPUT_SCHEMA):
            self._remember(request.output.schema)
        elif container is not None and says(_CONTAINER):
            self._remember(container)
        elif tools := _blamed(request, says(_TOOL_AT), says(_TOOL_NAMED)):
            self._remember(tools[0].parameters)
        elif says(_CACHING) and (is_caching(request) or says("prompt_cache_options")):
            logger.warning("a model refused prompt caching, and is now asked without: %s", error)
            self.no_caching = True
        else:
            return False
        return True

    def apply(self, request: ChatRequest) -> ChatRequest:
        """Move each schema that was refused into the prompt, or into its tool's description."""
        if not self._refused:
            return request
        if request.output is not None and self.was_refused(request.output.schema):
            request = without_output_schema(request, "prompt")
        tools = [
            evolve(it, parameters=any_object(it.parameters))
            if self.was_refused(it.parameters)
            else it
            for it in request.tools
        ]
        return evolve(request, tools=tools)

    def was_refused(self, value: object) -> bool:
        return _digest(value) in self._refused

    def _remember(self, value: object) -> None:
        self._refused[_digest(value)] = None
        if len(self._refused) > _MAX_REMEMBERED:
            self._refused.pop(next(iter(self._refused)), None)


def _digest(value: object) -> bytes:
    return sha256(dumps(value)).digest()


def _blamed(
    request: ChatRequest, at: re.Match[str] | None, named: re.Match[str] | None
) -> list[ToolSpec]:
    return [
        tool
        for index, tool in enumerate(request.tools)
        if (at and at[1] == str(index)) or (named and named[1] == tool.name)
    ]
