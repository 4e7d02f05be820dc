"""Calls that park for approval, and calls that make an inner call with an id."""

import pytest

from tests.support.trips import Ledger
from tests.support.world import booking, by_round
from trio_agents import Agent, CallParkedError, Calls, Park, VisibleToolError, tool
from trio_agents.testing import tool_call

INSIDE = tool_call("inside")


async def tool_states(store, id="id"):
    return [(it.call.name, it.state) for it in (await Calls(store).get(id)).tools]


async def parked(agent, **options):
    with pytest.raises(CallParkedError) as caught:
        await agent.run("go", **{"call_id": "id"} | options)
    return caught.value


class Shop:
    """Its call books a, and then books b and asks to pay, which parks it."""

    def __init__(self, store, ledger=None, park=None, last="Done.", **options):
        self.ledger, self.paid = ledger or Ledger(), []

        @tool(approval=True)
        async def pay(amount: int) -> str:
            """Pay."""
            self.paid.append(amount)
            return "paid"

        async def approver(request):
            return park or Park()

        second = ["Paying. ", tool_call("pay", amount=10), tool_call("book", item="b")]
        model, tools = (
            by_round(tool_call("book", item="a"), second, last),
            [self.ledger.book, pay],
        )
        self.agent = Agent(model, tools=tools, store=store, approver=approver, **options)


def desk(store, world, *rounds, refuses=False):
    """Its tool `order` makes a call with a `call_id`."""
    inner = Agent(by_round(booking("a"), "Booked."), name="in", tools=[world.book], store=store)

    async def order() -> str:
        """Place the order."""
        result = await inner.run("go", call_id="order")
        if refuses:
            raise VisibleToolError("On second thought, no.")
        return result.output

    return inner, Agent(by_round(tool_call("order"), *rounds), tools=[order], store=store)


async def answer(agent, prompt="go", call_id="inner"):
    return (await agent.run(prompt, call_id=call_id)).output


def around(work, store, *then, tools=(), **options):
    """An agent whose first tool does `work`."""

    async def inside() -> object:
        return await work()

    return Agent(by_round(INSIDE, *then or ["ok"]), tools=[inside, *tools], store=store, **options)


async def parked_shop(store):
    shop = Shop(store)
    with pytest.raises(CallParkedError):
        await shop.agent.run("go", conversation="c", call_id="id")
    return shop
