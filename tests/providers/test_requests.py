"""Settings, files and schemas in each vendor's form, or a refusal before any request."""

import base64
import json
import random
import re

import pytest

from tests.support.protocols import ANTHROPIC, BEDROCK, CHAT, GEMINI, PROTOCOLS, RESPONSES
from tests.support.requests import WEATHER, assert_acceptable, body_sent, recording, request
from trio_agents import (
    AssistantMessage,
    Audio,
    Document,
    Image,
    OutputSpec,
    SystemMessage,
    ToolCall,
    ToolResultMessage,
    UnsupportedFeatureError,
    UserMessage,
    Video,
    messages_from_json,
    messages_to_json,
)

each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS, ids=repr)
PNG, PDF = Image(b"a picture", "image/png"), Document(b"a report", "application/pdf", name="a.pdf")
AUDIO, VIDEO = Audio(b"a song", "audio/x-wav"), Video(b"a film", "video/mp4")
OLD_GEMINI = {"name": "gemini-2.5-flash"}
NOVA_2 = {"name": "us.amazon.nova-2-lite-v1:0"}
TOOLS = {"tools": [WEATHER]}
FORCED = {**TOOLS, "tool_choice": "required"}
DEEPSEEK = {"profile": "deepseek", "name": "deepseek-v4-pro"}
MISTRAL = {"profile": "mistral", "name": "mistral-small-latest"}
GPT_OSS = {"profile": "groq", "name": "openai/gpt-oss-20b"}
OPENAI = {"profile": "openai", "name": "gpt-9-unheard-of"}
GROK = {"profile": "xai", "name": "grok-4.5"}


def output(**properties):
    return OutputSpec("answer", {"type": "object", "properties": properties})


NUMBER = output(n={"type": "integer", "minimum": 1})


