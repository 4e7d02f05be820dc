"""How recovery grows with the number of dead calls, and an append with a conversation's length.

python -m tests.benchmarks.durable_scaling [SQLite | PostgreSQL]
"""

import logging
import sys
import tempfile
import time

import trio

from tests.durable.world import Place, by_round, die_during
from tests.support.postgres import PostgresServer
from trio_agents import Agent, AssistantMessage, UserMessage, tool
from trio_agents.testing import Pause, tool_call

TURN = [UserMessage("question " * 20), AssistantMessage("answer " * 80)]


async def timed(action, count):
    wall, cpu = time.perf_counter(), time.process_time()
    await action()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return f"{wall / count * 1000:.2f} ms | {cpu / count * 1000:.2f} ms"


async def recovery(place, calls):
    undone = []

    @tool
    async def book(item: str) -> str:
        """Book an item."""
        return item

    @book.compensate
    async def unbook(result):
        undone.append(result)

    for _ in range(calls // 1000):
        model = by_round([tool_call("book", item=item) for item in "abc"], Pause(1e6))
        agent = Agent(model, tools=[book], store=place.store())
        agent.store.database.recovered[agent._recoverer._kind] = float("inf")
        async with die_during(agent, calls=1000):
            pass
    logging.disable(logging.WARNING)
    async with place.store() as store:
        figures = await timed(Agent(model, tools=[book], store=store).recover, calls)
    assert (len(undone), place.open_rows()) == (3 * calls, 0)
    return figures


async def appending(place, turns):
    async def add():
        for _ in range(200):
            await store.add("c", TURN)

    async with place.store() as store:
        async with trio.open_nursery() as nursery:
            for _ in range(turns):
                nursery.start_soon(store.add, "c", TURN)
        return await timed(add, 200)


JOBS = {
    "Recovering {:,} dead calls, for each": (recovery, (1000, 10_000)),
    "Appending a turn after {:,}": (appending, (10, 10_000)),
}


def main():
    print("| Store | Job | Wall | CPU |\n| --- | --- | --- | --- |")
    server = PostgresServer()
    try:
        for name in sys.argv[1:] or ("SQLite", "PostgreSQL"):
            for title, (work, sizes) in JOBS.items():
                for size in sizes:
                    with tempfile.TemporaryDirectory() as folder:
                        address = f"{folder}/a.db" if name == "SQLite" else server.new_database()
                        figures = trio.run(work, Place(folder, address), size)
                    print(f"| {name} | {title.format(size)} | {figures} |", flush=True)
    finally:
        server.remove()


if __name__ == "__main__":
    main()
