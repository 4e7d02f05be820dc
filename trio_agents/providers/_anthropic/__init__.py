"""Anthropic's Messages protocol."""

import os
from typing import Unpack

from ..._http.keys import ApiKey, Vendor
from ..._vocabulary.requests import ChatRequest, ModelSettings
from .._claude import BINDING_BETA, Claude
from .._credentials import BearerToken
from .._http_model import HTTPModel, HTTPRequest, ModelOptions
from .decoder import MessagesDecoder
from .encoder import encode

_KEY, _TOKEN = "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"
ANTHROPIC = Vendor("https://api.anthropic.com", (_KEY, _TOKEN), "ANTHROPIC_BASE_URL")


class MessagesModel(HTTPModel):
    """Messages, wherever it is served."""

    protocol = "anthropic"

    def _set_up(self, claude: Claude, citations: bool) -> None:
        """Call it before `HTTPModel.__init__`, whose options have the last word."""
        self._claude = claude
        self._citations = citations
        self.output_mode = "native" if claude.rules.schema else "tool"
        self.think_tags = self.schema_is_grammar = claude.is_stand_in

    def encode(self, request: ChatRequest, stream: bool) -> HTTPRequest:
        body = encode(request, self.provider, self._claude, self._cures, citations=self._citations)
        if stream:
            body["stream"] = True
        if "block_binding" not in body.get("thinking", ()):
            return HTTPRequest("/v1/messages", body)
        headers = self._headers.copy()
        headers.update(request.settings.extra_headers or {})
        betas = ",".join(filter(None, [headers.get("anthropic-beta"), BINDING_BETA]))
        return HTTPRequest("/v1/messages", body, {"anthropic-beta": betas})

    def decoder(self) -> MessagesDecoder:
        return MessagesDecoder()

    def _token_limit(self, settings: ModelSettings) -> int:
        return self._claude.max_tokens(settings)


class Anthropic(MessagesModel):
    """A Claude model, or a model of any server that speaks Anthropic's Messages.

    With `citations`, answers cite the documents that they were given.
    """

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: ApiKey | None = None,
        citations: bool = False,
        **options: Unpack[ModelOptions],
    ) -> None:
        url, key = ANTHROPIC.resolve(base_url, api_key)
        is_token = isinstance(key, BearerToken) or (api_key is None and not os.environ.get(_KEY))
        self._set_up(Claude(name, for_certain=ANTHROPIC.owns(url.host)), citations)
        super().__init__(
            name,
            base_url=url,
            api_key=key,
            key_header="authorization" if is_token else "x-api-key",
            # The next version, 2026-10-21, refuses `temperature` and `top_p` for every model.
            headers={"anthropic-version": "2023-06-01"},
            **options,
        )
