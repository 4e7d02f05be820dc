"""Runs the app on hypercorn's Trio worker."""

import logging
import math
import signal
import socket
import threading
from contextlib import ExitStack
from functools import partial
from typing import Any

import hypercorn.trio
import trio
from hypercorn.config import Config

from .._front.agent import Agent
from .._signals import cancel_on_signals
from .._vocabulary.errors import UsageError
from ..asyncio._either_loop import require_asyncio
from ._access import is_loopback
from ._app import AgentApp

_BACKLOG = 2048
_STALLED_CLIENT_SECONDS = 60


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # hypercorn shields its writes, so only the kernel can end one that nobody reads.
        listener.setsockopt(
            socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALLED_CLIENT_SECONDS * 1000
        )
    return listener


async def serve(
    app: AgentApp | Agent,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    task_status: trio.TaskStatus[str] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Serve until Ctrl-C, SIGTERM, SIGHUP or cancellation, each of which shuts the app down.

    Background calls are handed over to another worker, and the others are undone.
    `await nursery.start(serve, app)` gives the URL. Port 0 is any free one.
    """
    app = app if isinstance(app, AgentApp) else AgentApp(app)
    if app._is_for_asyncio:
        require_asyncio()
    if not is_loopback(host) and not app._gate.has_credentials:
        raise UsageError(
            f"other machines could reach {host!r}, so set TRIO_AGENTS_TOKEN for the "
            "command, or token= or auth= on the app"
        )
    await trio.lowlevel.checkpoint()
    config = Config()
    config.startup_timeout = math.inf  # An undo that recovery has begun has its own timeout.
    config.backlog = _BACKLOG
    config.include_server_header = False
    config.errorlog = logging.getLogger("hypercorn.error")
    config.bind = [f"fd://{_listen(host, port).detach()}"]
    undone = trio.Event()

    async def run_server(task_status: trio.TaskStatus[list[str]]) -> None:
        asgi: Any = app
        # Shielded, so that clients can still be told of the undoing.
        with trio.CancelScope(shield=True):
            await hypercorn.trio.serve(
                asgi, config, shutdown_trigger=undone.wait, task_status=task_status, mode="asgi"
            )

    with cancel_on_signals(), ExitStack() as stack:
        wait_for_signal: Any = trio.sleep_forever
        if threading.current_thread() is threading.main_thread():
            signals = stack.enter_context(trio.open_signal_receiver(signal.SIGINT))
            wait_for_signal = partial(anext, signals)
        async with trio.open_nursery() as nursery:
            try:
                with trio.CancelScope(shield=True):
                    [url] = await nursery.start(run_server)
                task_status.started(url)
                await wait_for_signal()
            finally:
                with trio.CancelScope(shield=True):
                    await app.shut_down()
                undone.set()
