"""Keys that rotate, Entra tokens and Google's credentials, from token servers on loopback."""

import json
import logging
import os
import threading
import time
from types import SimpleNamespace
from urllib.parse import parse_qs

import pytest
import trio

from tests.support.protocols import ANTHROPIC, CHAT, GEMINI, PROTOCOLS
from tests.support.requests import Retries, recording, request
from tests.support.server import STALL, reply, serve
from trio_agents import (
    Agent,
    AuthenticationError,
    BlockingComponentError,
    DefinitionError,
    ModelError,
    Reuse,
    offload,
)
from trio_agents.providers import (
    EntraToken,
    GoogleToken,
    OpenAIChat,
    OpenAIModeration,
    VertexGemini,
    open_model,
)
from trio_agents.rag import OpenAIEmbeddings
from trio_agents.testing import RequestBlockedError, block_requests

each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS, ids=repr)


@pytest.fixture(autouse=True)
def no_real_account(monkeypatch, tmp_path):
    """Nothing may look for a metadata server, or for this machine's own logins."""
    for name in list(os.environ):
        if name.startswith(("AZURE_", "GOOGLE_", "GCLOUD_", "CLOUD_ML", "OPENAI_", "IDENTITY_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "EnvironmentCredential")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))


def keys_of(server):
    names = ("authorization", "x-api-key", "x-goog-api-key", "api-key")
    return [[sent.headers[it] for it in names if it in sent.headers] for sent in server.requests]


@each_protocol
async def test_a_key_that_rotates(protocol):
    def check(sent):
        if "the-first-key" in str(sent.headers) and len(server.requests) > 1:
            keys[0] = "the-second-key"
            return reply({"message": "the-first-key has expired"}, 401, {"retry-after-ms": "1"})
        return protocol.answer("ok")(sent)

    async def current():
        return keys[0] + "\n"

    keys, listener = ["the-first-key"], Retries()
    async with protocol.served(check, api_key=current) as (server, model):
        for _ in range(2):
            await Agent(model, listeners=[listener]).run("go")
    sent = [key.removeprefix("Bearer ") for [key] in keys_of(server)]
    assert sent == ["the-first-key", "the-first-key", "the-second-key"]
    assert [error.message for error, _ in listener.seen] == ["[key] has expired"]


async def test_a_key_function_that_is_wrong():
    async def broken():
        raise OSError("the vault is down")

    with pytest.raises(BlockingComponentError, match="offload"):
        CHAT.open(api_key=lambda: "key")
    refusal = reply({"message": "no"}, 401)
    for function, kind, cause, requests in [
        (broken, AuthenticationError, "raised OSError", 0),
        (offload(lambda: None), DefinitionError, "must be a string", 0),
        (offload(lambda: "a\nb"), AuthenticationError, "line break", 0),
        (offload(lambda: "unchanged"), AuthenticationError, "no", 1),
    ]:
        async with CHAT.served(refusal, api_key=function) as (server, model):
            with pytest.raises(kind, match=cause):
                await model.chat(request())
        assert len(server.requests) == requests


@pytest.mark.parametrize(
    ("protocol", "key", "address"),
    [
        (CHAT, "OPENAI_API_KEY", "OPENAI_BASE_URL"),
        (ANTHROPIC, "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"),
        (GEMINI, "GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL"),
    ],
)
async def test_a_key_goes_to_loopback_only_if_its_variable_says_so(
    protocol, key, address, monkeypatch
):
    monkeypatch.setenv(key, "from-the-environment")
    monkeypatch.setenv("OPENAI_ORG_ID", "from-the-environment")
    async with serve(reply({"message": "who?"}, 401)) as server:
        for named in ("", "http://127.0.0.1:1", server.url):
            monkeypatch.setenv(address, named)
            async with protocol.open(server.url, api_key=None) as model:
                with pytest.raises(AuthenticationError) as caught:
                    await model.chat(request())
            is_sent = "from-the-environment" in str(server.requests[-1].headers)
            assert is_sent == (named == server.url) != hasattr(caught.value, "__notes__")


async def test_openais_organisation_and_project(monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "org-1")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "proj-1")
    async with recording(CHAT, sent := []) as client:
        for options in ({}, {"project": "proj-2"}, {"profile": "groq"}):
            await OpenAIChat("m", api_key="k", http_client=client, **options).chat(request())
    told = [
        (it.headers.get("openai-organization"), it.headers.get("openai-project")) for it in sent
    ]
    assert told == [("org-1", "proj-1"), ("org-1", "proj-2"), (None, None)]
    assert OpenAIModeration(api_key=offload(lambda: "k")).name


async def together(function, *arguments, count=5):
    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(function, *arguments)


async def test_entra_tokens_for_chat_and_embeddings(monkeypatch, caplog):
    identity = pytest.importorskip("azure.identity")
    caplog.set_level(logging.DEBUG)
    issued = {"access_token": "an-entra-token", "expires_on": int(time.time()) + 3600}
    vectors = reply({"data": [{"embedding": [1.0]}]})
    async with serve(reply(issued)) as entra, serve(*[CHAT.answer("ok")] * 5, vectors) as azure:
        # As App Service tells a program where its identity is.
        monkeypatch.setenv("IDENTITY_ENDPOINT", entra.url)
        monkeypatch.setenv("IDENTITY_HEADER", "a-header")
        monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", azure.url)
        with identity.ManagedIdentityCredential() as credential:
            token = EntraToken(credential)
            async with open_model("azure:ours", api_key=token) as model:
                await together(model.chat, request())
            async with OpenAIEmbeddings("ours", profile="azure", api_key=token) as embeddings:
                assert await embeddings.embed(["a"]) == [[1.0]]
    [asked] = entra.requests
    assert "cognitiveservices.azure.com" in asked.path
    assert keys_of(azure) == [["Bearer an-entra-token"]] * 6
    assert azure.requests[-1].path == "/openai/v1/embeddings"
    assert "an-entra-token" not in caplog.text + repr(token)


async def test_azure_with_no_key_looks_for_a_token(monkeypatch):
    pytest.importorskip("azure.identity")
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "https://ours.openai.azure.com")
    async with recording(CHAT, sent := []) as client:
        with pytest.raises(AuthenticationError, match="cannot get an Entra token"):
            await open_model("azure:ours", http_client=client).chat(request())
        monkeypatch.setenv("AZURE_OPENAI_AD_TOKEN", "given")
        await open_model("azure:ours", http_client=client).chat(request())
    assert [it.headers["authorization"] for it in sent] == ["Bearer given"]


