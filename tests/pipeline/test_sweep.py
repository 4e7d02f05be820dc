"""A pipeline is one operation, at every point where it can be stopped."""

import pytest
import trio

from tests.support.trips import Ledger, assert_valid, statuses
from trio_agents import Agent, CompensationError, Limits
from trio_agents.pipeline import StepChunk, parallel, step, template, text, total
from trio_agents.testing import ScriptedModel, cancellation_sweep, tool_call


async def by_invoke(pipeline, **options):
    return await pipeline.invoke("go", **options)


async def by_stream(pipeline, **options):
    async with pipeline.stream("go", **options) as chunks:
        return total([chunk async for chunk in chunks])


async def by_transform(pipeline, **options):
    async def letters():
        for letter in "go":
            await trio.lowlevel.checkpoint()
            yield letter

    async with pipeline.transform(letters(), **options) as chunks:
        return total([chunk async for chunk in chunks])


async def by_events(pipeline, **options):
    async with pipeline.stream_events("go", **options) as events:
        return total([it.chunk async for it in events if type(it) is StepChunk and it.is_output])


MODES = [by_invoke, by_stream, by_transform, by_events]


class World:
    """An agent, then a tool beside a model, then a generator that may fail."""

    def __init__(self, *, fails=False, undo_fails=()):
        self.ledger, self.generators = Ledger(undo_fails), 0
        self.models = ScriptedModel(tool_call("book", item="a"), ["b", "c"]), ScriptedModel("m")
        self.agent = Agent(self.models[0], tools=[self.ledger.book])
        self.tasks = trio.lowlevel.current_statistics().tasks_living

        async def last(chunks):
            self.generators += 1
            try:
                async for chunk in chunks:
                    yield chunk
                    if fails and "tool" in chunk:
                        raise ZeroDivisionError
            finally:
                self.generators -= 1

        branches = parallel(tool=self.ledger.book, model=self.models[1] | text(), raw=text())
        self.pipeline = template("{q}") | self.agent | branches | last

    async def check(self, *, committed):
        assert trio.lowlevel.current_statistics().tasks_living == self.tasks
        assert [self.generators, *[model.open_streams for model in self.models]] == [0, 0, 0]
        history = await self.agent.store.read("c")
        assert_valid(history)
        if committed:
            assert not self.ledger.undone
            assert statuses(history).count("ok") == self.ledger.booked.count("a")
        else:
            self.ledger.assert_all_undone()
            assert self.ledger.undone == self.ledger.booked[::-1]
            assert statuses(history).count("undone") == self.ledger.booked.count("a")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("fails", "buffer"), [(False, 1), (True, 100)])
async def test_a_pipeline_happens_wholly_or_is_undone(mode, fails, buffer):
    async def scenario(point):
        world, output = World(fails=fails), None
        try:
            with point:
                output = await mode(world.pipeline, conversation="c", limits=Limits(buffer=buffer))
        except ZeroDivisionError:
            assert fails
        assert point.fired or (output is None) == fails
        if output is not None:
            assert output == {"tool": "booked bc", "model": "m", "raw": "bc"}
            assert world.ledger.standing == ["a", "bc"]
        await world.check(committed=output is not None)

    assert await cancellation_sweep(scenario) > 40


@pytest.mark.parametrize("mode", MODES[:2])
async def test_a_failed_undo_is_named(mode):
    async def scenario(point):
        world, named = World(fails=True, undo_fails=["a"]), []
        try:
            with point:
                await mode(world.pipeline)
        except CompensationError as error:
            named = [effect.call.arguments["item"] for effect in error.effects]
            assert point.fired or isinstance(error.__cause__, ZeroDivisionError)
        assert named == world.ledger.standing

    assert await cancellation_sweep(scenario) > 40


@pytest.mark.parametrize("how", ["leave", "finish", "cancel"])
async def test_stopping_a_stream(how):
    async def scenario(point):
        world, finished = World(), False
        chunks = world.pipeline.stream("go", conversation="c")
        with point:
            async with chunks:
                if how == "cancel":
                    point.action = chunks.cancel
                    async for _ in chunks:
                        pass
                    finished = chunks.committed
                else:
                    await anext(chunks)
                if how == "finish":
                    await chunks.finish()
                    finished = True
        assert chunks.committed == finished
        assert point.fired or finished == (how != "leave")
        if finished and how == "finish":
            assert "a" in world.ledger.standing
            assert statuses(await world.agent.store.read("c")) == ["ok"]
        else:
            await world.check(committed=finished)

    assert await cancellation_sweep(scenario) > 20


async def test_an_agent_that_does_not_stream_is_undone_too():
    async def scenario(point):
        world, output = World(), None
        with point:
            output = await (world.agent | step(world.ledger.book)).invoke("go", conversation="c")
        assert output == "booked bc" or point.fired
        await world.check(committed=output is not None)

    assert await cancellation_sweep(scenario) > 20


async def test_a_pipeline_in_a_tool_commits_with_the_outer_call():
    async def scenario(point):
        ledger, result = Ledger(), None

        async def run_it() -> str:
            """Run the pipeline."""
            return await (step(str.lower) | ledger.book).invoke("A")

        agent = Agent(ScriptedModel(tool_call("run_it"), ["a", "b"]), tools=[run_it])
        with point:
            result = await agent.run("go")
        assert ledger.standing == ([] if result is None else ["a"])

    assert await cancellation_sweep(scenario) > 20
