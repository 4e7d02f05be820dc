"""Unions of records that look alike take work in proportion to the value."""

from dataclasses import dataclass

import pytest

from trio_agents import Tool, ToolArgumentsError, ToolCall


@dataclass
class Add:
    inner: "Add | Negate | None"
    by: int


@dataclass
class Negate:
    inner: "Add | Negate | None"
    by: str


def evaluate(term: Add | Negate, names: dict[str, int] | None = None): ...


def converted(**arguments):
    return Tool(evaluate).convert(ToolCall("1", "evaluate", arguments))


def chain(depth, last):
    return {"inner": chain(depth - 1, last), "by": str(depth)} if depth else last


def test_records_that_look_alike_do_not_double_the_work_at_each_level():
    term = converted(term=chain(50, {"inner": None, "by": 0}))["term"]
    for depth in range(50, 0, -1):
        assert (type(term), term.by) == (Negate, str(depth))
        term = term.inner
    assert term == Add(None, 0)


def test_nor_does_a_fault_at_the_bottom_of_them():
    with pytest.raises(ToolArgumentsError, match=r"\$\.term(\.inner){50}\.by: expected"):
        converted(term=chain(50, {"inner": None, "by": []}))


def test_one_conversion_remembers_nothing_of_another():
    term = chain(2, None)
    converted(term=term)
    term["inner"]["by"] = 7
    assert converted(term=term)["term"].inner == Add(None, 7)


def test_a_long_key_is_not_sent_back_whole():
    with pytest.raises(ToolArgumentsError, match=r"\$\.names\.k+\.\.\.k+: expected int") as caught:
        converted(term=chain(1, None), names={"k" * 100_000: "one"})
    assert len(str(caught.value)) < 1100
