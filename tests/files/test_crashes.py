"""Whenever a process is killed, recovery leaves the folder byte for byte as it was."""

import itertools
import random
import shutil

import pytest

from tests.files.support import TOUR, Killer, agent_on, populate, random_rounds, snapshot
from trio_agents import Calls


@pytest.fixture(scope="module")
def kill():
    killer = Killer()
    with killer.process:
        yield killer


async def test_a_call_killed_at_each_step_of_its_work_and_of_its_undoing(file, root, kill, slow):
    before, left = populate(root), set()
    async with file.store() as store:
        for point in itertools.count():
            killed = kill(file, root, point, "run")
            left |= snapshot(root).keys()
            report = await agent_on(root, store=store).recover()
            assert (snapshot(root), report.unsettled) == (before, []), point
            if not killed:
                break
    assert point > 40 and any(name.endswith(".tmp") for name in left)
    assert file.open_rows() == 0


async def test_a_rewind_killed_at_each_step_is_finished_by_recovery(file, root, kill, slow):
    before = populate(root)
    async with file.store() as store:
        agent = agent_on(root, *TOUR, "Done.", store=store)
        for point in itertools.count():
            await agent.run("go", conversation="c")
            assert snapshot(root) != before
            killed = kill(file, root, point, "rewind")
            assert not (await agent.recover()).unsettled
            assert (snapshot(root), await store.read("c")) == (before, []), point
            if not killed:
                break
    assert point > 15


@pytest.mark.parametrize("seed", range(4))
async def test_random_work_killed_at_random_and_its_recovery_too(place, root, kill, seed):
    before, choose = populate(root), random.Random(seed).randrange
    async with place.store() as store:
        agent = agent_on(root, *random_rounds(seed), "Done.", store=store)
        kill(place, root, choose(5, 40), "run", seed)
        kill(place, root, choose(10), "recover")
        await agent.recover()
        assert snapshot(root) == before
        await agent.run("go", conversation="c")
        kill(place, root, choose(15), "rewind")
        await agent.recover()
        assert (snapshot(root), await Calls(store).list()) == (before, [])


async def test_an_agent_with_another_root_leaves_both_folders_and_the_record(file, root, kill):
    before, other = populate(root), root.with_name("other")
    assert kill(file, root, 30, "run")
    killed = snapshot(root)
    shutil.copytree(root, other, symlinks=True)
    async with file.store() as store:
        [record] = (await agent_on(other, store=store).recover()).unsettled
        assert any(str(root) in (tool.error or "") for tool in record.tools)
        assert snapshot(root) == snapshot(other) == killed != before
        assert len((await agent_on(root, store=store).recover()).undone) == 1
    assert (snapshot(root), snapshot(other)) == (before, killed)
