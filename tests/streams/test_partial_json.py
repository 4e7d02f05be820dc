"""The growing JSON of an answer, however its text is cut."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trio_agents._typing.partial import MAX_DEPTH, PartialJSON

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
