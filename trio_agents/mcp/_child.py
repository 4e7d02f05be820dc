"""A server that runs as a child process, on POSIX."""

import json
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, cast

import trio

from .._vocabulary.extras import needs_extra
from .._vocabulary.json import dumps, loads
from .._vocabulary.listening import logger
from ._lines import Exited, Lines, TooLarge

with needs_extra("mcp"):
    import anyio
    from anyio.abc import ObjectReceiveStream, ObjectSendStream
    from mcp import types
    from mcp.client.stdio import StdioServerParameters, get_default_environment
    from mcp.os.posix.utilities import terminate_posix_process_tree
    from mcp.shared.message import SessionMessage

_FLUSH_SECONDS = 0.5
_EXIT_SECONDS = 2.0
_CLOSED = (anyio.BrokenResourceError, anyio.ClosedResourceError)


async def _read(stdout: trio.abc.ReceiveStream, session: ObjectSendStream[Any]) -> None:
    lines = Lines()
    with suppress(*_CLOSED):
        async with session:
            async for data in stdout:
                for message in map(_parse, lines.feed(data)):
                    await session.send(message)
            await session.send(Exited())  # So that no later request is sent, and left in doubt.
    async for _ in stdout:  # A server that is stuck in a write could not exit.
        pass


def _decode(line: bytes) -> Any:
    try:
        return loads(line)
    except ValueError:  # Servers in Python write NaN and Infinity, and the SDK accepts them.
        return json.loads(line.decode(errors="replace"))


def _parse(line: bytes | TooLarge) -> SessionMessage | Exception:
    if isinstance(line, TooLarge):
        return line
    try:
        adapter = types.jsonrpc_message_adapter
        return SessionMessage(adapter.validate_python(_decode(line), by_name=False))
    except (ValueError, RecursionError) as error:
        logger.warning("an MCP server wrote a line that is not JSON-RPC; its log belongs on stderr")
        return error


async def _write(
    session: ObjectReceiveStream[SessionMessage],
    stdin: trio.abc.SendStream,
    replies: ObjectSendStream[Any],
    done: trio.Event,
) -> None:
    try:
        async with session:
            async for item in session:
                message = item.message.model_dump(by_alias=True, exclude_unset=True)
                await stdin.send_all(dumps(message) + b"\n")
    except (trio.BrokenResourceError, trio.ClosedResourceError):
        await replies.aclose()  # Or requests would wait for a server that cannot hear them.
    done.set()


async def _end(process: trio.Process, written: trio.Event) -> None:
    """The protocol's order: close its input, wait, then signal it and all that it has started."""
    assert process.stdin is not None
    with trio.move_on_after(_FLUSH_SECONDS):
        await written.wait()
    await process.stdin.aclose()
    with trio.move_on_after(_EXIT_SECONDS):
        await process.wait()
    if process.returncode is None:
        await terminate_posix_process_tree(cast(Any, process), _EXIT_SECONDS)
        with trio.move_on_after(_EXIT_SECONDS):
            await process.wait()


@asynccontextmanager
async def child(server: StdioServerParameters, stderr: Any) -> AsyncIterator[Any]:
    """The SDK's `stdio_client`, but with a cap on each message. One past it arrives as an error."""
    process = await trio.lowlevel.open_process(
        [server.command, *server.args],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        env=get_default_environment() | (server.env or {}),
        cwd=server.cwd,
        start_new_session=True,
    )
    assert process.stdin is not None and process.stdout is not None
    replies, read = anyio.create_memory_object_stream[Any]()
    write, requests = anyio.create_memory_object_stream[SessionMessage]()
    written, pipes = trio.Event(), trio.CancelScope(shield=True)
    stdin, stdout = process.stdin, process.stdout

    async def pump() -> None:
        with pipes, replies, requests:  # Shielded, as both pipes are needed while the server ends.
            async with stdout, trio.open_nursery() as nursery:
                nursery.start_soon(_read, stdout, replies)
                nursery.start_soon(_write, requests, stdin, replies, written)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(pump)
        try:
            with read, write:
                yield read, write
        finally:
            with trio.CancelScope(shield=True):
                await _end(process, written)
            pipes.cancel()
