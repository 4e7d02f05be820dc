"""`MCPTools`: an MCP server's tools, for an agent."""

import re
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from typing import IO, Any, Self, TypedDict, TypeVar, Unpack

from .._offload import require_async
from .._tools.context import ToolContext
from .._tools.tool import AnyTool, Tool, ToolOptions, UndoOptions
from .._vocabulary.errors import DefinitionError, ToolArgumentsError, VisibleToolError
from .._vocabulary.extras import needs_extra
from .._vocabulary.messages import InputPart, Message
from .._vocabulary.results import Invocation
from . import _transports
from ._connection import Connection
from ._content import messages_of, part_of, text_of, value_of
from ._elicitation import Elicitation, ElicitationHandler
from ._errors import MCPServerError
from ._listing import ToolListing, fetch_all
from ._mending import mend_arguments
from ._remote_tools import Configuration, Selection, model_names
from ._session import OnProgress, Progress, Server, Transport
from ._transports import StrPath

with needs_extra("mcp"):
    import httpx2
    from mcp import types

F = TypeVar("F", bound=Callable[..., Any])
# From a tool's result and its own arguments to the arguments of another tool.
Arguments = Callable[[Any, dict[str, Any]], Mapping[str, Any]]

# JSON-RPC errors that say that the tool never started.
_NOT_STARTED = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND, types.URL_ELICITATION_REQUIRED)
# How the official SDKs begin an error result for arguments that they have refused.
_REFUSED = (
    r"(MCP error -32602: )?(Input validation error: )?Invalid arguments for tool {0}:"
    r"|Error executing tool {0}: \d+ validation errors? for {0}Arguments\n"
)


class MCPOptions(TypedDict, total=False):
    """The options of a connection. Tools are named as the server names them.

    Attributes:
        prefix: Goes before each tool's name, as the model sees it.
        include: Patterns such as `"read_*"`. The model gets only the tools that match one.
        exclude: Patterns for tools that the model does not get.
        approval: Whether each tool needs approval, unless `configure` says otherwise.
        trusted: Believe the server's `readOnlyHint` and `idempotentHint`.
        timeout: Seconds that the server may be silent, with neither an answer nor progress.
        instructions: Add the server's instructions to the system message. True by default.
        resources: Give the model tools that list and read the server's resources.
        on_elicitation: An async function that answers the server's questions to the user.
    """

    prefix: str
    include: Collection[str]
    exclude: Collection[str]
    approval: bool
    trusted: bool
    timeout: float
    instructions: bool
    resources: bool
    on_elicitation: ElicitationHandler | None


