"""Replies that fuzzing, and trying the limits, have found faults with."""

import gzip
import json

import pytest

from tests.support.protocols import CHAT
from tests.support.server import reply
from trio_agents import Agent, CompensationError, ModelError, ToolCall
from trio_agents.testing import ScriptedModel


@pytest.mark.parametrize(("depth", "status"), [(200, "ok"), (201, "error"), (1488, "error")])
async def test_arguments_too_deep_to_write_again_go_back_to_the_model(depth, status):
    async def take(value: object) -> None: ...

    text = '{"value":' + "[" * (depth - 1) + "]" * (depth - 1) + "}"
    agent = Agent(ScriptedModel(ToolCall("1", "take", None, text), "Done."), tools=[take])
    [execution] = (await agent.run("go")).tool_executions
    assert execution.message.status == status


async def test_a_reply_compressed_twice_is_not_unpacked(monkeypatch):
    monkeypatch.setattr("httpx._decoders.GZipDecoder.decode", None)
    body = gzip.compress(gzip.compress(json.dumps(CHAT.whole("a", [])).encode()))
    async with CHAT.served(reply(body, headers={"content-encoding": "gzip, gzip"})) as (_, model):
        with pytest.raises(ModelError, match="compressed more than once"):
            await Agent(model).run("go")


async def test_a_compensation_error_that_names_no_effect_comes_out_as_itself():
    with pytest.raises(CompensationError):
        await Agent(ScriptedModel(CompensationError([]))).run("go")
