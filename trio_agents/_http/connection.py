"""One TCP connection, with or without TLS, that pays per network read."""

import math
import socket
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio
from trio import current_time
from trio.lowlevel import wait_readable

from .stall import StallTimer

_READ_SIZE = 64 * 1024  # Above 128 KiB, malloc maps and unmaps memory for each read.
_SEND_SIZE = 256 * 1024
_WAITS_OF_A_LIVE_STREAM = 3
_RECORD_SIZE = 16 * 1024
_TURN_SECONDS = 0.05


class Connection:
    """Raises `TimeoutError` when one wait outlasts `patience`, and other `OSError`s as they come.

    It belongs to no Trio run, and closes without a checkpoint. A reader that has a nursery lends
    it as `nursery`, for the stall timer of a live response.
    """

    __slots__ = ("_socket", "_timer", "_waits", "idle_since", "nursery")

    def __init__(self, raw: socket.socket) -> None:
        self._socket = raw
        self._timer: StallTimer | None = None
        self._waits = 0
        self.idle_since = 0.0
        self.nursery: trio.Nursery | None = None

    async def _wait(
        self, ready: Callable[[socket.socket], Awaitable[None]], patience: float
    ) -> None:
        with trio.CancelScope(deadline=trio.current_time() + patience):
            return await ready(self._socket)
        raise TimeoutError("timed out")

    async def send(self, data: bytes, patience: float) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self._socket.send(rest) :]
            except BlockingIOError:
                await self._wait(trio.lowlevel.wait_writable, patience)

    async def receive(self, patience: float) -> bytes:
        """All that has arrived, or `b""` at the end."""
        while True:
            # Waiting first is the checkpoint, and saves a live stream one failed read per token.
            if (timer := self._timer) is None:
                await self._wait(wait_readable, patience)
                self._waits += 1
                is_live = self._waits >= _WAITS_OF_A_LIVE_STREAM
                if is_live and self.nursery is not None and 0 < patience < math.inf:
                    self._timer = StallTimer(self.nursery, self._socket, patience)
            else:
                timer.due = current_time() + patience
                try:
                    await wait_readable(self._socket)
                except trio.ClosedResourceError:
                    raise TimeoutError("timed out") from None
                finally:
                    timer.due = math.inf
            try:
                return self._socket.recv(_READ_SIZE)
            except BlockingIOError:
                continue

    def end_response(self) -> None:
        if self._timer is not None:
            self._timer.stop()
        self._timer, self._waits, self.nursery = None, 0, None

    def is_quiet(self) -> bool:
        """Whether an idle connection is still open, with nothing unasked-for on it."""
        try:
            self._socket.recv(1)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def close(self) -> None:
        self._socket.close()


class TLSConnection(Connection):
    """Decrypts every record of a read at once, where `trio.SSLStream` gives one for each call."""

    __slots__ = ("_incoming", "_outgoing", "_tls")

    def __init__(self, raw: socket.socket, context: ssl.SSLContext, hostname: str) -> None:
        super().__init__(raw)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=hostname)

    async def greet(self, patience: float) -> None:
        """Begin the handshake, and wait for no longer than `patience` for the server's reply."""
        with suppress(ssl.SSLWantReadError):
            self._tls.do_handshake()
        await super().send(self._outgoing.read(), math.inf)
        with suppress(TimeoutError):
            await self._wait(wait_readable, patience)

    async def finish_handshake(self) -> None:
        while True:
            if flight := self._outgoing.read():
                await super().send(flight, math.inf)
            if data := await super().receive(math.inf):
                self._incoming.write(data)
            else:
                self._incoming.write_eof()
            with suppress(ssl.SSLWantReadError):
                # The last flight stays in the buffer, and leaves with the request.
                return self._tls.do_handshake()

    async def send(self, data: bytes, patience: float) -> None:
        # In slices, so that a large request is never held twice, nor encrypted in one long step.
        for start in range(0, len(data), _SEND_SIZE):
            if start:
                await trio.lowlevel.checkpoint()
            self._tls.write(memoryview(data)[start : start + _SEND_SIZE])
            await super().send(self._outgoing.read(), patience)

    async def receive(self, patience: float) -> bytes:
        incoming, read = self._incoming, self._tls.read
        records: list[bytes] = []
        while not records and not incoming.eof:
            if not incoming.pending:
                if not (data := await Connection.receive(self, patience)):
                    break
                incoming.write(data)
            try:
                while incoming.pending:
                    if not (record := read(_RECORD_SIZE)):  # The peer said goodbye.
                        incoming.read()
                        incoming.write_eof()
                        break
                    records.append(record)
            except ssl.SSLWantReadError:
                pass
        return b"".join(records)

    def is_quiet(self) -> bool:
        return not self._incoming.eof and super().is_quiet()


async def start_tls(
    raw: socket.socket, host: str, context: ssl.SSLContext, turns: trio.Semaphore, patience: float
) -> Connection:
    """Take over a connected socket, and close it if the handshake fails or is cancelled.

    A handshake holds large buffers, so those that would only wait for the CPU take turns. One
    that waits for a distant server soon gives its turn up. Waiting for a turn is no timeout.
    """
    try:
        async with turns:
            deadline = trio.current_time() + patience
            connection = TLSConnection(raw, context, host)
            await connection.greet(min(_TURN_SECONDS, patience))
        with trio.move_on_at(deadline):
            await connection.finish_handshake()
            return connection
        raise TimeoutError("timed out")
    except BaseException:
        raw.close()
        raise
