"""Partial values: the parser, and reading a stream through it."""

import json
from dataclasses import dataclass
from typing import Literal

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.trips import Ledger
from trio_agents import Agent, OutputError, UsageError
from trio_agents._typing.partial import MAX_DEPTH, PartialJSON
from trio_agents.guardrails import Rewrite
from trio_agents.testing import ScriptedModel, cancellation_sweep, tool_call

SCALARS = (
    st.none()
    | st.booleans()
    | st.integers(-(2**62), 2**62)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text()
    | st.text('"\\u{}[]\n😀é')
)


def containers(items):
    return st.lists(items, max_size=4) | st.dictionaries(st.text(max_size=3), items, max_size=4)


def cut(text, size):
    return [text[at : at + size] for at in range(0, len(text), size)]


def values_of(text, size=1, **options):
    parser = PartialJSON(**options)
    values = [*map(parser.feed, cut(text, size)), parser.flush()]
    return [value for value in values if value is not None]


def leads_to(part, whole):
    if type(part) is not type(whole):
        return False
    if isinstance(part, str):
        return whole.startswith(part)
    if isinstance(part, dict):
        return leads_to([*map(list, part.items())], [*map(list, whole.items())])
    if isinstance(part, list) and part:
        last = len(part) - 1
        return part[:last] == whole[:last] and leads_to(part[last], whole[last])
    return part in (whole, [])


@given(
    containers(st.recursive(SCALARS, containers, max_leaves=10)),
    st.integers(1, 9),
    st.booleans(),
    st.sampled_from([None, 2]),
)
def test_each_value_leads_to_the_next_and_the_last_is_whole(value, size, escaped, indent):
    values = values_of(json.dumps(value, ensure_ascii=escaped, indent=indent), size)
    assert values[-1] == value
    for earlier, later in zip(values, values[1:], strict=False):  # noqa: RUF007
        assert earlier != later
        assert leads_to(earlier, later)


@given(st.text('{}[]",:\\u01 \ntrue<>'), st.integers(1, 5))
def test_any_text_gives_the_same_however_it_is_cut(text, size):
    assert values_of(text, size)[-1:] == values_of(text, 1)[-1:]


def test_strings_grow_and_numbers_wait():
    assert values_of('{"a": "hi", "n": 120, "l": [true]}') == [
        {"a": ""},
        {"a": "h"},
        {"a": "hi"},
        {"a": "hi", "n": 120},
        {"a": "hi", "n": 120, "l": []},
        {"a": "hi", "n": 120, "l": [True]},
    ]


def test_half_a_character_is_never_shown():
    assert values_of(r'["\ud83d\ude00"]') == [[""], ["😀"]]


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    "frame",
    [
        "```json\n%s\n```",
        "\ufeff```JSON\r\n%s\r\n```\r\nAnything {else}?",
        "As [1] says, {name} is:\n  %s",
        '<think>Perhaps {"a": 2}?</think>\n%s',
    ],
)
@pytest.mark.parametrize("value", [{"a": 1}, [1]])
def test_what_surrounds_the_json_is_skipped(frame, value, size):
    assert values_of(frame % json.dumps(value), size) == [value]


@pytest.mark.parametrize("rest", ["oops", '"b" 2', r'"b\u12x4567"', '"b": ' + "9" * 5000, "]"])
def test_a_fault_stops_the_growth(rest):
    assert values_of('{"a": 1, ' + rest + ', "c": {"d": 1}}', 7) == [{"a": 1}]


def test_nesting_stops_at_the_cap():
    [value], depth = values_of("[" * 100_000, 100_000), 1
    while value:
        [value], depth = value, depth + 1
    assert depth == MAX_DEPTH


@pytest.mark.parametrize(("item", "bound"), [("x", 2048), ([0], 64)])
def test_copying_is_linear_in_the_text(item, bound):
    text = json.dumps({"a": item * (40_000 if item == "x" else 10_000)})
    values = values_of(text, 4)
    assert sum(len(value["a"]) for value in values) <= 1.5 * bound * len(text)
    assert values[-1] == json.loads(text)


@dataclass
class Trip:
    city: str
    days: int


TRIP = ['{"city": "Mu', 'nich", "da', 'ys": 3}']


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
