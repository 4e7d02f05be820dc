"""One store object in a forked child, and in a second Trio thread."""

import gc
import os
import signal
import threading
import traceback

import pytest
import trio

from tests.stores.support import HELLO
from tests.support.bank import eventually
from tests.support.outages import two_rounds
from tests.support.trips import statuses
from tests.support.world import booking, by_round
from trio_agents import Agent, Calls
from trio_agents.stores import MemoryStore
from trio_agents.testing import ScriptedModel, tool_call

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def fork(function, *arguments):
    """Runs it in a child, on a Trio of its own, and gives the child's pid."""
    if child := os.fork():
        return child
    signal.alarm(100)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)

    def run():
        try:
            trio.run(function, *arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    (thread := threading.Thread(target=run)).start()
    thread.join()


def wait(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@forks
def test_workers_forked_from_an_open_store_each_get_their_own_answers(place):
    async def work(name):
        for _ in range(10):
            assert (await agent.run(name, conversation=name)).output == name
        assert {message.text for message in await agent.store.read(name)} == {name}

    echo = ScriptedModel(lambda request: request.messages[-1].text, repeat=True)
    agent = Agent(echo, store=place.store())
    trio.run(work, "before")
    children = [fork(work, name) for name in "abc"]
    trio.run(work, "parent")
    assert [wait(child) for child in children] == [0] * 3
    assert [len(trio.run(agent.store.read, it)) for it in ("a", "b", "c", "parent")] == [20] * 4
    trio.run(agent.store.aclose)


@forks
@pytest.mark.parametrize("child_does", ["nothing", "use", "close", "forget"])
async def test_a_tool_that_forks_leaves_its_call_live(place, world, child_does):
    async def in_child():
        if child_does == "use":
            async with held[0]:
                await held[0].add("child", HELLO)
                assert not (await world.trip(held[0]).recover()).undone
        elif child_does == "close":
            await held[0].aclose()
        elif child_does == "forget":
            held.clear()
            gc.collect()

    def work() -> int:
        return wait(fork(in_child))

    async def look() -> str:
        return (await Calls(other).list())[0].state

    model = by_round(booking("a"), tool_call("work"), tool_call("look"), "Done.")
    async with place.store() as store, place.store() as other:
        held = [store]
        result = await Agent(model, tools=[world.book, work, look], store=store).run(
            "go", conversation="c"
        )
        assert [it.result for it in result.tool_executions[1:]] == [0, "running"]
        assert await other.read("c") == list(result.messages)
        assert await other.read("child") == HELLO * (child_does == "use")
    assert world.standing == ["a"]


@forks
async def test_a_child_that_outlives_its_worker_does_not_keep_its_calls_alive(place, world):
    read, write = os.pipe()

    async def linger():
        os.close(write)
        await trio.lowlevel.wait_readable(read)

    async def fork_and_die():
        await trio.to_thread.run_sync(fork, linger)
        os.kill(os.getpid(), signal.SIGKILL)

    async def worker():
        store = place.store(**({"dead_after": 0.5} if place.is_postgres else {}))
        await two_rounds(world, store, fork_and_die).run("go", conversation="c")

    async def is_undone():
        return (await world.trip(store).recover()).undone

    assert await trio.to_thread.run_sync(lambda: wait(fork(worker))) == -signal.SIGKILL
    async with place.store() as store:
        await eventually(is_undone)
    os.close(read), os.close(write)
    assert world.standing == []


@forks
def test_what_a_child_commits_after_its_parent_has_closed_outlives_a_crash(file):
    (opened, say_opened), (closed, say_closed) = os.pipe(), os.pipe()

    async def child():
        await store.add("c", HELLO)
        os.write(say_opened, b".")
        await trio.lowlevel.wait_readable(closed)
        await store.add("c", HELLO)
        os.kill(os.getpid(), signal.SIGKILL)

    trio.run((store := file.store()).add, "c", HELLO)
    pid = fork(child)
    os.read(opened, 1)
    trio.run(store.aclose)
    os.write(say_closed, b".")
    assert wait(pid) == -signal.SIGKILL
    assert trio.run(store.read, "c") == HELLO * 3
    trio.run(store.aclose)
    for end in opened, say_opened, closed, say_closed:
        os.close(end)


@forks
async def test_forks_in_the_middle_of_writes_lose_none(place):
    async def add(times):
        for _ in range(times):
            await store.add("c", HELLO)
            await store.history("c", 1)

    def fork_and_add():
        assert [wait(fork(add, 2)) for _ in range(3)] == [0] * 3

    async with place.store() as store:
        async with trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon(add, 50)
                nursery.start_soon(trio.to_thread.run_sync, fork_and_add)
        assert await store.read("c") == HELLO * 112


@forks
async def test_a_child_is_not_held_up_by_its_parents_hold_on_a_memory_store(world):
    async def in_child():
        assert (await Agent(by_round("Free."), store=store).run("hi", conversation="c")).output
        assert not (await world.trip(store).recover()).undone

    async def between():
        # Not in the call's context, as a server's own fork would not be.
        child = await trio.to_thread.run_sync(fork, in_child)
        assert await trio.to_thread.run_sync(wait, child) == 0

    await two_rounds(world, store := MemoryStore(), between).run("go", conversation="c")
    assert (world.standing, statuses(await store.read("c"))) == (["a"], ["ok"])


async def test_trio_threads_share_one_store_and_take_turns(store, world):
    async def work():
        for _ in range(5):
            await agent.run("go", conversation="c")

    agent = Agent(by_round(booking("a"), "Done."), tools=[world.book], store=store)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(work)
        for _ in range(2):
            nursery.start_soon(trio.to_thread.run_sync, trio.run, work)
        nursery.start_soon(trio.to_thread.run_sync, lambda: agent.run_sync("go", conversation="c"))
    history = await store.read("c")
    assert (statuses(history), [it.text for it in history[::4]]) == (["ok"] * 16, ["go"] * 16)


async def test_a_block_that_ends_in_another_thread_does_not_close_ours(place, world):
    async def visit():
        async with store:
            await store.add("other", HELLO)

    async with place.store() as store:
        agent = two_rounds(world, store, lambda: trio.to_thread.run_sync(trio.run, visit))
        assert (await agent.run("go", conversation="c")).output == "Done."


def threads_of_stores():
    return {
        it
        for it in threading.enumerate()
        if it.name.startswith(("trio_agents store", "trio_agents heart"))
    }


def test_blocking_callers_need_no_async_with_and_closing_ends_the_threads(place):
    before = threads_of_stores()
    agent = Agent(ScriptedModel("one", "two"), store=place.store())
    agent.run_sync("a", conversation="c")
    agent.run_sync("b", conversation="c")
    assert len(trio.run(agent.store.read, "c")) == 4
    assert threads_of_stores() - before
    trio.run(agent.store.aclose)
    assert not threads_of_stores() - before


def test_a_forgotten_store_closes_itself(place):
    before, store = threads_of_stores(), place.store()
    trio.run(store.add, "c", HELLO)
    threads = threads_of_stores() - before
    del store
    gc.collect()
    for thread in threads:
        thread.join(20)
    assert threads and not threads & threads_of_stores()
    assert not (place.owners() or [*place.folder.glob("*-owners/[0-9]*")])
