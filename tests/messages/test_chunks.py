"""Chunks add up to a response, however it was split."""

from functools import reduce
from operator import add

from hypothesis import given
from hypothesis import strategies as st

from trio_agents import ChatChunk, Usage
from trio_agents._vocabulary.assembly import CallDraft
from trio_agents._vocabulary.json import dumps
from trio_agents.deltas import Finish, PartialThinking, ThinkingEnd, ToolCallDelta

texts = st.text('ab{}"\\\n', max_size=6)


deltas = st.one_of(
    texts,
    st.builds(PartialThinking, texts),
    st.builds(ThinkingEnd, texts),
    st.builds(ToolCallDelta, st.integers(0, 1), texts),
    st.builds(Usage, st.integers(0, 9)),
    st.just(Finish()),
)


chunks = st.builds(ChatChunk, st.lists(deltas, max_size=4))


@given(chunks, chunks, chunks)
def test_adding_is_associative_and_changes_no_operand(a, b, c):
    before = [list(chunk.deltas) for chunk in (a, b, c)]
    assert (a + b) + c == a + (b + c)
    assert ((a + b) + c).to_response() == (a + (b + c)).to_response()
    assert [list(chunk.deltas) for chunk in (a, b, c)] == before


def cut(text, data):
    points = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=6)))
    return [text[start:end] for start, end in zip([0, *points], [*points, len(text)], strict=True)]


@given(texts, texts, texts, st.data())
def test_any_split_sums_to_the_whole(thinking, text, value, data):
    def answer(split):
        arguments = split(dumps({"a": value}).decode())
        return [
            *map(PartialThinking, split(thinking)),
            *split(text),
            *[ToolCallDelta(0, piece, "id", "name") for piece in arguments],
            *[Usage(5, 1), Usage(5, 2), Finish()],
        ]

    whole = ChatChunk(answer(lambda text: [text])).to_response()
    assert sum(ChatChunk([d]) for d in answer(lambda text: cut(text, data))).to_response() == whole
    assert (whole.text, whole.thinking, whole.usage) == (text, thinking, Usage(5, 2))


@given(
    st.dictionaries(texts, texts | st.dictionaries(texts, texts, max_size=2), max_size=3), st.data()
)
def test_arguments_are_whole_at_their_end_and_not_before(arguments, data):
    draft, text, fed = CallDraft(), dumps(arguments).decode(), 0
    for piece in cut(text, data):
        draft.add(ToolCallDelta(0, piece))
        fed += len(piece)
        assert draft.is_whole() == (fed == len(text))


def test_a_long_sum_copies_nothing_and_does_not_recurse():
    total = reduce(add, [ChatChunk("x")] * 100_000)
    assert not total._deltas
    assert total.to_response().text == "x" * 100_000
