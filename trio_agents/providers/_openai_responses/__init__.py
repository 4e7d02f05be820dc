"""OpenAI's Responses protocol."""

from typing import Any

from ..._vocabulary.requests import ChatRequest
from .._profiles import ProfiledModel
from .decoder import ResponsesDecoder
from .encoder import encode


class OpenAIResponses(ProfiledModel):
    """A model of OpenAI's, or of any server that speaks Responses.

    The provider is asked to store nothing: each request holds the whole conversation.
    """

    protocol = "openai-responses"

    def _encode(self, request: ChatRequest, stream: bool) -> tuple[str, dict[str, Any]]:
        self._refuse_what_it_lacks(request.settings)
        body = encode(request, self.name, self.provider, self.profile)
        if stream:
            body["stream"] = True
        return "/responses", body

    def _decoder(self) -> ResponsesDecoder:
        return ResponsesDecoder()
