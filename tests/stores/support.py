"""What the tests of stores share."""

from contextlib import suppress

import trio

from tests.durable.world import booking, by_round
from trio_agents import Agent, Calls, Limits, StoreError, UserMessage

HELLO = [UserMessage("hello")]
QUICK = Limits(store_timeout=0.5)


class OwnStore:
    """It has only the four methods of `Store`."""

    def __init__(self):
        self.messages = {}

    async def read(self, conversation):
        return list(self.messages.get(conversation, ()))

    async def add(self, conversation, messages):
        self.messages.setdefault(conversation, []).extend(messages)

    async def replace(self, conversation, messages):
        self.messages[conversation] = list(messages)

    async def delete(self, conversation):
        self.messages.pop(conversation, None)


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


def two_rounds(world, store, between, answer="Done.", **options):
    """It books a, and then waits for `between` before it is answered."""

    class Between:
        async def shape(self, messages, invocation):
            if messages[-1] != UserMessage("go"):
                await between()
            return messages

    model = by_round(booking("a"), answer)
    return Agent(model, tools=[world.book], store=store, window=Between(), **options)


async def until_nothing_is_open(agent):
    with trio.fail_after(60):
        while True:
            with suppress(StoreError):
                await agent.recover()
                if not await Calls(agent.store).list():
                    return
            await trio.sleep(0.05)


def count(place, table):
    return place.sql(f"SELECT count(*) FROM trio_agents_{table}")[0][0]
