"""Worker processes make calls on PostgreSQL while they are killed and the server restarts.

python -m tests.benchmarks.crash_soak [--calls 2000] [--workers 4] [--kills 20] [--restarts 1]

Each call books three items in an outside ledger. A third have a `call_id`, and are resumed if
their worker dies; a tenth fail by themselves. Every worker recovers in the background.
"""

import argparse
import json
import logging
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import trio

from tests.durable.world import ROOT, Place, World, booking, by_round
from tests.support.postgres import PostgresServer
from tests.support.trips import assert_valid, statuses
from trio_agents import Agent, Calls, ModelError
from trio_agents.testing import Pause

AT_ONCE = 8


def agent_of(store, world):
    def asks(request, *items):
        name = request.messages[0].text
        return [Pause(random.random() / 20), *[booking(f"{name}/{item}") for item in items]]

    model = by_round(
        lambda request: asks(request, "a", "b"),
        lambda request: asks(request, "c"),
        lambda request: ModelError("down") if request.messages[0].text[-1] == "7" else "Done.",
    )
    return Agent(model, tools=[world.book], store=store)


class SignedWorld(World):
    """Each line of its ledger ends with the process that wrote it."""

    def __init__(self, folder):
        super().__init__(Path(folder, "ledger"), when_unknown=True, idempotent=True)

    def write(self, *line):
        super().write(*line, os.getpid())


async def work(folder, dsn, first, last):
    world = SignedWorld(folder)
    begun, ended = ({line[0] for line in world.lines(kind)} for kind in ("begin", "end"))
    todo = iter(
        n for n in range(int(first), int(last)) if n not in ended and (n not in begun or n % 3 == 0)
    )

    async def call():
        for number in todo:
            name, outcome = str(number), "returned"
            world.write("begin", number)
            try:
                await agent.run(name, conversation=name, call_id=None if number % 3 else name)
            except Exception as error:
                outcome = type(error).__name__
            world.write("end", number, outcome)

    async with Place(folder, dsn).store() as store, trio.open_nursery() as background:
        agent = agent_of(store, world)
        background.start_soon(lambda: agent.keep_recovering(every=0.2))
        async with trio.open_nursery() as nursery:
            for _ in range(AT_ONCE):
                nursery.start_soon(call)
        background.cancel_scope.cancel()


async def audit(place, world, calls, killed):
    """Raises unless every call happened wholly or not at all, and once."""
    place.declare_dead(place.owners())
    async with place.store() as store:
        report = await agent_of(store, world).recover()
        assert not (report.unsettled or await Calls(store).list())
        histories = [await store.read(str(number)) for number in range(calls)]
    makers, undoers = defaultdict(list), defaultdict(list)
    for kind, processes in ("book", makers), ("unbook", undoers):
        for item, key, process in world.lines(kind):
            processes[item, key].append(process)
    standing = Counter(item for item, _ in makers.keys() - undoers.keys())
    outcomes = {number: outcome for number, outcome, _ in world.lines("end")}
    # A crash of the server may drop a claim under which nothing has been done yet.
    expected = {"returned", "ModelError", "ClaimLostError"}
    assert set(outcomes.values()) <= expected, Counter(outcomes.values())
    committed = 0
    for number, history in enumerate(histories):
        assert_valid(history)
        committed += (stands := bool(history) and history[-1].text == "Done.")
        assert [standing[f"{number}/{item}"] for item in "abc"] == [stands] * 3, number
        assert statuses(history).count("ok") == 3 * stands, number
        assert number not in outcomes or stands == (outcomes[number] == "returned"), number
    for effect, processes in [*makers.items(), *undoers.items()]:
        assert set(processes[:-1]) <= killed, f"{effect} was repeated, and no process had died"
    taken_over = [it for it in undoers if makers[it] and undoers[it][-1] != makers[it][-1]]
    assert all(makers[it][-1] in killed for it in taken_over), "a live call was undone"
    return {
        "calls": calls,
        "committed": committed,
        "cut off by a kill": len(world.lines("begin")) - len(outcomes),
        "kills": len(killed),
        "effects": sum(map(bool, makers.values())),
        "effects undone by another process": len(taken_over),
        "tools rerun with one key": sum(len(it) > 1 for it in makers.values()),
        "compensators rerun with one key": sum(len(it) > 1 for it in undoers.values()),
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
                # Its silence would tell the others as much, only later.
                its = {str(number) for number, pid in world.lines("begin") if pid == victim.pid}
                held = place.sql("SELECT id, owner FROM trio_agents_conversations")
                place.declare_dead({(owner,) for id, owner in held if id in its and owner})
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
    options, server = vars(parser.parse_args()), PostgresServer()
    try:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(soak(server, folder, **options), indent=1))
    finally:
        server.remove()


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    trio.run(work, *sys.argv[2:]) if sys.argv[1:2] == ["work"] else main()
