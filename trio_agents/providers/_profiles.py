"""How the vendors that speak OpenAI's protocols differ."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Literal, NamedTuple, TypeAlias

from .._http.keys import Vendor
from .._models.output_modes import OutputMode
from .._vocabulary.errors import UnsupportedFeatureError
from .._vocabulary.messages import Document, Media, kind_of
from .._vocabulary.requests import ChatRequest, Effort
from ._encoding import quoted, text_of, tool_choice
from ._history import Rules

Feature: TypeAlias = Literal[
    "images", "documents", "audio", "video", "forced_tools", "schema_when_forced", "stop"
]


class Profile(NamedTuple):
    """One vendor's address, key and dialect. The defaults suit most compatible servers."""

    name: str
    base_url: str = ""
    key_variable: str | None = None
    url_variable: str | None = None
    #: Where the vendor's other hosts are, such as each customer's own.
    domains: tuple[str, ...] = ()
    #: Added to an address that has no path.
    path: str = ""
    #: Any header but `authorization` holds the bare key.
    key_header: str = "authorization"
    needs_key: bool = True
    lacks: tuple[Feature | Effort, ...] = ()
    output_mode: OutputMode = "native"
    limit_field: str = "max_tokens"
    #: Whether a stream tells its usage only when asked to.
    asks_for_usage: bool = True
    #: The tool call ids that it takes. The pattern must admit nine hexadecimal digits.
    call_id: str = ".{1,40}"
    #: Whether the roles must alternate, after one system message.
    strict_roles: bool = False
    #: How reasoning is asked for: `reasoning_effort`, a `reasoning` object, or with a switch.
    reasoning: Literal["effort", "object", "switch"] = "effort"
    #: How it goes back: in the field that it came in, as content, or with every tool call.
    thinking: Literal["field", "content", "with_calls"] = "field"
    #: Whether `completion_tokens` leaves the reasoning tokens out.
    counts_reasoning_apart: bool = False
    #: Whether a prompt is marked for caching with `cache_control`.
    cache_control: bool = False
    #: Whether Responses takes an output schema only in the field of Chat Completions.
    chat_schema_field: bool = False
    #: What some of its models lack too, after a pattern for the start of their names.
    models_lack: tuple[tuple[str, tuple[Feature | Effort, ...]], ...] = ()
    #: Such a pattern for the models that reason unless they are told not to, if a model that
    #: reasons cannot be made to call a tool.
    unforceable_reasoners: str = ""
    #: Whether an output schema becomes a grammar that admits no tool call. `None` takes that to
    #: be so for all but the closed models, such as GPT and Claude.
    schema_is_grammar: bool | None = None
    #: Whether it takes `prompt_cache_key`.
    cache_key: bool = False
    #: Whose form documents and audio have.
    file_parts: Literal["openai", "mistral"] = "openai"
    #: Whether it drops a part of a prompt that is too long, and reports no error.
    cuts_prompts: bool = False

    @property
    def vendor(self) -> Vendor:
        variables = (self.key_variable,) if self.key_variable else ()
        return Vendor(self.base_url, variables, self.url_variable, self.domains, self.needs_key)


@cache
def history_rules(call_id: str, strict: bool, unique_ids: bool) -> Rules:
    return Rules(re.compile(call_id), unique_ids or strict, strict, strict)


def offered_choice(request: ChatRequest, profile: Profile) -> tuple[bool, str | None]:
    """Whether to send the tools, and with which choice. Some servers ignore every choice."""
    heeded = "forced_tools" not in profile.lacks
    choice = tool_choice(request, None if heeded else profile.name)
    return heeded or choice != "none", choice


def as_text(file: Media, profile: Profile) -> str | None:
    """A text document's text. Any other file must be of a kind that the vendor takes."""
    if isinstance(file, Document) and (text := text_of(file)) is not None:
        return quoted(file, text)
    kind = kind_of(file)
    if (feature := {"image": "images", "document": "documents"}.get(kind, kind)) in profile.lacks:
        but = " other than text" * (kind == "document")
        raise UnsupportedFeatureError(f"{profile.name} takes no {feature}{but}")
    return None