# fmt: off
FORMS = [
    (ANTHROPIC, {}, {**TOOLS, "tool_choice": "required"}, "tool_choice", {"type": "any"}),
    (ANTHROPIC, {}, {**TOOLS, "tool_choice": "weather"}, "tool_choice.name", "weather"),
    (ANTHROPIC, {}, {**TOOLS, "parallel_tool_calls": False},
     "tool_choice.disable_parallel_tool_use", True),
    (ANTHROPIC, {}, {"reasoning": 2000}, "thinking", {"type": "enabled", "budget_tokens": 2000}),
    (ANTHROPIC, {}, {"reasoning": 20000}, "max_tokens", 36384),
    (ANTHROPIC, {}, {"reasoning": "high", "max_tokens": 4000}, "thinking.budget_tokens", 2000),
    (ANTHROPIC, {"name": "claude-opus-5"}, {"reasoning": "low"}, "output_config.effort", "low"),
    (ANTHROPIC, {"name": "claude-3-haiku-20240307"}, {}, "max_tokens", 4096),
    (ANTHROPIC, {"name": "claude-sonnet-4-20250514"}, {"output": NUMBER},
     "tool_choice.type", "any"),
    (ANTHROPIC, {}, {"output": NUMBER}, "output_config.format.schema.properties.n",
     {"type": "integer", "description": '{"minimum":1}'}),
    (ANTHROPIC, {}, {"stop": "END"}, "stop_sequences", ["END"]),
    (BEDROCK, {}, {**TOOLS, "tool_choice": "required"}, "toolConfig.toolChoice", {"any": {}}),
    (BEDROCK, {}, {**TOOLS, "tool_choice": "weather"},
     "toolConfig.toolChoice.tool.name", "weather"),
    (BEDROCK, {}, {"reasoning": 2000}, "additionalModelRequestFields.thinking.budget_tokens", 2000),
    (BEDROCK, NOVA_2, {"reasoning": "low", "max_tokens": 9},
     "additionalModelRequestFields.reasoningConfig.maxReasoningEffort", "low"),
    (BEDROCK, {}, {"output": NUMBER}, "outputConfig.textFormat.type", "json_schema"),
    (BEDROCK, {}, {"max_tokens": 9, "top_p": 0.5},
     "inferenceConfig", {"maxTokens": 9, "topP": 0.5}),
    (GEMINI, {}, {**TOOLS, "tool_choice": "weather"}, "toolConfig.functionCallingConfig",
     {"mode": "ANY", "allowedFunctionNames": ["weather"]}),
    (GEMINI, {}, {"reasoning": "low"}, "generationConfig.thinkingConfig.thinkingLevel", "LOW"),
    *[(GEMINI, {"name": name}, {"reasoning": effort},
       "generationConfig.thinkingConfig.thinkingLevel", level)
      for effort in ("none", "minimal")
      for name, level in [("gemini-3-flash-preview", "MINIMAL"), ("gemini-3.1-pro-preview", "LOW"),
                          ("gemini-3.1-flash-lite", "MINIMAL"), ("gemini-3.8-flash", "LOW")]],
    (GEMINI, OLD_GEMINI, {"reasoning": "none"},
     "generationConfig.thinkingConfig.thinkingBudget", 128),
    (GEMINI, {"name": "gemini-2.5-flash-lite"}, {"reasoning": "none"},
     "generationConfig.thinkingConfig.thinkingBudget", 0),
    *[(GEMINI, {"name": name}, {"reasoning": effort},
       "generationConfig.thinkingConfig.thinkingLevel", level)
      for name, effort, level in [("gemini-3-pro-preview", "medium", "HIGH"),
                                  ("gemini-4-argon", "xhigh", "HIGH"),
                                  ("gemini-9-unheard-of", "xhigh", "XHIGH"),
                                  ("gemini-9-unheard-of", "none", "LOW")]],
    *[(ANTHROPIC, {"name": name}, {"reasoning": "none"}, "thinking.type", kind)
      for name, kind in [("claude-sonnet-5", "disabled"), ("claude-haiku-5-5", "disabled"),
                         ("claude-sonnet-5-5", "between_tools"), ("qwen3", "disabled")]],
    (ANTHROPIC, {"name": "claude-opus-4-6@default"}, {"reasoning": "xhigh"},
     "output_config.effort", "max"),
    (ANTHROPIC, {"name": "claude-sonnet-4@20250514"}, {"temperature": 0, "top_p": 0.5},
     "top_p", 0.5),
    (BEDROCK, {"name": "us.openai.gpt-6-sol"}, {"reasoning": "low"},
     "additionalModelRequestFields", {"reasoning": {"effort": "low"}}),
    (CHAT, {**OPENAI, "name": "gpt-6-luna"}, {**TOOLS, "reasoning": "none", "temperature": 0},
     "reasoning_effort", "none"),
    (CHAT, {**OPENAI, "name": "gpt-5.4"}, {**TOOLS, "temperature": 0}, "temperature", 0),
    (CHAT, {"name": "gpt-6-luna"}, {**TOOLS, "temperature": 0}, "temperature", 0),
    (GEMINI, {}, {"output": NUMBER}, "generationConfig.responseJsonSchema", NUMBER.schema),
    (GEMINI, {}, {"provider_tools": [{"googleSearch": {}}]}, "tools", [{"googleSearch": {}}]),
    (RESPONSES, {}, {**TOOLS, "tool_choice": "weather"}, "tool_choice.name", "weather"),
    (RESPONSES, {}, {"reasoning": "low"}, "reasoning", {"effort": "low", "summary": "auto"}),
    (RESPONSES, {}, {"output": NUMBER}, "text.format.schema", NUMBER.schema),
    (RESPONSES, {"profile": "llamacpp"}, {"output": NUMBER}, "response_format.type", "json_schema"),
    (RESPONSES, {}, {}, "store", False),
    (CHAT, {"profile": "openrouter"}, {"reasoning": 2000}, "reasoning", {"max_tokens": 2000}),
    (CHAT, {"profile": "deepseek"}, {"reasoning": "none"}, "thinking", {"type": "disabled"}),
    (CHAT, {"profile": "azure"}, {"max_tokens": 9}, "max_completion_tokens", 9),
    (CHAT, {"profile": "groq"}, {"output": NUMBER}, "tool_choice", "required"),
    (CHAT, DEEPSEEK, {**FORCED, "reasoning": "none"}, "tool_choice", "required"),
    (CHAT, DEEPSEEK, {**FORCED, "extra_body": {"thinking": {"type": "disabled"}}},
     "tool_choice", "required"),
    (CHAT, {**DEEPSEEK, "name": "deepseek-chat"}, FORCED, "tool_choice", "required"),
    (CHAT, MISTRAL, {"reasoning": "high"}, "reasoning_effort", "high"),
    (CHAT, MISTRAL, {"extra_body": {"reasoning_effort": "low"}}, "reasoning_effort", "low"),
    (CHAT, {**MISTRAL, "name": "mistral-large-4"}, {"reasoning": "low"}, "reasoning_effort", "low"),
    (CHAT, {**GPT_OSS, "name": "qwen/qwen3.8-27b"}, {"reasoning": "low"},
     "reasoning_effort", "low"),
    (CHAT, {**GPT_OSS, "profile": "vllm"}, {"reasoning": "none"}, "reasoning_effort", "none"),
    (CHAT, {**GROK, "name": "grok-4.20-non-reasoning"}, {"stop": "END"}, "stop", ["END"]),
    (ANTHROPIC, {}, {"temperature": 0.5}, "temperature", 0.5),
]
# fmt: on


