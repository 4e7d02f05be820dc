"""Backpressure, stopping early and failing."""

import gc
import itertools
import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.support.trips import Ledger, statuses
from trio_agents import (
    Agent,
    AuthenticationError,
    CallStoppedError,
    ChatChunk,
    Limits,
    SlowConsumerError,
    UserMessage,
)
from trio_agents.events import PartialThinking
from trio_agents.pipeline import parallel, step, text
from trio_agents.stores import SQLiteStore
from trio_agents.testing import Pause, ScriptedModel, tool_call


async def same(chunks):
    async for chunk in chunks:
        yield chunk


async def first(chunks):
    yield await anext(chunks)


async def slowly(chunks):
    async for chunk in chunks:
        await trio.sleep(1)
        yield chunk


async def length(whole):
    return len(whole)


async def breaks(chunks):
    for number in range(3):
        yield number
    raise ZeroDivisionError


class Endless:
    def __init__(self, chunk=1):
        self.made, self.tasks, self.chunk = 0, [], chunk

    async def __call__(self, _):
        self.tasks.append(trio.lowlevel.current_task())
        try:
            while True:
                self.made += 1
                yield self.chunk
        finally:
            self.tasks.append(trio.lowlevel.current_task())

    def assert_closed_where_it_ran(self):
        started_in, closed_in = self.tasks
        assert started_in is closed_in


def booking(ledger, *last):
    script = ScriptedModel(tool_call("book", item="a"), list(last), repeat=True)
    return Agent(script, tools=[ledger.book])


async def test_it_is_cold_and_streams_end_to_end(autojump_clock):
    model = ScriptedModel([Pause(1), "a", Pause(1), "b"], repeat=True)
    stream = (Agent(model) | step(same) | parallel(x=same)).stream("go")
    await trio.sleep(1)
    assert not model.requests
    for start in (1, 3):
        async with stream as chunks:
            assert trio.current_time() == start + 1
            assert [trio.current_time() async for _ in chunks] == [start + 1, start + 2]


async def test_an_error_before_the_first_chunk_is_raised_on_entry():
    with pytest.raises(AuthenticationError):
        async with (ScriptedModel(AuthenticationError("no")) | text()).stream("go"):
            pytest.fail("it was entered")


@dataclass
class Page:
    lines: list[str]


LARGE = [
    "x" * 100,
    ChatChunk(["x" * 50, PartialThinking("x" * 50)]),
    [UserMessage("x" * 100)],
    {"page": Page(["x"] * 100)},
]


@pytest.mark.parametrize(
    ("limits", "chunk"), [(Limits(buffer=4), 1), *[(Limits(buffer_bytes=400), it) for it in LARGE]]
)
@pytest.mark.parametrize("middle", [step(same), parallel(x=same, y=first)])
async def test_a_reader_who_waits_holds_the_source_back(middle, limits, chunk):
    source = Endless(chunk)
    async with (source | middle).stream(None, limits=limits) as chunks:
        await wait_all_tasks_blocked()
        assert source.made < 60
        for _ in range(200):
            await anext(chunks)
        assert source.made < 260
    source.assert_closed_where_it_ran()


async def test_a_reader_who_never_comes_back_fails_the_run(autojump_clock):
    with pytest.raises(SlowConsumerError):
        async with step(Endless()).stream(None, limits=Limits(buffer=2)) as chunks:
            await trio.sleep(61)
            async for _ in chunks:
                pass


async def test_a_slow_branch_holds_the_input_back_but_not_the_other_branch(autojump_clock):
    source, seen = Endless(), []
    pipeline = source | parallel(slow=slowly, fast=same)
    with trio.move_on_after(0.5):
        async with pipeline.stream(None) as chunks:
            async for chunk in chunks:
                seen += chunk
    assert set(seen) == {"fast"}
    assert len(seen) <= source.made < 2000


@pytest.mark.parametrize("limits", [Limits(), Limits(buffer=1)])
async def test_branches_that_gather_stop_early_or_lag_all_finish(limits, autojump_clock):
    async def numbers(count: int):
        for number in range(count):
            yield [number]

    expected = {"slow": [*range(600)], "early": [0], "whole": 600}
    pipeline = numbers | parallel(slow=slowly, early=first, whole=length)
    assert await pipeline.invoke(600, limits=limits) == expected


