"""A test under a library that mocks httpx never reaches the server."""

import importlib.util
import sys

import pytest
import trio

from tests.support.server import reply, serve

PROGRAM = """
import sys
from trio_agents import Agent
from trio_agents.providers import OpenAIChat

agent = Agent(OpenAIChat("m", base_url=sys.argv[1], api_key="", retries=0))
import {}
with {}:
    agent.run_sync("Hi")
"""


@pytest.mark.parametrize(
    ("library", "block", "refusal"),
    [
        ("respx", "respx.mock", "not mocked"),
        ("vcr", "vcr.use_cassette('none.yaml', record_mode='none')", "CannotOverwrite"),
    ],
)
async def test_it_sees_the_request(library, block, refusal):
    if importlib.util.find_spec(library) is None:  # Importing it would change other tests.
        pytest.skip(f"needs {library}")
    async with serve(reply({})) as server:
        command = [sys.executable, "-c", PROGRAM.format(library, block), server.url]
        done = await trio.run_process(command, capture_stderr=True, check=False)
    assert refusal in done.stderr.decode()
    assert server.requests == []
