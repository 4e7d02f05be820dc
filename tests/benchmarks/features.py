"""Transactions, the loop's shapes and background calls, each at two sizes, ten times apart.

`python features.py [JOB ...]` needs uvloop, pydantic-ai and openai-agents. Models are scripted and
in the process. Each cell is ms of CPU for the small job and for the large one.
"""

import sys
import tempfile
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial

from _cpu import cpu_seconds
from _feature_peers import PEERS

import trio_agents.asyncio
from trio_agents import Agent, CallParkedError, Limits, ModelError, Park, tool, transaction
from trio_agents.asyncio import AsyncioAgent
from trio_agents.events import AfterToolExecution, PartialResponse
from trio_agents.guardrails import Reprompt
from trio_agents.memory import TokenWindow
from trio_agents.stores import MemoryStore, SQLiteStore
from trio_agents.testing import ScriptedModel, tool_call

LIMITS = Limits(rounds=1000, output_retries=1000)


async def nothing() -> str:
    return "seen"


async def follow(result: str) -> None: ...


async def lengthy() -> str:
    return "word " * 400


look, wire = tool(nothing, name="look"), tool(nothing, name="wire", approval=True)
charge, mail = tool(nothing, name="charge"), tool(nothing, name="mail")
charge.compensate(follow, rewind_for=60)
mail.on_commit(follow)
TOOLS = [look, wire, charge, mail, tool(lengthy)]


async def ask_later(request):
    return Park()


class Way:
    """An interface and a store."""

    def __init__(self, store, streams, bridged):
        self.store, self.streams, self.bridged = store, streams, bridged
        self.transaction = trio_agents.asyncio.transaction if bridged else transaction

    def agent(self, *answers, repeat=False, model=None, **options):
        model = model or ScriptedModel(*answers, repeat=repeat)
        options |= {"tools": TOOLS, "store": self.store, "approver": ask_later, "limits": LIMITS}
        return (AsyncioAgent if self.bridged else Agent)(model, **options)

    async def ask(self, agent, **options):
        if not self.streams:
            return (await agent.run("go", **options)).output
        async with agent.stream("go", **options) as events:
            async for _ in events:
                pass
        return events.output


async def commit_actions(way, size):
    return await way.ask(way.agent([tool_call("mail")] * size, "done"))


async def approvals(way, size):
    agent = way.agent([tool_call("wire")] * size, "done")
    try:
        await way.ask(agent)
    except CallParkedError as parked:
        return (
            await agent.resume(parked.call_id, {it.id: True for it in parked.tool_calls})
        ).output


async def parking_on_failure(way, size):
    rounds = [[tool_call("charge")] * size, ModelError("down"), "done"]
    agent = way.agent(*rounds, on_failure=lambda error: Park())
    try:
        await way.ask(agent)
    except CallParkedError as parked:
        return (await agent.resume(parked.call_id)).output


async def transaction_undone(way, size):
    with suppress(LookupError):
        async with way.transaction(store=way.store) as tx:
            for _ in range(size):
                await tx.run(charge)
            raise LookupError
    return "done"


async def turns_rewound(way, size):
    agent = way.agent(tool_call("charge"), "done", repeat=True, window=TokenWindow(100))
    for _ in range(size):
        await way.ask(agent, conversation="c")
    return len((await agent.rewind("c", size)).undone) == size and "done"


async def handoffs(way, size):
    model = ScriptedModel(*[tool_call(f"transfer_to_{'ba'[n % 2]}") for n in range(size)], "done")
    other = way.agent(model=model, name="b", handoffs=lambda: [one])
    one = way.agent(model=model, name="a", handoffs=[other])
    return await way.ask(one)


async def middleware(way, size):
    class Passing:
        async def around_request(self, request, invocation, proceed):
            return await proceed(request)

        around_tool = around_request

    return await way.ask(way.agent(tool_call("look"), "done", middleware=[Passing()] * size))


async def validator(way, size):
    async def check(output, invocation):
        return None if output == "done" else Reprompt("Again.")

    return await way.ask(way.agent(*["no"] * size, "done", output_validator=check))


async def steering(way, size):
    async with way.agent(tool_call("look"), *["done"] * (size + 1)).stream("go") as events:
        async for event in events:
            for _ in range(size * isinstance(event, AfterToolExecution)):
                await events.send("and hurry")
    return events.output


async def compacted_rounds(way, size):
    window = TokenWindow(8000)
    return await way.ask(way.agent(*[tool_call("lengthy")] * size, "done", window=window))


async def background_tokens(way, size):
    async with way.agent(["done"] * size).background() as runner:
        handle = await runner.start("go")
        async with handle.events() as events:
            text = "".join([it.text async for _, it in events if type(it) is PartialResponse])
    return text == "done" * size and "done"


async def background_calls(way, size):
    async with way.agent("done", repeat=True).background() as runner:
        handles = [await runner.start("go") for _ in range(size)]
        return [(await handle.result()).output for handle in handles][-1]


JOBS = {
    **dict.fromkeys([commit_actions, approvals, parking_on_failure, transaction_undone], 50),
    **dict.fromkeys([turns_rewound, compacted_rounds, steering, background_calls], 20),
    **dict.fromkeys([handoffs, middleware, validator], 5),
    background_tokens: 1000,
}
WAYS = {
    "run": (False, False, False),
    "stream": (False, True, False),
    "SQLite": (True, False, False),
    "asyncio": (False, False, True),
}


def checked(job, *arguments):
    async def run():
        assert await job(*arguments) == "done"

    return run


@asynccontextmanager
async def ours(job, size, durable, streams, bridged):
    with tempfile.TemporaryDirectory() as folder:
        async with SQLiteStore(f"{folder}/a.db") if durable else MemoryStore() as store:
            yield checked(job, Way(store, streams, bridged), size)


def cell(name, contestant, size):
    small, large = [
        1000 * cpu_seconds({name: partial(contestant, it)}, times=times)[name]
        for it, times in ((size, 5), (size * 10, 1))
    ]
    return f"{small:.1f}, {large:.0f} ({large / small:.1f}x)"


def row(job, size):
    cells = []
    for way in WAYS.values():
        # Only names that start with ours run on Trio.
        name = "bridged" if way[2] else "trio_agents"
        cells.append(cell(name, lambda size, way=way: ours(job, size, *way), size))
    peer, theirs = PEERS.get(job.__name__, ("", None))
    if theirs:
        peer += " " + cell(peer, lambda size: nullcontext(checked(theirs, size)), size)
    print(
        f"| {job.__name__.replace('_', ' ')} | {size} | {' | '.join(cells)} | {peer} |", flush=True
    )


if __name__ == "__main__":
    print(f"| Job | Size | {' | '.join(WAYS)} | Peer |")
    for job, size in JOBS.items():
        if job.__name__ in (sys.argv[1:] or [job.__name__]):
            row(job, size)
