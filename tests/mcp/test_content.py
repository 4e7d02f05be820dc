"""What servers really send: results, odd schemas, resources, prompts and instructions."""

import base64
import json

import pytest

pytest.importorskip("mcp.client")

from tests.mcp.connect import replying
from trio_agents import Agent, AssistantMessage, Image, UserMessage
from trio_agents.testing import ScriptedModel, tool_call

PICTURE = Image(b"\x89PNG" * 100, "image/png")
ENCODED = base64.b64encode(PICTURE.data).decode()
IMAGE = {"type": "image", "data": ENCODED, "mimeType": "image/png"}
LOOK = {"tools/list": {"tools": [{"name": "look", "inputSchema": {"type": "object"}}]}}
BODY = "The gate opens at nine. " * 20


def text(words):
    return {"type": "text", "text": words}


async def execution_of(result):
    async with replying(LOOK | {"tools/call": result}) as server:
        agent = Agent(ScriptedModel(tool_call("look"), "Done."), tools=[server])
        [execution] = (await agent.run("Go")).tool_executions
        [tool] = await server.list_tools()
    assert tool.result_codec.load(tool.result_codec.dump(execution.result)) == execution.result
    return execution


@pytest.mark.parametrize(
    ("texts", "structured"),
    [
        ([json.dumps({"b": "Oslo", "a": 77}, indent=2)], {"a": 77, "b": "Oslo"}),
        (["Oslo"], {"result": "Oslo", "n": 77}),
        (["77", '{"city": "Oslo"}'], {"result": [77, {"city": "Oslo"}]}),
        (["It is in Oslo."], {"id": 77}),
        (["See Oslo.", '{"id": 77}'], {"id": 77}),
        ([f"# Oslo\n{BODY}"], {"id": 77, "page": {"body": BODY}}),
        ([], {"id": 77, "city": "Oslo"}),
    ],
)
async def test_the_model_gets_all_text_and_structure_once(texts, structured):
    execution = await execution_of(
        {"content": [*map(text, texts)], "structuredContent": structured}
    )
    told = execution.message.text
    assert (told.count("Oslo"), told.count("77")) == (1, 1)
    assert told.count(BODY) == (BODY in str(texts))
    assert execution.result == structured


async def test_a_file_goes_once_wherever_it_is_repeated():
    structured = {"url": f"data:image/png;base64,{ENCODED}", "width": 8}
    content = [text(f"Raw: {ENCODED}"), IMAGE]
    for result in ({"content": content, "structuredContent": structured}, {"content": content}):
        message = (execution := await execution_of(result)).message
        assert (
            message.parts[-1] == PICTURE and ENCODED not in message.text and "Raw" in message.text
        )
        assert result.get("structuredContent") in (None, execution.result[0])


@pytest.mark.parametrize(
    ("result", "status"),
    [
        ({"content": [text("Full")], "structuredContent": {"retry": 30}, "isError": True}, "error"),
        ({"error": {"code": -32000, "message": "Full", "data": {"retry": 30}}}, "error"),
        ({"content": [text("Full"), {"type": "video", "retry": 30}]}, "ok"),
        ({"content": [text("Full")], "structuredContent": [{"retry": 30}]}, "ok"),
        ({"structuredContent": {"Full": {"retry": 30}}}, "ok"),
    ],
)
async def test_details_of_errors_and_untidy_results_are_kept(result, status):
    message = (await execution_of(result)).message
    assert message.status == status and "Full" in message.text and '"retry":30' in message.text


COUNT = {"n": {"type": "integer"}}


@pytest.mark.parametrize(
    "odd",
    [
        {"inputSchema": {"properties": COUNT | {"a": True, "b": None}, "required": None}},
        {"inputSchema": {"properties": COUNT | {"a": {"type": "str", "required": True}}}},
        {"inputSchema": {"properties": COUNT | {"a": {"pattern": "(", "anyOf": [1]}}}},
        {"inputSchema": {"properties": COUNT | {"a": {"$ref": "#/gone"}, "b": {"$ref": "urn:x"}}}},
        {"inputSchema": {"properties": COUNT, "$schema": "urn:mine", "type": ["object", "null"]}},
        {"inputSchema": {"allOf": [{"properties": COUNT}]}, "outputSchema": {"type": "array"}},
        {"inputSchema": {"properties": COUNT}, "description": 1, "annotations": [], "icons": 1},
    ],
)
async def test_a_tool_with_an_odd_schema_works_and_is_checked_as_far_as_it_can_be(odd):
    sent = []

    def call(params):
        sent.append(params["arguments"])
        return {"content": []}

    hopeless = [None, {"inputSchema": {}}, {"name": "list", "inputSchema": {"type": "array"}}]
    tools = [{"name": "odd", **odd}, *hopeless, {"name": "bare"}]
    model = ScriptedModel([tool_call("odd", n="1"), tool_call("odd", n=1)], "Done.")
    async with replying({"tools/list": {"tools": tools}, "tools/call": call}) as server:
        await Agent(model, tools=[server]).run("Go")
    assert [spec.name for spec in model.requests[0].tools] == ["odd", "bare"]
    assert sent == [{"n": 1}]


@pytest.mark.parametrize("wanted", [True, False])
async def test_instructions_join_the_system_message(wanted):
    model = ScriptedModel("Hello.")
    async with replying(LOOK | {"says": "Look first."}, instructions=wanted) as server:
        await Agent(model, system="Be kind.", tools=[server]).run("Go")
        assert server.instructions == "Look first."
    assert model.requests[0].messages[0].text == "Be kind." + "\n\nLook first." * wanted


def read(params):
    if params["uri"] != "file:///a":
        return {"error": {"code": -32002, "message": "No such resource"}}
    blob = {"blob": ENCODED, "mimeType": "image/png"}
    return {"contents": [{"uri": "file:///a", **it} for it in ({"text": "Map"}, blob)]}


def resources(params):
    if (params or {}).get("cursor"):
        return {"resources": [{"uri": "file:///b", "name": "b"}]}
    return {"resources": [{"uri": "file:///a", "name": "a"}], "nextCursor": "2"}


async def test_resources():
    replies = LOOK | {"resources/list": resources, "resources/read": read}
    calls = [tool_call("x_list_resources")] + [
        tool_call("x_read_resource", uri=uri) for uri in ("file:///a", "file:///c")
    ]
    async with replying(replies) as server:
        assert [it.name for it in await server.list_resources()] == ["a", "b"]
        assert await server.read_resource("file:///a") == ["Map", PICTURE]
        assert len(await server.list_tools()) == 1
    async with replying(replies, resources=True, prefix="x_") as server:
        result = await Agent(ScriptedModel(calls, "Done."), tools=[server]).run("Go")
    listed, found, absent = [it.message for it in result.tool_executions]
    assert "file:///b" in listed.text and found.parts == ("Map", PICTURE)
    assert absent.status == "error" and "No such resource" in absent.text


async def test_prompts():
    def get(params):
        blocks = [("user", text("Hi")), ("assistant", text("Yes?"))]
        blocks += [("user", text(params["arguments"]["city"])), ("user", IMAGE)]
        return {"messages": [{"role": role, "content": block} for role, block in blocks]}

    replies = LOOK | {"prompts/list": {"prompts": [{"name": "tour"}]}, "prompts/get": get}
    async with replying(replies) as server:
        assert [it.name for it in await server.list_prompts()] == ["tour"]
        assert await server.get_prompt("tour", {"city": "Oslo"}) == [
            UserMessage("Hi"),
            AssistantMessage("Yes?"),
            UserMessage(["Oslo", PICTURE]),
        ]
