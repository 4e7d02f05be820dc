"""Ways to reach an SDK server from a test."""

import gc
import warnings
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import trio
from mcp import types
from mcp.shared.memory import create_client_server_memory_streams
from mcp.shared.message import SessionMessage

from trio_agents.mcp import MCPTools


def in_memory(server, **options):
    """`MCPTools` that speak JSON-RPC to `server` with no I/O, so that sweeps are quick."""

    @asynccontextmanager
    async def transport():
        async with (
            create_client_server_memory_streams() as (ours, theirs),
            trio.open_nursery() as tasks,
        ):
            tasks.start_soon(server.run, *theirs, server.create_initialization_options())
            yield ours
            tasks.cancel_scope.cancel()

    return MCPTools("memory", transport, **options)


def replying(replies, **options):
    """`MCPTools` on a server of 2025 that gives these results by method, valid or not.

    A function in place of a result gets the request's params, and may give `{"error": ...}`.
    """
    capabilities = {kind: {} for kind in ("tools", "resources", "prompts")}
    hello = {"protocolVersion": "2025-11-25", "capabilities": capabilities}
    hello |= {"serverInfo": {"name": "", "version": ""}, "instructions": replies.get("says", "")}

    async def run(read, write, options):
        async for item in read:
            if isinstance(request := item.message, types.JSONRPCRequest):
                unknown = {"error": {"code": types.METHOD_NOT_FOUND, "message": ""}}
                reply = ({"initialize": hello} | replies).get(request.method, unknown)
                reply = reply(request.params) if callable(reply) else reply
                if reply is not None:
                    fields = reply if "error" in reply else {"result": reply}
                    message = {"jsonrpc": "2.0", "id": request.id, **fields}
                    await write.send(
                        SessionMessage(types.jsonrpc_message_adapter.validate_python(message))
                    )

    return in_memory(SimpleNamespace(run=run, create_initialization_options=dict), **options)


@asynccontextmanager
async def listening(server, *, legacy=False, token=None, port=0):
    """Serve over HTTP on loopback, and give the URL. `legacy` leaves the protocol with sessions."""
    inner = server.streamable_http_app()

    async def app(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        if token and headers and headers.get(b"authorization") != token.encode():
            status = 401
        elif legacy and headers.get(b"mcp-method") == b"server/discover":
            status = 400
        else:
            return await inner(scope, receive, send)
        await send({"type": "http.response.start", "status": status})
        await send({"type": "http.response.body"})

    hypercorn = pytest.importorskip("hypercorn")
    serve = pytest.importorskip("hypercorn.trio").serve
    config, stop = hypercorn.Config(), trio.Event()
    config.bind, config.graceful_timeout = [f"127.0.0.1:{port}"], 0.1
    with warnings.catch_warnings():
        # The SDK leaves an event stream's inner generators for Trio to close.
        warnings.filterwarnings("ignore", "Async generator 'http(x|core)2", ResourceWarning)
        async with trio.open_nursery() as nursery:
            [root] = await nursery.start(partial(serve, app, config, shutdown_trigger=stop.wait))
            yield f"{root}/mcp"
            stop.set()
        gc.collect()
