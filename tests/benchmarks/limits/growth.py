"""Ten times the size may cost twelve times as much: `python -m tests.benchmarks.limits.growth`.

Each job runs at its size and at ten times that, on `MemoryStore` and on SQLite, in a process of its
own. WORDS as arguments choose the jobs whose names hold them. It is for Linux.
"""

import gc
import json
import logging
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import trio

import trio_agents as ta
from trio_agents import Agent, Limits
from trio_agents.files import FileTools
from trio_agents.memory import MessageWindow
from trio_agents.stores import MemoryStore, SQLiteStore
from trio_agents.testing import Pause, ScriptedModel, tool_call

from .trials import peak_mib, read, together

MOST = 12
SQUARE = 100  # Where each step sends or reads all that came before it.
CPU_SECONDS = 30
ROOMY = Limits(rounds=10**6, tool_calls=10**6)
JOBS = {}


def job(name, size, most=MOST):
    return lambda function: JOBS.setdefault(name, (function, size, most))


@ta.tool
async def book(number: int = 0) -> int:
    return number


@book.compensate(rewind_for=3600)
async def unbook(result: int) -> None: ...


@ta.tool
async def mail() -> None: ...


@mail.on_commit
async def send(result: None) -> None: ...


@ta.tool(approval=True)
async def pay() -> None: ...


@ta.tool
async def note(times: int, context: ta.ToolContext) -> int:
    for number in range(times):
        await context.remember(number)
    return times


note.compensate(unbook)


async def park(request):
    return ta.Park()


class Forgetful(ScriptedModel):
    """Kept requests would take memory that is not the library's."""

    def __init__(self, *answers):
        rest = iter(answers)
        super().__init__(lambda request: self.requests.clear() or next(rest), repeat=True)


def agent_on(store, *answers, **options):
    options = {"tools": [book, mail, pay, note], "approver": park, "limits": ROOMY, **options}
    return Agent(Forgetful(*answers), store=store, **options)


@job("Commit actions in one call", 1000)
async def _(store, size):
    await agent_on(store, [tool_call("mail")] * size, "Done.").run("go")


@job("Undos in one call", 300)
async def _(store, size):
    with suppress(ta.ModelError):
        await agent_on(store, [tool_call("book")] * size, ta.ModelError("down")).run("go")


@job("Rounds in one call", 100, SQUARE)
async def _(store, size):
    await agent_on(store, *[tool_call("book")] * size, "Done.").run("go")


@job("Values that one tool remembers", 300)
async def _(store, size):
    await agent_on(store, tool_call("note", times=size), "Done.").run("go")


@job("Approvals that wait in one call", 1000)
async def _(store, size):
    agent = agent_on(store, [tool_call("pay")] * size, "Done.")
    try:
        await agent.run("go", conversation="c")
    except ta.CallParkedError as parked:
        await agent.resume(parked.call_id, {it.id: ta.Allow() for it in parked.tool_calls})


@job("Times that one call parks", 10, SQUARE)
async def _(store, size):
    agent = agent_on(store, *[tool_call("pay")] * size, "Done.")
    with suppress(ta.CallParkedError):
        await agent.run("go", call_id="1", conversation="c")
    for _ in range(size):
        with suppress(ta.CallParkedError):
            await agent.resume("1", ta.Allow())
    assert (await ta.Calls(store).get("1")).state == "committed"


@job("Parked calls, listed and recovered", 200)
async def _(store, size):
    async def one():
        with suppress(ta.CallParkedError):
            await agent.run("go")

    agent = agent_on(store, *[tool_call("pay")] * size)
    await together(one, size)
    assert len(await ta.Calls(store).list()) == len((await agent.recover()).waiting) == size


@job("Effects in a rewound turn", 300)
async def _(store, size):
    agent = agent_on(store, [tool_call("book")] * size, "Done.")
    await agent.run("go", conversation="c")
    assert len((await agent.rewind("c")).undone) == size


@job("Turns in one rewind", 50)
async def _(store, size):
    agent = agent_on(store, *[tool_call("book"), "Done."] * size, window=MessageWindow(8))
    for _ in range(size):
        await agent.run("go", conversation="c")
    assert len((await agent.rewind("c", turns=size)).undone) == size


@job("Turns rewound one by one", 30)
async def _(store, size):
    agent = agent_on(store, *[tool_call("book"), "Done."] * size, window=MessageWindow(8))
    for _ in range(size):
        await agent.run("go", conversation="c")
    for _ in range(size):
        await agent.rewind("c")


@job("Tools run in one transaction", 200)
async def _(store, size):
    async with ta.transaction(store=store) as tx:
        for _ in range(size):
            await tx.run(book)


@job("Calls in one transaction", 50)
async def _(store, size):
    agent = agent_on(store, *[tool_call("book"), "Done."] * size)
    async with ta.transaction(store=store):
        for number in range(size):
            await agent.run("go", conversation=str(number))


@job("Handoffs in one call", 20, SQUARE)
async def _(store, size):
    back = agent_on(store, *[tool_call("transfer_to_a")] * size, name="b", handoffs=lambda: [first])
    first = agent_on(
        store, *[tool_call("transfer_to_b")] * size, "Done.", name="a", handoffs=[back]
    )
    await first.run("go")


