"""Recorded provider traffic, which is kept outside the project."""

import base64
import json
import random
from pathlib import Path

import httpx
import pytest

SHARED = Path(__file__).parents[3] / "shared"


def cases(protocol):
    """Each recording as a pytest parameter, or one that skips if there are none."""
    files = sorted((SHARED / "wire" / protocol).glob("*.json"))
    found = [pytest.param(json.loads(file.read_bytes()), id=file.stem) for file in files]
    return found or [pytest.param(None, marks=pytest.mark.skip("no recordings"))]


def case_named(protocol, name):
    file = SHARED / "wire" / protocol / f"{name}.json"
    if not file.exists():
        pytest.skip("no recordings")
    return json.loads(file.read_bytes())


def body_of(case):
    response = case["response"]
    if "body" in response:
        return response["body"].encode()
    return base64.b64decode(response["body_base64"])


def splits(data):
    """The bytes whole, and cut at random into small and large pieces."""
    yield [data]
    for seed, largest in enumerate((max(len(data) // 400, 2), 700)):
        rng, pieces, at = random.Random(seed), [], 0
        while at < len(data):
            pieces.append(data[at : (at := at + rng.randint(1, largest))])
        yield pieces


def replaying(pieces, status=200, headers=None, requests=None):
    """An httpx client that answers each request with these pieces."""

    async def body():
        for piece in pieces:
            yield piece

    def answer(request):
        if requests is not None:
            requests.append(request)
        return httpx.Response(status, headers=headers, content=body())

    return httpx.AsyncClient(transport=httpx.MockTransport(answer))


def client_for(case, pieces, requests=None):
    response = case["response"]
    headers = {"content-type": response["content_type"], "retry-after": response.get("retry_after")}
    return replaying(pieces, response["status"], {k: v for k, v in headers.items() if v}, requests)
