"""Passes each of the core's limits of size and nesting, in a process capped at 1.5 GB and 60 CPU-s.

`python limits.py`, on Linux. It prints how each was refused, and what that cost.
"""

import resource
import subprocess
import sys
import time
from contextlib import suppress

import trio
import trio.testing

from trio_agents import Agent, ToolCall, TrioAgentsError
from trio_agents.providers import OpenAIChat
from trio_agents.testing import ScriptedModel, tool_call

OK = b"HTTP/1.1 200 OK\r\n"
WORDS = b'data: {"choices":[{"delta":{"content":"%s"}}]}\n\n' % (b"x" * 4000)


def endless(start, filler, *, streamed):
    """A call to a server that never stops sending."""

    async def send(stream):
        with suppress(trio.BrokenResourceError):
            await stream.receive_some()
            await stream.send_all(start)
            while filler:
                await stream.send_all(filler * (65536 // len(filler)))

    async def case(nursery):
        [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
        nursery.start_soon(trio.serve_listeners, send, [listener])
        url = f"http://127.0.0.1:{listener.socket.getsockname()[1]}"
        agent = Agent(OpenAIChat("m", base_url=url, retries=0))
        if not streamed:
            await agent.run("go")
        async with agent.stream_text("go") as pieces:
            async for _ in pieces:
                pass

    return case


def scripted(answer, **options):
    async def nothing(value: object = None) -> None: ...

    async def deeper() -> None:
        await agent.run("go")

    agent = Agent(ScriptedModel(answer, repeat=True), tools=[nothing, deeper])
    return lambda nursery: agent.run("go", **options)


def unread(piece, count):
    async def case(nursery):
        async with Agent(ScriptedModel([piece] * count)).stream_text("go"):
            await trio.sleep(100)

    return case


DEEP = "[" * 10**6
CASES = {
    "headers": endless(OK, b"a: b\r\n", streamed=False),
    "reply": endless(OK + b"\r\n", b" ", streamed=False),
    "event": endless(OK + b"\r\ndata: ", b"x", streamed=True),
    "stream": endless(OK + b"\r\n", WORDS, streamed=True),
    "error reply": endless(b"HTTP/1.1 500 X\r\n\r\n", b"x", streamed=False),
    "nested reply": endless(OK + b'\r\n{"a":' + DEEP.encode(), b"", streamed=False),
    "nested arguments": scripted(ToolCall("", "nothing", None, '{"value":' + DEEP)),
    "nested output": scripted(DEEP, output=list[int]),
    "faults": scripted(str([[]] * 10**6), output=list[int]),
    "rounds": scripted(tool_call("nothing")),
    "tool calls": scripted([tool_call("nothing")] * 20_000),
    "depth": scripted(tool_call("deeper")),
    "buffer": unread("x", 10**6),
    "buffer bytes": unread("x" * 10**6, 1000),
}


async def refused(name):
    async with trio.open_nursery() as nursery:
        try:
            await CASES[name](nursery)
        except TrioAgentsError as error:
            nursery.cancel_scope.cancel()
            return error
        sys.exit(f"{name} was not refused")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        sys.exit(max(subprocess.run([sys.executable, __file__, n]).returncode != 0 for n in CASES))
    resource.setrlimit(resource.RLIMIT_AS, (1_500_000_000,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    clock = trio.testing.MockClock(autojump_threshold=0) if "buffer" in sys.argv[1] else None
    began, error = time.process_time(), trio.run(refused, sys.argv[1], clock=clock)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    cost = f"{time.process_time() - began:5.2f} s {peak:4.0f} MiB"
    print(f"{sys.argv[1]:17}{cost}  {type(error).__name__}: {str(error)[:70]}")
