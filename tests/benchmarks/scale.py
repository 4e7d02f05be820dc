"""The memory of many open streams, and cancelling them. `python scale.py [STREAMS]`, on Linux."""

import gc
import os
import statistics
import sys
import time
from pathlib import Path

import httpx
import trio
from _chat_server import running

from trio_agents import Agent, tool
from trio_agents.providers import OpenAIChat

booked = []


@tool
async def book(task: str) -> str:
    booked.append(task)
    return "booked"


@book.compensate
async def unbook(result: str) -> None:
    booked.pop()


def resident_kib():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1024


def descriptors():
    return len(os.listdir("/proc/self/fd"))


async def hold(agent, name, task_status):
    with trio.CancelScope() as scope:
        async with agent.stream_text(name) as pieces:
            await anext(pieces)
            task_status.started(scope)
            await anext(pieces)


async def main(url, count):
    async with (
        OpenAIChat("hold=1", base_url=url) as model,
        httpx.AsyncClient(base_url=url) as probe,
    ):
        agent = Agent(model, tools=[book])
        await probe.get("/open")
        before, files = resident_kib(), descriptors()
        async with trio.open_nursery() as nursery:
            for number in range(count):
                await nursery.start(hold, agent, f"all {number}")
            assert (await probe.get("/open")).json() == len(booked) == count
            print(f"{count} open streams: {(resident_kib() - before) / count:.1f} KiB each")
            began = time.monotonic()
            nursery.cancel_scope.cancel()
        print(f"cancelling and undoing all: {time.monotonic() - began:.2f} s")
        assert not booked
        assert descriptors() <= files

        async with trio.open_nursery() as nursery:
            scopes = [await nursery.start(hold, agent, f"one {number}") for number in range(1000)]
            cancelled_at = {}
            for number in range(1000):
                cancelled_at[f"one {number}"] = time.monotonic()
                scopes[number].cancel()
                await trio.sleep(0.005)
                await nursery.start(hold, agent, "replacement")
            closed_at = (await probe.get("/closed")).json()
            nursery.cancel_scope.cancel()
        delays = [(closed_at[name] - at) * 1000 for name, at in cancelled_at.items()]
        p50, p99 = statistics.median(delays), statistics.quantiles(delays, n=100)[98]
        print(
            f"one among 1,000, until the server sees it close: p50 {p50:.2f} ms, p99 {p99:.2f} ms"
        )


if __name__ == "__main__":
    with running() as address:
        trio.run(main, address, int((*sys.argv, 10_000)[1]))
