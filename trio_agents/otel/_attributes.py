"""Our vocabulary in the conventions' words."""

import re
from collections.abc import Sequence
from typing import Any

from .._vocabulary.json import dumps
from .._vocabulary.messages import (
    AssistantMessage,
    Media,
    Message,
    SystemMessage,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    kind_of,
)
from .._vocabulary.requests import ChatRequest, FinishReason, ModelSettings, Usage
from .._vocabulary.results import Content

Attributes = dict[str, Any]

_PROVIDERS = {
    "openai-chat": "openai",
    "openai-responses": "openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
}
# The conventions' names of the vendors that serve another's protocol.
_HOSTS = (
    (r"\.(openai|cognitiveservices)\.azure\.com$", "azure.ai.openai"),
    (r"\.services\.ai\.azure\.com$", "azure.ai.inference"),
    (r"aiplatform[\w.-]*\.googleapis\.com$", "gcp.vertex_ai"),
    (r"^api\.groq\.com$", "groq"),
    (r"^api\.deepseek\.com$", "deepseek"),
    (r"^api\.mistral\.ai$", "mistral_ai"),
    (r"^api\.perplexity\.ai$", "perplexity"),
    (r"^api\.x\.ai$", "x_ai"),
)


def to_json(value: object) -> str:
    return dumps(value).decode()


def of_provider(provider: str) -> Attributes:
    """`provider` is `protocol@host`, and on Bedrock `/maker`, as on an `AssistantMessage`."""
    protocol, _, host = provider.partition("/")[0].partition("@")
    known = (name for pattern, name in _HOSTS if re.search(pattern, host))
    name = next(known, _PROVIDERS.get(protocol, protocol))
    return {"gen_ai.provider.name": name, "server.address": host}


def of_settings(settings: ModelSettings) -> Attributes:
    return {
        "gen_ai.request.temperature": settings.temperature,
        "gen_ai.request.top_p": settings.top_p,
        "gen_ai.request.max_tokens": settings.max_tokens,
        "gen_ai.request.stop_sequences": settings.stop,
    }


def of_usage(usage: Usage) -> Attributes:
    if not usage.total_tokens:
        return {}  # The provider did not say, which is not the same as none.
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens or None,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens or None,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens or None,
        "trio_agents.usage.cost": usage.cost,
    }


def _part(part: object) -> Attributes | None:
    match part:
        case str(text) | Text(text):
            return {"type": "text", "content": text}
        case Thinking(text):
            return {"type": "reasoning", "content": text}
        case ToolCall(id, name, arguments):
            return {"type": "tool_call", "id": id, "name": name, "arguments": arguments}
        case Media(_, media_type):  # Neither its bytes nor its URL, which may be signed.
            return {"type": kind_of(part), "mime_type": media_type}
    return None


def _message(message: Message) -> Attributes:
    if isinstance(message, SystemMessage):
        return {"role": "system", "parts": [_part(message.text)]}
    if isinstance(message, ToolResultMessage):
        result = {"type": "tool_call_response", "id": message.call_id, "response": message.text}
        return {"role": "tool", "parts": [result]}
    role = "assistant" if isinstance(message, AssistantMessage) else "user"
    return {"role": role, "parts": [shown for part in message.parts if (shown := _part(part))]}


def input_content(request: ChatRequest) -> Attributes:
    tools = [
        {
            "type": "function",
            "name": t.name,
            "description": t.description,
            "parameters": t.parameters,
        }
        for t in request.tools
    ]
    return {
        "gen_ai.input.messages": to_json([_message(message) for message in request.messages]),
        "gen_ai.tool.definitions": to_json(tools) if tools else None,
    }


def output_content(message: AssistantMessage, reason: FinishReason) -> Attributes:
    word = "tool_call" if reason == "tool_calls" else reason
    return {"gen_ai.output.messages": to_json([_message(message) | {"finish_reason": word}])}


def retrieved_content(contents: Sequence[Content]) -> Attributes:
    documents = [{"id": c.id or c.source, "score": c.score, "content": c.text} for c in contents]
    return {"gen_ai.retrieval.documents": to_json(documents)}
