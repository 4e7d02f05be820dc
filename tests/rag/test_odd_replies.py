"""Fields of another type, as fuzzing has found them."""

import pytest

from tests.support.server import reply, serve
from trio_agents import ModelError
from trio_agents.rag import OpenAIEmbeddings, TavilySearch


@pytest.mark.parametrize("odd", [{"content": ["a"]}, {"url": 1}, {"score": "a"}, {"title": {}}])
async def test_a_search_result(odd):
    body = {"results": [{"content": "a", "url": "b", **odd}]}
    async with serve(reply(body)) as server, TavilySearch(base_url=server.url) as search:
        with pytest.raises(ModelError, match="not the expected protocol"):
            await search("a")


async def test_a_vector():
    body = {"data": [{"embedding": [0.5, None]}]}
    async with serve(reply(body)) as server, OpenAIEmbeddings(base_url=server.url) as embedder:
        with pytest.raises(ModelError, match="not the expected protocol"):
            await embedder.embed(["a"])
