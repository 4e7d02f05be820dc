"""An agent whose every call parks."""

from tests.support.world import by_round
from trio_agents import Agent, Park, tool
from trio_agents.testing import tool_call


@tool(approval=True)
async def pay() -> str:
    return "paid"


async def ask_later(request):
    return Park()


def parking_agent(store):
    return Agent(by_round(tool_call("pay"), "Paid."), tools=[pay], approver=ask_later, store=store)
