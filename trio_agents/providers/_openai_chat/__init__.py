"""OpenAI's Chat Completions protocol."""

from typing import Any

from ..._vocabulary.requests import ChatRequest
from .._profiles import ProfiledModel
from .decoder import ChatDecoder
from .encoder import encode


class OpenAIChat(ProfiledModel):
    """A model of OpenAI's, or of any server that speaks Chat Completions.

    `profile` gives another vendor's address, key and dialect.
    """

    protocol = "openai-chat"

    def _encode(self, request: ChatRequest, stream: bool) -> tuple[str, dict[str, Any]]:
        self._refuse_what_it_lacks(request.settings)
        body = encode(request, self.name, self.provider, self.profile)
        body["model"] = self.name
        if stream:
            body["stream"] = True
            if self.profile.asks_for_usage:
                body["stream_options"] = {"include_usage": True}
        return "/chat/completions", body

    def _decoder(self) -> ChatDecoder:
        return ChatDecoder(counts_reasoning_apart=self.profile.counts_reasoning_apart)
