"""However a call ends, the folder is as it left it or, byte for byte, as it was."""

import errno
import os
import shutil
import sys

import pytest
import trio

from tests.files.support import DOWN, TOUR, agent_on, populate, random_rounds, snapshot, writing
from tests.support.world import by_round, die_during
from trio_agents import (
    Agent,
    CallParkedError,
    Calls,
    CannotRewindError,
    CompensationError,
    Limits,
    ModelError,
    Park,
    events,
    tool,
    transaction,
)
from trio_agents.asyncio import AsyncioAgent
from trio_agents.files import FileTools
from trio_agents.testing import Pause, SweepPoint, cancellation_sweep, tool_call


def editing(path, old, new):
    return tool_call("edit_file", path=path, old=old, new=new)


async def test_random_work_that_fails_or_is_rewound(root, store):
    before = populate(root)
    for seed in range(6):
        with pytest.raises(ModelError):
            await agent_on(root, *random_rounds(seed), DOWN, store=store).run("go")
        assert snapshot(root) == before, seed
    states = []
    for seed in range(6):
        states.append(snapshot(root))
        agent = agent_on(root, *random_rounds(seed), "Done.", store=store)
        await agent.run("go", conversation="c")
    assert len({repr(state) for state in states}) > 3
    await agent.rewind("c", 2)
    for state in states[4:0:-1]:
        assert snapshot(root) == state
        await agent.rewind("c")
    assert snapshot(root) == before


async def test_random_work_that_is_cancelled_at_random(root, store):
    before, stopped = populate(root), 0
    for seed in range(12):
        agent = agent_on(root, *random_rounds(seed), DOWN, store=store)
        with SweepPoint(seed * 9) as point, pytest.raises(ModelError):
            await agent.run("go")
        stopped += point.scope.cancelled_caught
        assert snapshot(root) == before, seed
    assert stopped > 3


@pytest.mark.parametrize("grace", [5, 0])
async def test_sweep(root, grace):
    before = populate(root)

    async def scenario(point):
        agent = agent_on(root, *TOUR[:2], "Done.", limits=Limits(grace=grace))
        stream = agent.stream("go", conversation="c")
        with point:
            async with stream:
                async for _ in stream:
                    pass
        if stream.committed:
            assert (root / "n/m/z").exists()
            await agent.rewind("c")
        assert snapshot(root) == before

    assert await cancellation_sweep(scenario) > 30


async def test_the_writes_of_one_round_to_one_file_all_apply_and_undo(root, store):
    text = "".join(f"<{number}>" for number in range(20))
    (root / "a").write_text(text)
    edits = [editing("a", f"<{number}>", f"{number},") for number in range(20)]
    agent = agent_on(root, edits, "Done.", store=store)
    await agent.run("go", conversation="c")
    assert (root / "a").read_text() == "".join(f"{number}," for number in range(20))
    assert len((await agent.rewind("c")).undone) == 20
    assert (root / "a").read_text() == text


async def test_so_do_those_of_tools_whose_roots_overlap(root):
    before = populate(root)
    tools = [FileTools(root), FileTools(root / "d", prefix="d_")]
    writes = [writing("d/e", str(number)) for number in range(10)]
    writes += [tool_call("d_write_file", path="e", text=f"d{number}") for number in range(10)]
    agent = agent_on(root, writes, "Done.", tools=tools)
    result = await agent.run("go", conversation="c")
    assert {it.message.status for it in result.tool_executions} == {"ok"}
    await agent.rewind("c")
    assert snapshot(root) == before


async def test_a_sub_agent_with_a_root_of_its_own(root, new_store):
    before, other = populate(root), root.with_name("other")
    shutil.copytree(root, other, symlinks=True)

    def agent(last):
        inner = agent_on(other, writing("a"), "Done.").as_tool("helper", description="Helps.")
        rounds = writing("a"), tool_call("helper", task="go"), last
        return agent_on(root, *rounds, tools=[FileTools(root), inner], store=new_store())

    with pytest.raises(ModelError):
        await agent(DOWN).run("go")
    assert snapshot(root) == snapshot(other) == before
    await agent("Done.").run("go", conversation="c")
    assert (root / "a").read_text() == (other / "a").read_text() == "new\n"
    await agent("Done.").rewind("c")
    assert snapshot(root) == snapshot(other) == before


