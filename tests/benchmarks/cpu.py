"""Small and large jobs. `python cpu.py peers|growth [JOB ...]`

`peers` sets the cheapest of four peers beside each job, and `growth` a tenth of the job. They need
uvloop, and `peers` needs agno, openai-agents, langchain, langchain-openai and pydantic-ai.
"""

import sys
from contextlib import nullcontext

import anyio
import trio
from _chat_server import ANSWER, running
from _cpu import cpu_seconds, peak_bytes
from _peers import PEERS, Job, trio_agents

# The size that matters in each job, and how often to run it for one timing.
JOBS = {
    "1 tool, 1 message": ("tools", Job(), 50),
    "200 tokens in a burst": ("tokens", Job(tokens=200, streamed=True), 10),
    "200 live streams of 50 tokens": (
        "at_once",
        Job(tokens=50, pace=20, at_once=200, streamed=True),
        1,
    ),
    "200 tools": ("tools", Job(tools=200), 5),
    "2,000 messages": ("messages", Job(messages=2000), 1),
    "1 MB tool result": ("result", Job(result=10**6), 5),
    "1 MB of streamed arguments": ("arguments", Job(arguments=10**6, streamed=True), 1),
    "10 MB image": ("image", Job(image=10**7), 1),
    "50 rounds": ("rounds", Job(rounds=50), 1),
    "nested five deep": ("depth", Job(depth=5), 5),
}


def checked(run, job):
    async def once():
        assert await run() == "".join(ANSWER) + "." * job.tokens

    async def together():
        async with anyio.create_task_group() as tasks:
            for _ in range(job.at_once):
                tasks.start_soon(once)

    return together if job.at_once > 1 else once


def cpu_ms(contestants, times):
    """Each contestant is a function that makes its job. Ours are those not named for a peer."""
    peers = {peer.__name__ for peer in PEERS}
    timed = {
        name if name in peers else f"trio_agents {name}": lambda it=make: nullcontext(it())
        for name, make in contestants.items()
    }
    taken = cpu_seconds(timed, times=times).values()
    return {name: 1000 * seconds for name, seconds in zip(contestants, taken, strict=True)}


def peers(url, name, size, job, times):
    libraries = {
        it.__name__: lambda it=it: checked(it(url, job), job) for it in (trio_agents, *PEERS)
    }
    taken = cpu_ms(libraries, times)
    ours = taken.pop("trio_agents")
    best = min(taken, key=taken.get)
    print(f"| {name} | {ours:.2f} | {taken[best]:.1f} ({best}) | {taken[best] / ours:.1f} |")


def growth(url, name, size, job, times):
    def peak(job):
        return trio.run(peak_bytes, nullcontext(checked(trio_agents(url, job), job)))

    small, large = job.tenfold(size)
    taken = cpu_ms(
        {it: lambda it=it: checked(trio_agents(url, it), it) for it in (small, large)}, times * 5
    )
    memory = peak(large) / peak(small)
    sizes = f"{size}: {getattr(small, size):,} to {getattr(large, size):,}"
    print(f"| {sizes} | {taken[large] / taken[small]:.1f} | {memory:.1f} |")


if __name__ == "__main__":
    measure, *chosen = sys.argv[1:]
    with running() as address:
        for title, details in JOBS.items():
            if not chosen or any(word in title for word in chosen):
                {"peers": peers, "growth": growth}[measure](address, title, *details)
                sys.stdout.flush()
