"""Server-sent events, by the standard."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trio_agents import ModelError
from trio_agents._http import sse


def decode(*pieces):
    decoder = sse.SSEDecoder()
    return [event for piece in pieces for event in decoder.feed(piece)]


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize(
    ("stream", "expected"),
    [
        (b"data: a\n\ndata: b\n\n", [b"a", b"b"]),
        (b"\xef\xbb\xbfdata:a\n\n", [b"a"]),
        (b"data:  a \n\n", [b" a "]),
        (b"data: a\ndata\ndata: b\n\n", [b"a\n\nb"]),
        (b": comment\n\n\n\nid: 1\nretry: 5\nother\ndata: a\n: more\n\n", [b"a"]),
        (b"data: \n\ndata\n\nevent: x\n\ndata: a\n\n", [b"a"]),
        ("data: a\u2028b\x85c\n\n".encode(), ["a\u2028b\x85c".encode()]),
        (b"data: a\n\ndata: cut off\n", [b"a"]),
    ],
)
def test_at_every_split(stream, expected, end):
    stream = stream.replace(b"\n", end)
    for at in range(len(stream) + 1):
        assert decode(stream[:at], stream[at:]) == [(b"", data) for data in expected]


def test_a_name_belongs_to_one_event():
    stream = b"event: ping\ndata: a\n\ndata: b\n\nevent: message\ndata: c\n\n"
    assert decode(stream) == [(b"ping", b"a"), (b"", b"b"), (b"message", b"c")]


@given(
    st.lists(st.sampled_from([b"data: ", b"data", b"event: ", b"x", b":", b"\n", b"\n\n", b"\r"]))
)
def test_the_split_never_matters(tokens):
    stream = b"".join(tokens)
    assert decode(stream) == decode(*[stream[at : at + 1] for at in range(len(stream))])


@pytest.mark.parametrize("piece", [b"x" * 2**20, b"x" * 2**20 + b"\ndata: "])
def test_an_endless_event_is_refused(piece):
    with pytest.raises(ModelError, match="passes"):
        decode(b"data: ", *[piece] * 33)


def test_comments_count_towards_no_event():
    assert decode(*[b":" + b"x" * 2**20 + b"\n"] * 33, b"data: a\n\n") == [(b"", b"a")]
