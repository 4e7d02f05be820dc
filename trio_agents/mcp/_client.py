"""`MCPTools`: an MCP server's tools, for an agent."""

import re
import zlib
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Mapping
from fnmatch import fnmatchcase
from typing import IO, Any, Self, TypedDict, TypeVar, Unpack

from .._tools.context import ToolContext
from .._tools.tool import AnyTool, Tool, ToolOptions
from .._vocabulary.errors import DefinitionError, VisibleToolError
from .._vocabulary.extras import needs_extra
from .._vocabulary.json import mend_surrogates
from .._vocabulary.results import Invocation
from . import _transports
from ._connection import Connection, MCPServerError, Progress, Transport
from ._content import text_of, value_of
from ._lines import MAX_MESSAGE_BYTES
from ._transports import StrPath

with needs_extra("mcp"):
    import httpx2
    from mcp import Client, types
    from mcp.shared.dispatcher import ProgressFnT

F = TypeVar("F", bound=Callable[..., Any])

MAX_PAGES = 1000
_MAX_NAME = 64
# JSON-RPC errors that say that the tool never started.
_NOT_STARTED = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)


class MCPOptions(TypedDict, total=False):
    """The options of a connection. Tools are named as the server names them.

    Attributes:
        prefix: Goes before each tool's name, as the model sees it.
        include: Patterns such as `"read_*"`. The model gets only the tools that match one.
        exclude: Patterns for tools that the model does not get.
        approval: Whether each tool needs approval, unless `configure` says otherwise.
        trusted: Believe the server's `readOnlyHint` and `idempotentHint`.
        timeout: Seconds that the server may be silent, with neither an answer nor progress.
    """

    prefix: str
    include: Collection[str]
    exclude: Collection[str]
    approval: bool
    trusted: bool
    timeout: float


