"""A support desk. In this folder: `trio-agents serve desk:app`."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from orders import Orders

from trio_agents import Agent, Model, ModelSettings
from trio_agents.providers import open_model
from trio_agents.rag import Retrieval, SQLiteIndex, ingest
from trio_agents.stores import SQLiteStore
from trio_agents.web import AgentApp, ask_browser

POLICIES = Path(__file__).with_name("policies")


@asynccontextmanager
async def open_desk(model: Model, data: Path) -> AsyncIterator[AgentApp]:
    orders, settings = Orders(data / "orders.db"), ModelSettings(temperature=0)
    async with SQLiteIndex(data / "policies.db") as index, SQLiteStore(data / "calls.db") as store:
        await ingest(POLICIES, index)
        expert = Agent(model, retrieval=Retrieval([index.retriever(top=2)]), settings=settings)
        about = "Ask a question about the shop's refund or shipping policy."
        agent = Agent(
            model,
            name="Support desk",
            tools=[
                orders.find_order,
                orders.refund_order,
                expert.as_tool("ask_policy", description=about, read_only=True),
            ],
            store=store,
            approver=ask_browser,
            settings=settings,
        )
        await agent.recover()

        async def signed_in(request: object) -> str:
            return "ada"  # A real shop reads its session cookie here.

        yield AgentApp(agent, auth=signed_in)


@asynccontextmanager
async def app() -> AsyncIterator[AgentApp]:
    model = open_model(os.environ.get("DESK_MODEL", "local"), base_url=os.environ.get("DESK_URL"))
    async with model, open_desk(model, Path(os.environ.get("DESK_DATA", "."))) as desk:
        yield desk