@pytest.mark.parametrize(("protocol", "options", "settings", "path", "expected"), FORMS)
async def test_a_setting_takes_the_vendors_form(protocol, options, settings, path, expected):
    found = await body_sent(protocol, request(**settings), **options)
    for key in path.split("."):
        found = found[key]
    assert found == expected


def showing(file):
    return request(UserMessage(["Look.", file]))


# fmt: off
REFUSALS = [
    (ANTHROPIC, {}, request(**TOOLS, tool_choice="required", reasoning=2000), "tool_choice"),
    (ANTHROPIC, {}, request(reasoning=10), "at least 1024"),
    (ANTHROPIC, {}, request(reasoning=2000, max_tokens=2000), "max_tokens above"),
    (ANTHROPIC, {}, request(reasoning="low", temperature=0), "temperature"),
    (ANTHROPIC, {"name": "claude-opus-5"}, request(reasoning=2000), "effort"),
    (ANTHROPIC, {"name": "claude-opus-5-5"}, request(reasoning="none"), "off"),
    (ANTHROPIC, {"name": "claude-3-5-haiku"}, request(reasoning="low"), "no reasoning"),
    (ANTHROPIC, {}, showing(Image(b"x", "image/tiff")), "image/tiff"),
    (ANTHROPIC, {}, showing(Document("é".encode("cp1252"), "text/plain")), "UTF-8"),
    (BEDROCK, {}, showing(Image(url="https://example.com/a.png")), "s3://"),
    (BEDROCK, {}, showing(Document(b"x", "application/zip")), "application/zip"),
    (BEDROCK, {}, request(**TOOLS, parallel_tool_calls=False), "tool_concurrency"),
    (BEDROCK, {"name": "meta.llama3-1-8b"}, request(**TOOLS, tool_choice="weather"), "tool_choice"),
    (BEDROCK, {"name": "meta.llama3-1-8b"}, request(reasoning="low"), "extra_body"),
    (BEDROCK, NOVA_2, request(reasoning="high", max_tokens=9), "max_tokens"),
    (BEDROCK, NOVA_2, request(reasoning="xhigh", temperature=0), "temperature"),
    (GEMINI, {"name": "gemini-2.5-pro"}, request(reasoning="none"), "off"),
    (GEMINI, {}, request(**TOOLS, parallel_tool_calls=False), "tool_concurrency"),
    (GEMINI, OLD_GEMINI, request(**TOOLS, provider_tools=[{"googleSearch": {}}]), "Gemini 3"),
    (RESPONSES, {}, request(stop="END"), "stop"),
    (CHAT, OPENAI, request(**TOOLS), "OpenAIResponses"),
    (CHAT, {**OPENAI, "name": "gpt-6-luna"}, request(**TOOLS), 'or set reasoning="none"'),
    (CHAT, {**OPENAI, "name": "gpt-5.4"}, request(**TOOLS, reasoning="low"), "OpenAIResponses"),
    (RESPONSES, OPENAI, request(reasoning="none"), "one of low, medium, high, xhigh$"),
    (RESPONSES, OPENAI, request(temperature=0), "temperature"),
    (RESPONSES, {**OPENAI, "name": "gpt-4o"}, request(reasoning="low"), "one of none$"),
    (ANTHROPIC, {"name": "claude-sonnet-4-6"}, request(temperature=0, top_p=0.5), "not both"),
    *[(ANTHROPIC, {"name": name}, asked, cause)
      for name in ("claude-sonnet-5-6", "claude-ballad-7", "claude-next", "claude-fable-5-2")
      for asked, cause in [(request(temperature=0), "temperature"), (request(**FORCED), "a tool"),
                           (request(reasoning="none"), "off")]],
    (BEDROCK, {"name": "qwen.qwen3-32b-v1:0"}, request(stop="END"), "stop"),
    (BEDROCK, {"name": "us.xai.grok-4.6"}, request(top_p=0.5), "top_p"),
    (BEDROCK, {"name": "us.openai.gpt-6-sol"}, showing(PDF), "document"),
    (BEDROCK, {}, showing(VIDEO), "video"),
    (ANTHROPIC, {}, showing(AUDIO), "audio"),
    (ANTHROPIC, {}, showing(Video(url="https://a.test/a.mp4")), "video"),
    (RESPONSES, {}, showing(VIDEO), "video"),
    (CHAT, OPENAI, showing(VIDEO), "video"),
    (CHAT, OPENAI, showing(Audio(b"x", "audio/ogg")), "ogg"),
    (CHAT, {}, showing(Audio(url="https://a.test/a.mp3")), "bytes"),
    (RESPONSES, {}, request(reasoning=2000), "effort"),
    (RESPONSES, {"profile": "ollama"}, request(**TOOLS, tool_choice="weather"), "tool_choice"),
    (CHAT, {"profile": "llamacpp"}, request(**TOOLS, tool_choice="required"), "tool_choice"),
    (CHAT, {"profile": "groq"}, showing(PDF), "documents"),
    (CHAT, {"profile": "openai"}, showing(Document(b"x", "application/msword")), "msword"),
    (CHAT, MISTRAL, request(reasoning="low"), "one of none, high$"),
    (CHAT, GPT_OSS, request(reasoning="none"), "one of low, medium, high$"),
    (RESPONSES, GPT_OSS, request(reasoning="xhigh"), "one of low, medium, high$"),
    (CHAT, {**GPT_OSS, "name": "qwen/qwen3-32b"}, request(reasoning="low"), "one of none$"),
    (CHAT, DEEPSEEK, request(**FORCED), 'reasoning="none"'),
    (CHAT, {**DEEPSEEK, "name": "deepseek-chat"}, request(**FORCED, reasoning="low"), "a tool"),
    (CHAT, GROK, request(stop="END"), "stop"),
    (CHAT, GROK, request(reasoning="none"), "'none'"),
    (RESPONSES, GROK, request(reasoning="minimal"), "'minimal'"),
]
# fmt: on


