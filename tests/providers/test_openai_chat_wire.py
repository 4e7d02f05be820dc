"""Recorded Chat Completions traffic."""

import pytest

from tests.support.wire import body_of, cases, client_for, splits
from trio_agents import (
    AuthenticationError,
    ChatChunk,
    ChatRequest,
    ContextLengthError,
    ModelError,
    RateLimitError,
    UserMessage,
)
from trio_agents.providers import OpenAIChat
from trio_agents.providers._openai_chat.decoder import ChatDecoder

REQUEST = ChatRequest([UserMessage("hi")])


async def decode(case, pieces):
    async with client_for(case, pieces) as client:
        model = OpenAIChat("m", api_key="k", http_client=client, retries=0)
        if not case["stream"]:
            return await model.chat(REQUEST)
        async with model.stream(REQUEST) as chunks:
            return sum([chunk async for chunk in chunks]).to_response()


@pytest.mark.parametrize("case", cases("openai-chat"))
async def test_a_recording_decodes_at_any_split(case):
    expect, body = case["expect"], body_of(case)
    if b"tool_use_failed" in body:
        for pieces in splits(body):
            [call] = (await decode(case, pieces)).tool_calls
            assert call.arguments == {"invalid_param": "value"}
        return
    if "error" in expect:
        status, message = expect["error"]["status"], expect["error"]["message"]
        kind = {401: AuthenticationError, 429: RateLimitError}.get(status, ModelError)
        for pieces in splits(body):
            with pytest.raises(ModelError) as caught:
                await decode(case, pieces)
            assert (caught.value.status, caught.value.message) == (status, message)
            assert type(caught.value) is (ContextLengthError if status == 400 else kind)
        return
    response, *others = [await decode(case, pieces) for pieces in splits(body)]
    assert others == [response] * len(others)
    assert (response.text, response.thinking) == (expect["text"], expect["thinking"])
    assert response.refusal == expect.get("refusal", "")
    assert response.raw_finish_reason == expect["finish"]
    assert response.usage.input_tokens == (expect["input_tokens"] or 0)
    assert response.usage.output_tokens == (expect["output_tokens"] or 0)
    assert [(c.id, c.name, c.arguments, c.raw_arguments) for c in response.tool_calls] == [
        (c["id"] or "", c["name"], c["arguments"], c.get("arguments_raw", ""))
        for c in expect["tool_calls"]
    ]
    assert ChatChunk.from_response(response).to_response() == response
    if case["stream"]:
        decoder = ChatDecoder()
        for at in range(len(body)):
            decoder.feed(body[at : at + 1])
        decoder.close()
        assert ChatChunk(decoder.take()).to_response().message.parts == response.message.parts
