"""An HTTP server on loopback that sends exactly the bytes that a test gives it."""

import json
import socket
import struct
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import httptools
import trio
import trio.testing

# Steps of a reply, beside bytes and numbers of seconds to wait.
CLOSE, RESET, STALL = object(), object(), object()


@dataclass
class Request:
    path: str = ""
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    complete: bool = False

    @property
    def json(self):
        return json.loads(self.body)

    def on_url(self, url):
        self.path += url.decode()

    def on_header(self, name, value):
        self.headers[name.decode().lower()] = value.decode()

    def on_body(self, body):
        self.body += body

    def on_message_complete(self):
        self.complete = True


def head(status=200, headers=()):
    lines = [f"HTTP/1.1 {status} X", *(f"{name}: {value}" for name, value in dict(headers).items())]
    return "\r\n".join([*lines, "", ""]).encode()


def reply(body, status=200, headers=()):
    """A whole response. Anything but bytes is sent as JSON."""
    kind = "text/plain"
    if not isinstance(body, bytes):
        body, kind = json.dumps(body).encode(), "application/json"
    fields = {"content-type": kind, "content-length": len(body), **dict(headers)}
    return [head(status, fields) + body]


def chunked(*steps, content_type="text/event-stream"):
    """A streamed response, with each piece of bytes as one chunk."""
    framed = [b"%x\r\n%s\r\n" % (len(s), s) if isinstance(s, bytes) else s for s in steps]
    fields = {"content-type": content_type, "transfer-encoding": "chunked"}
    return [head(200, fields), *framed, b"0\r\n\r\n"]


def sse(data, event=None):
    text = data if isinstance(data, str) else json.dumps(data)
    return (f"event: {event}\n" * bool(event) + f"data: {text}\n\n").encode()


class Server:
    """Gives its replies in order, and the last one from then on.

    A reply is a list of steps, or a function from the request to one.
    """

    def __init__(self, replies, tls):
        self.replies, self.requests = list(replies), []
        self.accepted = self.open = 0
        self.url = ""
        self._tls = tls

    async def all_closed(self):
        with trio.fail_after(10):
            await trio.testing.wait_all_tasks_blocked()
            while self.open:  # noqa: ASYNC110 (the kernel closes them)
                await trio.sleep(0.001)

    async def handle(self, raw):
        self.accepted += 1
        self.open += 1
        stream = trio.SSLStream(raw, self._tls, server_side=True) if self._tls else raw
        try:
            with suppress(trio.BrokenResourceError):
                while await self._exchange(stream, raw):
                    pass
        finally:
            self.open -= 1
            raw.socket.close()

    async def _exchange(self, stream, raw):
        parser = httptools.HttpRequestParser(request := Request())
        while not request.complete:
            if not (data := await stream.receive_some()):
                return False
            parser.feed_data(data)
        self.requests.append(request)
        steps = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        for step in steps(request) if callable(steps) else steps:
            if isinstance(step, bytes):
                await stream.send_all(step)
            elif isinstance(step, int | float):
                await trio.sleep(step)
            elif callable(step):
                await step()
            else:
                if step is STALL:
                    await stream.receive_some()
                elif step is RESET:
                    raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                return False
        return True


@asynccontextmanager
async def serve(*replies, tls=None):
    """An error in the block comes out as itself."""
    server, failure = Server(replies, tls), None
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    server.url = f"http{'s' * bool(tls)}://127.0.0.1:{listener.socket.getsockname()[1]}"
    async with listener, trio.open_nursery() as nursery:
        nursery.start_soon(trio.serve_listeners, server.handle, [listener])
        try:
            yield server
        except Exception as error:
            failure = error
        nursery.cancel_scope.cancel()
    if failure is not None:
        raise failure
