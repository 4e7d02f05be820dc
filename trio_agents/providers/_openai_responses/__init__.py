"""OpenAI's Responses protocol."""

from typing import Any, Unpack

from ..._vocabulary.requests import ChatRequest
from .._http_model import HTTPModel, ModelOptions
from .._profiles import Profile, find_endpoint
from .decoder import ResponsesDecoder
from .encoder import encode


class OpenAIResponses(HTTPModel):
    """A model of OpenAI's, or of any server that speaks Responses.

    The provider is asked to store nothing: each request holds the whole conversation.
    """

    protocol = "openai-responses"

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
        body = encode(request, self.name, self.provider, self.profile)
        if stream:
            body["stream"] = True
        return "/responses", body

    def _decoder(self) -> ResponsesDecoder:
        return ResponsesDecoder()
