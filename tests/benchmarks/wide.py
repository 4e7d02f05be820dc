"""Small and large jobs. `python wide.py peers|growth|modes [JOB ...]`

`peers` sets the cheapest of four peers beside each job, `growth` a tenth of the job,
and `modes` runs each through every way into a call. They need uvloop, and `peers` the peers.
"""

import sys
from contextlib import nullcontext
from typing import Protocol

import trio
from _chat_server import ANSWER, running
from _cpu import cpu_seconds, peak_bytes
from _peers import PEERS, Job, our_agent, trio_agents

from trio_agents import EventStream, TextStream, TokenStream, UserMessage

# The size that matters in each job, and how often to run it for one timing.
JOBS = {
    "1 tool, 1 message": ("tools", Job(), 50),
    "200 tools": ("tools", Job(tools=200), 5),
    "2,000 messages": ("messages", Job(messages=2000), 1),
    "1 MB tool result": ("result", Job(result=10**6), 5),
    "1 MB of streamed arguments": ("arguments", Job(arguments=10**6, streamed=True), 1),
    "10 MB image": ("image", Job(image=10**7), 1),
    "50 rounds": ("rounds", Job(rounds=50), 1),
    "nested five deep": ("depth", Job(depth=5), 5),
}


def checked(run):
    async def once():
        assert await run() == "".join(ANSWER)

    return once


def cpu_ms(contestants, times):
    """Each contestant is a function that makes its job. Ours are those not named for a peer."""
    peers = {peer.__name__ for peer in PEERS}
    timed = {
        name if name in peers else f"trio_agents {name}": lambda it=make: nullcontext(checked(it()))
        for name, make in contestants.items()
    }
    taken = cpu_seconds(timed, times=times).values()
    return {name: 1000 * seconds for name, seconds in zip(contestants, taken, strict=True)}


def peers(url, name, size, job, times):
    libraries = {it.__name__: lambda it=it: it(url, job) for it in (trio_agents, *PEERS)}
    taken = cpu_ms(libraries, times)
    ours = taken.pop("trio_agents")
    best = min(taken, key=taken.get)
    print(f"| {name} | {ours:.2f} | {taken[best]:.1f} ({best}) | {taken[best] / ours:.1f} |")


def growth(url, name, size, job, times):
    def peak(job):
        return trio.run(peak_bytes, nullcontext(trio_agents(url, job)))

    small, large = job.tenfold(size)
    taken = cpu_ms({it: lambda it=it: trio_agents(url, it) for it in (small, large)}, times * 5)
    memory = peak(large) / peak(small)
    sizes = f"{size}: {getattr(small, size):,} to {getattr(large, size):,}"
    print(f"| {sizes} | {taken[large] / taken[small]:.1f} | {memory:.1f} |")


class Service(Protocol):
    async def answer(self, message: UserMessage) -> str: ...
    def blocking(self, message: UserMessage) -> str: ...
    def text(self, message: UserMessage) -> TextStream: ...
    def events(self, message: UserMessage) -> EventStream[str]: ...
    def callbacks(self, message: UserMessage) -> TokenStream: ...


def modes(url, name, size, job, times):
    def by(mode):
        agent, prompt, _ = our_agent(url, job)
        service, message = agent.implement(Service), UserMessage(prompt)

        async def run():
            if mode == "run":
                return (await agent.run(prompt)).output
            if mode == "blocking":
                return await trio.to_thread.run_sync(service.blocking, message)
            opened = getattr(service, mode)(message)
            if mode == "answer":
                return await opened
            if mode == "callbacks":
                return (await opened.on_partial_response(len).run()).output
            async with opened:
                async for _ in opened:
                    pass
            return opened.output

        return run

    if not job.messages:  # A service takes its history from a conversation.
        names = ["run", "answer", "blocking", "text", "events", "callbacks"]
        taken = cpu_ms({mode: lambda mode=mode: by(mode) for mode in names}, times * 5)
        print(f"| {name} |", " | ".join(f"{taken[mode]:.2f}" for mode in names), "|")


if __name__ == "__main__":
    measure, *chosen = sys.argv[1:]
    with running() as address:
        for title, details in JOBS.items():
            if not chosen or any(word in title for word in chosen):
                {"peers": peers, "growth": growth, "modes": modes}[measure](
                    address, title, *details
                )
                sys.stdout.flush()
