"""A Chat Completions server in a process of its own, scripted by the model's name.

`rounds=2,calls=3,size=10` asks twice for three calls of the request's first tool, each with a text
of ten characters, and then answers. `tokens=50,pace=20` streams 50 more tokens, one each 20 ms.
`hold=1` leaves the answer's stream open. `faults=20` spoils
one reply in twenty. `GET /open` counts held streams, and `GET /closed` gives when each one closed.
"""

import asyncio
import contextlib
import functools
import json
import random
import resource
import subprocess
import sys
import time

import httptools
import msgspec

STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
COMMON = {"id": "c", "created": 1, "model": "m"}
USAGE = {"prompt_tokens": 5, "completion_tokens": 5, "total_tokens": 10}
ANSWER = ["All ", "is ", "done."]
held, closed_at, chance = set(), {}, random.Random(1)


def whole(document, status=200):
    body = json.dumps(document).encode()
    head = "content-type: application/json\r\nretry-after-ms: 1\r\ncontent-length:"
    return f"HTTP/1.1 {status} X\r\n{head} {len(body)}\r\n\r\n".encode() + body


def event(data):
    data = b"data: %s\n\n" % data
    return b"%x\r\n%s\r\n" % (len(data), data)


def delta(finish=None, **fields):
    choices = [{"index": 0, "delta": fields, "finish_reason": finish}]
    chunk = {**COMMON, "object": "chat.completion.chunk", "choices": choices}
    return event(json.dumps(chunk | ({"usage": USAGE} if finish else {})).encode())


@functools.lru_cache(256)
def pieces(tool, done, calls, size, tokens, stream):
    """The reply to a request that holds `done` tool results."""
    arguments = json.dumps({"task": "x" * size})
    ids, finish = [f"call_{done + at}" for at in range(calls)], "tool_calls" if calls else "stop"
    if not stream:
        function = {"name": tool, "arguments": arguments}
        asked = [{"id": id, "type": "function", "function": function} for id in ids]
        message = {"tool_calls": asked, "content": None} if calls else {"content": "".join(ANSWER)}
        choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish}
        return [whole({**COMMON, "object": "chat.completion", "choices": [choice], "usage": USAGE})]
    parts = [STREAM_HEAD + delta(role="assistant")]
    for index, id in enumerate(ids):
        opening = {"id": id, "type": "function", "function": {"name": tool, "arguments": ""}}
        parts.append(delta(tool_calls=[{"index": index, **opening}]))
        for at in range(0, len(arguments), 100):
            more = {"index": index, "function": {"arguments": arguments[at : at + 100]}}
            parts.append(delta(tool_calls=[more]))
    parts += [] if calls else [delta(content=word) for word in [*ANSWER, *"." * tokens]]
    return [*parts, delta(finish) + event(b"[DONE]") + b"0\r\n\r\n"]


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.body, self.name = transport, [], None
        self.on_body = self.body.append
        self.parser = httptools.HttpRequestParser(self)

    def data_received(self, data):
        self.parser.feed_data(data)

    def eof_received(self):
        self.connection_lost(None)

    def connection_lost(self, error):
        if self in held:
            held.remove(self)
            closed_at[self.name] = time.monotonic()

    def on_url(self, url):
        self.url = url

    def on_message_complete(self):
        if not self.body:
            return self.transport.write(whole(len(held) if self.url == b"/open" else closed_at))
        request = msgspec.json.decode(b"".join(self.body))
        self.body.clear()
        script = {k: int(v) for k, v in (pair.split("=") for pair in request["model"].split(","))}
        messages, calls = request["messages"], script.get("calls", 1)
        done = sum(message["role"] == "tool" for message in messages)
        calls *= done < calls * script.get("rounds", 1)
        tool = request["tools"][0]["function"]["name"] if calls else ""
        size, tokens = script.get("size", 10), script.get("tokens", 0)
        parts = pieces(tool, done, calls, size, tokens, bool(request.get("stream")))
        if script.get("faults") and not chance.randrange(script["faults"]):
            return self.spoil(b"".join(parts))
        if script.get("hold") and not calls:
            self.name, parts = messages[0]["content"], parts[:2]
            held.add(self)
        if script.get("pace") and not calls:
            for at, part in enumerate(parts):
                asyncio.get_running_loop().call_later(
                    at * script["pace"] / 1000, self.transport.write, part
                )
            return
        self.transport.writelines(parts)

    def spoil(self, reply):
        fault = chance.choice([429, 500, "reset", "stall"])
        if isinstance(fault, int):
            return self.transport.write(whole({"error": {"message": "planned"}}, fault))
        self.transport.write(reply[: chance.randrange(len(reply) - 100)])
        if fault == "reset":
            self.transport.abort()


@contextlib.contextmanager
def running():
    """Start the server, and give its URL."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
    with subprocess.Popen([sys.executable, __file__], stdout=subprocess.PIPE) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.terminate()


async def main():
    server = await asyncio.get_running_loop().create_server(
        Connection, "127.0.0.1", 0, backlog=8192
    )
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.sleep(3600)


if __name__ == "__main__":
    asyncio.run(main())
