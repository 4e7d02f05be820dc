"""Tools whose names or schemas a vendor would refuse."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from tests.support.protocols import ANTHROPIC, CHAT, GEMINI, PROTOCOLS, RESPONSES
from tests.support.requests import body_sent, request
from trio_agents import AssistantMessage, OutputSpec, ToolResultMessage, ToolSpec, UserMessage
from trio_agents.providers._schemas import tool_schema

each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS, ids=repr)
NAMES = [
    "files.read",
    "files/read",
    "files_read",
    "git.log",
    "x" * 70,
    "x" * 71,
    "3d",
    "天气",
    "天空",
]


def values_at(key, value):
    if isinstance(value, list):
        return [found for item in value for found in values_at(key, item)]
    if not isinstance(value, dict):
        return []
    return [value[key]] if key in value else values_at(key, list(value.values()))


@each_protocol
@pytest.mark.parametrize("streamed", [False, True])
async def test_names_are_mapped_on_the_wire_and_back(protocol, streamed):
    def offered(sent):
        return values_at("name", sent.json.get("tools") or sent.json["toolConfig"]["tools"])

    def call_all(sent):
        return protocol.answer(calls=[(name, {"a": 1}) for name in offered(sent)])(sent)

    tools = [ToolSpec(name, "", {"type": "object"}) for name in NAMES]
    limit = 30_000 if streamed else 100
    async with protocol.served(call_all) as (server, model):
        first = await model.chat(request(tools=tools, max_tokens=limit))
        assert [call.name for call in first.tool_calls] == NAMES
        results = [ToolResultMessage(call.id, call.name, "ok") for call in first.tool_calls]
        history = UserMessage("hi"), first.message, *results
        await model.chat(request(*history, tools=tools[::-1], tool_choice="files.read"))
    wire, later = offered(server.requests[0]), server.requests[1]
    assert all(re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_-]{0,63}", name) for name in wire)
    assert (wire[2:4], offered(later)) == (["files_read", "git_log"], wire[::-1])
    assert values_at("name", later.json[protocol.history])[: len(wire)] == wire
    assert "files.read" not in str(later.json)
    assert wire[0] in str(later.json.get("tool_choice") or later.json["toolConfig"])


def nodes(schema):
    yield schema
    for key, value in schema.items():
        if key in ("properties", "$defs", "patternProperties"):
            inner = value.values()
        elif key in ("anyOf", "oneOf", "allOf", "prefixItems"):
            inner = value
        else:
            inner = [value] * (key in ("items", "additionalProperties", "not"))
        yield from (node for it in inner if isinstance(it, dict) for node in nodes(it))


def assert_portable(schema):
    Draft202012Validator.check_schema(schema)
    assert (schema["type"], type(schema["properties"])) == ("object", dict)
    assert not schema.keys() & {"oneOf", "anyOf", "allOf", "enum", "not", "$ref", "$schema"}
    assert all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", key) for key in schema["properties"])
    assert set(schema.get("required", ())) <= schema["properties"].keys()
    for node in nodes(schema):
        assert "array" not in node.get("type", "") or isinstance(node["items"], dict)
        assert re.fullmatch(r"\^.*\$", node.get("pattern", "^$"))
        if "$ref" in node:
            assert len(node) == 1
            assert node["$ref"].removeprefix("#/$defs/") in schema["$defs"]


def having(**properties):
    return {"type": "object", "properties": properties}


TEXT = {"type": "string", "description": "kept"}
# Each with an instance that fits it.
ODD = [
    ({}, {}),
    ({"oneOf": [having(a=TEXT) | {"required": ["a"]}, having(b=TEXT)]}, {"b": "x"}),
    ({"allOf": [having(a=TEXT), {"$ref": "#/$defs/B"}], "$defs": {"B": having(b=TEXT)}}, {"b": ""}),
    ({"$ref": "#/definitions/A", "definitions": {"A": having(a=TEXT)}}, {"a": "x"}),
    (having(a={"type": "array"}, b={"type": ["array", "null"]}, c=TEXT), {"a": [1, "x"]}),
    (having(a={"type": "array", "items": [TEXT, {"type": "integer"}]}), {"a": ["x", 1]}),
    (having(a=TEXT, b={"$ref": "#/properties/a"}, c={"$ref": "#"}), {"b": "x", "c": {"a": "y"}}),
    (having(a={"$ref": "https://a.test/s.json", "description": "kept"}), {"a": 1}),
    (having(a=TEXT | {"required": True}, b={"type": "any"}, c=True, d=False), {"a": "x", "b": 1}),
    (having(a=TEXT, n={"minimum": 0, "exclusiveMinimum": True}) | {"required": None}, {"n": 1}),
    (having(a=TEXT | {"pattern": r"^\p{L}+$"}) | {"required": ["a", "z"]}, {"a": "é", "z": 1}),
    (having(a=TEXT | {"pattern": "[a-z]"}), {"a": "1a1"}),
    (having(**{"$filter": TEXT}) | {"additionalProperties": False}, {"$filter": "x"}),
]


@pytest.mark.parametrize(("schema", "instance"), ODD)
async def test_an_odd_schema_is_sent_in_a_form_that_vendors_take(schema, instance):
    before = json.dumps(schema)
    [tool] = (await body_sent(ANTHROPIC, request(tools=[ToolSpec("f", "", schema)])))["tools"]
    assert_portable(sent := tool["input_schema"])
    Draft202012Validator(sent).validate(instance)
    assert ("kept" in json.dumps(sent), json.dumps(schema)) == ("kept" in before, before)


@each_protocol
async def test_every_protocol_sends_that_form(protocol):
    body = await body_sent(protocol, request(tools=[ToolSpec("f", "", ODD[4][0])]))
    assert values_at("items", body) == [{}, {}]


async def test_an_ordinary_schema_is_sent_as_it_is():
    schema = having(a={"$ref": "#/$defs/A"}, größe=TEXT) | {"$defs": {"A": having(b=TEXT)}}
    [tool] = (await body_sent(CHAT, request(tools=[ToolSpec("f", "", schema)])))["tools"]
    assert tool["function"]["parameters"] == schema


async def test_a_schema_that_refers_to_itself_without_end():
    tools = [ToolSpec("f", "", {"allOf": [{"$ref": "#"}]})]
    assert_portable((await body_sent(ANTHROPIC, request(tools=tools)))["tools"][0]["input_schema"])


KEYWORDS = st.sampled_from(
    [
        *("type", "properties", "items", "prefixItems", "required", "enum", "$ref", "$defs"),
        *("oneOf", "anyOf", "allOf", "not", "minimum", "exclusiveMinimum", "multipleOf"),
        *("description", "pattern", "additionalProperties", "patternProperties", "a", "$b"),
        *("dependentRequired", "dependencies", "minContains", "$comment", "$dynamicRef"),
    ]
)
WORDS = ["object", "array", "string", "a", "(", "#/$defs/a", "#/properties/a", "#/oneOf/0"]
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 1) | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYWORDS, inner, max_size=5),
    max_leaves=25,
)


@given(st.dictionaries(KEYWORDS, JUNK, max_size=6))
def test_any_json_becomes_a_portable_schema(junk):
    for schema in (junk, having(a=junk)):
        assert_portable(tool_schema(schema, plain_keys=True))


@pytest.mark.parametrize(
    ("protocol", "options"),
    [*[(it, {}) for it in PROTOCOLS], (CHAT, {"name": "qwen3"}), (RESPONSES, {"name": "qwen3"})],
    ids=repr,
)
async def test_a_description_beside_a_reference_reaches_the_model(protocol, options):
    schema = having(
        level={"$ref": "#/$defs/Level", "description": "High only if it is down"},
        owner={"$ref": "#/$defs/Person", "description": "Who is on call"},
    )
    level = {"type": "string", "enum": ["low", "high"], "description": "A level"}
    schema["$defs"] = {"Level": level, "Person": having(name=TEXT)}
    history = UserMessage("hi"), AssistantMessage("Yes?"), UserMessage("A ticket")
    body = await body_sent(protocol, request(*history, output=OutputSpec("a", schema)), **options)
    # A grammar is not shown to the model.
    seen = json.dumps(body[protocol.history] if options else body)
    assert all(it in seen for it in ("High only", "Who is on call", "A level", "kept"))
    if protocol is GEMINI:
        assert_portable(body["generationConfig"]["responseJsonSchema"])
