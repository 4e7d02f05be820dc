"""`MCPTools` against the reference server, which is built on the TypeScript SDK."""

import shutil
import subprocess

import pytest

pytest.importorskip("mcp.client")

from trio_agents import Agent, Image, VisibleToolError, events
from trio_agents.mcp import MCPTools, Progress
from trio_agents.testing import ScriptedModel, tool_call


@pytest.fixture
async def server(monkeypatch):
    if (program := shutil.which("mcp-server-everything")) is None:
        pytest.skip("mcp-server-everything is not on PATH")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-ours")
    env = {"GIVEN": "theirs"}
    async with MCPTools.stdio(program, "stdio", env=env, stderr=subprocess.DEVNULL) as server:
        yield server


async def test_every_kind_of_result(server):
    calls = [
        tool_call("get-sum", a=2, b=3),
        tool_call("get-tiny-image"),
        tool_call("get-structured-content", location="Chicago"),
        tool_call("get-resource-links", count=1),
        tool_call("get-resource-reference", resourceType="Blob", resourceId=1),
        tool_call("get-env"),
    ]
    result = await Agent(ScriptedModel(calls, "Done."), tools=[server]).run("Go")
    total, image, weather, links, blob, env = result.tool_executions
    assert "5" in total.result
    [picture] = [part for part in image.message.parts if isinstance(part, Image)]
    assert picture.data.startswith(b"\x89PNG")
    assert "temperature" in weather.result.keys()  # noqa: SIM118
    assert "://" in links.result and "Resource 1" in blob.result
    assert "theirs" in env.result and "sk-ours" not in env.result
    with pytest.raises(VisibleToolError):
        await server.call("get-sum", {"a": "two"})


async def test_progress_and_cancelling(server):
    slow = tool_call("trigger-long-running-operation", duration=60, steps=600)
    seen = []
    async with Agent(ScriptedModel(slow), tools=[server]).stream("Go") as stream:
        async for event in stream:
            if isinstance(event, events.ToolProgress):
                seen.append(event.progress)
                stream.cancel()
    assert seen[0] == Progress(1, 600) and not stream.committed
    assert await server.call("echo", {"message": "alive"}) == "Echo: alive"