@pytest.mark.parametrize(
    "rest", [step(first), parallel(x=first, y=first), parallel(x=same) | first]
)
async def test_a_step_that_stops_early_stops_those_before_it(rest):
    source = Endless()
    assert await (source | step(same) | rest).invoke(None)
    source.assert_closed_where_it_ran()


async def test_a_step_is_never_given_half_an_input():
    given = []

    async def note(whole):
        given.append(whole)

    with pytest.raises(ZeroDivisionError):
        async with (breaks | parallel(x=same, y=note) | note).stream(None):
            pass
    await (Endless() | parallel(x=same, y=note) | first).invoke(None)
    assert not given


async def test_an_agent_whose_text_was_used_keeps_its_effects(autojump_clock):
    ledger = Ledger()
    agent = booking(ledger, "Booked.", Pause(100), " More.")
    assert await (agent | step(first)).invoke("go", conversation="c") == "Booked."
    assert (ledger.standing, trio.current_time()) == (["a"], 0)
    assert statuses(await agent.store.read("c")) == ["ok"]


@pytest.mark.parametrize("limits", [Limits(), Limits(buffer=3)])
@pytest.mark.parametrize("rest", [step(same), step(slowly), parallel(x=same, y=slowly)])
async def test_an_error_comes_as_itself_after_the_chunks_before_it(rest, limits, autojump_clock):
    received = []
    with pytest.raises(ZeroDivisionError):
        async with (breaks | rest).stream(None, limits=limits) as chunks:
            await trio.sleep(10)
            async for chunk in chunks:
                received.append(chunk)
    if isinstance(received[0], dict):
        assert [chunk["x"] for chunk in received if "x" in chunk] == [0, 1, 2]
    else:
        assert received == [0, 1, 2]


async def test_a_failing_branch_stops_the_others_at_once(autojump_clock):
    async def forever(_):
        await trio.sleep_forever()

    async def fail(_):
        await trio.sleep(1)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        async with parallel(x=forever, y=fail).stream(None):
            pass
    assert trio.current_time() == 1


@pytest.mark.parametrize("floods", [False, True])
async def test_undoing_never_waits_for_the_reader(floods, autojump_clock):
    async def then_break(chunks):
        await anext(chunks)
        for number in range(3):
            yield number
        raise ZeroDivisionError

    async def flood(chunks):
        await anext(chunks)
        for number in itertools.count():
            yield number

    ledger = Ledger()
    pipeline = booking(ledger, "ok") | step(then_break) | (flood if floods else same)
    with pytest.raises(ZeroDivisionError):
        async with pipeline.stream("go", limits=Limits(buffer=3)) as chunks:
            await trio.sleep(1)
            assert ledger.undone == ["a"]
            async for _ in chunks:
                pass


async def test_a_generator_may_yield_inside_its_own_scopes(autojump_clock):
    async def relay(prompt: str):
        with trio.move_on_after(5):
            async with Agent(ScriptedModel(["x"] * 1000)).stream_text(prompt) as pieces:
                async for piece in pieces:
                    yield piece
        yield "!"

    async with step(relay).stream("go", limits=Limits(buffer=2)) as chunks:
        await trio.sleep(10)
        received = "".join([chunk async for chunk in chunks])
    assert received.strip("x") == "!"
    assert 1 < len(received) < 20


async def test_transform_closes_its_input():
    source = Endless()
    async with step(same).transform(source(None)) as chunks:
        await anext(chunks)
    source.assert_closed_where_it_ran()


async def test_an_error_in_the_block_comes_as_itself_and_undoes():
    ledger = Ledger()
    with pytest.raises(KeyError):
        async with (booking(ledger, "ok") | text()).stream("go"):
            raise KeyError
    assert ledger.undone == ["a"]


async def test_a_run_frees_its_input_without_the_cycle_collector():
    class Large:
        pass

    async def name(whole):
        return type(whole).__name__

    pipeline = parallel(x=name, y=same | step(name)) | same
    gc.disable()
    try:
        given = Large()
        assert await pipeline.invoke(given)
        async with pipeline.stream(given) as chunks:
            assert [chunk async for chunk in chunks]
        reference = weakref.ref(given)
        del given, chunks
        assert reference() is None
    finally:
        gc.enable()