_PROFILES = (
    Profile(
        "openai",
        "https://api.openai.com/v1",
        "OPENAI_API_KEY",
        "OPENAI_BASE_URL",
        domains=("api.openai.com",),
        lacks=("video",),
        limit_field="max_completion_tokens",
        schema_is_grammar=False,
        cache_key=True,
    ),
    Profile(
        "azure",
        "",
        "AZURE_OPENAI_API_KEY",
        "AZURE_OPENAI_ENDPOINT",
        domains=("openai.azure.com", "services.ai.azure.com", "cognitiveservices.azure.com"),
        path="/openai/v1",
        key_header="api-key",
        lacks=("video",),
        limit_field="max_completion_tokens",
        schema_is_grammar=False,
        cache_key=True,
    ),
    Profile(
        "ollama",
        "http://127.0.0.1:11434/v1",
        "OLLAMA_API_KEY",
        "OLLAMA_BASE_URL",
        domains=("ollama.com",),
        path="/v1",
        needs_key=False,
        lacks=("documents", "video", "forced_tools"),
        cuts_prompts=True,
        schema_is_grammar=True,
    ),
    Profile(
        "llamacpp",
        "http://127.0.0.1:8080/v1",
        "LLAMA_API_KEY",
        "LLAMACPP_BASE_URL",
        path="/v1",
        needs_key=False,
        lacks=("documents", "forced_tools"),
        call_id="[a-zA-Z0-9]{9}",  # Mistral's chat templates insist on it.
        chat_schema_field=True,
        schema_is_grammar=True,
        strict_roles=True,
    ),
    Profile(
        "vllm",
        "http://127.0.0.1:8000/v1",
        "VLLM_API_KEY",
        "VLLM_BASE_URL",
        path="/v1",
        needs_key=False,
        lacks=("documents",),
        call_id="[a-zA-Z0-9]{9}",
        strict_roles=True,
        schema_is_grammar=True,
    ),
    Profile(
        "openrouter",
        "https://openrouter.ai/api/v1",
        "OPENROUTER_API_KEY",
        call_id="[a-zA-Z0-9_-]{1,40}",
        reasoning="object",
        cache_control=True,
    ),
    Profile(
        "groq",
        "https://api.groq.com/openai/v1",
        "GROQ_API_KEY",
        lacks=("documents", "audio", "video"),
        output_mode="tool",
        limit_field="max_completion_tokens",
        models_lack=(
            ("openai/gpt-oss", ("none", "minimal", "xhigh")),
            ("qwen/qwen3", ("minimal", "xhigh")),
            ("qwen/qwen3-", ("low", "medium", "high")),
        ),
    ),
    Profile(
        "deepseek",
        "https://api.deepseek.com",
        "DEEPSEEK_API_KEY",
        lacks=("documents", "audio", "video"),
        output_mode="prompt",
        strict_roles=True,
        reasoning="switch",
        thinking="with_calls",
        unforceable_reasoners="deepseek-(v4|flash|reasoner)",
    ),
    Profile(
        "mistral",
        "https://api.mistral.ai/v1",
        "MISTRAL_API_KEY",
        lacks=("video", "schema_when_forced"),
        schema_is_grammar=False,
        cache_key=True,
        file_parts="mistral",
        asks_for_usage=False,
        call_id="[a-zA-Z0-9]{9}",
        strict_roles=True,
        thinking="content",
        models_lack=(
            ("mistral-(small-latest|medium-3-5)$", ("minimal", "low", "medium", "xhigh")),
        ),
    ),
    Profile(
        "xai",
        "https://api.x.ai/v1",
        "XAI_API_KEY",
        lacks=("documents", "audio", "video", "minimal"),
        schema_is_grammar=False,
        counts_reasoning_apart=True,
        models_lack=(("grok-4(?!.*non-reasoning)", ("stop",)), (r"grok-4\.5\b", ("none",))),
    ),
)
PROFILES: Mapping[str, Profile] = {profile.name: profile for profile in _PROFILES}
OPENAI = PROFILES["openai"].vendor
COMPATIBLE = Profile("this server")
