"""Ways to reach an SDK server from a test."""

from contextlib import asynccontextmanager
from functools import partial

import pytest
import trio
from mcp.shared.memory import create_client_server_memory_streams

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


@asynccontextmanager
async def listening(app):
    """Serve an ASGI app on loopback, and give the URL of its MCP endpoint."""
    hypercorn = pytest.importorskip("hypercorn")
    serve = pytest.importorskip("hypercorn.trio").serve
    config, stop = hypercorn.Config(), trio.Event()
    config.bind, config.graceful_timeout = ["127.0.0.1:0"], 0.1
    async with trio.open_nursery() as nursery:
        [root] = await nursery.start(partial(serve, app, config, shutdown_trigger=stop.wait))
        yield f"{root}/mcp"
        stop.set()