async def test_a_root_for_each_user_is_found_again_after_a_crash(root, place):
    def tools(invocation):
        return [FileTools(root / invocation.metadata["user"])]

    before = populate(root)
    async with place.store() as store:
        agent = agent_on(root, writing("e"), Pause(600), tools=tools, store=store)
        async with die_during(agent, metadata={"user": "d"}):
            pass
    assert (root / "d/e").read_text() == "new\n"
    async with place.store() as store:
        await agent_on(root, tools=tools, store=store).recover()
    assert snapshot(root) == before


async def test_in_a_transaction(root, store):
    before, files = populate(root), FileTools(root)
    with pytest.raises(KeyError):
        async with transaction(store=store) as tx:
            await tx.run(files.write_file, path="n/x", text="one")
            await agent_on(root, editing("n/x", "one", "two"), "Done.", store=store).run("go")
            await tx.run(files.move_file, source="n/x", destination="b")
            assert await tx.run(files.read_file, path="b") == "two"
            raise KeyError
    assert snapshot(root) == before


def test_from_asyncio(root):
    import asyncio

    before = populate(root)
    with pytest.raises(ModelError):
        asyncio.run(AsyncioAgent(by_round(*TOUR, DOWN), tools=[FileTools(root)]).run("go"))
    assert snapshot(root) == before


async def test_a_change_that_waits_for_approval(root, store):
    async def later(request):
        return Park()

    files = FileTools(root, approval=lambda arguments: arguments.get("path") == "b")
    rounds = writing("a"), writing("b"), DOWN
    agent = agent_on(root, *rounds, tools=[files], approver=later, store=store)
    with pytest.raises(CallParkedError) as parked:
        await agent.run("go")
    assert [*snapshot(root)] == ["a"]
    with pytest.raises(ModelError):
        await agent.resume(parked.value.call_id, True)
    assert snapshot(root) == {}


MOVE = tool_call("move_file", source="a", destination="b")


@pytest.mark.parametrize(
    ("change", "path"),
    [
        (writing("a"), "a"),
        (writing("n/x"), "n/x"),
        (editing("a", "one", "1"), "a"),
        (tool_call("delete_file", path="a"), "a"),
        (MOVE, "a"),
        (MOVE, "b"),
    ],
)
async def test_what_someone_else_has_changed_is_left_and_named(root, change, path):
    before = populate(root)

    @tool
    async def meddle() -> None:
        (root / path).write_text("theirs")

    rounds = writing("run"), change, tool_call("meddle"), DOWN
    with pytest.raises(CompensationError, match=f"someone else has changed {path}") as failure:
        await agent_on(root, *rounds, tools=[FileTools(root), meddle]).run("go")
    assert [it.call.name for it in failure.value.effects] == [change.name]
    assert ((root / path).read_text(), snapshot(root)["run"]) == ("theirs", before["run"])


async def test_once_the_file_is_put_back_a_retry_finishes_the_rewind(root, store):
    before, agent = populate(root), agent_on(root, writing("a"), "Done.", store=store)
    await agent.run("go", conversation="c")
    (root / "a").write_text("theirs")
    with pytest.raises(CompensationError):
        await agent.rewind("c")
    (root / "a").write_text("new\n")
    [record] = await Calls(store).list()
    await agent.retry(record.id)
    assert (snapshot(root), await store.read("c")) == (before, [])


async def test_a_new_mode_and_a_neighbour_in_a_new_folder_stay(root):
    populate(root)
    agent = agent_on(root, writing("a"), writing("n/x"), "Done.")
    await agent.run("go", conversation="c")
    (root / "a").chmod(0o700)
    (root / "n/theirs").touch()
    await agent.rewind("c")
    assert snapshot(root)["a"] == ("-rwx------", b"one\ntwo\n")
    assert os.listdir(root / "n") == ["theirs"]


async def test_an_undo_follows_no_link_that_has_appeared(root):
    outside, agent = root.with_name("outside"), agent_on(root, writing("d/x"), "Done.")
    await agent.run("go", conversation="c")
    (root / "d").rename(outside)
    (root / "d").symlink_to(outside)
    with pytest.raises(CompensationError):
        await agent.rewind("c")
    assert (outside / "x").read_text() == "new\n"


