import json

import httpx
import pytest
import trio

from tests.rag.helpers import texts
from tests.support.server import STALL, reply, serve
from tests.support.wire import body_of, cases, client_for
from trio_agents import Agent, AuthenticationError, Listener, ModelError
from trio_agents.rag import CohereReranker, Content, OpenAIEmbeddings, Retrieval, TavilySearch
from trio_agents.testing import ScriptedModel, cancellation_sweep


def replayed(case, requests):
    return {
        "api_key": "k",
        "retries": 0,
        "http_client": client_for(case, [body_of(case)], requests),
    }


def answering(handler):
    return {
        "api_key": "k",
        "http_client": httpx.AsyncClient(transport=httpx.MockTransport(handler)),
    }


async def assert_fails_as_recorded(case, attempt):
    with pytest.raises(ModelError) as caught:
        await attempt
    assert {"status": caught.value.status, "message": caught.value.message} == case["expect"][
        "error"
    ]


@pytest.mark.parametrize("case", cases("openai-embeddings"))
async def test_recorded_embeddings(case):
    sent, expect, requests = case["request"]["body"], case["expect"], []
    given = [sent["input"]] if isinstance(sent["input"], str) else sent["input"]
    dimensions = sent.get("dimensions")
    embedder = OpenAIEmbeddings(sent["model"], dimensions=dimensions, **replayed(case, requests))
    if "error" in expect:
        return await assert_fails_as_recorded(case, embedder.embed(given))
    vectors = await embedder.embed(given)
    assert [len(vector) for vector in vectors] == [expect["dimensions"]] * expect["count"]
    assert [list(v[:4]) for v in vectors] == [pytest.approx(v) for v in expect["first_values"]]
    assert embedder.input_tokens == (expect["input_tokens"] or 0)
    body = json.loads(requests[0].content)
    assert (body["model"], body["input"], body.get("dimensions")) == (
        sent["model"],
        given,
        dimensions,
    )


@pytest.mark.parametrize("case", cases("cohere-rerank"))
async def test_recorded_reranking(case):
    sent, requests = case["request"]["body"], []
    base_url = "http://localhost" + case["request"]["path"].removesuffix("/rerank")
    reranker = CohereReranker(sent["model"], base_url=base_url, **replayed(case, requests))
    contents = [Content(text, id=str(n)) for n, text in enumerate(sent["documents"] or ["x"])]
    if "error" in case["expect"]:
        return await assert_fails_as_recorded(case, reranker(sent["query"], contents))
    found = await reranker(sent["query"], contents)
    scores = [{"index": int(content.id), "relevance_score": content.score} for content in found]
    assert scores == case["expect"]["results"]
    assert requests[0].url.path == case["request"]["path"]
    assert json.loads(requests[0].content)["documents"] == sent["documents"]


@pytest.mark.parametrize("case", cases("tavily"))
async def test_recorded_searches(case):
    requests = []
    found = await TavilySearch(**replayed(case, requests))(case["request"]["body"]["query"])
    assert [
        {"title": c.metadata["heading"], "url": c.source, "content": c.text, "score": c.score}
        for c in found
    ] == case["expect"]["results"]
    assert (requests[0].url.path, requests[0].headers["authorization"]) == ("/search", "Bearer k")


async def test_batches_keep_the_limits_run_at_once_and_come_back_in_order(autojump_clock):
    batches = []

    async def handler(request):
        batches.append(batch := json.loads(request.content)["input"])
        await trio.sleep(2 if "0" in batch else 1)
        data = [{"index": n, "embedding": [float(text)]} for n, text in enumerate(batch)]
        return httpx.Response(200, json={"data": data[::-1]})

    embedder = OpenAIEmbeddings(batch_size=5, batch_tokens=8, concurrency=3, **answering(handler))
    assert await embedder.embed([str(n) for n in range(22)]) == [[n] for n in range(22)]
    assert sorted(map(len, batches)) == [4, 4, 4, 5, 5]
    assert trio.current_time() == 2
    assert await embedder.embed([]) == []


@pytest.mark.parametrize("body", [{"data": []}, {"data": [{"embedding": "AAA="}]}, [], {}])
async def test_a_wrong_reply_is_an_error(body):
    embedder = OpenAIEmbeddings(**answering(lambda request: httpx.Response(200, json=body)))
    with pytest.raises(ModelError, match="not the expected protocol"):
        await embedder.embed(["a"])


async def test_a_reranker_cannot_name_a_passage_that_was_not_sent():
    body = {"results": [{"index": -1, "relevance_score": 1}]}
    reranker = CohereReranker(**answering(lambda request: httpx.Response(200, json=body)))
    with pytest.raises(ModelError, match="not sent"):
        await reranker("q", [Content("a")])


async def test_keys_stay_out_of_errors_and_reprs():
    key = "tvly-0123456789"
    async with (
        serve(reply({"detail": {"error": f"Unauthorized: {key}"}}, 401)) as server,
        TavilySearch(base_url=server.url, api_key=key) as search,
    ):
        with pytest.raises(AuthenticationError, match=r"Unauthorized: \[key\]"):
            await search("x" * 1000 + "?")
    assert key not in repr(search)
    assert len(server.requests[0].json["query"]) <= 400
    assert server.requests[0].json["query"].endswith("?")


def web_and_rerank(request):
    if request.path == "/search":
        return reply({"results": [{"url": url, "content": url} for url in "ab"]})
    assert request.path == "/v2/rerank"
    return reply({"results": [{"index": 1, "relevance_score": 0.5}]})


class Services(Listener):
    def __init__(self):
        self.started, self.ended = [], []

    def on_service_start(self, invocation, kind, name):
        self.started.append((kind, name))

    def on_service_end(self, invocation, kind, name, error):
        self.ended.append((kind, name))


async def test_listeners_see_each_request_end_wherever_it_is_cancelled():
    async def scenario(point):
        listener, result = Services(), None
        async with (
            TavilySearch(base_url=server.url) as search,
            CohereReranker(base_url=server.url) as rerank,
        ):
            retrieval = Retrieval([search], rerank=rerank)
            agent = Agent(ScriptedModel("ok"), retrieval=retrieval, listeners=[listener])
            with point:
                result = await agent.run("q")
        await server.all_closed()
        assert listener.started == listener.ended
        if not point.fired:
            assert texts(result.sources) == ["b"]
            assert listener.ended == [("search", "tavily"), ("rerank", "rerank-v3.5")]

    async with serve(web_and_rerank) as server:
        await cancellation_sweep(scenario)


async def test_cancelling_aborts_the_request():
    async def cancel():
        scope.cancel()

    async with serve([cancel, STALL]) as server, OpenAIEmbeddings(base_url=server.url) as embedder:
        with trio.CancelScope() as scope:
            await embedder.embed(["a"])
        assert scope.cancelled_caught
        await server.all_closed()