class Credential:
    def __init__(self, *lifetimes):
        self.lifetimes, self.threads = list(lifetimes), []

    def get_token(self, scope):
        self.threads.append(threading.current_thread())
        time.sleep(0.02)
        return SimpleNamespace(
            token=f"t{len(self.threads)}", expires_on=time.time() + self.lifetimes.pop(0)
        )


async def test_a_token_is_renewed_off_the_loop_when_it_is_due():
    token = EntraToken(credential := Credential(60, 3600))
    assert [await token() for _ in range(3)] == ["t1", "t2", "t2"]
    assert threading.current_thread() not in credential.threads


async def test_requests_that_wait_together_share_one_failure():
    async def fail():
        with pytest.raises(AuthenticationError, match="Entra"):
            await token()

    token = EntraToken(credential := Credential())
    await together(fail)
    credential.lifetimes.append(3600)
    assert await token() == "t2"


@pytest.fixture
def service_account(monkeypatch, tmp_path):
    pytest.importorskip("google.auth")
    rsa = pytest.importorskip("cryptography.hazmat.primitives.asymmetric.rsa")
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = rsa.generate_private_key(65537, 2048)
    pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()

    def issued_by(server):
        account = {"type": "service_account", "client_email": "a@b.test", "private_key": pem}
        account |= {"token_uri": server.url, "project_id": "shop"}
        monkeypatch.setenv("GOOGLE_CLOUD_QUOTA_PROJECT", "payer")
        (tmp_path / "account.json").write_text(json.dumps(account))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))

    return issued_by


GOOGLE_TOKEN = reply({"access_token": "a-google-token", "expires_in": 3600})


