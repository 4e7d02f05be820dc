"""A FastAPI program whose undo takes longer than uvicorn waits."""

import asyncio
import socket
from contextlib import asynccontextmanager

import uvicorn
from fastapi import FastAPI

from tests.asyncio_bridge.support import BOOK, FOREVER
from trio_agents import tool
from trio_agents.asyncio import AsyncioAgent
from trio_agents.testing import ScriptedModel
from trio_agents.web import AgentApp


@tool
async def book(item: str) -> None:
    print("booked", flush=True)


@book.compensate
async def unbook(result: None) -> None:
    await asyncio.sleep(0.2)
    print("undone", flush=True)


agent = AsyncioAgent(ScriptedModel(BOOK, FOREVER), tools=[book])
agent_app = AgentApp(agent)


@asynccontextmanager
async def lifespan(app):
    async with agent_app.lifespan():
        yield
    await agent.wait_for_calls()


app = FastAPI(lifespan=lifespan)
app.mount("/agent", agent_app)


@app.post("/ask")
async def ask():
    return (await agent.run("go")).output


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    config = uvicorn.Config(app, log_level="critical", ws="none", timeout_graceful_shutdown=0)
    uvicorn.Server(config).run([listener])
