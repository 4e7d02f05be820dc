"""How making and undoing file edits grows with their number, and what large inputs cost.

python -m tests.benchmarks.file_tools [NUMBER_OF_EDITS ...]
"""

import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import trio

from tests.files.support import use
from tests.support.world import by_round
from trio_agents import Agent, Limits, ModelError
from trio_agents.files import FileTools
from trio_agents.stores import MemoryStore, SQLiteStore
from trio_agents.testing import ScriptedModel, tool_call

TEXT = "".join(f"line {number}\n" for number in range(1000))


async def cpu_ms(work):
    start = time.process_time()
    await work
    return (time.process_time() - start) * 1000


async def edits(store, root, count):
    """Ten rounds, each of whose edits goes to one of 100 files of 9 kB."""
    for number in range(100):
        (root / f"{number}.txt").write_text(TEXT)
    calls = [
        tool_call("edit_file", path=f"{it % 100}.txt", old=f"line {it // 100}\n", new="edited\n")
        for it in range(count)
    ]
    rounds, failed_at = [calls[start::10] for start in range(10)], []

    def fail(request):
        failed_at.append(time.process_time())
        return ModelError("down")

    options = {"tools": [FileTools(root)], "store": store, "limits": Limits(tool_calls=count)}
    agent = Agent(by_round(*rounds, "Done."), **options)
    times = [await cpu_ms(agent.run("go", conversation="c")), await cpu_ms(agent.rewind("c"))]
    with suppress(ModelError):
        await Agent(ScriptedModel(*rounds, fail), **options).run("go")
    times.append((time.process_time() - failed_at[0]) * 1000)
    assert {path.read_text() for path in root.iterdir()} == {TEXT}
    return " | ".join(f"{it / count:.2f}" for it in times)


async def large_inputs(root):
    files = FileTools(root)
    for megabytes in (3, 30):
        lines = megabytes * 25_000
        (root / "big").write_text("".join(f"{it:>38}\r\n" for it in range(lines)))
        times = [
            await cpu_ms(use(files.read_file, path="big", line=lines - 10)),
            await cpu_ms(use(files.search_files, text=str(lines - 1))),
            await cpu_ms(use(files.edit_file, path="big", old=str(lines - 1), new="last")),
        ]
        print(f"{megabytes} MB: read, search, edit in", *[f"{it:.0f} ms" for it in times])
    (root / "big").unlink()
    for count in (1000, 10_000):
        for number in range(count):
            (root / str(number // 100)).mkdir(exist_ok=True)
            (root / str(number // 100) / f"{number}.txt").write_text(TEXT)
        listed = await cpu_ms(use(files.list_files, pattern="*.py"))
        searched = await cpu_ms(use(files.search_files, text="absent"))
        print(f"{count} files: list, search in {listed:.0f} ms {searched:.0f} ms")


async def main():
    print("CPU ms for each edit: store | edits | make | rewind | undo on failure")
    for count in [*map(int, sys.argv[1:])] or [100, 1000]:
        for name in ("memory", "SQLite"):
            with tempfile.TemporaryDirectory() as folder:
                (root := Path(folder, "root")).mkdir()
                store = MemoryStore() if name == "memory" else SQLiteStore(Path(folder, "a.db"))
                async with store:
                    print(name, "|", count, "|", await edits(store, root, count), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        await large_inputs(Path(folder))


if __name__ == "__main__":
    trio.run(main)
