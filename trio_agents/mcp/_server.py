"""Agents and services as an MCP server."""

import itertools
import os
import signal
from collections.abc import Awaitable, Callable
from typing import Any, Self, cast

import trio

from .._front.streams import EventStream, TextStream
from .._tools.toolbox import Toolbox
from .._vocabulary import errors
from .._vocabulary.events import BeforeToolExecution
from .._vocabulary.extras import needs_extra
from .._vocabulary.json import dumps, loads
from .._vocabulary.listening import logger
from .._vocabulary.messages import ToolCall
from .._vocabulary.results import Result
from ._exposed import tools_of

with needs_extra("mcp"):
    from mcp import MCPError, types
    from mcp.server.context import ServerRequestContext
    from mcp.server.lowlevel import Server
    from mcp.server.stdio import stdio_server


def mcp_server(
    *sources: object,
    name: str = "trio-agents",
    description: str | None = None,
    dependencies: object = None,
) -> Server[Any]:
    """An SDK server whose tools are these agents, services, or single methods of services.

    A client's cancellation or disconnect undoes its call. `description` tells clients what an
    agent is for. Every call gets `dependencies`, which no client sees or sets.
    """
    if not sources:
        raise errors.DefinitionError("an MCP server needs an agent or a service")
    tools = [tool for source in sources for tool in tools_of(source, description, dependencies)]
    toolbox = Toolbox(tools, has_approver=False)
    listed = [
        types.Tool(name=spec.name, description=spec.description, input_schema=dict(spec.parameters))
        for spec in toolbox.specs
    ]

    async def list_tools(context: object, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=listed)

    async def call_tool(
        context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        try:
            tool = toolbox.find(params.name)
            arguments = tool.convert(ToolCall("", tool.name, params.arguments or {}))
            output = await _finish(tool.invoke(arguments, None), context.session.report_progress)
        except Exception as error:
            return _failure(params.name, error)
        return _success(output.output if isinstance(output, Result) else output)

    return Server(name, instructions=description, on_list_tools=list_tools, on_call_tool=call_tool)


async def _finish(call: Any, report: Callable[[float, None, str], Awaitable[None]]) -> Any:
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


def _success(output: object) -> types.CallToolResult:
    encoded = dumps("Done." if output is None else output)
    plain = loads(encoded)
    if isinstance(plain, dict):
        return _result(encoded.decode(), structured_content=plain)
    return _result(plain if isinstance(plain, str) else encoded.decode())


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
    if isinstance(error, errors.CallParkedError):
        raise MCPError(types.INTERNAL_ERROR, "The call awaits a decision. What it did stands.")
    return _result(f"The call failed ({type(error).__name__}).", is_error=True)


class _Requests:
    """The lines of stdin. The SDK's own reader cannot be cancelled while it waits for one."""

    def __init__(self) -> None:
        self._file = os.fdopen(os.dup(0), encoding="utf-8", errors="replace", closefd=False)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)  # A tool's child process must not take a request.

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        if line := await trio.to_thread.run_sync(self._file.readline, abandon_on_cancel=True):
            return line
        raise StopAsyncIteration


async def serve_stdio(server: Server[Any]) -> None:
    """Serve on stdin and stdout until stdin closes or SIGTERM comes. Running calls are undone."""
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
