"""A TCP proxy on loopback that fails as real ones do."""

import selectors
import socket
import threading
import time
from contextlib import suppress

_SYNC = b"S\0\0\0\4"  # PostgreSQL commits when it gets this last message of a request.


class _Link:
    """A client's connection, and ours to the server. One that is `silent` relays nothing."""

    def __init__(self, client, server):
        self.client, self.server = client, server
        self.silent, self.on_reply, self.used = False, None, time.monotonic()


class TcpProxy:
    """Attributes:
    idle: The seconds after which it ends a connection with no traffic, and how: "cut" or "drop".
    is_down: Whether it refuses new connections.
    requests: How many times a client has sent something.
    """

    def __init__(self, port):
        self.idle, self.is_down, self.requests = None, False, 0
        self._to, self._links, self._trap, self._held = port, [], None, None
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._selector, self._lock = selectors.DefaultSelector(), threading.RLock()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._serve, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._stopped.set()
        self._thread.join()
        self.cut()
        self._selector.close()
        self._listener.close()

    def cut(self):
        """Close every connection."""
        with self._lock:
            for link in self._links:
                self._close(link.client, link.server)
            self._links = []

    def drop(self):
        """Forget every connection without a word to either side."""
        with self._lock:
            for link in self._links:
                link.silent = True

    def go_down(self):
        self.is_down = True
        self.cut()

    def fail_at(self, text, how, *, stays_down=False):
        """Fail once, on the next request that holds these bytes. `has_failed` then tells.

        "cut request", "drop request": the server never gets it.
        "cut reply", "drop reply": the client never hears the answer.
        "stall": the server gets all but its end, and goes on waiting with its locks.
        "delay": the client is cut off, and the server gets it when `deliver` is called.
        """
        self._trap, self.has_failed = (text, how, stays_down), False

    def deliver(self):
        """Gives the server's reply."""
        server, data = self._held
        with self._lock:
            server.sendall(data)
            return server.recv(65536)

    def _close(self, *sockets):
        for it in sockets:
            if it.fileno() >= 0:
                self._selector.unregister(it)
                it.close()

    def _serve(self):
        while not self._stopped.is_set():
            ready = self._selector.select(0.02)
            with self._lock:
                for key, _ in ready:
                    if key.data is None:
                        self._accept()
                    elif key.fileobj.fileno() >= 0:
                        self._relay(key.data, key.fileobj)
                for link in self._links if self.idle else ():
                    if time.monotonic() - link.used > self.idle[0]:
                        self._end(link, self.idle[1])

    def _accept(self):
        client = self._listener.accept()[0]
        with suppress(OSError):
            if not self.is_down:
                link = _Link(client, socket.create_connection(("127.0.0.1", self._to)))
                for it in link.client, link.server:
                    it.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._selector.register(it, selectors.EVENT_READ, link)
                return self._links.append(link)
        client.close()

    def _end(self, link, how):
        link.silent = True
        if how == "cut":
            self._close(link.client, link.server)

    def _relay(self, link, source):
        data = b""
        with suppress(OSError):  # `deliver` may have taken what was ready.
            try:
                data = source.recv(1 << 20, socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
        if link.silent:
            return data or self._close(source)
        link.used = time.monotonic()
        if not data:
            self._end(link, "cut")
        elif source is link.server and link.on_reply:
            self._end(link, link.on_reply)
        else:
            if source is link.client:
                data = self._spring_trap(link, data)
            with suppress(OSError):
                (link.server if source is link.client else link.client).sendall(data)

    def _spring_trap(self, link, data):
        """Gives what the server is to get."""
        self.requests += 1
        if self._trap is None or self._trap[0] not in data:
            return data
        (_, how, self.is_down), self._trap, self.has_failed = self._trap, None, True
        verb, _, what = how.partition(" ")
        if what == "reply":
            link.on_reply = verb
            return data
        self._end(link, verb)
        if how == "stall":
            assert data.endswith(_SYNC)
            return data.removesuffix(_SYNC)
        if how == "delay":
            self._held = link.server, data
            self._close(link.client)
        return b""
