"""Google's Gemini protocol."""

import re
from contextlib import suppress
from typing import Unpack
from urllib.parse import quote

import httpx

from ..._http.failures import error_from_response
from ..._http.keys import ApiKey, Vendor
from ..._http.service import SHAPE_ERRORS
from ..._vocabulary.errors import ModelError
from ..._vocabulary.json import loads
from ..._vocabulary.requests import ChatRequest
from .._credentials import BearerToken
from .._http_model import HTTPModel, HTTPRequest, ModelOptions
from .decoder import GeminiDecoder, with_details
from .encoder import encode
from .models import gemini_rules

GOOGLE = Vendor(
    "https://generativelanguage.googleapis.com",
    ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
    "GOOGLE_GEMINI_BASE_URL",
)


def version_for(url: httpx.URL, version: str) -> str:
    """The start of each path, unless the address has a version of its own."""
    return "" if re.search(r"/v\d\w*(/|$)", url.path) else f"/{version}"


class GenerateContentModel(HTTPModel):
    """generateContent, wherever it is served."""

    protocol = "gemini"
    think_tags = False

    def _set_up(self, name: str, path: str) -> None:
        self._rules = gemini_rules(name)
        self._path = path

    def encode(self, request: ChatRequest, stream: bool) -> HTTPRequest:
        method = "streamGenerateContent?alt=sse" if stream else "generateContent"
        body = encode(request, self.name, self.provider, self._rules)
        return HTTPRequest(f"{self._path}:{method}", body)

    def decoder(self) -> GeminiDecoder:
        return GeminiDecoder()

    def _refused(self, response: httpx.Response, body: bytes) -> ModelError:
        error = error_from_response(response, body)
        with suppress(*SHAPE_ERRORS):
            parsed = loads(body)
            return with_details(error, (parsed[0] if type(parsed) is list else parsed)["error"])
        return error


class Gemini(GenerateContentModel):
    """A Gemini model. `/v1beta` is added to a `base_url` that names no version."""

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: ApiKey | None = None,
        **options: Unpack[ModelOptions],
    ) -> None:
        url, key = GOOGLE.resolve(base_url, api_key)
        header = "authorization" if isinstance(key, BearerToken) else "x-goog-api-key"
        resource = name if "/" in name else f"models/{name}"
        self._set_up(name, f"{version_for(url, 'v1beta')}/{quote(resource)}")
        super().__init__(name, base_url=url, api_key=key, key_header=header, **options)
