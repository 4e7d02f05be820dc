"""Replies that are compressed."""

import gzip
import json

import pytest

from tests.support.protocols import CHAT
from tests.support.server import reply
from trio_agents import Agent, ModelError


async def test_a_reply_compressed_twice_is_not_unpacked(monkeypatch):
    monkeypatch.setattr("httpx._decoders.GZipDecoder.decode", None)
    body = gzip.compress(gzip.compress(json.dumps(CHAT.whole("a", [])).encode()))
    async with CHAT.served(reply(body, headers={"content-encoding": "gzip, gzip"})) as (_, model):
        with pytest.raises(ModelError, match="compressed more than once"):
            await Agent(model).run("go")
