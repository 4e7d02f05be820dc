"""Short scripts and agents that many tests need."""

from trio_agents import Agent, tool
from trio_agents.testing import Pause, ScriptedModel, tool_call

BOOK = tool_call("book", item="a")
PAY = tool_call("pay")
DELEGATE = tool_call("delegate")
HANG = Pause(1000)
HI = ScriptedModel("hi", repeat=True)


class Heavy:
    """Stands for what a call holds: its dependencies, files and results."""


def book(item):
    return tool_call("book", item=item)


def outer(function, *then, **options):
    script = ScriptedModel(tool_call(function.__name__), *then or ["ok"])
    return Agent(script, tools=[function], **options)


def raising(error):
    async def behave():
        raise error

    return behave


def booker(ledger, *then, **options):
    return Agent(ScriptedModel(BOOK, *then or ["ok"]), tools=[ledger.book], **options)


def charge_tool(behave, *, when_unknown=False, **options):
    refunds = []

    @tool(**options)
    async def charge() -> str:
        return await behave()

    @charge.compensate(when_unknown=when_unknown)
    async def refund(result):
        refunds.append(result)

    return charge, refunds
