"""Anthropic's Messages protocol."""

import os
from collections.abc import Mapping
from typing import Any, Unpack

from ..._http.keys import Vendor
from ..._http.reply import Reply
from ..._http.service import Body
from ..._vocabulary.errors import ModelError
from ..._vocabulary.json import dumps, loads
from ..._vocabulary.requests import ChatRequest
from .._claude import BINDING_BETA, Claude, drop_stale_thinking, has_stale_thinking
from .._http_model import HTTPModel, ModelOptions
from .decoder import MessagesDecoder
from .encoder import encode

_KEY, _TOKEN = "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"
ANTHROPIC = Vendor("https://api.anthropic.com", (_KEY, _TOKEN), "ANTHROPIC_BASE_URL")


class Anthropic(HTTPModel):
    """A Claude model, or a model of any server that speaks Anthropic's Messages.

    With `citations`, answers cite the documents that they were given.
    """

    protocol = "anthropic"

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        citations: bool = False,
        **options: Unpack[ModelOptions],
    ) -> None:
        url, key = ANTHROPIC.resolve(base_url, api_key)
        # The next version, 2026-10-21, refuses `temperature` and `top_p` for every model.
        headers = {"anthropic-version": "2023-06-01"}
        if key and api_key is None and not os.environ.get(_KEY):
            headers["authorization"] = f"Bearer {key}"
        elif key:
            headers["x-api-key"] = key
        self._claude = Claude(name)
        self._citations = citations
        self.output_mode = "native" if self._claude.has_schema_mode else "tool"
        super().__init__(name, url, headers, key, **options)

    def _encode(self, request: ChatRequest, stream: bool) -> tuple[str, dict[str, Any]]:
        body = encode(request, self.provider, self._claude, citations=self._citations)
        if stream:
            body["stream"] = True
        return "/v1/messages", body

    def _decoder(self) -> MessagesDecoder:
        return MessagesDecoder()

    async def _open(self, path: str, body: Body, headers: Mapping[str, str] | None) -> Reply:
        try:
            return await super()._open(path, body, headers)
        except ModelError as error:
            if not has_stale_thinking(error):
                raise
        drop_stale_thinking(fields := loads(b"".join(body)))
        again = {name.lower(): value for name, value in (headers or {}).items()}
        betas = again.get("anthropic-beta") or self._headers.get("anthropic-beta")
        again["anthropic-beta"] = f"{betas},{BINDING_BETA}" if betas else BINDING_BETA
        return await super()._open(path, Body(dumps(fields)), again)
