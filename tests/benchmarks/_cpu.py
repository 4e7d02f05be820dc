"""Times contestants in turn in one process, each on its own event loop."""

import gc
import os
import statistics
import time
import tracemalloc

import trio
import uvloop

os.environ.update(
    AGNO_TELEMETRY="false",
    LANGSMITH_TRACING="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    PYDANTIC_AI_NO_VERSION_CHECK="1",
    PYDANTIC_AI_NO_BANNER="1",
)


async def _seconds(contestant, times):
    async with contestant() as job:
        await job()
        gc.collect()
        gc.freeze()  # Or each contestant would pay for walking the others' imports.
        start = time.process_time()
        for _ in range(times):
            await job()
        seconds = time.process_time() - start
        gc.unfreeze()
        return seconds / times


def cpu_seconds(contestants, *, times=1, repeat=3):
    """The median CPU time of a job, by name. Names that start with `trio_agents` run on Trio.

    A contestant is an async context manager that gives the job. One run of it is a warm-up.
    """
    samples = {name: [] for name in contestants}
    for _ in range(repeat):
        for name, contestant in contestants.items():
            if name.startswith("trio_agents"):
                samples[name].append(trio.run(_seconds, contestant, times))
            else:
                samples[name].append(uvloop.run(_seconds(contestant, times)))
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


async def peak_bytes(contestant):
    """The most memory that Python holds for one job, after one to warm up."""
    async with contestant as job:
        await job()
        tracemalloc.start()
        await job()
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    return most


def report(title, seconds, scale, unit):
    """Print each figure, and its ratio to the cheapest peer's."""
    peers = [value for name, value in seconds.items() if not name.startswith("trio_agents")]
    print(title)
    for name, value in seconds.items():
        ratio = f"{value / min(peers):8.3f}" if peers else ""
        print(f"  {name:32}{value * scale:10.2f} {unit}{ratio}", flush=True)
