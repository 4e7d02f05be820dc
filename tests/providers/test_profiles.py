"""Names, addresses and keys. A mock transport stands for each host."""

import subprocess
import sys

import pytest

from tests.support.protocols import ANTHROPIC, BEDROCK, CHAT, GEMINI, PROTOCOLS, RESPONSES
from tests.support.requests import recording, request
from trio_agents import AuthenticationError, DefinitionError
from trio_agents.providers import OpenAIChat, Profile, open_model

# fmt: off
VENDORS = [
    ("openai:m", RESPONSES, "OPENAI_API_KEY", "https://api.openai.com/v1/responses"),
    ("openai-chat:m", CHAT, "OPENAI_API_KEY", "https://api.openai.com/v1/chat/completions"),
    ("openai-responses:m", RESPONSES, "OPENAI_API_KEY", "https://api.openai.com/v1/responses"),
    ("Anthropic:m", ANTHROPIC, "ANTHROPIC_API_KEY", "https://api.anthropic.com/v1/messages"),
    ("gemini:m", GEMINI, "GEMINI_API_KEY",
     "https://generativelanguage.googleapis.com/v1beta/models/m:generateContent"),
    ("bedrock:a.m-v1:0", BEDROCK, "AWS_BEARER_TOKEN_BEDROCK",
     "https://bedrock-runtime.eu-west-1.amazonaws.com/model/a.m-v1%3A0/converse"),
    ("azure:m", CHAT, "AZURE_OPENAI_API_KEY",
     "https://ours.openai.azure.com/openai/v1/chat/completions"),
    ("azure:gpt-6-sol", RESPONSES, "AZURE_OPENAI_API_KEY",
     "https://ours.openai.azure.com/openai/v1/responses"),
    ("azure-responses:m", RESPONSES, "AZURE_OPENAI_API_KEY",
     "https://ours.openai.azure.com/openai/v1/responses"),
    ("ollama:m:1b", CHAT, "OLLAMA_API_KEY", "http://127.0.0.1:11434/v1/chat/completions"),
    ("llama.cpp:m", CHAT, "LLAMA_API_KEY", "http://127.0.0.1:8080/v1/chat/completions"),
    ("vllm:m", CHAT, "VLLM_API_KEY", "http://127.0.0.1:8000/v1/chat/completions"),
    ("openrouter:a/m", CHAT, "OPENROUTER_API_KEY", "https://openrouter.ai/api/v1/chat/completions"),
    ("groq:m", CHAT, "GROQ_API_KEY", "https://api.groq.com/openai/v1/chat/completions"),
    ("deepseek:m", CHAT, "DEEPSEEK_API_KEY", "https://api.deepseek.com/chat/completions"),
    ("mistral:m", CHAT, "MISTRAL_API_KEY", "https://api.mistral.ai/v1/chat/completions"),
    ("xai:m", CHAT, "XAI_API_KEY", "https://api.x.ai/v1/chat/completions"),
]
# fmt: on


@pytest.fixture
def every_key(monkeypatch):
    for _, _, variable, _ in VENDORS:
        monkeypatch.setenv(variable, f"<{variable}>")
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "https://ours.openai.azure.com/")
    monkeypatch.setenv("AWS_REGION", "eu-west-1")


async def sent_by(spec, protocol, **options):
    async with (
        recording(protocol, sent := []) as client,
        open_model(spec, http_client=client, **options) as model,
    ):
        await model.chat(request())
    keys = [value.split()[-1].strip("<>") for value in sent[0].headers.values() if "<" in value]
    return sent[0], keys


@pytest.mark.parametrize(("spec", "protocol", "variable", "url"), VENDORS)
async def test_each_vendor_gets_its_own_key_and_no_other(every_key, spec, protocol, variable, url):
    sent, keys = await sent_by(spec, protocol)
    assert (str(sent.url), keys) == (url, [variable] * ("127.0.0.1" not in url))
    protocol = CHAT if spec == "openai:m" else protocol  # As on any other host.
    if protocol is not BEDROCK:  # It would sign.
        for host in ("example.test", "notollama.com", "api.openai.com.example.test"):
            assert (await sent_by(spec, protocol, base_url=f"https://{host}/v1"))[1] == []


async def test_an_address_tells_its_vendor(every_key):
    sent, keys = await sent_by("openai:m", CHAT, base_url="https://api.mistral.ai/v1")
    assert keys == ["MISTRAL_API_KEY"]
    assert OpenAIChat("m", base_url=str(sent.url)).profile.name == "mistral"


async def test_the_header_that_holds_the_key(every_key, monkeypatch):
    assert "api-key" in (await sent_by("azure:m", CHAT))[0].headers
    assert "x-api-key" in (await sent_by("anthropic:m", ANTHROPIC))[0].headers
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "token")
    assert (await sent_by("anthropic:m", ANTHROPIC))[0].headers["authorization"] == "Bearer token"


async def test_a_profile_of_ones_own(monkeypatch):
    monkeypatch.setenv("ACME_API_KEY", "<ACME_API_KEY>")
    acme = Profile("acme", "https://acme.test/v2", "ACME_API_KEY", key_header="x-acme")
    sent, keys = await sent_by("openai:m", CHAT, profile=acme)
    assert (sent.url.host, keys, "x-acme" in sent.headers) == ("acme.test", ["ACME_API_KEY"], True)


@pytest.mark.parametrize(
    ("spec", "kind", "cause"),
    [
        ("gpt-4o", DefinitionError, "VENDOR:NAME"),
        ("acme:m", DefinitionError, "anthropic, azure"),
        ("anthropic:", DefinitionError, "VENDOR:NAME"),
        ("anthropic:m", AuthenticationError, "ANTHROPIC_API_KEY"),
        ("groq:m", AuthenticationError, "GROQ_API_KEY"),
        ("azure:m", DefinitionError, "AZURE_OPENAI_ENDPOINT"),
    ],
)
def test_what_is_missing_is_named(spec, kind, cause):
    with pytest.raises(kind, match=cause):
        open_model(spec)


def test_a_region_cannot_change_the_host():
    with pytest.raises(DefinitionError, match="region"):
        open_model("bedrock:m", region="example.test/", api_key="k")


def test_importing_one_provider_loads_no_other_and_no_sdk():
    program = """
import os, sys, trio_agents.providers as providers, trio_agents.providers._http_model
for kind in sys.argv[1:]:
    if not os.fork():
        getattr(providers, kind)
        packages = [m for m, it in sys.modules.items() if hasattr(it, "__path__")]
        sdks = {"botocore", "openai", "anthropic", "google.genai"} & set(sys.modules)
        print(len([m for m in packages if m.startswith("trio_agents.providers.")]) + len(sdks))
        sys.exit()
    os.wait()
"""
    if sys.platform == "win32":
        pytest.skip("needs fork")
    command = [sys.executable, "-c", program, *map(repr, PROTOCOLS)]
    assert subprocess.check_output(command, text=True).split() == ["1"] * 5


@pytest.mark.parametrize(
    "host",
    ["vpce-1.bedrock-runtime.us-east-1.vpce", "bedrock-runtime-fips.us-east-1"],
)
async def test_bedrocks_other_hosts_get_its_token(every_key, monkeypatch, host):
    monkeypatch.setitem(sys.modules, "botocore", None)  # So that nothing looks for credentials.
    _, keys = await sent_by("bedrock:m", BEDROCK, base_url=f"https://{host}.amazonaws.com")
    assert keys == ["AWS_BEARER_TOKEN_BEDROCK"]