@pytest.mark.parametrize(("protocol", "options", "asked", "cause"), REFUSALS)
async def test_what_a_model_cannot_do_is_refused_before_any_request(
    protocol, options, asked, cause
):
    async with recording(protocol, sent := []) as client:
        with pytest.raises(UnsupportedFeatureError, match=cause):
            await protocol.open(http_client=client, **options).chat(asked)
    assert not sent


@pytest.mark.parametrize(
    ("protocol", "options"), [*((it, {}) for it in PROTOCOLS), (GEMINI, OLD_GEMINI)]
)
async def test_files_from_the_user_and_from_tools(protocol, options):
    calls = AssistantMessage([ToolCall("a", "f"), ToolCall("b", "f")])
    results = [ToolResultMessage("a", "f", [PNG, PDF]), ToolResultMessage("b", "f", "none")]
    asked = request(UserMessage([PDF, PNG]), calls, *results)
    body = json.dumps(await body_sent(protocol, asked, **options))
    assert [body.count(base64.b64encode(file.data).decode()) for file in (PNG, PDF)] == [2, 2]


@each_protocol
async def test_a_text_document_is_the_same_in_any_unicode_encoding(protocol):
    files = [
        Document("Größe,3".encode(encoding), kind, name="a.csv")
        for encoding, kind in [
            ("utf-8", "text/csv"),
            ("utf-8-sig", "TEXT/CSV"),
            ("utf-16", "text/csv"),
        ]
    ]
    first, *others = [await body_sent(protocol, showing(file)) for file in files]
    assert others == [first, first]
    assert "Größe" in str(first) or base64.b64encode(files[0].data).decode() in str(first)


