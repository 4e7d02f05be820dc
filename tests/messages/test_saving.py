"""Messages as JSON, their files, and errors that cross a process."""

import pickle

import pytest

from trio_agents import (
    AssistantMessage,
    Citation,
    Document,
    FormatError,
    Image,
    IncompleteAnswerError,
    ModelSettings,
    ProviderPart,
    RateLimitError,
    SystemMessage,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    messages_from_json,
    messages_to_json,
)
from trio_agents._vocabulary.json import dumps, loads

VERSION_1 = """{"version":1,"messages":[{"role":"system","text":"s"},{"role":"user","parts":["u",
{"type":"image","base64":"AP8=","media_type":"image/png"},
{"type":"document","media_type":"","url":"https://example.com/a","name":"a"}]},
{"role":"assistant","parts":[{"type":"thinking","text":"t","signature":"g","extra":{"a":1}},
{"type":"text","text":"x","citations":[{"url":"u","title":"t","quote":"q"}]},
{"type":"provider","data":{"b":2}},{"type":"tool_call","id":"1","name":"f","raw":"{"},
{"type":"tool_call","id":"2","name":"f","arguments":{"c":null}}],"provider":"p","interrupted":true},
{"role":"tool","parts":["r"],"call_id":"1","name":"f","status":"undone"}]}""".replace("\n", "")


def test_half_a_surrogate_pair_is_read_and_never_sent():
    assert loads(dumps(loads(rb'["\ud83d", "\ud83d\ude00"]'))) == ["\ufffd", "\U0001f600"]
    for bad in (b"NaN", b"[" * 100_000):
        with pytest.raises(ValueError, match=r"JSON|Expecting"):
            loads(bad)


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


def test_errors_survive_pickling_and_settings_hide_headers():
    for error in (RateLimitError("slow", status=429), IncompleteAnswerError("half", "length")):
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
    assert "sk-" not in repr(ModelSettings(extra_headers={"x-api-key": "sk-1"}))
