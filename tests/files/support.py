"""A folder with a bit of everything, random work on it, and processes that are killed at work."""

import json
import os
import random
import signal
import stat
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import trio

from tests.support.world import Place, by_round
from trio_agents import Agent, Limits, ModelError, transaction
from trio_agents.files import FileTools
from trio_agents.testing import tool_call

DOWN = ModelError("down")
LIMITS = Limits(rounds=2000)
PATHS = ["a", "b", "crlf", "old", "wide", "image", "run", "link", "d", "d/e", "empty"]
PATHS += ["d/f/g", "n/x", "n/y", "n/m/z", "folder link/e", "../outside"]


async def use(tool, /, **arguments):
    """Run one tool, and commit."""
    async with transaction() as tx:
        return await tx.run(tool, **arguments)


def writing(path, text="new\n"):
    return tool_call("write_file", path=path, text=text)


def snapshot(root):
    """Every name under it, with its kind, mode and bytes."""
    found = {}
    for path in root.rglob("*"):
        mode = path.lstat().st_mode
        data = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        found[str(path.relative_to(root))] = stat.filemode(mode), data
    return found


def populate(root):
    (root / "d").mkdir()
    (root / "empty").mkdir(0o750)
    contents = {
        "a": b"one\ntwo\n",
        "crlf": b"\xef\xbb\xbfone\r\ntwo\nthree\r\n",
        "old": b"caf\xe9 \x81 one\r",
        "wide": "one \u4e8c\r\n".encode("utf-16"),
        "image": bytes(range(256)),
        "run": b"#!/bin/sh\necho one",
        "d/e": b"",
    }
    for name, data in contents.items():
        (root / name).write_bytes(data)
    (root / "run").chmod(0o751)
    (root / "link").symlink_to("a")
    (root / "folder link").symlink_to("d")
    return snapshot(root)


def random_rounds(seed, count=5):
    """The tool calls of a round often meet on one path, and many are refused."""
    choose = random.Random(seed).choice

    def operation(paths):
        path, text = choose(paths), choose(["one\n", "", "caf\xe9\none", "\u4e8c\r\none\r\n"])
        return choose(
            [
                writing(path, text),
                tool_call("edit_file", path=path, old="one", new=f"{text} one", all_matches=True),
                tool_call("move_file", source=path, destination=choose(PATHS)),
                tool_call("delete_file", path=path),
            ]
        )

    meeting_places = [[choose(PATHS), choose(PATHS)] for _ in range(count)]
    return [[operation(paths) for _ in range(choose([1, 2, 4]))] for paths in meeting_places]


# One of each kind of change, for a sweep that is to miss none.
TOUR = [
    [writing("n/m/z"), writing("n/m/z", "again\n")],
    tool_call("edit_file", path="crlf", old="two", new="2"),
    tool_call("move_file", source="d", destination="k/d"),
    [tool_call("delete_file", path=path) for path in ("run", "link", "empty")],
]


def agent_on(root, *rounds, **options):
    return Agent(by_round(*rounds), **{"tools": [FileTools(root)], "limits": LIMITS} | options)


def _live_until(address, root, point, action, seed):
    """Be killed after the step number `point` that changes the folder or the store."""
    left = [point]

    def moment():
        left[0] -= 1
        if left[0] == -1:
            os.kill(os.getpid(), signal.SIGKILL)

    def watched(function):
        def step(*arguments, **options):
            result = function(*arguments, **options)
            moment()
            return result

        return step

    async def main():
        async with Place(root, address).store() as store:
            rounds = TOUR if seed is None else random_rounds(seed)
            agent, write = agent_on(root, *rounds, DOWN, store=store), store.write
            await store.read("c")

            async def watched_write(*arguments):
                await write(*arguments)
                moment()

            store.write = watched_write
            for name in ("mkdir", "write", "chmod", "symlink", "rename", "unlink", "rmdir"):
                setattr(os, name, watched(getattr(os, name)))
            with suppress(ModelError):
                await (agent.recover() if action == "recover" else getattr(agent, action)("c"))
            left[0] = -1

    trio.run(main)


class Killer:
    """Runs `_live_until` in real processes. They are forked from one, to save the imports."""

    def __init__(self):
        self.process = subprocess.Popen(
            [sys.executable, "-m", "tests.files.support"],
            cwd=Path(__file__).parents[2],
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def __call__(self, place, root, point, action, seed=None):
        """Whether the process was killed, rather than reaching its end."""
        owners, job = place.owners(), [place.address, str(root), point, action, seed]
        print(json.dumps(job), file=self.process.stdin, flush=True)
        code = int(self.process.stdout.readline())
        assert code in (0, -signal.SIGKILL)
        place.declare_dead(place.owners() - owners)
        return code != 0


if __name__ == "__main__":
    for line in sys.stdin:
        job = json.loads(line)
        agent_on(job[1], store=Place(job[1], job[0]).store())  # This loads its modules.
        if not (child := os.fork()):
            _live_until(*job)
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
