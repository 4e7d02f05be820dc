"""A Chat Completions server for the web and bridge benchmarks. It prints its port.

The model's name is its script: `3-100-20` asks for three tool calls, and then answers with 100
tokens, 20 ms apart. With a pace of 0 they come in one burst.
"""

import asyncio
import functools
import json
import re
import subprocess
import sys
from contextlib import contextmanager, suppress

HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: %s\r\ntransfer-encoding: chunked\r\n\r\n"
COMMON = {"id": "answer", "created": 1, "model": "paced"}


def words(count):
    return [f" w{number % 10}" for number in range(count)]


def framed(text):
    return b"%x\r\n%s\r\n" % (len(text), text.encode())


@functools.cache
def packets(tools, tokens, streamed):
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    calls = [
        {"index": at, "id": f"call{at}", "type": "function", "function": function}
        for at in range(tools)
    ]
    finish, said = ("tool_calls", []) if tools else ("stop", words(tokens))

    def choice(kind, **fields):
        return json.dumps({**COMMON, "object": kind, "choices": [{"index": 0, **fields}]})

    if not streamed:
        message = {"role": "assistant", "content": "".join(said), "tool_calls": calls}
        whole = choice("chat.completion", message=message, finish_reason=finish)
        return [HEAD % b"application/json" + framed(whole) + framed("")]

    def event(reason=None, **delta):
        data = choice("chat.completion.chunk", delta=delta, finish_reason=reason)
        return framed(f"data: {data}\n\n")

    return [
        HEAD % b"text/event-stream" + event(role="assistant"),
        *(event(tool_calls=[call]) for call in calls),
        *(event(content=word) for word in said),
        event(finish) + framed("data: [DONE]\n\n") + framed(""),
    ]


async def handle(reader, writer):
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            length = int(re.search(rb"content-length: (\d+)", head.lower())[1])
            request = json.loads(await reader.readexactly(length))
            tools, tokens, pace = map(int, request["model"].split("-"))
            tools *= request["messages"][-1]["role"] != "tool"
            reply = packets(tools, tokens, bool(request.get("stream")))
            for packet in reply if pace else [b"".join(reply)]:
                writer.write(packet)
                if packet is not reply[-1]:
                    await asyncio.sleep(pace / 1000)
    writer.close()


async def main():
    server = await asyncio.start_server(handle, "127.0.0.1", 0, backlog=2048)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


@contextmanager
def model_server():
    """Its base URL, while it runs in a process of its own."""
    with subprocess.Popen([sys.executable, __file__], stdout=subprocess.PIPE) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}/v1"
        finally:
            process.kill()


if __name__ == "__main__":
    asyncio.run(main())
