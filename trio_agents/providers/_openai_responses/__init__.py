"""OpenAI's Responses protocol."""

from ..._vocabulary.requests import ChatRequest
from .._http_model import HTTPRequest
from .._profiled_model import ProfiledModel
from .decoder import ResponsesDecoder
from .encoder import encode


class OpenAIResponses(ProfiledModel):
    """A model of OpenAI's, or of any server that speaks Responses.

    The provider is asked to store nothing: each request holds the whole conversation.
    """

    protocol = "openai-responses"

    def encode(self, request: ChatRequest, stream: bool) -> HTTPRequest:
        body = encode(self._checked(request), self.name, self.provider, self.profile)
        body.update(self._cache_fields(request, responses=True))
        if stream:
            body["stream"] = True
        return HTTPRequest("/responses", body)

    def decoder(self) -> ResponsesDecoder:
        return ResponsesDecoder()