async def test_bedrocks_documents_get_valid_and_distinct_names():
    files = [Document(b"x", "application/pdf", name=n) for n in ("q1_ä  b.pdf", "q1 b.pdf", None)]
    [message] = (await body_sent(BEDROCK, request(UserMessage(files))))["messages"]
    *documents, text = message["content"]
    assert [it["document"]["name"] for it in documents] == ["q1 b", "q1 b (2)", "Document"]
    assert text["text"]


@pytest.mark.parametrize("protocol", [ANTHROPIC, BEDROCK], ids=repr)
async def test_citations_are_asked_for(protocol):
    assert "citations" not in str(await body_sent(protocol, showing(PDF)))
    assert "'citations': {'enabled': True}" in str(
        await body_sent(protocol, showing(PDF), citations=True)
    )


@pytest.mark.parametrize(
    ("protocol", "options", "mark", "count"),
    [
        (ANTHROPIC, {}, "cache_control", 3),
        (BEDROCK, {}, "cachePoint", 3),
        (BEDROCK, {"name": "us.amazon.nova-pro-v1:0"}, "cachePoint", 2),
        (BEDROCK, {"name": "meta.llama3-1-8b"}, "cachePoint", 0),
        (CHAT, {"profile": "openrouter"}, "cache_control", 2),
    ],
)
async def test_cache_points(protocol, options, mark, count):
    for cache in (True, None):
        asked = request(SystemMessage("Be brief."), UserMessage("hi"), cache=cache, **TOOLS)
        assert str(await body_sent(protocol, asked, **options)).count(mark) == count * bool(cache)


TREE = {"type": "object", "properties": {"child": {"$ref": "#/$defs/Tree"}}}


@pytest.mark.parametrize(
    ("protocol", "options", "asked"),
    [
        (ANTHROPIC, {}, request(output=OutputSpec("tree", {**TREE, "$defs": {"Tree": TREE}}))),
        (ANTHROPIC, {}, request(output=output(free={"type": "object"}))),
        (BEDROCK, {}, request(output=output(**{f"p{n}": {"type": "string"} for n in range(25)}))),
        (GEMINI, OLD_GEMINI, request(output=NUMBER, **TOOLS)),
    ],
)
async def test_a_schema_that_the_vendor_cannot_enforce_goes_in_the_prompt(protocol, options, asked):
    body = await body_sent(protocol, asked, **options)
    assert "JSON Schema" in str(body.get("system") or body["systemInstruction"])
    assert not body.keys() & {"output_config", "outputConfig", "generationConfig"}


async def test_extra_body_adds_to_nested_fields():
    asked = request(max_tokens=9, extra_body={"generationConfig": {"seed": 1}})
    assert (await body_sent(GEMINI, asked))["generationConfig"] == {"maxOutputTokens": 9, "seed": 1}


@each_protocol
async def test_a_file_beside_half_a_surrogate_pair(protocol):
    clean, mended = [
        await body_sent(protocol, request(UserMessage([text, PNG])))
        for text in ("\ufffd", "\ud83d")
    ]
    assert clean == mended


@each_protocol
@pytest.mark.parametrize("text", ["a\0b", "\ud83d"], ids=["nul", "surrogate"])
async def test_large_files_arrive_whole(protocol, text):
    one, other = random.Random(0).randbytes(100_000), random.Random(1).randbytes(20_001)
    files = [Image(one, "image/png"), Document(other, "application/pdf"), Image(one, "image/png")]
    asked = request(UserMessage([text, *files]))
    async with protocol.served(protocol.answer("ok")) as (server, model):
        await model.chat(asked)
    body = await body_sent(protocol, asked)
    assert body == server.requests[0].json
    sent = re.findall(r"[',]([\w+/=]{999,})'", str(body))
    assert [base64.b64decode(it, validate=True) for it in sent] == [one, other, one]


