"""The example application, on a scripted server."""

import pytest
import trio

pytest.importorskip("hypercorn")
pytest.importorskip("semantic_text_splitter")

from tests.support.desk import visit
from tests.support.openai_chat import answer, delta
from tests.support.server import STALL, chunked, serve


def refund(number):
    return answer(calls=[("refund_order", {"number": number})])


def quote_the_passages(request):
    return answer(str(request.json["messages"][-1]["content"]))(request)


async def test_a_day_at_the_desk(tmp_path):
    answers = []

    def respond(request):
        last = request.json["messages"][-1]
        if last["role"] == "tool":
            answers.append(last)
            slow = len(answers) <= 2  # The one that is stopped, and the one that is killed.
            return chunked(delta(content="..."), STALL) if slow else answer("Done.")(request)
        if str(last["content"]).startswith("Refund"):
            return refund(int(last["content"][-5:-1]))(request)
        if str(last["content"]).startswith("List"):
            return answer(calls=[("list_orders", {})])(request)
        if "tools" in request.json:
            return answer(calls=[("ask_policy", {"task": "What does shipping cost?"})])(request)
        return quote_the_passages(request)

    async with serve(respond) as server:
        assert "4 euros" in await trio.to_thread.run_sync(visit, server.url, tmp_path)
