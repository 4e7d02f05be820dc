"""OpenAI's Chat Completions protocol."""

from typing import Any, Unpack

from ..._http.keys import Vendor
from ..._vocabulary.requests import ChatRequest
from .._http_model import HTTPModel, ModelOptions
from .decoder import ChatDecoder
from .encoder import encode

OPENAI = Vendor("https://api.openai.com/v1", ("OPENAI_API_KEY",), "OPENAI_BASE_URL")


class OpenAIChat(HTTPModel):
    """A model of OpenAI's, or of any server that speaks Chat Completions."""

    protocol = "openai-chat"

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        **options: Unpack[ModelOptions],
    ) -> None:
        url, key = OPENAI.resolve(base_url, api_key)
        super().__init__(
            name, url, {"authorization": f"Bearer {key}"} if key else {}, key, **options
        )
        # OpenAI's reasoning models refuse the old name, and many other servers ignore the new one.
        ours = url.host.endswith((".openai.com", ".azure.com"))
        self._limit_field = "max_completion_tokens" if ours else "max_tokens"

    def _encode(self, request: ChatRequest, stream: bool) -> tuple[str, dict[str, Any]]:
        body = encode(request, self.provider, self._limit_field)
        body["model"] = self.name
        if stream:
            body.update(stream=True, stream_options={"include_usage": True})
        return "/chat/completions", body

    def _decoder(self) -> ChatDecoder:
        return ChatDecoder()
