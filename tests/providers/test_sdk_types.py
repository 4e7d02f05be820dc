"""Our requests, held to the request types of each vendor's own SDK."""

import collections.abc
import functools
import json
import types
import typing
from contextlib import suppress

import pytest
import typing_extensions

from tests.providers.test_wire import FOLDERS, chunk_of
from tests.support.protocols import ANTHROPIC, BEDROCK, CHAT, GEMINI, RESPONSES
from tests.support.requests import WEATHER, body_sent, request
from tests.support.server import reply
from tests.support.wire import cases
from trio_agents import (
    AssistantMessage,
    Document,
    Image,
    OutputSpec,
    ProviderPart,
    Reuse,
    SystemMessage,
    Text,
    ToolCall,
    ToolResultMessage,
    UnsupportedFeatureError,
    UserMessage,
)


@functools.cache
def fields_of(kind):
    return typing_extensions.get_type_hints(kind, include_extras=True)


def fits(value, kind):
    """Unlike pydantic, this refuses unknown keys and looks inside an `Iterable`."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Required, typing.NotRequired, typing.Annotated):
        return fits(value, arguments[0])
    if origin in (typing.Union, types.UnionType):
        return any(fits(value, option) for option in arguments)
    if origin is typing.Literal:
        return value in arguments
    if hasattr(kind, "__value__"):
        return fits(value, kind.__value__)
    if typing_extensions.is_typeddict(kind):
        fields = fields_of(kind)
        required = {key for key, it in fields.items() if typing.get_origin(it) is typing.Required}
        return (
            isinstance(value, dict)
            and required <= value.keys() <= fields.keys()
            and all(fits(inner, fields[key]) for key, inner in value.items())
        )
    if origin in (dict, collections.abc.Mapping):
        return isinstance(value, dict) and all(fits(it, arguments[1]) for it in value.values())
    if origin is not None:
        return isinstance(value, list) and all(fits(item, arguments[0]) for item in value)
    return isinstance(value, int | float if kind is float else kind)


def unstreamed(body):
    return {key: value for key, value in body.items() if not key.startswith("stream")}


def check_chat(body):
    module = pytest.importorskip("openai.types.chat.completion_create_params")
    assert fits(unstreamed(body), module.CompletionCreateParamsNonStreaming), body


def check_responses(body):
    module = pytest.importorskip("openai.types.responses.response_create_params")
    assert fits(unstreamed(body), module.ResponseCreateParamsNonStreaming), body


def check_messages(body):
    module = pytest.importorskip("anthropic.types.message_create_params")
    # The SDK has dropped these, which only the older models take.
    body = {key: value for key, value in body.items() if key not in ("temperature", "top_p")}
    assert fits(unstreamed(body), module.MessageCreateParamsNonStreaming), body


def check_gemini(body):
    sdk = pytest.importorskip("google.genai.types")
    kinds = {"contents": sdk.Content, "systemInstruction": sdk.Content, "tools": sdk.Tool}
    kinds |= {"toolConfig": sdk.ToolConfig, "generationConfig": sdk.GenerationConfig}
    for key, value in body.items():
        for item in value if isinstance(value, list) else [value]:
            kinds[key].model_validate_json(json.dumps(item))


@functools.cache
def converse_shape():
    pytest.importorskip("botocore", "1.45")  # Older service models lack fields that we send.
    session = pytest.importorskip("botocore.session").Session()
    return session.get_service_model("bedrock-runtime").operation_model("Converse").input_shape


def check_converse(body):
    validate = pytest.importorskip("botocore.validate")
    validate.validate_parameters({"modelId": "m", **body}, converse_shape())


CHECKS = {CHAT: check_chat, RESPONSES: check_responses, ANTHROPIC: check_messages}
CHECKS |= {GEMINI: check_gemini, BEDROCK: check_converse}
MODELS = [(protocol, {}) for protocol in CHECKS] + [
    (RESPONSES, {"name": "gpt-6-luna", "profile": "openai"}),
    (CHAT, {"name": "gpt-5.2", "profile": "openai"}),
    (ANTHROPIC, {"name": "claude-opus-5", "citations": True}),
    (ANTHROPIC, {"name": "claude-3-7-sonnet-latest"}),
    (GEMINI, {"name": "gemini-2.5-flash"}),
    (BEDROCK, {"name": "us.amazon.nova-2-lite-v1:0", "citations": True}),
]

FILES = [
    Image(b"x", "image/png"),
    Document(b"x", "application/pdf", name="a.pdf"),
    Document(b"x", "text/markdown"),
]
HISTORY = [
    SystemMessage("Be brief."),
    UserMessage(["Look.", *FILES]),
    AssistantMessage(
        [Text("Wait."), ToolCall("a", "weather", {"city": "Ulm"}), ToolCall("b", "f")]
    ),
    ToolResultMessage("a", "weather", ["Rain.", *FILES]),
    ToolResultMessage("b", "f", "", "undone"),
    UserMessage("And now?"),
]
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
REQUESTS = [
    request(*HISTORY, tools=[WEATHER], **settings)
    for settings in [
        {"temperature": 0.5, "max_tokens": 100},
        {"top_p": 0.9},
        {"reuse": Reuse((2, 5), "key"), "cache_ttl": 3600},
        {"stop": ["END"]},
        {"cache": True},
        {"parallel_tool_calls": False},
        {"output": OutputSpec("answer", SCHEMA, strict=True)},
        *({"tool_choice": it} for it in ("auto", "none", "required", "weather")),
        *({"reasoning": it} for it in ("none", "minimal", "high", "xhigh", 2000)),
    ]
] + [
    request(UserMessage([kind(url=f"{scheme}://files.test/a.{suffix}")]))
    for kind, suffix in [(Image, "jpg"), (Document, "pdf")]
    for scheme in ("https", "s3")
]


@pytest.mark.parametrize(("protocol", "options"), MODELS, ids=str)
async def test_every_feature(protocol, options):
    checked = 0
    for asked in REQUESTS:
        with suppress(UnsupportedFeatureError):
            CHECKS[protocol](await body_sent(protocol, asked, **options))
            checked += 1
    assert checked >= len(REQUESTS) - 5


@pytest.mark.parametrize("folder", [folder for folder in FOLDERS if folder != "openai-chat"])
async def test_recorded_answers_as_history(folder):
    protocol, checked = FOLDERS[folder], 0
    for [case] in (it.values for it in cases(folder)):
        if case is None:
            pytest.skip("no recordings")
        if "error" not in case["expect"]:
            message = (await chunk_of(folder, case)).to_response().message
            # A provider's own blocks go back as they came, whatever this SDK knows of them.
            parts = [part for part in message.parts if not isinstance(part, ProviderPart)]
            history = UserMessage("hi"), AssistantMessage(parts, provider=message.provider)
            CHECKS[protocol](await body_sent(protocol, request(*history, UserMessage("and?"))))
            checked += 1
    assert checked > 20


@pytest.mark.parametrize("protocol", CHECKS, ids=repr)
async def test_the_checks_can_fail(protocol):
    body = await body_sent(protocol, request())
    CHECKS[protocol](body)
    body[protocol.history][0]["unheard_of"] = 1
    with pytest.raises(Exception, match="unheard_of"):
        CHECKS[protocol](body)


def output_types(module, name):
    found = getattr(pytest.importorskip(module), name)
    while typing.get_origin(found) is typing.Annotated:
        found = typing.get_args(found)[0]
    return {it.model_fields["type"].annotation.__args__[0]: it for it in typing.get_args(found)}


@pytest.mark.parametrize(
    ("protocol", "module", "name", "field"),
    [
        (RESPONSES, "openai.types.responses", "ResponseOutputItem", "output"),
        (ANTHROPIC, "anthropic.types", "ContentBlock", "content"),
    ],
    ids=["responses", "anthropic"],
)
async def test_every_provider_side_block_of_the_sdk_goes_back_whole(protocol, module, name, field):
    ours = {"message", "reasoning", "function_call", "text", "tool_use"}
    kinds = output_types(module, name)
    blocks = [
        {it.alias or key: f"{kind}.{key}" for key, it in kinds[kind].model_fields.items()}
        | {"type": kind}
        for kind in sorted(kinds.keys() - ours)
        if "thinking" not in kind
    ]
    assert len(blocks) > 5
    async with protocol.served(reply(protocol.whole("", []) | {field: blocks})) as (server, model):
        first = await model.chat(request())
        await model.chat(request(UserMessage("hi"), first.message))
    sent = server.requests[1].json[protocol.history][1:]
    assert (sent if protocol is RESPONSES else sent[0]["content"]) == blocks


async def test_every_field_of_a_responses_call_goes_back():
    kind = output_types("openai.types.responses", "ResponseOutputItem")["function_call"]
    call = {it.alias or key: key for key, it in kind.model_fields.items() if key != "status"}
    call |= {"type": "function_call", "arguments": "{}"}
    thought = {"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": "x"}
    answer = reply({"status": "completed", "output": [thought, call]})
    async with RESPONSES.served(answer) as (server, model):
        await model.chat(request(UserMessage("hi"), (await model.chat(request())).message))
    assert server.requests[1].json["input"][1:3] == [thought, call]
