"""CPU per chunk beside LangChain's runnables. Needs langchain-core and uvloop."""

import asyncio
from contextlib import nullcontext
from functools import partial

import trio
from _cpu import cpu_seconds, report
from langchain_core.runnables import RunnableGenerator, RunnableParallel

from trio_agents.pipeline import parallel, step


async def upper(chunks):
    async for chunk in chunks:
        yield chunk.upper()


def contestants(ours, theirs, count, branches, paced):
    async def source(sleep):
        for _ in range(count):
            if paced:
                await sleep(0)
            yield "word "

    async def with_ours():
        async with ours.transform(source(trio.sleep)) as chunks:
            assert len([chunk async for chunk in chunks]) == count * branches

    async def with_theirs():
        chunks = theirs.atransform(source(asyncio.sleep))
        assert len([chunk async for chunk in chunks]) == count * branches

    async def with_nothing():
        assert len([chunk async for chunk in source(trio.sleep)]) == count

    jobs = {"trio_agents": with_ours, "LangChain": with_theirs}
    if paced:
        jobs["trio_agents' source alone"] = with_nothing
    return {name: partial(nullcontext, job) for name, job in jobs.items()}


def main():
    ours, theirs = step(upper), RunnableGenerator(upper)
    shapes = {
        "three steps": (ours | ours | ours, theirs | theirs | theirs, 1),
        "three branches": (
            parallel(a=ours, b=ours, c=ours),
            RunnableParallel(a=theirs, b=theirs, c=theirs),
            3,
        ),
    }
    for name, (our_shape, their_shape, branches) in shapes.items():
        for count, paced in [(1, False), (500, False), (5000, False), (500, True)]:
            entrants = contestants(our_shape, their_shape, count, branches, paced)
            title = f"{name}, {count} chunks{', the source waits before each' * paced}"
            seconds = cpu_seconds(entrants, times=max(1, 50 // count))
            report(title, seconds, 1e6 / count, "µs a chunk")


if __name__ == "__main__":
    main()
