"""`stream_events`: each step's start, chunks and end."""

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.pipeline.test_flow import Endless, breaks, first, length, same
from tests.support.trips import Ledger
from trio_agents import Limits, SlowConsumerError
from trio_agents.events import FinalResponse, ToolCompensated
from trio_agents.pipeline import StepChunk, StepEnded, StepStarted, parallel, step, template, text
from trio_agents.testing import Pause, ScriptedModel


async def read(stream, into=None):
    into = [] if into is None else into
    async with stream as events:
        async for event in events:
            into.append(event)
    return into


def of(events, *path):
    return [event for event in events if getattr(event, "path", None) == path]


async def test_each_step_starts_yields_and_ends():
    pipeline = template("{q}") | ScriptedModel(["a", "b"]) | text() | parallel(x=same, y=length)
    events = await read(stream := pipeline.stream_events("go"))
    assert of(events, 2) == [
        StepStarted("text", (2,)),
        StepChunk("text", (2,), "a"),
        StepChunk("text", (2,), "b"),
        StepEnded("text", (2,), "done"),
    ]
    assert of(events, 3, "y", 0)[1] == StepChunk("length", (3, "y", 0), 2)
    started = [event.step for event in events if type(event) is StepStarted]
    assert started == ["template", "scripted", "text", "parallel", "same", "length"]
    output = [event.chunk for event in events if type(event) is StepChunk and event.is_output]
    assert sorted(output, key=str) == [{"x": "a"}, {"x": "b"}, {"y": 2}]
    assert events[-2:] == [StepEnded("parallel", (3,), "done"), FinalResponse(stream.result)]


async def test_a_step_starts_when_it_has_its_input(autojump_clock):
    pipeline = ScriptedModel([Pause(1), "a", Pause(1), "b"]) | text() | length
    async with pipeline.stream_events("go") as events:
        starts = {it.step: trio.current_time() async for it in events if type(it) is StepStarted}
    assert starts == {"scripted": 0, "text": 1, "length": 2}


async def test_a_named_chain_is_a_step_around_its_own():
    events = await read(step(step(same) | length, name="measure").stream_events("abc"))
    assert [(type(it), it.step) for it in events[:2]] == [
        (StepStarted, "measure"),
        (StepStarted, "same"),
    ]
    assert of(events, 0)[1:] == [
        StepChunk("measure", (0,), 3, is_output=True),
        StepEnded("measure", (0,), "done"),
    ]
    assert of(events, 0, 1)[1] == StepChunk("length", (0, 1), 3)


async def test_a_step_whose_reader_has_left_is_stopped():
    events = await read((step(Endless(), name="endless") | first).stream_events(None))
    ends = {event.step: event.status for event in events if type(event) is StepEnded}
    assert ends == {"endless": "stopped", "first": "done"}
    assert type(events[-1]) is FinalResponse


async def test_a_failure_names_its_step_and_then_what_was_undone():
    async def fail(whole):
        raise ZeroDivisionError

    ledger, events = Ledger(), []
    with pytest.raises(ZeroDivisionError):
        await read((ledger.book | step(fail) | length).stream_events("a"), events)
    assert events[-2] == StepEnded("fail", (1,), "failed")
    assert (type(events[-1]), events[-1].result) == (ToolCompensated, "booked a")
    assert not of(events, 2)


async def test_no_event_before_an_error_is_dropped(autojump_clock):
    seen = []
    with pytest.raises(ZeroDivisionError):
        async with (breaks | step(same)).stream_events(None, limits=Limits(buffer=1)) as events:
            async for event in events:
                await trio.sleep(1)
                seen.append(event)
    assert [it.chunk for it in of(seen, 1)[1:-1]] == [0, 1, 2]
    assert [of(seen, at)[-1].status for at in (0, 1)] == ["failed", "stopped"]


@pytest.mark.parametrize("how", ["leave", "cancel", "finish"])
async def test_it_commits_only_at_its_final_response_or_by_finish(how):
    ledger, rest = Ledger(), None
    async with step(ledger.book).stream_events("a") as events:
        while type(await anext(events)) is not StepEnded:
            pass
        await wait_all_tasks_blocked()
        if how == "cancel":
            events.cancel()
            rest = [type(event) async for event in events]
        elif how == "finish":
            await events.finish()
    assert ledger.standing == (["a"] if how == "finish" else [])
    assert rest == ([ToolCompensated] if how == "cancel" else None)


async def test_a_reader_who_waits_holds_every_step_back(autojump_clock):
    source = Endless([1])
    with pytest.raises(SlowConsumerError):
        async with (source | step(length)).stream_events(None, limits=Limits(buffer=9)) as events:
            await trio.sleep(61)
            async for _ in events:
                pass
    assert source.made < 12
