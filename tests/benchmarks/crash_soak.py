"""Worker processes make calls on PostgreSQL while they are killed and the server restarts.

python -m tests.benchmarks.crash_soak [--calls 2000] [--workers 4] [--kills 20] [--restarts 1]

Each call books three items in an outside ledger, and a tenth fail by themselves. A third have a
`call_id`, and are resumed if their worker dies; of those, some wait for approval, and some run in
the background and are steered. Others write a file. Some of each hand off, and each either has a
commit action or is rewound. Every worker has a runner, which recovers.
"""

import argparse
import json
import logging
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path

import trio
from attrs import evolve

import trio_agents as ta
from tests.support.outages import until_nothing_is_open
from tests.support.postgres import PostgresServer
from tests.support.trips import assert_valid
from tests.support.world import ROOT, Place, World
from trio_agents.files import FileTools
from trio_agents.testing import Pause, ScriptedModel, tool_call

AT_ONCE = 8
TIMES = {"dead_after": 5, "restart_grace": 5}
MORE = "And one more thing."


class Order:
    """What the call with this number does. Any process can work that out."""

    def __init__(self, number):
        dice, self.name = random.Random(number), str(number)
        self.has_id, self.fails = number % 3 == 0, number % 10 == 7
        self.parks = self.has_id and dice.random() < 0.5
        self.in_background = self.has_id and dice.random() < 0.5
        self.writes = not self.has_id and dice.random() < 0.5
        self.is_rewound = not self.has_id and dice.random() < 0.3
        self.hands_off = dice.random() < 0.5

    def rounds(self):
        name = self.name
        a, b, c = (tool_call("book", item=f"{name}/{item}") for item in "abc")
        yield [a, b, *[tool_call("write_file", path=name, text="new")] * self.writes]
        yield from [[tool_call("transfer_to_clerk")]] * self.hands_off
        yield [c, *[tool_call("mail", item=name, ask=self.parks)] * (not self.is_rewound)]
        yield [ta.ModelError("down") if self.fails else "Done."]


def answer(request):
    """A crash may cut a response short, so it asks for what is missing, as a real model would."""
    messages = request.messages
    asked = max(at for at, it in enumerate(messages) if it == ta.UserMessage(messages[0].text))
    made = [
        evolve(call, id="") for it in messages[asked:] for call in getattr(it, "tool_calls", ())
    ]
    left = (
        [it for it in steps if it not in made] for steps in Order(int(messages[0].text)).rounds()
    )
    return [Pause(random.random() / 20), *next(filter(None, left))]


def agent_of(store, world):
    @ta.tool(idempotent=True)
    async def book(item: str, context: ta.ToolContext) -> str:
        world.write("book", item, context.idempotency_key)
        await trio.lowlevel.checkpoint()
        return item

    @book.compensate(when_unknown=True, rewind_for=86_400)
    async def unbook(result: str | None, item: str, context: ta.ToolContext) -> None:
        assert result in (item, None)
        world.write("unbook", item, context.idempotency_key)

    @ta.tool(idempotent=True, approval=lambda arguments: arguments["ask"])
    async def mail(item: str, ask: bool) -> None: ...

    @mail.on_commit
    async def send(result: None, item: str, context: ta.ToolContext) -> None:
        await trio.sleep(0.02)
        world.write("send", item, context.idempotency_key)

    async def park(request):
        return ta.Park()

    options = {"tools": [book, mail, FileTools(world.files)], "store": store, "approver": park}
    model = ScriptedModel(answer, repeat=True)
    return ta.Agent(
        model, name="desk", handoffs=[ta.Agent(model, name="clerk", **options)], **options
    )


class SignedWorld(World):
    """Each line of its ledger ends with the process that wrote it."""

    def __init__(self, folder):
        super().__init__(Path(folder, "ledger"))
        self.files = Path(folder, "files")
        self.files.mkdir(exist_ok=True)

    def write(self, *line):
        super().write(*line, os.getpid())


async def in_background(runner, world, name):
    handle = await runner.start(name, conversation=name, call_id=name)
    with suppress(ta.CallStoppedError):
        await handle.send(MORE)
        world.write("steer", name)
    try:
        await handle.result()
    except ta.CallParkedError as parked:
        await handle.decide({it.id: ta.Allow() for it in parked.tool_calls})
        await handle.result()


async def directly(agent, order):
    name = order.name
    try:
        await agent.run(name, conversation=name, call_id=name if order.has_id else None)
    except ta.CallParkedError as parked:
        await agent.resume(name, {it.id: ta.Allow() for it in parked.tool_calls})


async def work(folder, dsn, first, last):
    world = SignedWorld(folder)
    begun, ended = ({line[0] for line in world.lines(kind)} for kind in ("begin", "end"))
    todo = iter(
        n for n in range(int(first), int(last)) if n not in ended and (n not in begun or n % 3 == 0)
    )

    async def call():
        for number in todo:
            order, outcome = Order(number), "returned"
            world.write("begin", number)
            try:
                if order.in_background:
                    await in_background(runner, world, order.name)
                else:
                    await directly(agent, order)
                if order.is_rewound:
                    outcome = "rewound"
                    await agent.rewind(order.name)
            except Exception as error:
                outcome = type(error).__name__
            world.write("end", number, outcome)

    async with Place(folder, dsn).store(**TIMES) as store:
        agent = agent_of(store, world)
        async with agent.background() as runner, trio.open_nursery() as nursery:
            for _ in range(AT_ONCE):
                nursery.start_soon(call)


