"""A server's listing as `Tool`s, with what the user has configured for each."""

import re
import zlib
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from fnmatch import fnmatchcase
from typing import Any

from attrs import define, field

from .._tools.context import ToolContext
from .._tools.tool import AnyTool, Tool, ToolOptions
from .._typing.foreign_schemas import mended
from .._typing.validation import SchemaError
from .._vocabulary.errors import DefinitionError
from .._vocabulary.extras import needs_extra
from .._vocabulary.listening import logger

with needs_extra("mcp"):
    from mcp import types

_MAX_NAME = 64

# It calls the remote tool of this name.
Caller = Callable[[str, dict[str, Any], ToolContext], Awaitable[Any]]


@define
class Configuration:
    """`actions` has a function and its options, by the method of `Tool` that registers it."""

    options: ToolOptions = field(factory=ToolOptions)
    actions: dict[str, tuple[Callable[..., Any], dict[str, Any]]] = field(factory=dict)
    errors_did_nothing: bool = False


@define
class Selection:
    """The options of a connection that say which tools the model gets, and how."""

    prefix: str
    include: Collection[str]
    exclude: Collection[str]
    approval: bool
    trusted: bool

    def tools(
        self, listed: list[types.Tool], configured: dict[str, Configuration], call: Caller
    ) -> dict[str, AnyTool]:
        """By the server's names."""
        chosen = {remote.name: remote for remote in listed if self._offers(remote.name)}
        tools = {}
        for name, shown_as in model_names(self.prefix, chosen).items():
            try:
                own = configured.get(name) or Configuration()
                tools[name] = self._tool(chosen[name], shown_as, own, call)
            except (SchemaError, RecursionError) as error:
                logger.warning("the MCP tool %.80r is left out, for its schema: %s", name, error)
        return tools

    def _offers(self, name: str) -> bool:
        def matches(patterns: Collection[str]) -> bool:
            return any(fnmatchcase(name, pattern) for pattern in patterns)

        return matches(self.include) and not matches(self.exclude)

    def _tool(self, remote: types.Tool, shown_as: str, own: Configuration, call: Caller) -> AnyTool:
        async def execute(arguments: dict[str, Any], context: ToolContext) -> Any:
            return await call(remote.name, arguments, context)

        options = ToolOptions(description=remote.description or "", approval=self.approval)
        if self.trusted and (hints := remote.annotations):
            options["read_only"] = bool(hints.read_only_hint) and not own.actions
            options["idempotent"] = bool(hints.idempotent_hint)
        options.update(own.options)
        try:
            tool = Tool.from_schema(shown_as, remote.input_schema, execute, **options)
        except DefinitionError:  # If an option is at fault, it is raised again.
            schema, faults = mended(remote.input_schema)
            tool = Tool.from_schema(shown_as, schema, execute, **options)
            logger.warning(
                "part of the schema of %s is ignored: %s", shown_as, "; ".join(faults[:3])
            )
        for method, (function, its_options) in own.actions.items():
            getattr(tool, method)(function, **its_options)
        return tool


def model_names(prefix: str, names: Collection[str]) -> dict[str, str]:
    """Stored calls name their tools so. Any that would clash or be cut get a checksum."""
    plain = {name: re.sub(r"[^a-zA-Z0-9_-]", "_", prefix + name) for name in names}
    uses = Counter(plain.values())
    return {
        name: shown
        if 0 < len(shown) <= _MAX_NAME and (uses[shown] == 1 or shown == prefix + name)
        else f"{shown[: _MAX_NAME - 9]}_{zlib.crc32(name.encode(errors='replace')):08x}"
        for name, shown in plain.items()
    }
