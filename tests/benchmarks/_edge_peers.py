"""Each edge in each library that has it, written as its manual shows.

Each takes the model server's URL and a `Job`, and is the whole life of a process. A web server
prints its port. An MCP server speaks on stdin. The others do the job for each line of stdin.
"""

import inspect
import logging
import os
import socket
import sys
import tempfile
from contextlib import asynccontextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path

import _cpu  # noqa: F401  It turns the peers' telemetry off.
import _peers
import agents.mcp
import agno.agent
import agno.tools.mcp
import pydantic_ai
import pydantic_ai.mcp
import trio
import uvicorn
import uvloop
from agno.os.interfaces.agui import AGUI
from fastapi import FastAPI
from fastmcp.client.transports import StdioTransport
from langchain.mcp import MCPAdapter
from mcp import StdioServerParameters
from mcp.server import MCPServer
from openinference.instrumentation.agno import AgnoInstrumentor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from pydantic_ai.ui.ag_ui import AGUIAdapter
from pydantic_ai.ui.vercel_ai import VercelAIAdapter
from starlette.applications import Starlette
from starlette.routing import Route

from trio_agents import Agent, Limits
from trio_agents.asyncio import AsyncioAgent
from trio_agents.mcp import MCPTools, mcp_server, serve_stdio
from trio_agents.otel import OpenTelemetry
from trio_agents.providers import OpenAIChat
from trio_agents.web import AgentApp, serve

MOST_CALLS = 100


def agent_of(run):
    """The agent behind one of `_peers`' functions."""
    return inspect.getclosurevars(run).nonlocals["agent"]


def ours(url, job, kind=Agent, **options):
    """`_peers.trio_agents`, with another class or more options, at every depth."""
    _, prompt, history = _peers.our_agent(url, job)
    options = {"tools": job.functions(partial(ours, kind=kind, **options), url), **options}
    model = OpenAIChat(job.script, base_url=url, api_key="unused")
    agent = kind(model, limits=Limits(rounds=999, depth=99), **options)

    async def run():
        if not job.streamed:
            return (await agent.run(prompt, **history)).output
        async with agent.stream_text(prompt, **history) as pieces:
            return "".join([piece async for piece in pieces])

    return run


async def on_request(opened):
    async with opened as run:
        for _ in sys.stdin:
            print(await run(), flush=True)


def on_asyncio(library, url, job):
    uvloop.run(on_request(nullcontext(library(url, job))))


# The web app.


def on_uvicorn(app):
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="off")).run([listener])


def our_app(url, job):
    agent, _, options = _peers.our_agent(url, job)
    for number in range(MOST_CALLS):  # The app takes history from its store.
        trio.run(agent.store.add, f"web/owner/{number}", options["history"])
    return AgentApp(agent, max_body=2**25)


def our_web(url, job):
    async def main(app):
        async with trio.open_nursery() as nursery:
            address = await nursery.start(partial(serve, app, port=0))
            print(address.rpartition(":")[2], flush=True)

    trio.run(main, our_app(url, job))


def pydantic_ai_web(url, job):
    agent, limits = (
        agent_of(_peers.pydantic_ai(url, job)),
        pydantic_ai.UsageLimits(request_limit=999),
    )

    async def endpoint(request):
        adapter = AGUIAdapter if request.url.path == "/ag-ui" else VercelAIAdapter
        return await adapter.dispatch_request(request, agent=agent, usage_limits=limits)

    on_uvicorn(Starlette(routes=[Route("/{protocol}", endpoint, methods=["POST"])]))


def agno_web(url, job):
    agent, app = agent_of(_peers.agno(url, job)), FastAPI()
    agent.additional_input = job.history or None  # It too reads only a request's last message.
    [route] = [it for it in AGUI(agent=agent).get_router().routes if it.path == "/agui"]
    app.post("/ag-ui")(route.endpoint)
    on_uvicorn(app)


# Tools from an MCP server.


def tools_command(job, tally):
    sizes = map(str, [job.tools, job.arguments, job.result, job.image])
    return [sys.executable, str(Path(__file__).with_name("_mcp_tools.py")), *sizes, tally]


def given(job, tools):
    """The job with these tools. Its image, if it has one, comes from the tool."""
    kind = type("Given", (_peers.Job,), {"functions": lambda *_: tools})
    return kind(**asdict(job) | {"image": 0})


