"""`FileTools`, on the trial's own folder."""

from pathlib import Path

from pytest import raises

import trio_agents as ta
from trio_agents.events import ToolProgress
from trio_agents.files import FileTools
from trio_agents.testing import tool_call

from .trials import DAY, MIB, later, read, row, scripted


def agent_that(name, **arguments):
    return scripted(tool_call(name, **arguments), "Done.", tools=[FileTools(".")])


async def told(name, **arguments):
    return (await agent_that(name, **arguments).run("go")).tool_executions[0].message


def write(name, text):
    Path(name).write_text(text)


@row("What one read, list or search gives")
async def _():
    write("a", "some words\n" * 100_000)
    for number in range(300):
        write(f"{number:0200}", "")
    for message in (
        await told("read_file", path="a"),
        await told("list_files"),
        await told("search_files", text="some"),
    ):
        assert 49_700 < len(message.text) < 50_100 and "[Cut off." in message.text
    write("b", "z" * 1000)
    assert (await told("search_files", text="z")).text.count("z") == 200


@row("A file that is written, edited or deleted")
async def _():
    for size, status in ((32 * MIB, "ok"), (32 * MIB + 1, "error")):
        write("a", "y".ljust(size))
        assert (await told("edit_file", path="a", old="y", new="z")).status == status
        assert (await told("delete_file", path="a")).status == status
        assert (await told("write_file", path="b", text="x" * size)).status == status
    assert "Only the first" in (await told("read_file", path="a")).text
    write("c", "x" * MIB)
    growing = await told("edit_file", path="c", old="x", new="y" * MIB, all_matches=True)
    assert growing.status == "error"


@row("A path")
async def _():
    longest = "abcdefg/" * 127 + "abcdefgh"
    for fits in (longest, "é" * 127 + "x"):
        assert (await told("write_file", path=fits, text="")).status == "ok"
        assert (await told("write_file", path=fits + "x", text="")).status == "error"


@row("A change's diff")
async def _():
    text = "".join(f"{number:01000}\n" for number in range(5000))
    events = await read(agent_that("write_file", path="a", text=text).stream("go"))
    [lines] = [it.progress.splitlines() for it in events if type(it) is ToolProgress]
    assert (len(lines), max(map(len, lines))) == (2 + 400 + 1, len("+[...]") + 500)


@row("How long a change can be rewound")
async def _():
    agent = agent_that("write_file", path="a", text="")
    for conversation in "ab":
        await agent.run("go", conversation=conversation)
    later(30 * DAY - 60)
    await agent.rewind("b")
    later(61)
    with raises(ta.CannotRewindError):
        await agent.rewind("a")
