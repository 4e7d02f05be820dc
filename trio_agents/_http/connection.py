"""One TCP connection, with or without TLS, that pays per network read."""

import math
import re
import socket
import ssl
from collections.abc import Awaitable, Callable
from weakref import WeakKeyDictionary

import trio
from trio import current_time
from trio.lowlevel import wait_readable

from .stall import StallTimer

_READ_SIZE = 64 * 1024  # Above 128 KiB, malloc maps and unmaps memory for each read.
_SEND_SIZE = 256 * 1024
_WAITS_OF_A_LIVE_STREAM = 3
_RECORD_SIZE = 16 * 1024
MAX_HANDSHAKES = 48
_IPV4 = re.compile(r"\d+(\.\d+){3}")

_handshakes: trio.lowlevel.RunVar[WeakKeyDictionary[ssl.SSLContext, trio.Semaphore] | None] = (
    trio.lowlevel.RunVar("trio_agents.handshakes")
)


class Connection:
    """Raises `TimeoutError` when one wait outlasts `patience`, and other `OSError`s as they come.

    It belongs to no Trio run, and closes without a checkpoint.
    """

    __slots__ = ("_socket", "_timer", "_waits", "idle_since")

    def __init__(self, raw: socket.socket) -> None:
        self._socket = raw
        self._timer: StallTimer | None = None
        self._waits = 0
        self.idle_since = 0.0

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
                if self._waits >= _WAITS_OF_A_LIVE_STREAM and 0 < patience < math.inf:
                    self._timer = StallTimer(self._socket, patience)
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

    def end_response(self) -> bool:
        """Stop the stall timer, and say whether there was one."""
        timer, self._timer, self._waits = self._timer, None, 0
        if timer is not None:
            timer.stop()
        return timer is not None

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

    async def handshake(self) -> None:
        while True:
            try:
                # The last flight stays in the buffer, and leaves with the request.
                return self._tls.do_handshake()
            except ssl.SSLWantReadError:
                await super().send(self._outgoing.read(), math.inf)
                if data := await super().receive(math.inf):
                    self._incoming.write(data)
                else:
                    self._incoming.write_eof()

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


def _handshake_turns(context: ssl.SSLContext) -> trio.Semaphore:
    """A handshake holds large buffers, and more of them at once would only wait for the CPU."""
    if (turns := _handshakes.get(None)) is None:
        _handshakes.set(turns := WeakKeyDictionary())
    if context not in turns:
        turns[context] = trio.Semaphore(MAX_HANDSHAKES)
    return turns[context]


async def _open_tcp(host: str, port: int) -> int:
    if not _IPV4.fullmatch(host):
        return (await trio.open_tcp_stream(host, port)).socket.detach()
    # With one address there is no race to run, nor a nursery to run it in.
    with trio.socket.socket() as tcp:
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        await tcp.connect((host, port))
        return tcp.detach()


async def connect(host: str, port: int, tls: ssl.SSLContext | None) -> Connection:
    """Connect, and leave nothing open if that fails or is cancelled."""
    raw = socket.socket(fileno=await _open_tcp(host, port))
    try:
        raw.setblocking(False)
        if tls is None:
            return Connection(raw)
        async with _handshake_turns(tls):
            connection = TLSConnection(raw, tls, host)
            await connection.handshake()
    except BaseException:
        raw.close()
        raise
    return connection
