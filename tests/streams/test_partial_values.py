"""A stream that is read as the growing value of its answer."""

import json
from dataclasses import dataclass
from typing import Literal

import pydantic
import pytest

from tests.support.trips import Ledger
from trio_agents import Agent, OutputError, UsageError
from trio_agents.guardrails import Rewrite
from trio_agents.testing import ScriptedModel, cancellation_sweep, tool_call

TRIP = ['{"city": "Mu', 'nich", "da', 'ys": 3}']


@dataclass
class Trip:
    city: str
    days: int


async def read(agent, output):
    async with agent.stream("go", output=output) as events:
        values = [value async for value in events.partial_values()]
    return values, events.output


async def test_a_stream_gives_values_and_then_its_output():
    values, output = await read(Agent(ScriptedModel(TRIP)), Trip)
    assert values == [{"city": "Mu"}, {"city": "Munich"}, {"city": "Munich", "days": 3}]
    assert output == Trip("Munich", 3)


@pytest.mark.parametrize(
    ("output", "answer", "expected"),
    [
        (list[int], ['{"value": [1, ', "2]}"], [[1], [1, 2]]),
        (list[int], ["[1, ", "2]"], [[1], [1, 2]]),
        (int, ['{"value": ', "0}"], [0]),
        (int | None, ['{"value": null}'], [None]),
    ],
)
async def test_the_wrapper_is_taken_off(output, answer, expected):
    assert await read(Agent(ScriptedModel(answer)), output) == (expected, expected[-1])


async def test_each_round_starts_over():
    model = ScriptedModel(['{"city": "Ro', tool_call("book", item="a")], '{"city": 1}', TRIP)
    values, output = await read(Agent(model, tools=[Ledger().book]), Trip)
    assert values[:3] == [{"city": "Ro"}, {"city": 1}, {"city": "Mu"}]
    assert output == Trip("Munich", 3)


async def test_only_what_a_guardrail_passed_is_shown():
    async def censor(text, context):
        return Rewrite(text.replace("Munich", "X"))

    values, _ = await read(Agent(ScriptedModel(TRIP), output_guardrails=[censor]), Trip)
    assert values == [{"city": "X", "days": 3}]


async def test_an_answer_that_never_fits_is_an_error():
    with pytest.raises(OutputError):
        await read(Agent(ScriptedModel('{"city": "Mu', repeat=True)), Trip)


async def test_it_needs_a_type_and_an_open_stream():
    agent = Agent(ScriptedModel("hi"))
    with pytest.raises(UsageError, match="async with"):
        agent.stream("go", output=Trip).partial_values()
    with pytest.raises(UsageError, match="output="):
        await read(agent, str)


@pytest.mark.parametrize("leave", [False, True])
async def test_it_commits_only_in_the_read_that_ends_it(leave):
    async def scenario(point):
        ledger, ended = Ledger(), False
        agent = Agent(ScriptedModel(tool_call("book", item="a"), TRIP), tools=[ledger.book])
        events = agent.stream("go", output=Trip)
        with point:
            async with events:
                async for value in events.partial_values():
                    if leave and "days" in value:
                        break
                else:
                    ended = True
        assert events.committed == ended
        assert point.fired or ended != leave
        assert ledger.standing == (["a"] if ended else [])

    assert await cancellation_sweep(scenario) > 10


def cut(text, size):
    return [text[at : at + size] for at in range(0, len(text), size)]


@dataclass
class Stop:
    city: str
    nights: int
    note: str = ""


class Tour(pydantic.BaseModel):
    stops: list[Stop] = []
    pace: Literal["slow", "fast"] = "fast"


async def typed_values(output, text, size=1):
    async with Agent(ScriptedModel(cut(text, size))).stream("go", output=output) as events:
        return [value async for value in events.partial_values(typed=True)]


async def test_typed_values_hold_what_validates_so_far():
    stops = '[{"city": "Oslo", "nights": 12, "note": "ab"}, {"city": "Nice", "nights": 1}]'
    oslo, nice = Stop("Oslo", 12, "ab"), Stop("Nice", 1)
    grown = [[], [Stop("Oslo", 12)], [Stop("Oslo", 12, "a")], [oslo], [oslo, nice]]
    assert await typed_values(list[Stop], f'{{"value": {stops}}}') == grown
    assert await typed_values(Tour, f'{{"stops": {stops}, "pace": "slow"}}') == [
        *[Tour(stops=it) for it in grown],
        Tour(stops=[oslo, nice], pace="slow"),
    ]
    assert await typed_values(Stop, '{"city": "Oslo", "nights": 2}') == [Stop("Oslo", 2)]


async def test_typed_values_take_work_in_proportion_to_the_answer():
    built = []

    @dataclass
    class Item:
        n: int

        def __post_init__(self):
            built.append(1)

    work = []
    for count in (1000, 4000):
        values = await typed_values(list[Item], json.dumps([{"n": 1}] * count), 40)
        assert len(values[-1]) == count
        work.append(len(built))
        built.clear()
    assert work[1] < 6 * work[0]
