"""How the vendors that speak OpenAI's protocols differ."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Literal, NamedTuple, TypeAlias, Unpack, get_args

import httpx

from .._http.keys import Vendor
from .._models.output_modes import OutputMode
from .._vocabulary.errors import DefinitionError, UnsupportedFeatureError
from .._vocabulary.messages import Document, Image
from .._vocabulary.requests import ChatRequest, Effort, ModelSettings
from ._encoding import quoted, text_of, tool_choice
from ._history import Rules
from ._http_model import HTTPModel, ModelOptions

Feature: TypeAlias = Literal["images", "documents", "forced_tools", "stop"]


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
    #: Whether `cache=True` sends `cache_control`.
    cache_control: bool = False
    #: Whether Responses takes an output schema only in the field of Chat Completions.
    chat_schema_field: bool = False
    #: What some of its models lack too, after a pattern for the start of their names.
    models_lack: tuple[tuple[str, tuple[Feature | Effort, ...]], ...] = ()
    #: Such a pattern for the models that reason unless they are told not to, if a model that
    #: reasons cannot be made to call a tool.
    unforceable_reasoners: str = ""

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


def as_text(file: Image | Document, profile: Profile) -> str | None:
    """A text document's text. Any other file must be of a kind that the vendor takes."""
    if isinstance(file, Document) and (text := text_of(file)) is not None:
        return quoted(file, text)
    if isinstance(file, Image) and "images" in profile.lacks:
        raise UnsupportedFeatureError(f"{profile.name} takes no images")
    if isinstance(file, Document) and "documents" in profile.lacks:
        raise UnsupportedFeatureError(f"{profile.name} takes no documents other than text")
    return None


_PROFILES = (
    Profile(
        "openai",
        "https://api.openai.com/v1",
        "OPENAI_API_KEY",
        "OPENAI_BASE_URL",
        domains=("api.openai.com",),
        limit_field="max_completion_tokens",
    ),
    Profile(
        "azure",
        "",
        "AZURE_OPENAI_API_KEY",
        "AZURE_OPENAI_ENDPOINT",
        domains=("openai.azure.com", "services.ai.azure.com", "cognitiveservices.azure.com"),
        path="/openai/v1",
        key_header="api-key",
        limit_field="max_completion_tokens",
    ),
    Profile(
        "ollama",
        "http://127.0.0.1:11434/v1",
        "OLLAMA_API_KEY",
        "OLLAMA_BASE_URL",
        domains=("ollama.com",),
        path="/v1",
        needs_key=False,
        lacks=("documents", "forced_tools"),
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
        lacks=("documents",),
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
        lacks=("documents",),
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
        lacks=("documents",),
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
        lacks=("documents", "minimal"),
        counts_reasoning_apart=True,
        models_lack=(("grok-4(?!.*non-reasoning)", ("stop",)), (r"grok-4\.5\b", ("none",))),
    ),
)
PROFILES: Mapping[str, Profile] = {profile.name: profile for profile in _PROFILES}
OPENAI = PROFILES["openai"].vendor
_COMPATIBLE = Profile("this server")


class ProfiledModel(HTTPModel):
    """A model of any vendor that speaks one of OpenAI's protocols."""

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        profile: Profile | str | None = None,
        **options: Unpack[ModelOptions],
    ) -> None:
        profile, url, key = _find_endpoint(profile, base_url, api_key)
        more = [it for names, lacks in profile.models_lack if re.match(names, name) for it in lacks]
        self.profile = profile._replace(lacks=(*profile.lacks, *more))
        self.output_mode = self.profile.output_mode
        header = self.profile.key_header
        headers = {header: f"Bearer {key}" if header == "authorization" else key} if key else {}
        super().__init__(name, url, headers, key, **options)

    def _refuse_what_it_lacks(self, settings: ModelSettings) -> None:
        lacks = self.profile.lacks
        if settings.stop and "stop" in lacks:
            raise UnsupportedFeatureError(f"{self.name} takes no stop sequences")
        if settings.reasoning in lacks:
            efforts = ", ".join([it for it in get_args(Effort) if it not in lacks])
            raise UnsupportedFeatureError(
                f"{self.name} has no reasoning={settings.reasoning!r}; try one of {efforts}"
            )


def _find_endpoint(
    profile: Profile | str | None, base_url: str | None, api_key: str | None
) -> tuple[Profile, httpx.URL, str]:
    """Where to go, and with which key. With no profile, the address tells the vendor."""
    if profile is None:
        url, key = OPENAI.resolve(base_url, api_key)
        profile = next((it for it in _PROFILES if it.vendor.owns(url.host)), _COMPATIBLE)
        # The address and the header stay as OpenAI's SDK would have them.
        profile = profile._replace(path="", key_header="authorization", needs_key=False)
        if not key:
            _, key = profile.vendor.resolve(str(url), api_key)
    else:
        if isinstance(profile, str):
            if profile.lower() not in PROFILES:
                raise DefinitionError(f"no profile {profile!r}; there are {', '.join(PROFILES)}")
            profile = PROFILES[profile.lower()]
        url, key = profile.vendor.resolve(base_url, api_key)
    if profile.path and url.path == "/":
        url = url.copy_with(path=profile.path)
    return profile, url, key
