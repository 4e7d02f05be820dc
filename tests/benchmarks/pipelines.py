"""CPU per chunk beside LangChain's runnables. `python pipelines.py [ROW ...]`

Needs langchain-core and uvloop.
"""

import asyncio
import sys
from contextlib import nullcontext
from functools import partial

import trio
from _cpu import cpu_seconds
from langchain_core.runnables import RunnableGenerator, RunnableParallel

from trio_agents.pipeline import parallel, step

# How many chunks there are, and whether the source yields to the loop before each.
INPUTS = {
    "5,000 chunks in a burst": (5000, False),
    "500 in a burst": (500, False),
    "500, one at a time": (500, True),
    "1": (1, False),
}


async def upper(chunks):
    async for chunk in chunks:
        yield chunk.upper()


def shapes():
    ours, theirs = step(upper), RunnableGenerator(upper)
    yield "Three steps", ours | ours | ours, theirs | theirs | theirs, ["WORD "]
    yield (
        "Three branches",
        parallel(a=ours, b=ours, c=ours),
        RunnableParallel(a=theirs, b=theirs, c=theirs),
        [{key: "WORD "} for key in "abc"],
    )


def contestants(ours, theirs, expected, count, paced):
    async def source(sleep):
        for _ in range(count):
            if paced:
                await sleep(0)
            yield "word "

    def check(chunks):
        assert len(chunks) == count * len(expected)
        assert chunks[-1] in expected

    async def with_ours():
        async with ours.transform(source(trio.sleep)) as chunks:
            check([chunk async for chunk in chunks])

    async def with_theirs():
        check([chunk async for chunk in theirs.atransform(source(asyncio.sleep))])

    jobs = {"trio_agents": with_ours, "LangChain": with_theirs}
    return {name: partial(nullcontext, job) for name, job in jobs.items()}


def main(*chosen):
    print("| Shape | Input | trio_agents | LangChain | Ratio |\n| --- | --- | --- | --- | --- |")
    for shape, *details in shapes():
        for title, (count, paced) in INPUTS.items():
            row = f"| {shape} | {title} |"
            if not chosen or any(word in row for word in chosen):
                entrants = contestants(*details, count, paced)
                times = min(200, 5000 // count)
                seconds = cpu_seconds(entrants, times=times, repeat=5).values()
                ours, theirs = (1e6 * each / count for each in seconds)
                print(f"{row} {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
