"""Agents and services as an MCP server."""

import itertools
import os
import signal
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Self, cast

import trio

from .._calling.streams import EventStream, TextStream
from .._front.agent import Agent
from .._front.startup import recover_at_start
from .._tools.results import EncodingError
from .._tools.toolbox import Toolbox
from .._vocabulary import errors
from .._vocabulary.events import BeforeToolExecution
from .._vocabulary.extras import needs_extra
from .._vocabulary.listening import logger
from .._vocabulary.messages import ToolCall
from .._vocabulary.results import Result
from ..asyncio import AsyncioAgent
from ..asyncio._either_loop import from_trio, on_trio, require_asyncio
from ._content import result_of
from ._exposed import agent_of, tools_of
from ._lines import Lines, TooLarge

with needs_extra("mcp"):
    import anyio
    from mcp import MCPError, types
    from mcp.server.context import ServerRequestContext
    from mcp.server.lowlevel import Server
    from mcp.server.stdio import stdio_server

_READ_BYTES = 256 * 1024


def mcp_server(
    *sources: object,
    name: str = "trio-agents",
    description: str | None = None,
    dependencies: object = None,
) -> Server[Any]:
    """An SDK server whose tools are these agents, services, or single methods of services.

    It undoes dead calls as it starts, and a call whose client cancels or leaves. `description`
    tells clients what an agent is for. Every call gets `dependencies`, hidden from clients.
    """
    if not sources:
        raise errors.DefinitionError("an MCP server needs an agent or a service")
    is_for_asyncio = any(isinstance(it, AsyncioAgent) for it in sources)
    sources = tuple([it.agent if isinstance(it, AsyncioAgent) else it for it in sources])
    tools = [tool for source in sources for tool in tools_of(source, description, dependencies)]
    toolbox = Toolbox(tools, has_approver=False)
    listed = [
        types.Tool(name=spec.name, description=spec.description, input_schema=dict(spec.parameters))
        for spec in toolbox.specs
    ]
    # The end of each call, and the state of the lifespan that it came in: there may be several.
    running: dict[anyio.Event, object] = {}

    @asynccontextmanager
    async def lifespan(server: object) -> AsyncIterator[object]:
        if is_for_asyncio:
            require_asyncio()
        agents = dict.fromkeys(filter(None, map(agent_of, sources)))
        await on_trio(recover_at_start, agents, dependencies)
        state: dict[str, Any] = {}
        yield state
        # uvicorn cancels its last requests, and then waits only for this before it exits.
        for ended in [ended for ended, owner in running.items() if owner is state]:
            await ended.wait()

    async def list_tools(context: object, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=listed)

    async def call_tool(
        context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        running[ended := anyio.Event()] = context.lifespan_context
        try:
            tool = toolbox.find(params.name)
            arguments = tool.convert(ToolCall("", tool.name, params.arguments or {}))
            report = from_trio(context.session.report_progress)
            output = await on_trio(_finish, partial(tool.invoke, arguments, None), report)
        except Exception as error:
            return _failure(params.name, error)
        finally:
            del running[ended]
            ended.set()
        return _success(params.name, output.output if isinstance(output, Result) else output)

    return Server(
        name,
        instructions=description,
        lifespan=lifespan,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


async def _finish(begin: Callable[[], Any], report: Callable[..., Awaitable[None]]) -> Any:
    call = begin()
    if not isinstance(call, EventStream | TextStream):
        return await call
    steps = itertools.count(1)
    async with call:
        async for event in call:
            if isinstance(event, BeforeToolExecution):
                await report(next(steps), None, event.call.name)
    return call.output


def _result(text: str, **fields: Any) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], **fields)


def _success(name: str, output: object) -> types.CallToolResult:
    try:
        return result_of(output)
    except EncodingError:
        logger.exception("the result of the MCP tool %s cannot be sent", name)
        message = "The call succeeded, but its result cannot be sent."
        raise MCPError(types.INTERNAL_ERROR, message) from None


def _failure(name: str, error: Exception) -> types.CallToolResult:
    """Details stay in the log. An error result says that the call was undone, so doubt raises."""
    if isinstance(error, errors.UnknownToolError):
        raise MCPError(types.INVALID_PARAMS, str(error))
    if isinstance(error, errors.ToolArgumentsError | errors.InputRejectedError):
        return _result(str(error), is_error=True)
    logger.error("the MCP tool %s failed", name, exc_info=error)
    if isinstance(error, errors.CompensationError):
        left = ", ".join([effect.call.name for effect in error.effects])
        raise MCPError(types.INTERNAL_ERROR, f"The call failed, and this was not undone: {left}.")
    if isinstance(error, errors.CommitUnknownError):
        raise MCPError(types.INTERNAL_ERROR, "The call may or may not have committed.")
    if isinstance(error, errors.OnCommitError):
        raise MCPError(types.INTERNAL_ERROR, "The call committed, but is not complete.")
    if isinstance(error, errors.CallParkedError):
        raise MCPError(types.INTERNAL_ERROR, "The call awaits a decision. What it did stands.")
    return _result(f"The call failed ({type(error).__name__}).", is_error=True)


class _Requests:
    """The lines of stdin. The SDK's own reader has no cap, and cannot be cancelled as it waits."""

    def __init__(self) -> None:
        self._stdin, self._lines = os.dup(0), Lines()
        self._ready: deque[bytes | TooLarge] = deque()
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)  # A tool's child process must not take a request.

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        while True:
            if not self._ready:
                read = partial(os.read, self._stdin, _READ_BYTES)
                data = await trio.to_thread.run_sync(read, abandon_on_cancel=True)
                self._ready += self._lines.feed(data or b"\n")
                if not (data or self._ready):
                    raise StopAsyncIteration
            elif isinstance(line := self._ready.popleft(), TooLarge):
                # Its id is unknown, so the only refusal that the client will hear is the end.
                logger.error("the MCP server is closing, as %s", line)
                raise StopAsyncIteration
            else:
                return line.decode(errors="replace")


async def serve_stdio(server: Server[Any] | Agent) -> None:
    """Serve on stdin and stdout until stdin closes or SIGTERM comes. Running calls are undone."""
    server = server if isinstance(server, Server) else mcp_server(server)
    # Clients send SIGTERM soon after they close stdin, which must not cut the undoing short.
    with trio.open_signal_receiver(signal.SIGTERM) as signals:
        async with trio.open_nursery() as nursery:

            async def stop_on_signal() -> None:
                await anext(signals)
                nursery.cancel_scope.cancel()

            nursery.start_soon(stop_on_signal)
            async with stdio_server(cast(Any, _Requests())) as (read, write):
                await server.run(read, write, server.create_initialization_options())
            nursery.cancel_scope.cancel()
