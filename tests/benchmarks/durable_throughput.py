"""A two-round, three-tool call on each durable store, against LangGraph's checkpointers.

pip install langgraph langgraph-checkpoint-sqlite langgraph-checkpoint-postgres
python -m tests.benchmarks.durable_throughput [--calls 300] [--repeat 3] [ROW ...]

A row is named by its store, or by its store and concurrency, as in `PostgreSQL/1`.

Both sides have an in-process scripted model, async tools that do nothing, a new conversation for
each call, and the database's default of a flush at each commit. LangGraph runs a bare
`StateGraph` with `durability="sync"`. Runs alternate, and the best of each side counts. What
both libraries have imported is frozen out of the cycle collector's way, for both.
"""

import argparse
import asyncio
import gc
import itertools
import tempfile
import time
from contextlib import asynccontextmanager

import trio
from langchain_core.messages import AIMessage
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

from tests.support.postgres import PostgresServer
from tests.support.world import Place
from trio_agents import Agent, tool
from trio_agents.testing import ScriptedModel, tool_call

WARM_UP = 10
conversations = map(str, itertools.count())


async def book(item: str) -> str:
    """Book an item."""
    return f"booked {item}"


def clocks():
    return time.perf_counter(), time.process_time()


async def ours(place, calls, at_once):
    booking = tool(book)
    booking.compensate(lambda result: None)
    first = [tool_call("book", item=item) for item in "abc"]
    model = ScriptedModel(lambda it: first if len(it.messages) == 1 else "Done.", repeat=True)

    async def work(todo):
        for _ in todo:
            result = await agent.run("go", conversation=next(conversations))
            assert len(result.messages) == 6
            model.requests.clear()

    async with place.store() as store:
        agent = Agent(model, tools=[booking], store=store)
        await work(range(WARM_UP))
        todo, before = iter(range(calls)), clocks()
        async with trio.open_nursery() as nursery:
            for _ in range(at_once):
                nursery.start_soon(work, todo)
        return before, clocks()


@asynccontextmanager
async def checkpointer(place):
    if place.is_postgres:
        settings = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
        async with AsyncConnectionPool(place.address, max_size=10, kwargs=settings) as pool:
            yield AsyncPostgresSaver(pool)
    else:
        async with AsyncSqliteSaver.from_conn_string(place.address) as saver:
            assert list(await saver.conn.execute_fetchall("PRAGMA synchronous")) == [(2,)]
            yield saver


async def langgraph(place, calls, at_once):
    async def model(state):
        if len(state["messages"]) > 1:
            return {"messages": [AIMessage("Done.")]}
        asked = [{"name": "book", "args": {"item": item}, "id": item} for item in "abc"]
        return {"messages": [AIMessage("", tool_calls=asked)]}

    builder = StateGraph(MessagesState).add_node(model).add_node("tools", ToolNode([book]))
    builder.add_edge(START, "model").add_edge("tools", "model")
    builder.add_conditional_edges("model", tools_condition)

    async def work(todo):
        for _ in todo:
            config = {"configurable": {"thread_id": next(conversations)}}
            state = await graph.ainvoke({"messages": [("user", "go")]}, config, durability="sync")
            assert len(state["messages"]) == 6

    async with checkpointer(place) as saver:
        await saver.setup()
        graph = builder.compile(checkpointer=saver)
        await work(range(WARM_UP))
        todo, before = iter(range(calls)), clocks()
        await asyncio.gather(*[work(todo) for _ in range(at_once)])
        return before, clocks()


def compare(new_place, calls, at_once, repeat):
    runs = {"ours": [], "theirs": []}
    for _ in range(repeat):
        gc.collect()
        gc.freeze()
        runs["ours"].append(trio.run(ours, new_place(), calls, at_once))
        gc.collect()
        gc.freeze()
        runs["theirs"].append(asyncio.run(langgraph(new_place(), calls, at_once)))
    (wall, cpu), (their_wall, their_cpu) = (
        [min(after[clock] - before[clock] for before, after in side) / calls for clock in (0, 1)]
        for side in runs.values()
    )
    return (
        f"{1 / wall:,.0f} | {1 / their_wall:,.0f} | {their_wall / wall:.1f} | "
        f"{cpu * 1000:.2f} ms | {their_cpu * 1000:.2f} ms | {their_cpu / cpu:.1f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=300)
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("rows", nargs="*")
    args, server = parser.parse_args(), PostgresServer(flushes=True)
    print("| Store | At once | Calls/s | LangGraph | Ratio | CPU per call | LangGraph | Ratio |")
    print("| --- " * 8 + "|")
    try:
        with tempfile.TemporaryDirectory() as folder:
            places = {
                "SQLite": lambda: Place(folder, f"{folder}/{next(conversations)}.db"),
                "PostgreSQL": lambda: Place(folder, server.new_database()),
            }
            for (name, new_place), at_once in itertools.product(places.items(), (1, 100)):
                if args.rows and {name, f"{name}/{at_once}"}.isdisjoint(args.rows):
                    continue
                figures = compare(new_place, args.calls, at_once, args.repeat)
                print(f"| {name} | {at_once} | {figures} |", flush=True)
    finally:
        server.remove()


if __name__ == "__main__":
    main()
