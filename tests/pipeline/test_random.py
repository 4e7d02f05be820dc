"""Random pipelines give the same chunks, errors and effects however they are run."""

import operator
from collections import defaultdict
from functools import reduce
from random import Random

import pytest
import trio
from trio.lowlevel import checkpoint
from trio.testing import MockClock

from tests.pipeline.test_tasks import nothing, same, three
from tests.support.trips import Ledger
from trio_agents import Agent, Limits
from trio_agents.pipeline import StepChunk, parallel, step, text, total
from trio_agents.testing import ScriptedModel, tool_call


async def framed(chunks):
    yield "<"
    async for chunk in chunks:
        yield chunk
    yield ">"


async def spelled(chunks):
    async for chunk in chunks:
        for letter in chunk[:2]:
            yield letter


async def paced(chunks):
    async for chunk in chunks:
        await checkpoint()
        yield chunk


async def whole(value):
    return f"[{value}]"


async def breaks_midway(chunks):
    seen = 0
    async for chunk in chunks:
        if (seen := seen + 1) == 3:
            raise ZeroDivisionError
        yield chunk


async def breaks_last(chunks):
    async for chunk in chunks:
        yield chunk
    raise ZeroDivisionError


class Watcher:
    def on_step_chunk(self, invocation, step, chunk):
        pass


def joined(parts):
    return reduce(operator.or_, map(step, parts))


def random_steps(random, odd, book, depth=0):
    """A chain, which may end in a tool or in branches of the same kind."""
    usual = [same, framed, spelled, nothing, paced, whole, text()]
    parts = [random.choice(usual * 2 + odd * 3) for _ in range(random.randint(1, 3))]
    if depth < 2 and random.random() < 0.5:
        keys = "abc"[: random.randint(1, 3)]
        parts += [parallel(**{key: random_steps(random, odd, book, depth + 1) for key in keys})]
        parts += random.choice([[], [same], [paced], [parallel(again=same)]])
    elif random.random() < 0.3:
        parts += [whole, book]
    return joined(parts)


def by_branch(chunks):
    """Only the order within a branch is fixed."""
    branches = defaultdict(list)
    for chunk in chunks:
        path = ()
        while isinstance(chunk, dict):
            [(key, chunk)] = chunk.items()
            path += (key,)
        branches[path].append(chunk)
    return branches


async def outcome(seed, mode):
    random, ledger = Random(seed), Ledger()
    # Whether a step fails before another has stopped reading it is a race, so they are kept apart.
    odd = random.choice([[], [three], [breaks_midway], [breaks_last]])
    pieces = [str(number) for number in range(random.choice([0, 1, 5, 5, 300]))]
    agent = Agent(ScriptedModel(tool_call("book", item="a"), *[pieces] * 3), tools=[ledger.book])

    async def burst(_: str):
        for piece in pieces:
            yield piece

    pipeline = random.choice([agent, burst]) | random_steps(random, odd, ledger.book)
    options = {
        "limits": random.choice([None, Limits(buffer=1), Limits(buffer_bytes=3)]),
        "listeners": random.choice([[], [], [Watcher()]]),
    }
    chunks, tasks = [], trio.lowlevel.current_statistics().tasks_living
    try:
        if mode == "events":
            async with pipeline.stream_events("go", **options) as events:
                await trio.sleep(random.choice([0, 1]))
                async for event in events:
                    if isinstance(event, StepChunk) and event.is_output:
                        chunks.append(event.chunk)
            output = total(chunks)
        elif mode == "stream":
            async with pipeline.stream("go", **options) as stream:
                await trio.sleep(random.choice([0, 1]))
                async for chunk in stream:
                    chunks.append(chunk)
            output = total(chunks)
        else:
            output = await pipeline.invoke("go", **options)
    except ZeroDivisionError:
        ledger.assert_all_undone()
        output = ZeroDivisionError
        if "parallel" in repr(pipeline):
            chunks = []  # A failing branch stops the others wherever they are.
    assert trio.lowlevel.current_statistics().tasks_living == tasks
    assert trio.current_time() <= 1
    return output, sorted(ledger.standing), by_branch(chunks)


@pytest.mark.parametrize("first_seed", range(0, 80, 20))
def test_every_way_to_run_gives_the_same(first_seed):
    def run(seed, mode):
        return trio.run(outcome, seed, mode, clock=MockClock(autojump_threshold=0))

    for seed in range(first_seed, first_seed + 20):
        streamed = run(seed, "stream")
        assert run(seed, "invoke")[:2] == streamed[:2], seed
        assert run(seed, "events") == streamed, seed
