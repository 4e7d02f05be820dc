"""Each step is a task of its own, and gives the chunks that a plain generator would."""

import functools
import itertools
from contextvars import ContextVar

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st
from trio.testing import MockClock

from trio_agents import Limits, SlowConsumerError
from trio_agents.pipeline import parallel, step, total


async def same(chunks):
    async for chunk in chunks:
        yield chunk


async def twice(chunks):
    yield [-1]
    async for chunk in chunks:
        yield chunk
        yield chunk
    yield [-2]


async def three(chunks):
    seen = 0
    async for chunk in chunks:
        yield chunk
        if (seen := seen + 1) == 3:
            return


async def nothing(chunks):
    async for chunk in chunks:
        if chunk == "never":
            yield chunk


async def deaf(chunks):
    yield [0]


async def flood(chunks):
    async for chunk in chunks:
        while True:
            yield chunk


async def spelled(chunks):
    async for chunk in chunks:
        for digit in str(abs(chunk[0])):
            yield [int(digit)]


async def breaks(chunks):
    async for chunk in chunks:
        yield chunk
        raise ZeroDivisionError


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    st.lists(
        st.lists(
            st.sampled_from([same, twice, three, nothing, deaf, spelled]), min_size=1, max_size=3
        )
    ),
    st.sampled_from([0, 1, 300]),
    st.sampled_from([1, 1000]),
)
def test_the_chunks_are_those_of_plain_generators(branches, count, buffer):
    async def numbers():
        for number in range(count):
            yield [number]

    async def plainly(generators):
        made = list(itertools.accumulate(generators, lambda a, b: b(a), initial=numbers()))
        chunks = [chunk async for chunk in made[-1]]
        for generator in made:
            await generator.aclose()
        return total(chunks)

    def joined(generators):
        return functools.reduce(lambda a, b: a | b, map(step, generators))

    async def main():
        chosen = {str(key): each for key, each in enumerate([[same], *branches[:2]])}
        fork = parallel(**{key: joined(each) for key, each in chosen.items()})
        pipeline = joined([same]) | fork | joined([same])
        async with pipeline.transform(numbers(), limits=Limits(buffer=buffer)) as chunks:
            whole = total([chunk async for chunk in chunks])
        assert whole == {key: await plainly(each) for key, each in chosen.items()}

    trio.run(main, clock=MockClock(autojump_threshold=0))


async def test_each_step_has_a_task_of_its_own():
    async def where(chunks):
        async for chunk in chunks:
            yield [*chunk, trio.lowlevel.current_task()]

    tasks = await (step(where) | where | where).invoke([trio.lowlevel.current_task()])
    assert len(set(tasks)) == 4


@pytest.mark.parametrize("pipeline", [step(nothing), flood | step(nothing), parallel(x=nothing)])
async def test_steps_that_never_wait_can_be_cancelled(pipeline):
    with trio.move_on_after(0.01) as scope:
        async with pipeline.transform(itertools.count()):
            pytest.fail("there was a chunk")
    assert scope.cancelled_caught


async def test_a_flood_from_one_chunk_is_held_back(autojump_clock):
    received = 0
    with pytest.raises(SlowConsumerError):
        async with step(flood).stream(1, limits=Limits(buffer=5)) as chunks:
            await trio.sleep(61)
            async for _ in chunks:
                received += 1
    assert received == 5


async def test_a_reader_who_keeps_up_is_not_slow():
    limits = Limits(buffer=2, slow_consumer_timeout=0)
    async with step(same).transform(range(100), limits=limits) as chunks:
        assert [chunk async for chunk in chunks] == [*range(100)]


async def test_an_error_is_not_raised_in_the_step_before():
    async def source(_):
        try:
            yield 1
            await trio.sleep_forever()
        except ZeroDivisionError:
            pytest.fail("it went upstream")

    with pytest.raises(ZeroDivisionError):
        await (source | step(breaks)).invoke(None)


async def test_a_failure_in_an_inner_branch_stops_the_outer_ones_at_once(autojump_clock):
    async def source():
        yield 1
        await trio.sleep_forever()

    pipeline = parallel(x=parallel(a=same, b=breaks), y=same)
    with pytest.raises(ZeroDivisionError):
        async with pipeline.transform(source()) as chunks:
            async for _ in chunks:
                pass
    assert trio.current_time() == 0


async def test_a_timeout_around_a_yield_loses_no_chunk(autojump_clock):
    async def source(_):
        with trio.move_on_after(5):
            for number in itertools.count():
                made.append(number)
                yield number
        yield "!"

    made = []
    async with (source | step(same)).stream(None, limits=Limits(buffer=2)) as chunks:
        await trio.sleep(10)
        assert [chunk async for chunk in chunks] == [*made, "!"]


async def test_a_step_does_not_share_the_context_of_the_step_before():
    name = ContextVar("name", default="caller")

    async def source(_):
        name.set("source")
        await trio.lowlevel.checkpoint()
        yield 1

    async def look(chunks):
        async for _ in chunks:
            yield name.get()

    assert await (source | step(look)).invoke(None) == "caller"


async def test_a_long_chain_does_not_exhaust_the_stack():
    assert await functools.reduce(lambda a, b: a | b, [step(same)] * 1100).invoke([1]) == [1]


async def test_nor_does_a_long_chain_of_forks():
    async def unwrap(chunks):
        async for chunk in chunks:
            yield chunk["x"]

    chain = functools.reduce(lambda a, b: a | b, [parallel(x=unwrap)] * 300)
    assert await chain.invoke({"x": 1}) == {"x": 1}


async def test_an_error_is_not_chained_to_the_end_of_the_step_before():
    async def breaks_last(chunks):
        async for chunk in chunks:
            yield chunk
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError) as caught:
        await (step(spelled) | breaks_last).invoke([1])
    assert caught.value.__context__ is None
