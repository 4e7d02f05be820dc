"""Opens TCP connections."""

import socket
from typing import Any

import trio

from .._per_run import PerRun

# Gateways drop a connection that is silent while a model thinks. These are Anthropic's numbers.
# macOS has the second name for the first.
_PROBES = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 60, "TCP_KEEPCNT": 5}
_KEEP_ALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in _PROBES.items()
    if hasattr(socket, name)
]
_LOOKUP_SECONDS = 5.0


def keep_alive(tcp: socket.socket | trio.socket.SocketType) -> None:
    for option in _KEEP_ALIVE:
        tcp.setsockopt(*option)


class _Lookup:
    """The address at which the first connection of a burst found its host."""

    def __init__(self) -> None:
        self.done = trio.Event()
        self.found: tuple[int, Any] | None = None  # The family and the address.
        self.expires = trio.current_time() + _LOOKUP_SECONDS

    async def connect(self, host: str, port: int) -> trio.socket.SocketType:
        """The first races the host's addresses, and the others go straight to the winner."""
        if (found := self.found) is None:
            tcp = (await trio.open_tcp_stream(host, port)).socket
        else:
            tcp = trio.socket.socket(found[0])
        try:
            if found is None:
                self.found = tcp.family, tcp.getpeername()
            else:
                await tcp.connect(found[1])
        except BaseException:
            tcp.close()
            raise
        return tcp


class Dialer:
    """Looks a host up once for a burst: each lookup takes one of Trio's 40 threads."""

    def __init__(self) -> None:
        self._lookups: PerRun[dict[tuple[str, int], _Lookup]] = PerRun(dict)

    async def open(self, host: str, port: int) -> socket.socket:
        """A connected socket that does not block."""
        lookups = self._lookups.get()
        lookup = lookups.get((host, port))
        if lookup is None or trio.current_time() >= lookup.expires:
            lookup = lookups[host, port] = _Lookup()
        elif not lookup.done.is_set():
            await lookup.done.wait()
        try:
            with await lookup.connect(host, port) as tcp:
                tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                keep_alive(tcp)
                raw = socket.socket(tcp.family, tcp.type, tcp.proto, tcp.detach())
        except OSError:
            lookups.pop((host, port), None)
            raise
        finally:
            lookup.done.set()
        raw.setblocking(False)
        return raw
