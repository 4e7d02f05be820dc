"""Starts, asks and stops the worker process."""

import os
import subprocess
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import trio

from ..._per_run import PerRun
from ..._vocabulary.errors import ContextLengthError, ModelConnectionError, ModelError
from ..._vocabulary.extras import needs_extra
from ..._vocabulary.json import dumps, loads

_WORKER = str(Path(__file__).with_name("worker.py"))
# Each waiting request costs the worker a thread and a socket, so the rest wait here.
_MAX_CONNECTIONS = 32
_ENVIRONMENT = {
    "RUST_LOG": "off",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # On a busy machine, threads that spin for long keep each other from the cores.
    "CANDLE_BARRIER_POOL_SPIN_LIMIT": "1000",
}
_DIED = "the process that runs {} died, most likely because memory is short."


def _require_extra() -> None:
    """Only the worker imports these, which takes seconds."""
    with needs_extra("local"):
        for module in ("mistralrs", "huggingface_hub", "psutil"):
            if find_spec(module) is None:
                raise ModuleNotFoundError(name=module)


class Replies:
    """The worker's replies to one request."""

    def __init__(self, stream: trio.SocketStream, name: str) -> None:
        self._stream, self._name = stream, name
        self._unfinished = b""

    async def receive(self) -> list[dict[str, Any]]:
        try:
            data = await self._stream.receive_some()
        except trio.BrokenResourceError:
            data = b""
        if not data:
            raise ModelConnectionError(_DIED.format(self._name))
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        replies = [loads(line) for line in lines]
        if replies and (error := replies[-1].get("error")) is not None:
            if "sequence length is greater" in error:
                raise ContextLengthError(error.partition(", perhaps")[0])
            raise ModelError(error)
        return replies


class Engine:
    """A worker that is started when it is first needed, and again if it has died.

    All Trio threads share it. So does a forked child, which leaves its parent's worker running.
    """

    def __init__(self, name: str, *, progress: bool) -> None:
        _require_extra()
        self._name, self._progress = name, progress
        self._process: trio.Process | None = None
        self._address: dict[str, Any] = {}
        self._owner = os.getpid()
        self._starting = threading.Lock()
        self._waiting = PerRun(trio.Lock)
        self._connections = PerRun(lambda: trio.Semaphore(_MAX_CONNECTIONS))

    def _disown_after_fork(self) -> None:
        if self._owner != os.getpid():
            self._owner, self._starting, self._process = os.getpid(), threading.Lock(), None

    async def _is_running(self) -> bool:
        if self._process is not None:
            return bool(self._address) and self._process.poll() is None
        if self._address:  # It is the parent's.
            with suppress(OSError), trio.socket.socket() as probe:
                await probe.connect(("127.0.0.1", self._address["port"]))
                return True
        return False

    async def start(self) -> None:
        self._disown_after_fork()
        async with self._waiting.get():
            # No Trio lock serves two threads, and a load takes long enough to poll for.
            while not self._starting.acquire(blocking=False):  # noqa: ASYNC110
                await trio.sleep(0.05)
            try:
                if not await self._is_running():
                    await self._restart()
            finally:
                self._starting.release()

    async def _restart(self) -> None:
        await self.stop()
        try:
            self._address = await self._spawn()
        except BaseException:
            await self.stop()
            raise

    async def _spawn(self) -> dict[str, Any]:
        self._process = process = await trio.lowlevel.open_process(
            [sys.executable, "-P", _WORKER, self._name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if self._progress else subprocess.DEVNULL,
            env={**_ENVIRONMENT, **os.environ},
        )
        assert process.stdout is not None
        async with process.stdout as output:
            said = b"".join([piece async for piece in output])
        address: dict[str, Any] = loads(said) if said else {"error": _DIED.format(self._name)}
        if "error" in address:
            raise ModelError(address["error"])
        return address

    async def stop(self) -> None:
        self._disown_after_fork()
        process, self._process, self._address = self._process, None, {}
        if process is not None:
            process.kill()
            with trio.CancelScope(shield=True):
                await process.wait()
                for pipe in filter(None, (process.stdin, process.stdout)):
                    await pipe.aclose()

    @asynccontextmanager
    async def ask(self, request: dict[str, Any]) -> AsyncIterator[Replies]:
        """Leaving the block stops the generation."""
        await self.start()
        address = self._address
        async with self._connections.get():
            with trio.socket.socket() as socket:
                try:
                    await socket.connect(("127.0.0.1", address["port"]))
                    stream = trio.SocketStream(socket)
                    await stream.send_all(address["token"].encode() + dumps(request) + b"\n")
                except (OSError, trio.BrokenResourceError) as error:
                    raise ModelConnectionError(_DIED.format(self._name)) from error
                yield Replies(stream, self._name)
