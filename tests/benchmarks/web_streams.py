"""A server's CPU for live AG-UI streams: `python -m tests.benchmarks.web_streams [streams]`.

Each call has two rounds, three tools and 100 tokens at 50 a second, and every answer is checked.
Ours are background calls on PostgreSQL, whose `initdb` must be on PATH. The peer stores nothing,
and needs `pip install "pydantic-ai-slim[openai,ag-ui]" uvicorn uvloop`.
"""

import asyncio
import json
import socket
import statistics
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import partial

from tests.benchmarks.paced_model import model_server, words

TOKENS, REPEATS = 100, 3
SCRIPT = f"3-{TOKENS}-20"


async def weather(city: str) -> str:
    """The weather in a city."""
    return "sunny"


def on_uvicorn(app):
    import uvicorn

    listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])


def our_app(url, script, database):
    from trio_agents import Agent
    from trio_agents.providers import OpenAIChat
    from trio_agents.stores import PostgresStore
    from trio_agents.web import AgentApp

    agent = Agent(OpenAIChat(script, base_url=url), tools=[weather], store=PostgresStore(database))
    return AgentApp(agent, background=True, max_calls=10_000)


def trio_agents(*settings):
    import trio

    from trio_agents.web import serve

    async def main():
        async with trio.open_nursery() as nursery:
            address = await nursery.start(partial(serve, our_app(*settings), port=0))
            print(address.rpartition(":")[2], flush=True)

    trio.run(main)


def trio_agents_on_uvicorn(*settings):
    on_uvicorn(our_app(*settings))


def pydantic_ai(url, script, database):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider
    from pydantic_ai.ui.ag_ui import AGUIAdapter
    from starlette.applications import Starlette
    from starlette.routing import Route

    provider = OpenAIProvider(base_url=url, api_key="none")
    agent = Agent(OpenAIChatModel(script, provider=provider), tools=[weather])

    async def endpoint(request):
        return await AGUIAdapter.dispatch_request(request, agent=agent)

    on_uvicorn(Starlette(routes=[Route("/ag-ui", endpoint, methods=["POST"])]))


SERVERS = {it.__name__: it for it in (pydantic_ai, trio_agents, trio_agents_on_uvicorn)}


async def post(port, path, body):
    """Gives the connection, with the request sent."""
    text = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"{head}connection: close\r\ncontent-length: {len(text)}\r\n\r\n{text}".encode())
    return reader, writer


def run_input(thread):
    message = {"id": "m", "role": "user", "content": "Weather?"}
    empty = {"tools": [], "context": [], "state": {}, "forwardedProps": {}}
    return {"threadId": thread, "runId": "r", "messages": [message], **empty}


async def ask(port, thread, tokens=TOKENS):
    reader, writer = await post(port, "/ag-ui", run_input(thread))
    lines = (await reader.read()).splitlines()
    writer.close()
    events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: ")]
    text = "".join(it["delta"] for it in events if it["type"] == "TEXT_MESSAGE_CONTENT")
    assert text == "".join(words(tokens)), events[-1:]
    assert sum(it["type"] == "TOOL_CALL_RESULT" for it in events) == 3


async def ask_all(port, numbers, tokens=TOKENS):
    async with asyncio.timeout(300):
        await asyncio.gather(*(ask(port, f"t{number}", tokens) for number in numbers))


@contextmanager
def server(name, url, script, database):
    """Its port, and a function that gives the CPU time of all its threads."""
    command = [sys.executable, "-m", "tests.benchmarks.web_streams", name, url, script, database]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as it:

        def cpu():
            print(file=it.stdin, flush=True)
            return float(it.stdout.readline())

        try:
            yield int(it.stdout.readline()), cpu
        finally:
            it.kill()


def measure(name, url, streams):
    from tests.support.postgres import shared_server

    with server(name, url, SCRIPT, shared_server().new_database()) as (port, cpu):
        asyncio.run(ask_all(port, [-1]))
        before = cpu()
        asyncio.run(ask_all(port, range(streams)))
        return (cpu() - before) / streams * 1000


def report_cpu_on_request():
    for _ in sys.stdin:
        print(time.process_time(), flush=True)


def main(streams=500, repeats=REPEATS):
    with model_server() as url:
        runs = [{name: measure(name, url, streams) for name in SERVERS} for _ in range(repeats)]
    medians = {name: statistics.median(run[name] for run in runs) for name in SERVERS}
    for name, cpu in medians.items():
        print(f"{name:24}{cpu:7.1f} ms CPU a stream{cpu / medians['pydantic_ai']:7.2f} of the peer")


if __name__ == "__main__":
    if sys.argv[1:2] and sys.argv[1] in SERVERS:
        threading.Thread(target=report_cpu_on_request, daemon=True).start()
        SERVERS[sys.argv[1]](*sys.argv[2:])
    else:
        main(*map(int, sys.argv[1:]))
