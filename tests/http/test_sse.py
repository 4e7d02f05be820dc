"""Server-sent events, by the standard."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trio_agents import ModelError
from trio_agents._http import sse


def decode(*pieces):
    decoder = sse.SSEDecoder()
    return [(getattr(e, "name", b""), bytes(e)) for piece in pieces for e in decoder.feed(piece)]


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
    assert decode(stream) == [(b"ping", b"a"), (b"", b"b"), (b"", b"c")]


@given(
    st.lists(st.sampled_from([b"data: ", b"data", b"event: ", b"x", b":", b"\n", b"\n\n", b"\r"]))
)
def test_the_split_never_matters(tokens):
    stream = b"".join(tokens)
    assert decode(stream) == decode(*[stream[at : at + 1] for at in range(len(stream))])


def test_an_endless_event_is_refused():
    with pytest.raises(ModelError, match="passes"):
        decode(b"data: ", *[b"x" * 2**20] * 33)


@given(st.lists(st.sampled_from([b"event: a\n", b"data: b\n", b"data: \n", b"id: 1\n", b"\n"])))
def test_the_data_is_the_same_without_names(lines):
    stream = b"event: a\n" + b"".join(lines) + b"\n"
    assert sse.SSEDecoder(names=False).feed(stream) == [data for _, data in decode(stream)]