@each_protocol
async def test_an_answer_by_tool_is_asked_for_in_the_prompt_when_no_tool_may_be_called(protocol):
    asked = request(**TOOLS, output=NUMBER, tool_choice="none")
    body = str(await body_sent(protocol, asked, output_mode="tool"))
    assert ("JSON Schema" in body, "final_answer" in body) == (True, False)


SONG, FILM = (base64.b64encode(file.data).decode() for file in (AUDIO, VIDEO))


@pytest.mark.parametrize(
    ("protocol", "options", "file", "part"),
    [
        (CHAT, {}, AUDIO, {"type": "input_audio", "input_audio": {"data": SONG, "format": "wav"}}),
        (CHAT, MISTRAL, AUDIO, {"type": "input_audio", "input_audio": SONG}),
        (CHAT, MISTRAL, Document(url="https://a.test/a.pdf"),
         {"type": "document_url", "document_url": "https://a.test/a.pdf"}),
        (CHAT, {"profile": "vllm"}, VIDEO,
         {"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{FILM}"}}),
        (RESPONSES, {}, AUDIO,
         {"type": "input_audio", "audio_url": f"data:audio/wav;base64,{SONG}"}),
        (GEMINI, {}, AUDIO, {"inlineData": {"mimeType": "audio/wav", "data": SONG}}),
        (GEMINI, {}, Video(url="gs://a/b.mp4"),
         {"fileData": {"fileUri": "gs://a/b.mp4", "mimeType": "video/mp4"}}),
        (BEDROCK, NOVA_2, AUDIO, {"audio": {"format": "wav", "source": {"bytes": SONG}}}),
        (BEDROCK, NOVA_2, Video(url="s3://a/b.MOV"),
         {"video": {"format": "mov", "source": {"s3Location": {"uri": "s3://a/b.MOV"}}}}),
    ],
)  # fmt: skip
async def test_audio_video_and_documents_take_the_vendors_form(protocol, options, file, part):
    stored = messages_from_json(messages_to_json([UserMessage(["Look.", file])]))
    assert stored == [UserMessage(["Look.", file])]
    [message] = (await body_sent(protocol, request(*stored), **options))[protocol.history]
    assert (message.get("content") or message["parts"])[1] == part


@pytest.mark.parametrize(
    ("protocol", "name", "file", "inside"),
    [
        (BEDROCK, BEDROCK.model_name, PDF, True),
        (BEDROCK, NOVA_2["name"], PNG, True),
        (BEDROCK, NOVA_2["name"], PDF, False),
        (BEDROCK, "qwen.qwen3-vl-235b-a22b", PNG, False),
        (BEDROCK, "unheard.of-model", PNG, False),
        (GEMINI, GEMINI.model_name, PNG, True),
        (GEMINI, GEMINI.model_name, VIDEO, False),
    ],
)
async def test_a_file_that_a_result_may_not_hold_follows_it(protocol, name, file, inside):
    calls = AssistantMessage([ToolCall("a", "f"), ToolCall("b", "f")])
    results = ToolResultMessage("a", "f", ["Here.", file]), ToolResultMessage("b", "f", "none")
    body = await body_sent(protocol, request(UserMessage("hi"), calls, *results), name=name)
    turn, data = body[protocol.history][2], base64.b64encode(file.data).decode()
    first, second, *_ = turn.get("content") or turn["parts"]
    assert ("Here." in str(first), "none" in str(second)) == (True, True)
    assert (data in str(first), str(body).count(data)) == (inside, 1)
    assert_acceptable(protocol, body)


async def test_fable_on_bedrock_is_sent_no_output_config():
    body = await body_sent(BEDROCK, request(output=NUMBER), name="us.anthropic.claude-fable-5-2")
    assert "outputConfig" not in body
    assert "final_answer" in str(body["toolConfig"])


@pytest.mark.parametrize(("choice", "has_schema"), [("required", False), ("auto", True)])
async def test_mistral_is_sent_no_schema_beside_a_forced_tool(choice, has_schema):
    body = await body_sent(CHAT, request(**TOOLS, output=NUMBER, tool_choice=choice), **MISTRAL)
    assert (body["tool_choice"], "response_format" in body) == (choice, has_schema)
