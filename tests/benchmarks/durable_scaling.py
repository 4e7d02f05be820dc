"""How the cost of a durable store grows, and how soon a dead worker's call is undone.

python -m tests.benchmarks.durable_scaling [SQLite | PostgreSQL] [window | recovery | death ...]
"""

import logging
import statistics
import sys
import tempfile
import time
import tracemalloc
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import trio

from tests.support.postgres import PostgresServer
from tests.support.world import ROOT, Place, World, by_round
from trio_agents import Agent, AssistantMessage, Limits, TrioAgentsError, UserMessage, tool
from trio_agents.memory import MessageWindow, TokenWindow
from trio_agents.testing import ScriptedModel, tool_call

TURN = [UserMessage("question " * 20), AssistantMessage("answer " * 80)]
WINDOWS = {"MessageWindow(40)": MessageWindow(40), "TokenWindow(4000)": TokenWindow(4000)}


def clocks():
    return time.perf_counter(), time.process_time()


async def timed(action):
    before = clocks()
    await action()
    return [1000 * (after - start) for start, after in zip(before, clocks(), strict=True)]


async def window(new_place):
    """Turns on short and long conversations alternate. The short one is made anew each time."""
    async with new_place().store() as store:
        for _ in range(50):
            await store.add("long", TURN * 1000)
        for name, it in WINDOWS.items():
            agent = Agent(ScriptedModel(TURN[1].text, repeat=True), store=store, window=it)
            times, peaks = ([], []), ([], [])
            for number in range(45):
                await store.replace("short", TURN * 50)
                for side, conversation in enumerate(["short", "long"]):
                    turn = partial(agent.run, TURN[0].text, conversation=conversation)
                    if number < 40:
                        times[side].append(await timed(turn))
                        continue
                    tracemalloc.start()
                    await turn()
                    peaks[side].append(tracemalloc.get_traced_memory()[1] / 1024)
                    tracemalloc.stop()
            for size, taken, peak in zip((100, 100_000), times, peaks, strict=True):
                wall, cpu = map(statistics.median, zip(*taken, strict=True))
                figures = f"{wall:.2f} ms | {cpu:.2f} ms | {statistics.median(peak):.0f} KiB"
                print(f"| A turn with `{name}`, after {size:,} messages | {figures} |")


async def recover(place, calls, tools, what):
    """The calls die in their first commit action, or before the answer if `what` is "undo"."""
    settled, stuck, is_recovering = [], [], False

    @tool
    async def book(item: int) -> int:
        return item

    async def settle(result: int) -> None:
        settled.append(result) if is_recovering else await hang()

    async def hang():
        stuck.append(None)
        await closed.wait()

    class Hang:
        async def shape(self, messages, invocation):
            if what == "undo" and len(messages) > 1:
                await hang()
            return messages

    def agent(store):
        model = by_round([tool_call("book", item=item) for item in range(tools)], "Done.")
        limits = Limits(tool_calls=tools, undo_timeout=3600, store_timeout=600)
        return Agent(model, tools=[book], store=store, window=Hang(), limits=limits)

    async def call():
        with suppress(TrioAgentsError):
            await first.run("go")

    (book.compensate if what == "undo" else book.on_commit)(settle)
    closed, first = trio.Event(), agent(place.store())
    async with trio.open_nursery() as nursery:
        for begun in range(calls):
            nursery.start_soon(call)
            while begun - len(stuck) > 200 or (begun + 1 == calls > len(stuck)):  # noqa: ASYNC110
                await trio.sleep(0.01)
        await first.store.aclose()
        closed.set()
    is_recovering = True
    async with place.store() as store:
        wall, cpu = await timed(agent(store).recover)
    assert (len(settled), place.open_rows()) == (calls * tools, 0)
    return f"{wall / len(settled):.2f} ms | {cpu / len(settled):.2f} ms | "


async def recovery(new_place):
    for title, job in {
        "Undoing {:,} dead calls, for each": lambda size: (size, 1, "undo"),
        "Recovering {:,} calls with a commit action, for each": lambda size: (size, 1, "act"),
        "Recovering {:,} commit actions of one call, for each": lambda size: (1, size, "act"),
    }.items():
        for size in 1000, 10_000:
            print(f"| {title.format(size)} | {await recover(new_place(), *job(size))}|", flush=True)


DYING = """
import sys, tests.support.world as world
world._live_until(sys.argv[1:3], sys.argv[3], "before ask 3")
"""


async def death(new_place):
    """With all the defaults, and a survivor that runs `keep_recovering`."""
    place = new_place()
    world = World(Path(place.folder, "ledger"))
    command = [sys.executable, "-c", DYING, place.folder, place.address, world.ledger]
    async with place.store() as store, trio.open_nursery() as nursery:
        nursery.start_soon(world.trip(store).keep_recovering)
        await trio.run_process(command, cwd=ROOT, check=False)
        killed = time.monotonic()
        assert world.lines("book")
        while world.standing:  # noqa: ASYNC110
            await trio.sleep(0.05)
        print(f"| From a kill to the undo | {time.monotonic() - killed:.1f} s | | |")
        nursery.cancel_scope.cancel()


def main(words):
    def new_place():
        folder = tempfile.mkdtemp(dir=root)
        return Place(folder, f"{folder}/a.db" if kind == "SQLite" else server.new_database())

    logging.disable()
    kinds, jobs = ["SQLite", "PostgreSQL"], [window, recovery, death]
    with tempfile.TemporaryDirectory() as root, ExitStack() as afterwards:
        afterwards.callback((server := PostgresServer(flushes=True)).remove)
        for kind in [it for it in kinds if it in words] or kinds:
            print(f"\n| {kind} | Wall | CPU | Peak memory |\n| --- | --- | --- | --- |", flush=True)
            for job in [it for it in jobs if it.__name__ in words] or jobs:
                trio.run(job, new_place)


if __name__ == "__main__":
    main(sys.argv[1:])