async def test_ctrl_c_in_a_step_undoes():
    async def interrupt(_):
        raise KeyboardInterrupt

    ledger = Ledger()
    with pytest.raises(KeyboardInterrupt):
        await (booking(ledger, "ok") | step(interrupt)).invoke("go")
    assert ledger.undone == ["a"]


async def test_a_thread_gets_its_grace_and_is_then_abandoned(autojump_clock, caplog):
    autojump_clock.autojump_threshold = float("inf")
    release, ended, ledger = threading.Event(), threading.Event(), Ledger()

    def stall(_):
        trio.from_thread.run_sync(scope.cancel, trio_token=token)
        release.wait(10)
        with pytest.raises(CallStoppedError):
            booking(ledger, "ok").run_sync("go")
        ended.set()

    async def pass_time():
        while not scope.cancel_called:
            await trio.lowlevel.checkpoint()
        await wait_all_tasks_blocked()
        autojump_clock.jump(5)

    token = trio.lowlevel.current_trio_token()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(pass_time)
        with trio.CancelScope() as scope:
            await step(stall).invoke(None)
        assert (trio.current_time(), ended.is_set()) == (5, False)
    release.set()
    assert await trio.to_thread.run_sync(ended.wait, 10)
    assert "abandoned" in caplog.text
    assert not ledger.booked


@pytest.mark.parametrize(("answer", "status"), [("7", "ok"), ("seven", "undone")])
async def test_an_agent_on_a_durable_store_ends_with_the_pipeline(answer, status, tmp_path):
    ledger = Ledger()
    async with SQLiteStore(tmp_path / "store.db") as store:
        model = ScriptedModel(tool_call("book", item="a"), answer)
        agent = Agent(model, tools=[ledger.book], store=store)
        with suppress(ValueError):
            await (agent | step(int) | str | ledger.book).invoke("go", conversation="c")
        assert statuses(await store.read("c")) == [status]
        report = await agent.recover()
        assert report.undone == report.unsettled == report.waiting == []
    assert ledger.standing == (["a", "7"] if status == "ok" else [])


async def soon(_):
    await trio.sleep(1)
    return "soon"


async def test_an_agent_that_has_yielded_nothing_is_undone(autojump_clock):
    ledger = Ledger()
    pipeline = parallel(x=booking(ledger, Pause(100), "Booked."), y=soon)
    async with pipeline.stream("go") as chunks:
        await chunks.finish()
    assert ledger.undone == ["a"]


async def test_invoke_keeps_what_a_stream_would(autojump_clock):
    ledger = Ledger()
    agent = booking(ledger, "Booked.", Pause(100), " More.")
    pipeline = parallel(x=agent | step(length), y=soon) | first
    assert await pipeline.invoke("go") == {"y": "soon"}
    async with pipeline.stream("go") as chunks:
        assert [chunk async for chunk in chunks] == [{"y": "soon"}]
    assert ledger.standing == ["a", "a"]


async def test_what_the_reader_has_taken_no_longer_fills_the_buffer(autojump_clock):
    async def bursts(_):
        for _ in range(2):
            for _ in range(8):
                yield "x" * 100
            await trio.sleep(2)

    limits = Limits(buffer_bytes=1000, slow_consumer_timeout=0)
    async with step(bursts).stream(None, limits=limits) as chunks:
        await trio.sleep(1)
        for _ in range(7):
            await anext(chunks)
        await trio.sleep(5)
        assert len([chunk async for chunk in chunks]) == 9


async def test_transform_closes_an_input_that_no_step_reads():
    async def deaf(chunks):
        yield 0

    source = Endless()
    await anext(started := source(None))
    async with step(deaf).transform(started) as chunks:
        assert [chunk async for chunk in chunks] == [0]
    assert started.ag_frame is None


async def test_a_branch_that_never_waits_is_stopped_by_the_failure_of_another():
    woken, made = trio.Event(), []

    async def floods(chunks):
        await woken.wait()
        for number in range(10_000):
            made.append(number)
            yield number

    async def fails(chunks):
        async for _ in chunks:
            woken.set()
            yield 1 / 0

    async def source():
        await wait_all_tasks_blocked()
        yield 1

    with pytest.raises(ZeroDivisionError):
        async with (parallel(x=floods, y=fails) | parallel(z=same)).transform(source()):
            pass
    assert len(made) < 1000
