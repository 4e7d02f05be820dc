"""OpenAI's Chat Completions protocol."""

from typing import Any, Unpack

from ..._vocabulary.requests import ChatRequest
from .._http_model import HTTPModel, ModelOptions
from .._profiles import OPENAI, Profile, find_endpoint
from .decoder import ChatDecoder
from .encoder import encode

__all__ = ["OPENAI", "OpenAIChat"]


class OpenAIChat(HTTPModel):
    """A model of OpenAI's, or of any server that speaks Chat Completions.

    `profile` gives another vendor's address, key and dialect.
    """

    protocol = "openai-chat"

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        profile: Profile | str | None = None,
        **options: Unpack[ModelOptions],
    ) -> None:
        endpoint = find_endpoint(profile, base_url, api_key)
        self.profile = endpoint.profile
        self.output_mode = self.profile.output_mode
        super().__init__(name, endpoint.url, endpoint.headers, endpoint.key, **options)

    def _encode(self, request: ChatRequest, stream: bool) -> tuple[str, dict[str, Any]]:
        body = encode(request, self.provider, self.profile)
        body["model"] = self.name
        if stream:
            body["stream"] = True
            if self.profile.asks_for_usage:
                body["stream_options"] = {"include_usage": True}
        return "/chat/completions", body

    def _decoder(self) -> ChatDecoder:
        return ChatDecoder()