@contextmanager
def story_of(world, number, history):
    try:
        yield
    except AssertionError as error:
        lines = re.findall(rf'(?m)^\["\w+", "?{number}\b.*', world.ledger.read_text())
        error.add_note("\n".join([str(vars(Order(number))), *lines, *map(repr, history)]))
        raise


async def audit(place, world, calls, killed):
    """Raises unless every call happened wholly or not at all, and once."""
    place.declare_dead(place.owners())
    async with place.store() as store:
        await until_nothing_is_open(agent_of(store, world))
        histories = [await store.read(str(number)) for number in range(calls)]
    makers, undoers, senders = defaultdict(list), defaultdict(list), defaultdict(list)
    for kind, processes in ("book", makers), ("unbook", undoers), ("send", senders):
        for item, key, process in world.lines(kind):
            processes[item, key].append(process)
    standing = Counter(item for item, _ in makers.keys() - undoers.keys())
    outcomes = {number: outcome for number, outcome, _ in world.lines("end")}
    # A crash of the server may drop a claim under which nothing had been done yet.
    ends = Counter(outcomes.values())
    assert ends.keys() <= {"returned", "rewound", "ModelError", "ClaimLostError"}, ends
    committed, sent = 0, Counter(item for item, _ in senders)
    files, steered = set(os.listdir(world.files)), {name for name, _ in world.lines("steer")}
    for number, history in enumerate(histories):
        with story_of(world, number, history):
            assert_valid(history)
            committed += (stands := bool(history) and history[-1].text == "Done.")
            assert [standing[f"{number}/{item}"] for item in "abc"] == [stands] * 3
            order, results = (
                Order(number),
                [it for it in history if type(it) is ta.ToolResultMessage],
            )
            assert sum((it.name, it.status) == ("book", "ok") for it in results) == 3 * stands
            assert sent[order.name] == (stands and not order.is_rewound)
            assert (order.name in files) == (stands and order.writes)
            assert not (stands and order.name in steered) or ta.UserMessage(MORE) in history
            assert number not in outcomes or stands == (outcomes[number] == "returned")
    assert all(map(str.isdigit, files)), "a temporary file is left"
    for effect, processes in [*makers.items(), *undoers.items(), *senders.items()]:
        assert set(processes[:-1]) <= killed, f"{effect} was repeated, and no process had died"
    taken_over = [it for it in undoers if makers[it] and undoers[it][-1] != makers[it][-1]]
    assert all(makers[it][-1] in killed for it in taken_over), "a live call was undone"
    return {
        "calls": calls,
        "committed": committed,
        "rewound": ends["rewound"],
        "steered": len(steered),
        "files": len(files),
        "commit actions": len(senders),
        "cut off by a kill": len(world.lines("begin")) - len(outcomes),
        "kills": len(killed),
        "claims dropped by a restart": ends["ClaimLostError"],
        "effects": sum(map(bool, makers.values())),
        "effects undone by another process": len(taken_over),
        "tools rerun with one key": sum(len(it) > 1 for it in makers.values()),
        "compensators rerun with one key": sum(len(it) > 1 for it in undoers.values()),
        "commit actions rerun with one key": sum(len(it) > 1 for it in senders.values()),
    }


def soak(server, folder, *, calls, workers, kills, restarts, seed=0):
    place, world, dice = (
        Place(folder, server.new_database()),
        SignedWorld(folder),
        random.Random(seed),
    )
    shares = [(calls * n // workers, calls * (n + 1) // workers) for n in range(workers)]

    def start(share):
        arguments = [folder, place.address, *share]
        command = [
            sys.executable,
            "-m",
            "tests.benchmarks.crash_soak",
            "work",
            *map(str, arguments),
        ]
        return subprocess.Popen(command, cwd=ROOT)

    # Each mishap comes when so many calls have begun.
    mishaps = [(dice.randrange(calls // 10, calls * 8 // 10), "kill") for _ in range(kills)]
    mishaps += [(calls * (n + 1) // (restarts + 1), "restart") for n in range(restarts)]
    running, killed = [start(share) for share in shares], set()
    try:
        for when, what in sorted(mishaps):
            while busy := [at for at, it in enumerate(running) if it.poll() is None]:
                begun = world.lines("begin")
                # One that has begun no call would prove nothing, and might be opening the store.
                started = {line[-1] for line in begun}
                working = [at for at in busy if running[at].pid in started]
                if len(begun) >= when and (working if what == "kill" else working == busy):
                    break
                time.sleep(0.03)
            if what == "restart":
                server.stop("immediate")
                server.start()
            elif busy:
                victim = running[at := dice.choice(working)]
                victim.kill()
                victim.wait()
                killed.add(victim.pid)
                running[at] = start(shares[at])
        assert [process.wait(600) for process in running] == [0] * workers
    finally:
        for process in running:
            process.kill()
            process.wait()
    return trio.run(audit, place, world, calls, killed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {
        "calls": 2000,
        "workers": 4,
        "kills": 20,
        "restarts": 1,
        "seed": 0,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options, server = vars(parser.parse_args()), PostgresServer(flushes=True)
    try:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(soak(server, folder, **options), indent=1))
    finally:
        server.remove()


if __name__ == "__main__":
    logging.disable(logging.ERROR)
    trio.run(work, *sys.argv[2:]) if sys.argv[1:2] == ["work"] else main()
