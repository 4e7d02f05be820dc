"""Google's Gemini protocol."""

import re
from contextlib import suppress
from typing import Any, Unpack
from urllib.parse import quote

import httpx

from ..._http.keys import Vendor
from ..._http.service import SHAPE_ERRORS
from ..._vocabulary.errors import ModelError
from ..._vocabulary.json import loads
from ..._vocabulary.requests import ChatRequest
from .._http_model import HTTPModel, ModelOptions
from .decoder import GeminiDecoder, with_details
from .encoder import encode

GOOGLE = Vendor(
    "https://generativelanguage.googleapis.com",
    ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
    "GOOGLE_GEMINI_BASE_URL",
)


class Gemini(HTTPModel):
    """A Gemini model. `/v1beta` is added to a `base_url` that names no version."""

    protocol = "gemini"

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        **options: Unpack[ModelOptions],
    ) -> None:
        url, key = GOOGLE.resolve(base_url, api_key)
        super().__init__(name, url, {"x-goog-api-key": key} if key else {}, key, **options)
        version = "" if re.search(r"/v\d\w*(/|$)", url.path) else "/v1beta"
        resource = name if "/" in name else f"models/{name}"
        self._path = f"{version}/{quote(resource)}"
        self._before_3 = bool(re.search(r"gemini-[12]\b", name))

    def _encode(self, request: ChatRequest, stream: bool) -> tuple[str, dict[str, Any]]:
        method = "streamGenerateContent?alt=sse" if stream else "generateContent"
        body = encode(request, self.name, self.provider, before_3=self._before_3)
        return f"{self._path}:{method}", body

    def _decoder(self) -> GeminiDecoder:
        return GeminiDecoder()

    def _explain(self, response: httpx.Response, body: bytes) -> ModelError:
        error = super()._explain(response, body)
        with suppress(*SHAPE_ERRORS):
            parsed = loads(body)
            return with_details(error, (parsed[0] if type(parsed) is list else parsed)["error"])
        return error
