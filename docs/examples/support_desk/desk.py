"""A support desk. In this folder: `trio-agents serve desk:app`."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import trio
from orders import Orders

from trio_agents import Agent, ApprovalRequest, Deny, Model, ModelSettings, Park
from trio_agents.providers import open_model
from trio_agents.rag import Retrieval, SQLiteIndex, ingest
from trio_agents.stores import SQLiteStore
from trio_agents.web import AgentApp, ask_browser, operators

POLICIES = Path(__file__).with_name("policies")
WITHOUT_MANAGER = 100  # Euros.


@asynccontextmanager
async def open_desk(model: Model, data: Path) -> AsyncIterator[AgentApp]:
    orders, settings = Orders(data / "orders.db"), ModelSettings(temperature=0)

    async def approver(request: ApprovalRequest) -> Park | Deny:
        own = await trio.to_thread.run_sync(orders.of, request.invocation.dependencies)
        order = own.get(int(request.call.arguments["number"]))
        if order and order["euros"] > WITHOUT_MANAGER:
            return Park(approver="a manager")
        return await ask_browser(request)

    async with SQLiteIndex(data / "policies.db") as index, SQLiteStore(data / "calls.db") as store:
        await ingest(POLICIES, index)
        expert = Agent(model, retrieval=Retrieval([index.retriever(top=2)]), settings=settings)
        about = "Ask a question about the shop's refund or shipping policy."
        agent = Agent(
            model,
            name="Support desk",
            tools=[
                orders.list_orders,
                orders.refund_order,
                expert.as_tool("ask_policy", description=about, read_only=True),
            ],
            store=store,
            approver=approver,
            settings=settings,
        )

        async def signed_in(request: object) -> str:
            return "ada"  # A real shop reads its session cookie here.

        password = os.environ.get("DESK_PASSWORD")
        console = operators({"manager": password}) if password else None
        yield AgentApp(agent, auth=signed_in, console=console)


@asynccontextmanager
async def app() -> AsyncIterator[AgentApp]:
    model = open_model(os.environ.get("DESK_MODEL", "local"), base_url=os.environ.get("DESK_URL"))
    async with model, open_desk(model, Path(os.environ.get("DESK_DATA", "."))) as desk:
        yield desk
