"""The bridge's CPU beside the direct call's: `python tests/benchmarks/asyncio_bridge.py`.

CPU is the whole process's, so it counts both threads. Through the bridge, tools run on asyncio.
"""

import asyncio
import statistics
import time

import trio
from paced_model import model_server, words

from trio_agents import Agent
from trio_agents.asyncio import AsyncioAgent, enter_in_trio
from trio_agents.providers import OpenAIChat

REPEATS = 5
# The model's script, whether it is streamed, callers at once, and calls for each.
WORKLOADS = {
    "one caller, no tools": ("0-200-0", False, 1, 300),
    "one caller, 3 tools": ("3-200-0", False, 1, 200),
    "20 callers, 3 tools": ("3-200-0", False, 20, 20),
    "one stream, in a burst": ("3-200-0", True, 1, 100),
    "one stream, 10,000 tokens": ("0-10000-0", True, 1, 5),
    "one live stream": ("3-50-20", True, 1, 1),
    "100 live streams": ("3-50-20", True, 100, 1),
}


async def weather(city: str) -> str:
    """The weather in a city."""
    return "sunny"


async def caller(agent, script, streamed, calls):
    expected = "".join(words(int(script.split("-")[1])))
    for _ in range(calls):
        if streamed:
            async with agent.stream_text("Weather?") as pieces:
                assert "".join([piece async for piece in pieces]) == expected
        else:
            assert (await agent.run("Weather?")).output == expected


async def direct(url, script, streamed, callers, calls):
    async with OpenAIChat(script, base_url=url) as model:
        agent = Agent(model, tools=[weather])
        await agent.run("Warm up.")
        before = time.process_time()
        async with trio.open_nursery() as nursery:
            for _ in range(callers):
                nursery.start_soon(caller, agent, script, streamed, calls)
        return (time.process_time() - before) / callers / calls * 1000


async def bridged(url, script, streamed, callers, calls):
    async with enter_in_trio(OpenAIChat(script, base_url=url)) as model:
        agent = AsyncioAgent(model, tools=[weather])
        await agent.run("Warm up.")
        before = time.process_time()
        await asyncio.gather(*(caller(agent, script, streamed, calls) for _ in range(callers)))
        return (time.process_time() - before) / callers / calls * 1000


def main():
    with model_server() as url:
        for name, load in WORKLOADS.items():
            runs = [
                (trio.run(direct, url, *load), asyncio.run(bridged(url, *load)))
                for _ in range(REPEATS)
            ]
            plain, crossed = map(statistics.median, zip(*runs, strict=True))
            ratio = crossed / plain
            print(f"{name:27}{plain:7.2f} ms direct{crossed:7.2f} ms bridged{ratio:6.2f} x")


if __name__ == "__main__":
    main()