@asynccontextmanager
async def our_client(url, job, command, *args):
    async with MCPTools.stdio(command, *args) as server:
        yield ours(url, given(job, [server]))


@asynccontextmanager
async def agno_client(url, job, command, *args):
    parameters = StdioServerParameters(command=command, args=args)
    async with agno.tools.mcp.MCPTools(server_params=parameters) as server:
        yield _peers.agno(url, given(job, [server]))


@asynccontextmanager
async def openai_agents_client(url, job, command, *args):
    parameters = {"command": command, "args": args}
    async with agents.mcp.MCPServerStdio(parameters, cache_tools_list=True) as server:
        run = _peers.openai_agents(url, given(job, []))
        agent_of(run).mcp_servers = [server]
        yield run


@asynccontextmanager
async def langchain_client(url, job, command, *args):
    async with MCPAdapter(StdioTransport(command, list(args))) as server:
        yield _peers.langchain(url, given(job, await server.list_tools()))


@asynccontextmanager
async def pydantic_ai_client(url, job, command, *args):
    run = _peers.pydantic_ai(url, given(job, []))
    async with pydantic_ai.mcp.MCPToolset(StdioTransport(command, list(args))) as server:
        with agent_of(run).override(toolsets=[server]):
            yield run


def with_tools(client, url, job):
    @asynccontextmanager
    async def opened():
        async with client(url, job, *tools_command(job, tally.name)) as run:

            async def counted():  # A model that is told of a tool's error answers all the same.
                answer = await run()
                return answer if len(tally.read()) == job.rounds else "A tool did not run."

            yield counted

    with tempfile.NamedTemporaryFile(buffering=0) as tally:
        if client is our_client:
            trio.run(on_request, opened())
        else:
            uvloop.run(on_request(opened()))


# An agent served over MCP.


def our_server(url, job):
    trio.run(serve_stdio, mcp_server(_peers.our_agent(url, job)[0]))


def sdk_server(library, url, job):
    server, run = MCPServer("agent", log_level="ERROR"), library(url, job)

    @server.tool(structured_output=False)
    async def ask(prompt: str) -> str:
        return await run()

    uvloop.run(server.run_stdio_async())


# OpenTelemetry, with spans made by the real SDK and dropped by the exporter.


def providers():
    logging.getLogger("opentelemetry").setLevel(logging.ERROR)  # agno passes the attribute limit.
    tracers = TracerProvider()
    tracers.add_span_processor(BatchSpanProcessor(SpanExporter()))
    return {"tracer_provider": tracers, "meter_provider": MeterProvider([InMemoryMetricReader()])}


def our_traces(content, url, job):
    listeners = [OpenTelemetry(**providers(), content=content)]
    trio.run(on_request, nullcontext(ours(url, job, listeners=listeners)))


def pydantic_ai_traces(content, url, job):
    options = {"include_content": content, "include_binary_content": False, **providers()}
    pydantic_ai.Agent.instrument_all(pydantic_ai.InstrumentationSettings(**options))
    on_asyncio(_peers.pydantic_ai, url, job)


def agno_traces(content, url, job):
    for name in ("INPUTS", "OUTPUTS"):
        os.environ[f"OPENINFERENCE_HIDE_{name}"] = str(not content)
    AgnoInstrumentor().instrument(tracer_provider=providers()["tracer_provider"])
    on_asyncio(_peers.agno, url, job)


def traces(content):
    libraries = {"ours": our_traces, "agno": agno_traces, "pydantic_ai": pydantic_ai_traces}
    return {name: partial(library, content) for name, library in libraries.items()}


def each_peer(function):
    return {peer.__name__: partial(function, peer) for peer in _peers.PEERS}


AI_SDK = {
    "ours": our_web,
    "ours on uvicorn": lambda url, job: on_uvicorn(our_app(url, job)),
    "pydantic_ai": pydantic_ai_web,
}
AG_UI = {"agno": agno_web, **AI_SDK}
BRIDGE = {"ours": partial(on_asyncio, partial(ours, kind=AsyncioAgent)), **each_peer(on_asyncio)}
MCP_CLIENT = {"ours": partial(with_tools, our_client)} | {
    client.__name__.removesuffix("_client"): partial(with_tools, client)
    for client in (agno_client, openai_agents_client, langchain_client, pydantic_ai_client)
}
MCP_SERVER = {"ours": our_server, **each_peer(sdk_server)}