async def test_only_the_same_root_can_rewind_and_only_for_so_long(root, store):
    await agent_on(root, writing("a"), "Done.", store=store).run("go", conversation="c")
    with pytest.raises(CannotRewindError, match="root"):
        await agent_on(root.parent, store=store).rewind("c")
    tools = [FileTools(root, rewind_for=None)]
    agent = agent_on(root, writing("b"), "Done.", tools=tools, store=store)
    await agent.run("go", conversation="d")
    with pytest.raises(CannotRewindError):
        await agent.rewind("d")
    assert sorted(snapshot(root)) == ["a", "b"]


@pytest.mark.parametrize("step", ["write", "fsync", "rename"])
async def test_a_full_disk_changes_nothing_and_the_model_is_told(root, monkeypatch, step):
    def fail(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before, agent = populate(root), agent_on(root, [writing("a"), writing("n/m/z")], "Done.")
    with monkeypatch.context() as patch:
        patch.setattr(os, step, fail)
        result = await agent.run("go")
    assert all("No space left" in it.message.text for it in result.tool_executions)
    assert snapshot(root) == before


async def test_a_file_that_is_saved_during_a_write_is_not_overwritten(root, monkeypatch):
    populate(root)
    monkeypatch.setattr(os, "fsync", lambda _: (root / "a").write_text("theirs"))
    [execution] = (await agent_on(root, writing("a"), "Done.").run("go")).tool_executions
    assert "someone else has changed a" in execution.message.text
    assert (root / "a").read_text() == "theirs"
    assert not any(name.endswith(".tmp") for name in snapshot(root))


@pytest.mark.skipif(sys.platform != "linux", reason="needs extended attributes")
async def test_owner_and_attributes_outlast_a_write_and_an_undone_deletion(root, store):
    def access():
        return file.stat().st_uid, file.stat().st_gid, os.getxattr(file, "user.tag")

    (file := root / "a").write_text("one")
    if os.geteuid() == 0:
        os.chown(file, 1234, 5678)
    try:
        os.setxattr(file, "user.tag", b"\xff")
    except OSError:
        pytest.skip("this file system has no extended attributes")
    before, rounds = access(), (writing("a"), tool_call("delete_file", path="a"), "Done.")
    agent = agent_on(root, *rounds, store=store)
    await agent.run("go", conversation="c")
    await agent.rewind("c")
    assert access() == before


async def test_a_small_edit_of_a_large_file_stores_little(root, file):
    text = os.urandom(1_000_000).hex()
    (root / "a").write_text(f"{text}-{text}")
    async with file.store() as store:
        agent = agent_on(root, editing("a", "-", "+"), "Done.", store=store)
        await agent.run("go", conversation="c")
        await agent.rewind("c")
    assert (root / "a").read_text() == f"{text}-{text}"
    assert await trio.to_thread.run_sync(os.path.getsize, file.address) < 500_000


async def diffs(root, *rounds):
    async with Agent(by_round(*rounds, "Done."), tools=[FileTools(root)]).stream("go") as stream:
        return [it.progress async for it in stream if isinstance(it, events.ToolProgress)]


async def test_each_change_is_reported_as_a_diff(root):
    (root / "a").write_bytes(b"".join(b"%d\r\n" % number for number in range(1, 21)))
    rounds = editing("a", "10\n", "ten\n"), writing("n", "x"), MOVE
    assert await diffs(root, *rounds, tool_call("delete_file", path="n")) == [
        "--- a/a\n+++ b/a\n@@ -7,7 +7,7 @@\n 7\n 8\n 9\n-10\n+ten\n 11\n 12\n 13",
        "--- /dev/null\n+++ b/n\n@@ -0,0 +1,1 @@\n+x\n\\ No newline at end of file",
        "rename from a\nrename to b",
        "--- a/n\n+++ /dev/null\n@@ -1,1 +0,0 @@\n-x\n\\ No newline at end of file",
    ]


async def test_a_diff_is_bounded(root):
    populate(root)
    long, binary = await diffs(root, writing("a", "line\n" * 100_000), writing("image"))
    assert len(long) < 5000 and long.endswith("is not shown")
    assert "256 bytes before, 4 after" in binary
