"""Chunks, serialised messages and the public names."""

import importlib
import pickle
import pkgutil
import subprocess
import sys
from functools import reduce
from operator import add

import pytest
from hypothesis import given
from hypothesis import strategies as st

import trio_agents
from trio_agents import (
    AssistantMessage,
    ChatChunk,
    Citation,
    DefinitionError,
    Document,
    FormatError,
    Image,
    IncompleteAnswerError,
    Limits,
    ModelSettings,
    ProviderPart,
    RateLimitError,
    SystemMessage,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    Usage,
    UserMessage,
    messages_from_json,
    messages_to_json,
)
from trio_agents._vocabulary.assembly import CallDraft
from trio_agents._vocabulary.json import dumps, loads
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


def test_half_a_surrogate_pair_is_read_and_never_sent():
    assert loads(dumps(loads(rb'["\ud83d", "\ud83d\ude00"]'))) == ["\ufffd", "\U0001f600"]
    for bad in (b"NaN", b"[" * 100_000):
        with pytest.raises(ValueError, match=r"JSON|Expecting"):
            loads(bad)


VERSION_1 = """{"version":1,"messages":[{"role":"system","text":"s"},{"role":"user","parts":["u",
{"type":"image","base64":"AP8=","media_type":"image/png"},
{"type":"document","media_type":"","url":"https://example.com/a","name":"a"}]},
{"role":"assistant","parts":[{"type":"thinking","text":"t","signature":"g","extra":{"a":1}},
{"type":"text","text":"x","citations":[{"url":"u","title":"t","quote":"q"}]},
{"type":"provider","data":{"b":2}},{"type":"tool_call","id":"1","name":"f","raw":"{"},
{"type":"tool_call","id":"2","name":"f","arguments":{"c":null}}],"provider":"p","interrupted":true},
{"role":"tool","parts":["r"],"call_id":"1","name":"f","status":"undone"}]}""".replace("\n", "")


def test_format_version_1_keeps_opening():
    files = [Image(b"\0\xff", "image/png"), Document(url="https://example.com/a", name="a")]
    parts = [
        Thinking("t", "g", {"a": 1}),
        Text("x", (Citation("u", "t", "q"),)),
        ProviderPart({"b": 2}),
        ToolCall("1", "f", None, "{"),
        ToolCall("2", "f", {"c": None}),
    ]
    messages = [
        SystemMessage("s"),
        UserMessage(["u", *files]),
        AssistantMessage(parts, provider="p", interrupted=True),
        ToolResultMessage("1", "f", "r", "undone"),
    ]
    for saved in (VERSION_1, VERSION_1.encode("utf-8-sig"), VERSION_1.encode("utf-16")):
        assert messages_from_json(saved) == messages
    assert messages_to_json(messages) == VERSION_1


@pytest.mark.parametrize(
    "text", ["", "[]", '{"version":2,"messages":[]}', '{"version":1,"messages":[{"role":"x"}]}']
)
def test_other_json_is_refused(text):
    with pytest.raises(FormatError):
        messages_from_json(text)


def test_a_file_is_typed_by_its_extension_in_any_case(tmp_path):
    (tmp_path / "SCAN.PDF").write_bytes(b"%PDF")
    assert Document.from_path(tmp_path / "SCAN.PDF").media_type == "application/pdf"


@pytest.mark.parametrize("limit", [{"rounds": 0}, {"grace": -1}, {"buffer": 1.5}, {"rounds": None}])
def test_a_senseless_limit_is_refused(limit):
    with pytest.raises(DefinitionError):
        Limits(**limit)


def test_errors_survive_pickling_and_settings_hide_headers():
    for error in (RateLimitError("slow", status=429), IncompleteAnswerError("half", "length")):
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
    assert "sk-" not in repr(ModelSettings(extra_headers={"x-api-key": "sk-1"}))


@pytest.mark.parametrize(
    "name",
    ["", *(f".{m.name}" for m in pkgutil.iter_modules(trio_agents.__path__) if m.name[0] != "_")],
)
def test_every_public_name_exists(name):
    try:
        module = importlib.import_module(f"trio_agents{name}")
        names = [getattr(module, public) for public in module.__all__]
    except trio_agents.MissingExtraError:
        pytest.skip("needs an extra")
    assert names


def test_importing_loads_no_provider_and_no_extra():
    code = "import sys, trio_agents; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"httpx", "pydantic", "sqlite3", "numpy", "trio_agents.providers"}
