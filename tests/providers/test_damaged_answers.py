"""Whatever is wrong inside an answer, the result is a sound response or a `ModelError`."""

import json
import random

import pytest

from tests.providers.test_wire import FOLDERS
from tests.support.protocols import BEDROCK, frame
from tests.support.requests import body_sent, request
from tests.support.server import sse
from tests.support.wire import body_of, cases, client_for
from trio_agents import ModelError, UserMessage
from trio_agents.providers._bedrock.frames import FrameDecoder, text_headers

TRIES = 2
JUNK = [None, 0, -1, True, "", "x", [], [None], {}, {"x": 1}, 1e308, "\ud83d"]


def damage(value, rng):
    """Replace or remove one thing, somewhere inside."""
    if not (isinstance(value, dict | list) and value):
        return
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if isinstance(value[key], dict | list) and value[key] and rng.random() < 0.8:
        damage(value[key], rng)
    elif rng.random() < 0.2:
        del value[key]
    else:
        value[key] = json.loads(json.dumps(rng.choice(JUNK)))


def damaged(protocol, case, rng):
    body = body_of(case)
    if not case["stream"]:
        damage(whole := json.loads(body), rng)
        return json.dumps(whole).encode()
    if protocol is BEDROCK:
        headers, payloads = zip(*FrameDecoder().feed(body), strict=True)
    else:
        payloads = [line[5:] for line in body.splitlines() if line.startswith(b"data: {")]
    events = [json.loads(payload) for payload in payloads]
    damage(rng.choice(events), rng)
    if protocol is BEDROCK:
        return b"".join(map(frame, events, map(text_headers, headers)))
    return b"".join(map(sse, events))


@pytest.mark.parametrize("folder", [folder for folder in FOLDERS if folder != "openai-chat"])
async def test_a_damaged_recording(folder):
    protocol, rng, decoded = FOLDERS[folder], random.Random(0), 0
    for [case] in [it.values for it in cases(folder)] * TRIES:
        if case is None:
            pytest.skip("no recordings")
        if "error" in case["expect"]:
            continue
        async with client_for(case, [damaged(protocol, case, rng)]) as client:
            try:
                async with protocol.open(http_client=client, retries=0).stream(request()) as chunks:
                    response = sum([chunk async for chunk in chunks]).to_response()
            except ModelError:
                continue
        decoded += 1
        assert all(type(call.id) is type(call.name) is str for call in response.tool_calls)
        await body_sent(protocol, request(UserMessage("hi"), response.message, UserMessage("so")))
    assert decoded