@pytest.mark.parametrize(
    ("protocol", "name", "variable", "path"),
    [
        (
            GEMINI,
            "gemini-3.8-flash",
            "GOOGLE_VERTEX_BASE_URL",
            "/v1beta1/{}/publishers/google/models/gemini-3.8-flash:generateContent",
        ),
        (
            ANTHROPIC,
            "claude-haiku-4-5@20251001",
            "ANTHROPIC_VERTEX_BASE_URL",
            "/v1/{}/publishers/anthropic/models/claude-haiku-4-5@20251001:rawPredict",
        ),
    ],
    ids=["gemini", "claude"],
)
async def test_vertex_with_default_credentials(
    protocol, name, variable, path, service_account, monkeypatch, caplog
):
    caplog.set_level(logging.DEBUG)
    async with serve(GOOGLE_TOKEN) as google, serve(protocol.answer("ok")) as vertex:
        service_account(google)
        monkeypatch.setenv(variable, vertex.url)
        async with open_model(f"vertex:{name}", location="europe-west4") as model:
            with block_requests(), pytest.raises(RequestBlockedError):
                await model.chat(request())
            assert not google.requests
            await together(model.chat, request(reuse=Reuse((1,))))
            assert (await model.chat(request(max_tokens=30_000))).text == "ok"
    [asked], sent = google.requests, vertex.requests[0]
    assert "assertion" in parse_qs(asked.body.decode())
    assert keys_of(vertex) == [["Bearer a-google-token"]] * 6
    assert sent.path == path.format("projects/shop/locations/europe-west4")
    assert sent.headers["x-goog-user-project"] == "payer"
    assert ":stream" in vertex.requests[-1].path
    assert "a-google-token" not in caplog.text
    if protocol is ANTHROPIC:
        assert ("model" in sent.json, sent.json["anthropic_version"]) == (
            False,
            "vertex-2023-10-16",
        )
        assert b"cache_control" in sent.body


@pytest.mark.parametrize(
    ("location", "host"),
    [
        (None, "aiplatform.googleapis.com"),
        ("eu", "aiplatform.eu.rep.googleapis.com"),
        ("us-east5", "us-east5-aiplatform.googleapis.com"),
    ],
)
async def test_vertexs_hosts(location, host):
    async with recording(GEMINI, sent := []) as client:
        model = VertexGemini("m", project="p", location=location, api_key="t", http_client=client)
        await model.chat(request())
    assert sent[0].url.host == host


async def test_what_vertex_lacks_is_named_and_no_token_goes_elsewhere(service_account):
    with pytest.raises(DefinitionError, match="GOOGLE_CLOUD_PROJECT"):
        VertexGemini("m", api_key="t")
    with pytest.raises(DefinitionError, match="location"):
        VertexGemini("m", location="example.test/")
    async with serve(GOOGLE_TOKEN) as google, serve(GEMINI.answer("ok")) as other:
        service_account(google)
        async with VertexGemini("m", project="p", base_url=other.url) as model:
            await model.chat(request())
    assert (keys_of(other), google.requests) == ([[]], [])


async def test_a_call_need_not_wait_for_a_token_server(service_account):
    async def cancel():
        scope.cancel()

    async with serve([cancel, STALL]) as google:
        service_account(google)
        with trio.CancelScope() as scope:
            await GoogleToken()()
    assert scope.cancelled_caught


async def test_a_key_in_the_address_is_sent_but_reaches_no_log_or_error(caplog):
    caplog.set_level(logging.DEBUG)
    async with serve(lambda sent: reply(f"Cannot POST {sent.path}".encode(), 404)) as server:
        address = f"{server.url}/v2?subscription-key=a%2Fgateway-key&api-version=1\n"
        async with OpenAIChat("m", base_url=address, api_key="") as model:
            with pytest.raises(ModelError) as caught:
                await model.chat(request())
    assert "subscription-key=a%2Fgateway-key&" in server.requests[0].path
    for text in (caplog.text, str(caught.value)):
        assert "subscription-key=[key]&api-version=1" in text
        assert "gateway-key" not in text
    assert caught.value.__notes__ == ["The request went to /chat/completions, under base_url."]
