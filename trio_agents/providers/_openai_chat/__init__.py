"""OpenAI's Chat Completions protocol."""

import httpx

from ..._http.reply import Reply
from ..._vocabulary.errors import ModelError
from ..._vocabulary.requests import ChatRequest
from .._caching import is_caching
from .._http_model import HTTPRequest
from .._openai_models import USE_RESPONSES, check_chat_tools
from .._profiled_model import ProfiledModel
from .decoder import ChatDecoder, holds_refused_call
from .encoder import encode


class OpenAIChat(ProfiledModel):
    """A model of OpenAI's, or of any server that speaks Chat Completions.

    `profile` gives another vendor's address, key and dialect. OpenAI's current models take tools
    only through `OpenAIResponses`.
    """

    protocol = "openai-chat"

    def encode(self, request: ChatRequest, stream: bool) -> HTTPRequest:
        request = self._checked(request)
        if self._rules is not None:
            check_chat_tools(self._rules, self.name, request)
        body = encode(request, self.name, self.provider, self.profile, marks=self._marks(request))
        body.update(self._cache_fields(request, responses=False), model=self.name)
        if stream:
            body["stream"] = True
            if self.profile.asks_for_usage:
                body["stream_options"] = {"include_usage": True}
        return HTTPRequest("/chat/completions", body)

    def _marks(self, request: ChatRequest) -> bool:
        if not self.profile.cache_control or self._cures.no_caching:
            return False
        # Gemini caches by itself, and through OpenRouter a mark at the end is billed twice.
        return bool(request.settings.cache) if "gemini" in self.name else is_caching(request)

    def decoder(self) -> ChatDecoder:
        return ChatDecoder(counts_reasoning_apart=self.profile.counts_reasoning_apart)

    def _refused(self, response: httpx.Response, body: bytes) -> ModelError | Reply:
        if holds_refused_call(body):
            label = {"content-type": "application/json"}
            return Reply(httpx.Response(200, headers=label, content=body, request=response.request))
        error = super()._refused(response, body)
        if isinstance(error, ModelError) and "tools with reasoning_effort" in error.message:
            error.message += f" To call tools, {USE_RESPONSES}."
            error.args = (error.message,)
        return error