class MCPTools:
    """A connection to a server, for `async with`, and an item of an agent's `tools`.

    Each call of the agent gets the tools that the server lists as it begins. Cancelling a tool
    notifies the server and returns at once. A server that has died is started, or connected to,
    again. Leaving the block ends a server's process.
    """

    def __init__(
        self,
        label: str,
        transport: Transport,
        is_process: bool = True,
        *,
        prefix: str = "",
        include: Collection[str] = ("*",),
        exclude: Collection[str] = (),
        approval: bool = False,
        trusted: bool = False,
        timeout: float = 120.0,
        instructions: bool = True,
        resources: bool = False,
        on_elicitation: ElicitationHandler | None = None,
    ) -> None:
        if isinstance(include, str) or isinstance(exclude, str):
            raise DefinitionError("include and exclude each take a list of names or patterns")
        if not timeout > 0:
            raise DefinitionError("the timeout must be above zero")
        if on_elicitation is not None:
            require_async("elicitation handler", on_elicitation)
        self._server = Server(label, transport, timeout, on_elicitation, is_process)
        self._connection = Connection(self._server)
        self._listing = ToolListing(self._connection)
        self._selection = Selection(prefix, include, exclude, approval, trusted)
        self._instructs = instructions
        self._resource_tools = self._make_resource_tools() if resources else []
        self._configured: dict[str, Configuration] = {}
        self._built_from: list[types.Tool] | None = None
        self._tools: dict[str, AnyTool] = {}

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
        return cls(*_transports.stdio(command, args, env, cwd, stderr), True, **options)

    @classmethod
    def http(
        cls,
        url: str,
        *,
        headers: Mapping[str, str] | None = None,
        auth: httpx2.Auth | None = None,
        **options: Unpack[MCPOptions],
    ) -> Self:
        """A server that speaks Streamable HTTP. `auth` takes the SDK's OAuth classes."""
        return cls(*_transports.http(url, headers, auth), False, **options)

    def __repr__(self) -> str:
        return f"<MCPTools {self._server.label}>"

    async def __aenter__(self) -> Self:
        await self._connection.open()
        try:
            await self._listing.begin()
        except BaseException:
            await self._connection.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._connection.close()

    @property
    def names(self) -> frozenset[str]:
        """The server's own name for each tool that it has listed so far."""
        return frozenset(self._listing.names)

    @property
    def instructions(self) -> str:
        """What the server says of how to use it."""
        return self._connection.instructions

    def _configuration(self, name: str) -> Configuration:
        self._built_from = None
        return self._configured.setdefault(name, Configuration())

    def configure(
        self,
        name: str,
        /,
        *,
        errors_did_nothing: bool | None = None,
        **options: Unpack[ToolOptions],
    ) -> None:
        """Give a remote tool the options of `@tool`, such as `approval` or `timeout`.

        `errors_did_nothing` says that the tool has not acted whenever it gives an error result.
        Without it, such a result puts a tool with a compensator in doubt.
        """
        if unknown := options.keys() - ToolOptions.__optional_keys__:
            raise DefinitionError(f"a tool has no option {min(unknown)!r}")
        own = self._configuration(name)
        own.options.update(options)
        if errors_did_nothing is not None:
            own.errors_did_nothing = errors_did_nothing

    def _register(self, name: str, method: str, options: dict[str, Any]) -> Callable[[F], F]:
        def register(function: F) -> F:
            if method in (actions := self._configuration(name).actions):
                role = "compensator" if method == "compensate" else "commit action"
                raise DefinitionError(f"{name} cannot take a {role}: it has one already")
            actions[method] = function, options
            return function

        return register

    def compensate(
        self, name: str, /, *, when_unknown: bool = False, **options: Unpack[UndoOptions]
    ) -> Callable[[F], F]:
        """Decorates the function that undoes a remote tool, as `Tool.compensate` does."""
        return self._register(name, "compensate", {"when_unknown": when_unknown, **options})

    def on_commit(self, name: str, /, *, idempotent: bool = False) -> Callable[[F], F]:
        """Decorates a remote tool's commit action, as `Tool.on_commit` does."""
        return self._register(name, "on_commit", {"idempotent": idempotent})

    def compensate_with(
        self,
        name: str,
        undo: str,
        /,
        arguments: Arguments,
        *,
        when_unknown: bool = False,
        **options: Unpack[UndoOptions],
    ) -> None:
        """Undo a remote tool by calling another. `arguments(result, own_arguments)` gives its."""

        # Stored calls name their compensator by this function's qualified name.
        async def call_undo(result: Any, context: ToolContext) -> None:
            await self._call(undo, arguments(result, self._as_sent(name, context)), None, context)

        self.compensate(name, when_unknown=when_unknown, **options)(call_undo)
        self._configuration(undo)

    def on_commit_with(
        self, name: str, action: str, /, arguments: Arguments, *, idempotent: bool = False
    ) -> None:
        """Call the remote tool `action` once a call that used `name` has committed."""

        async def call_action(result: Any, context: ToolContext) -> None:
            await self._call(action, arguments(result, self._as_sent(name, context)), None, context)

        self.on_commit(name, idempotent=idempotent)(call_action)
        self._configuration(action)

    def _as_sent(self, name: str, context: ToolContext) -> dict[str, Any]:
        """With their repairs, unless the server has changed its schema since."""
        with suppress(KeyError, ToolArgumentsError):
            return self._tools[name].convert(context.call)
        return context.call.arguments or {}

    async def call(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        on_progress: Callable[[Progress], Awaitable[None]] | None = None,
    ) -> Any:
        """Call any of the server's tools.

        An error that it reports is a `VisibleToolError`, or an `MCPServerError` if the tool has a
        compensator and may have acted.
        """
        return await self._call(name, arguments or {}, on_progress, None)

    async def _call(
        self,
        name: str,
        arguments: Mapping[str, Any],
        on_progress: OnProgress,
        context: ToolContext | None,
    ) -> Any:
        mended, own = mend_arguments(dict(arguments)), self._configured.get(name)
        is_compensable = own is not None and "compensate" in own.actions
        try:
            result = await self._connection.request(
                lambda client, report: client.call_tool(name, mended, progress_callback=report),
                on_progress=on_progress,
                context=context,
            )
        except MCPServerError as error:
            # Only `VisibleToolError` keeps a compensable tool out of doubt.
            did_nothing = error.code in _NOT_STARTED or not error.sent
            if did_nothing if is_compensable else error.code is not None:
                raise VisibleToolError(await self._after_visits(error, context)) from None
            raise
        if not result.is_error:
            return value_of(result)
        text = text_of(result) or f"{name} failed, and did not say why."
        may_have_acted = own is not None and is_compensable and not own.errors_did_nothing
        if may_have_acted and not re.match(_REFUSED.format(re.escape(name)), text):
            raise MCPServerError(f"{name} failed, and may have acted: {text}")
        raise VisibleToolError(text)

    async def _after_visits(self, error: MCPServerError, context: ToolContext | None) -> str:
        """What to tell the model. A server may refuse a tool until the user has visited a URL."""
        ask = self._server.on_elicitation
        if error.code != types.URL_ELICITATION_REQUIRED or ask is None:
            return str(error)
        try:
            visits = types.ElicitationRequiredErrorData.model_validate(error.data).elicitations
        except ValueError:
            return str(error)
        for visit in visits:
            if await ask(Elicitation(visit.message, None, visit.url, context)) in (None, False):
                return "The tool needs the user to visit a page, and the user declined."
        return "The tool needed the user to visit a page first. The user agreed, so call it again."

    async def list_tools(self, invocation: Invocation | None = None, /) -> list[AnyTool]:
        """The tools that the model gets. An agent gets the last list while the server is down."""
        listed = await (self._listing.fetch() if invocation is None else self._listing.newest())
        if unknown := self._configured.keys() - self._listing.names:
            # A misspelt name would leave the real tool with no approval, or no undo.
            raise DefinitionError(
                f"the MCP server {self._server.label} has no tool named {min(unknown)!r}; "
                f"it has {sorted(self._listing.names)}"
            )
        if self._built_from != listed:
            self._tools = self._selection.tools(
                listed,
                self._configured,
                lambda name, given, context: self._call(name, given, context.progress, context),
            )
            self._built_from = listed
        taken = {tool.name for tool in self._tools.values()}
        tools = [
            *self._tools.values(),
            *[it for it in self._resource_tools if it.name not in taken],
        ]
        instructions = self.instructions if self._instructs else ""
        for tool in tools:
            tool.instructions = instructions
        return tools

    async def list_resources(self) -> list[types.Resource]:
        return await fetch_all(self._connection, "resources")

    async def list_resource_templates(self) -> list[types.ResourceTemplate]:
        return await fetch_all(self._connection, "resource_templates")

    async def read_resource(self, uri: str) -> list[InputPart]:
        """Its text, images and documents, which can be a prompt or a part of one."""
        uri = mend_arguments(uri)
        result = await self._connection.request(lambda client, _: client.read_resource(uri))
        return [part_of(contents) for contents in result.contents]

    async def list_prompts(self) -> list[types.Prompt]:
        return await fetch_all(self._connection, "prompts")

    async def get_prompt(
        self, name: str, arguments: Mapping[str, str] | None = None
    ) -> list[Message]:
        """A prompt's messages. Give an agent the last, with those before it as `history`."""
        given = mend_arguments(dict(arguments or {}))
        prompt = await self._connection.request(lambda client, _: client.get_prompt(name, given))
        return messages_of(prompt)

    def _make_resource_tools(self) -> list[AnyTool]:
        async def list_resources() -> list[dict[str, Any]]:
            """List the resources that can be read, and the templates of further URIs."""
            listed: list[Any] = await self.list_resources()
            with suppress(MCPServerError):  # Many servers have no such method.
                listed += await self.list_resource_templates()
            shown = {"uri", "uri_template", "name", "description", "mime_type"}
            return [it.model_dump(include=shown, exclude_none=True) for it in listed]

        async def read_resource(uri: str) -> Any:
            """Read a resource by its URI."""
            try:
                parts = await self.read_resource(uri)
            except MCPServerError as error:
                if error.code is None:
                    raise
                raise VisibleToolError(str(error)) from None
            return parts[0] if len(parts) == 1 else parts

        functions: list[Any] = [list_resources, read_resource]
        names = model_names(self._selection.prefix, [it.__name__ for it in functions])
        options = ToolOptions(read_only=True, approval=self._selection.approval)
        return [Tool(it, names[it.__name__], **options) for it in functions]
