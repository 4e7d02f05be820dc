"""A server's CPU for live AG-UI streams: `python tests/benchmarks/web_streams.py [streams]`.

Each call has two rounds, three tools and 100 tokens at 50 a second, and every answer is checked.
The peer needs `pip install "pydantic-ai-slim[openai,ag-ui]" uvicorn uvloop`.
"""

import asyncio
import json
import socket
import statistics
import subprocess
import sys
import threading
import time
from functools import partial

from paced_model import model_server, words

SCRIPT, TOKENS, REPEATS = "3-100-20", 100, 3


async def weather(city: str) -> str:
    """The weather in a city."""
    return "sunny"


def on_uvicorn(app):
    import uvicorn

    listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="off")).run([listener])


def our_app(url):
    from trio_agents import Agent
    from trio_agents.providers import OpenAIChat
    from trio_agents.web import AgentApp

    return AgentApp(Agent(OpenAIChat(SCRIPT, base_url=url), tools=[weather]), max_calls=10_000)


def trio_agents(url):
    import trio

    from trio_agents.web import serve

    async def main():
        async with trio.open_nursery() as nursery:
            address = await nursery.start(partial(serve, our_app(url), port=0))
            print(address.rpartition(":")[2], flush=True)

    trio.run(main)


def trio_agents_on_uvicorn(url):
    on_uvicorn(our_app(url))


def pydantic_ai(url):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider
    from pydantic_ai.ui.ag_ui import AGUIAdapter
    from starlette.applications import Starlette
    from starlette.routing import Route

    provider = OpenAIProvider(base_url=url, api_key="none")
    agent = Agent(OpenAIChatModel(SCRIPT, provider=provider), tools=[weather])

    async def endpoint(request):
        return await AGUIAdapter.dispatch_request(request, agent=agent)

    on_uvicorn(Starlette(routes=[Route("/ag-ui", endpoint, methods=["POST"])]))


SERVERS = {it.__name__: it for it in (pydantic_ai, trio_agents, trio_agents_on_uvicorn)}


async def ask(port, number):
    message = {"id": "m", "role": "user", "content": "Weather?"}
    empty = {"tools": [], "context": [], "state": {}, "forwardedProps": {}}
    body = json.dumps({"threadId": f"t{number}", "runId": "r", "messages": [message], **empty})
    head = "POST /ag-ui HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"{head}connection: close\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
    lines = (await reader.read()).splitlines()
    writer.close()
    events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: ")]
    text = "".join(it["delta"] for it in events if it["type"] == "TEXT_MESSAGE_CONTENT")
    assert text == "".join(words(TOKENS)), events[-1:]
    assert sum(it["type"] == "TOOL_CALL_RESULT" for it in events) == 3


async def ask_all(port, numbers):
    async with asyncio.timeout(300):
        await asyncio.gather(*(ask(port, number) for number in numbers))


def measure(name, url, streams):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, __file__, name, url], **pipes) as server:

        def cpu():
            print(file=server.stdin, flush=True)
            return float(server.stdout.readline())

        try:
            port = int(server.stdout.readline())
            asyncio.run(ask_all(port, [-1]))
            before = cpu()
            asyncio.run(ask_all(port, range(streams)))
            return (cpu() - before) / streams * 1000
        finally:
            server.kill()


def report_cpu_on_request():
    for _ in sys.stdin:
        print(time.process_time(), flush=True)


def main(streams=500):
    with model_server() as url:
        runs = [{name: measure(name, url, streams) for name in SERVERS} for _ in range(REPEATS)]
    medians = {name: statistics.median(run[name] for run in runs) for name in SERVERS}
    for name, cpu in medians.items():
        print(f"{name:24}{cpu:7.1f} ms CPU a stream{cpu / medians['pydantic_ai']:7.2f} of the peer")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        threading.Thread(target=report_cpu_on_request, daemon=True).start()
        SERVERS[sys.argv[1]](sys.argv[2])
    else:
        main(*map(int, sys.argv[1:]))