class MCPTools:
    """A connection to a server, for `async with`, and an item of an agent's `tools`.

    Each call of the agent gets the tools that the server lists as it begins. Cancelling a tool
    notifies the server and returns at once. Leaving the block ends a server's process.
    """

    def __init__(
        self,
        label: str,
        transport: Transport,
        *,
        prefix: str = "",
        include: Collection[str] = ("*",),
        exclude: Collection[str] = (),
        approval: bool = False,
        trusted: bool = False,
        timeout: float = 120.0,
    ) -> None:
        if isinstance(include, str) or isinstance(exclude, str):
            raise DefinitionError("include and exclude each take a list of names or patterns")
        if not timeout > 0:
            raise DefinitionError("the timeout must be above zero")
        self._connection = Connection(label, transport, timeout)
        self._prefix, self._include, self._exclude = prefix, include, exclude
        self._approval, self._trusted = approval, trusted
        self._options: dict[str, ToolOptions] = {}
        self._compensators: dict[str, tuple[Callable[..., Any], bool]] = {}
        self._named: set[str] = set()
        self._ever_listed: set[str] = set()
        self._built: tuple[list[types.Tool], list[AnyTool]] | None = None

    @classmethod
    def stdio(
        cls,
        command: StrPath,
        *args: StrPath,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        stderr: IO[Any] | int | None = None,
        **options: Unpack[MCPOptions],
    ) -> Self:
        """A server that runs as a child process. It inherits `PATH`, `HOME` and little else."""
        return cls(*_transports.stdio(command, args, env, cwd, stderr), **options)

    @classmethod
    def http(
        cls,
        url: str,
        *,
        headers: Mapping[str, str] | None = None,
        auth: httpx2.Auth | None = None,
        **options: Unpack[MCPOptions],
    ) -> Self:
        """A server that speaks Streamable HTTP. `auth` takes the SDK's OAuth providers."""
        return cls(*_transports.http(url, headers, auth), **options)

    def __repr__(self) -> str:
        return f"<MCPTools {self._connection.label}>"

    async def __aenter__(self) -> Self:
        await self._connection.open()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._connection.close()

    @property
    def names(self) -> frozenset[str]:
        """The server's own name for each tool that it has listed so far."""
        return frozenset(self._ever_listed)

    def configure(self, name: str, /, **options: Unpack[ToolOptions]) -> None:
        """Give a remote tool the options of `@tool`, such as `approval` or `timeout`."""
        self._options[name] = self._options.get(name, {}) | options
        self._named.add(name)
        self._built = None

    def compensate(self, name: str, /, *, when_unknown: bool = False) -> Callable[[F], F]:
        """Decorates the function that undoes a remote tool, as `Tool.compensate` does."""

        def register(function: F) -> F:
            if name in self._compensators:
                raise DefinitionError(f"{name} cannot take a compensator: it has one already")
            self._compensators[name] = function, when_unknown
            self.configure(name)
            return function

        return register

    def compensate_with(
        self,
        name: str,
        undo: str,
        /,
        arguments: Callable[[Any, dict[str, Any]], Mapping[str, Any]],
        *,
        when_unknown: bool = False,
    ) -> None:
        """Undo a remote tool by calling another. `arguments(result, own_arguments)` gives its."""

        async def call_undo(result: Any, context: ToolContext) -> None:
            await self.call(undo, arguments(result, context.call.arguments or {}))

        self.compensate(name, when_unknown=when_unknown)(call_undo)
        self._named.add(undo)

    async def call(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        on_progress: Callable[[Progress], Awaitable[None]] | None = None,
    ) -> Any:
        """Call any of the server's tools. An error that it reports is a `VisibleToolError`."""
        mended = _mended(dict(arguments or {}))

        async def send(client: Client, report: ProgressFnT) -> types.CallToolResult:
            return await client.call_tool(name, mended, progress_callback=report)

        try:
            result = await self._connection.request(send, on_progress)
        except MCPServerError as error:
            # A server that broke half way may have acted, which puts a compensable tool in doubt.
            if error.code is None or (
                name in self._compensators and error.code not in _NOT_STARTED
            ):
                raise
            raise VisibleToolError(str(error)) from None
        if result.is_error:
            raise VisibleToolError(text_of(result) or f"{name} failed, and did not say why.")
        return value_of(result)

    async def list_tools(self, invocation: Invocation | None = None, /) -> list[AnyTool]:
        """The tools that the model gets, as the server lists them now."""
        listed = await self._connection.request(self._all_pages)
        self._ever_listed.update([remote.name for remote in listed])
        if unknown := self._named - self._ever_listed:
            # A misspelt name would leave the real tool with no approval, or no undo.
            raise DefinitionError(
                f"the MCP server {self._connection.label} has no tool named {min(unknown)!r}; "
                f"it has {sorted(self._ever_listed)}"
            )
        if self._built is None or self._built[0] != listed:
            chosen = {remote.name: remote for remote in listed if self._offers(remote.name)}
            names = _model_names(self._prefix, chosen)
            self._built = listed, [self._tool(chosen[name], names[name]) for name in chosen]
        return list(self._built[1])

    async def _all_pages(self, client: Client, report: ProgressFnT) -> list[types.Tool]:
        listed: list[types.Tool] = []
        if client.server_capabilities.tools is None:
            return listed
        cursor, size = None, 0
        for _ in range(MAX_PAGES):
            page = await client.list_tools(cursor=cursor)
            listed += page.tools
            if not (cursor := page.next_cursor):
                return listed
            if (size := size + len(page.model_dump_json())) > MAX_MESSAGE_BYTES:
                raise ValueError(f"its list of tools is larger than {MAX_MESSAGE_BYTES:,} bytes")
        raise ValueError(f"its list of tools has over {MAX_PAGES} pages")

    def _offers(self, name: str) -> bool:
        def matches(patterns: Collection[str]) -> bool:
            return any(fnmatchcase(name, pattern) for pattern in patterns)

        return matches(self._include) and not matches(self._exclude)

    def _tool(self, remote: types.Tool, shown_as: str) -> AnyTool:
        async def execute(arguments: dict[str, Any], context: ToolContext) -> Any:
            return await self.call(remote.name, arguments, on_progress=context.progress)

        compensator = self._compensators.get(remote.name)
        options = ToolOptions(description=remote.description or "", approval=self._approval)
        if self._trusted and (hints := remote.annotations):
            options["read_only"] = bool(hints.read_only_hint) and compensator is None
            options["idempotent"] = bool(hints.idempotent_hint)
        options.update(self._options.get(remote.name, {}))
        # OpenAI refuses an object with no `properties`.
        schema = {"type": "object", "properties": {}, **remote.input_schema}
        tool = Tool.from_schema(shown_as, schema, execute, **options)
        if compensator is not None:
            tool.compensate(compensator[0], when_unknown=compensator[1])
        return tool


def _mended(value: Any) -> Any:
    """Half a surrogate pair, which models do send, would end the SDK's connection."""
    if type(value) is dict:
        return {_mended(key): _mended(item) for key, item in value.items()}
    if type(value) is list:
        return [_mended(item) for item in value]
    return mend_surrogates(value) if type(value) is str and not value.isascii() else value


def _model_names(prefix: str, names: Collection[str]) -> dict[str, str]:
    """MCP allows names that providers refuse. Any that would clash or be cut get a checksum."""
    plain = {name: re.sub(r"[^a-zA-Z0-9_-]", "_", prefix + name) for name in names}
    uses = Counter(plain.values())
    return {
        name: shown
        if 0 < len(shown) <= _MAX_NAME and (uses[shown] == 1 or shown == prefix + name)
        else f"{shown[: _MAX_NAME - 9]}_{zlib.crc32(name.encode()):08x}"
        for name, shown in plain.items()
    }