@job("Agents that one may hand to", 300)
async def _(store, size):
    others = [agent_on(store, "Done.", name=f"a{number}", tools=[]) for number in range(size)]
    await agent_on(store, tool_call("transfer_to_a0"), name="a", handoffs=others).run("go")


@job("Messages sent into a stream", 100)
async def _(store, size):
    async with agent_on(store, ["a", Pause(1)], "Done.").stream_text("go") as pieces:
        for _ in range(size):
            await pieces.send("more")
        assert [piece async for piece in pieces][-1] == "Done."


@job("Messages sent into a parked call", 30, SQUARE)
async def _(store, size):
    async with agent_on(store, tool_call("pay"), "Done.", name="a").background() as runner:
        handle = await runner.start("go", conversation="c")
        with suppress(ta.CallParkedError):
            await handle.result()
        for _ in range(size):
            await handle.send("more")


@job("Background calls at once", 100)
async def _(store, size):
    async def one():
        await (await runner.start("go")).result()

    async with agent_on(store, *[[Pause(1), "Done."]] * size, name="a").background() as runner:
        await together(one, size)


@job("Events of a background call, replayed", 20_000)
async def _(store, size):
    async with agent_on(store, ["x"] * size, name="a").background() as runner:
        await (handle := await runner.start("go")).result()
        assert (await read(handle.events()))[-1][1].result.output == "x" * size


@job("Readers of a background call", 100)
async def _(store, size):
    agent = agent_on(store, [Pause(0.5), *["x", Pause(0.01)] * 20], name="a")
    async with agent.background() as runner:
        handle = await runner.start("go")
        await together(lambda: read(handle.events()), size)


@job("Files written in one call, and rewound", 40)
async def _(store, size):
    writes = [tool_call("write_file", path=f"{number}.txt", text="a") for number in range(size)]
    agent = agent_on(store, writes, "Done.", tools=[FileTools(folder())])
    await agent.run("go", conversation="c")
    assert len((await agent.rewind("c")).undone) == size


@job("Lines of a file that is edited and searched", 100_000)
async def _(store, size):
    (folder() / "a.txt").write_text("some words\n" * size)
    edit = tool_call("edit_file", path="a.txt", old="some", new="more", all_matches=True)
    rounds = [edit, tool_call("search_files", text="none"), "Done."]
    await read(agent_on(store, *rounds, tools=[FileTools(folder())]).stream("go"))


def folder():
    (path := Path("files")).mkdir(exist_ok=True)
    return path


async def measure(name, kind, size):
    """The CPU time, and how far the peak of memory rises, after a small run that loads all."""
    collecting = []  # A small job never sets off the collector's full pass, so it is left out.
    gc.callbacks.append(lambda phase, info: collecting.append(time.thread_time()))
    for count, file in ((2, "first.db"), (size, "second.db")):
        async with SQLiteStore(file) if kind == "SQLite" else MemoryStore() as store:
            gc.collect()
            collecting.clear()
            began, before = time.process_time(), peak_mib()
            await JOBS[name][0](store, count)
            seconds = time.process_time() - began - sum(collecting[1::2]) + sum(collecting[::2])
            spent = seconds, peak_mib() - before
    print(json.dumps(spent))


def cost(name, kind, size):
    command = [sys.executable, "-m", __spec__.name, "--child", name, kind, str(size)]
    environment = {"PYTHONPATH": str(Path(__file__).parents[3])}
    with tempfile.TemporaryDirectory() as at:
        done = subprocess.run(command, cwd=at, env=environment, stdout=subprocess.PIPE)
    return None if done.returncode else json.loads(done.stdout)


def holds(name, kind):
    _, size, most = JOBS[name]
    small, large = cost(name, kind, size), cost(name, kind, 10 * size)
    if not (small and large):
        print(f"| {name} | {kind} | {size:,} | FAILED | | |", flush=True)
        return False
    # Less than a megabyte is lost in the allocator's steps.
    ratios = large[0] / small[0], large[1] / max(small[1], 1)
    seconds = f"{small[0]:.2f} s, {large[0]:.2f} s"
    cells = f"{size:,} | {seconds} | {ratios[0]:.1f} | {ratios[1]:.1f}"
    print(f"| {name} | {kind} | {cells} |", flush=True)
    return max(ratios) <= most


def main(words):
    print("| Job | Store | Size | CPU, at both sizes | CPU grows | Memory grows |")
    print("| --- | --- | --- | --- | --- | --- |", flush=True)
    names = [name for name in JOBS if any(word in name for word in words or [""])]
    results = [holds(name, kind) for name in names for kind in ("Memory", "SQLite")]
    print(f"\n{sum(results)} of {len(results)} held.")
    sys.exit(not all(results))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS,) * 2)
        logging.disable(logging.WARNING)
        trio.run(measure, sys.argv[2], sys.argv[3], int(sys.argv[4]))
    else:
        main(sys.argv[1:])
