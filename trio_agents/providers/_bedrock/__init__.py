"""Amazon Bedrock's Converse protocol."""

import os
import re
from typing import Unpack
from urllib.parse import quote

import httpx

from ..._http.failures import error_from_response
from ..._http.keys import ApiKey, Vendor
from ..._vocabulary.errors import DefinitionError, ModelError
from ..._vocabulary.requests import ChatRequest, ModelSettings
from .._http_model import HTTPModel, HTTPRequest, ModelOptions
from .decoder import ConverseDecoder
from .encoder import encode
from .models import Family
from .signing import Signer, configured_region

_URL_VARIABLE = "AWS_ENDPOINT_URL_BEDROCK_RUNTIME"
_REGION = r"[a-z]{2,4}(?:-[a-z]+)+-\d+"


class Bedrock(HTTPModel):
    """A model on Amazon Bedrock. `name` is a model id, an inference profile or an ARN.

    With no bearer `api_key`, requests are signed with the AWS credential chain, or with the named
    `profile`, which needs the `bedrock` extra. With `citations`, answers cite their documents.
    """

    protocol = "bedrock"

    def __init__(
        self,
        name: str,
        *,
        region: str | None = None,
        base_url: str | None = None,
        api_key: ApiKey | None = None,
        profile: str | None = None,
        citations: bool = False,
        **options: Unpack[ModelOptions],
    ) -> None:
        address = base_url or os.environ.get(_URL_VARIABLE)
        region = region or _known_region(address or "", name)
        if not (region or address):
            region = _checked(configured_region(profile))
        home = f"https://bedrock-runtime.{_checked(region)}.amazonaws.com" if region else ""
        others = (
            f"bedrock-runtime-fips.{region}.amazonaws.com",
            f"bedrock-runtime.{region}.vpce.amazonaws.com",
        )
        vendor = Vendor(home, ("AWS_BEARER_TOKEN_BEDROCK",), _URL_VARIABLE, others, needs_key=False)
        # A profile that is named outranks a token that happens to be in the environment.
        url, key = vendor.resolve(base_url, "" if profile and api_key is None else api_key)
        self._signer = None
        if not key:
            self._signer = Signer(region or _checked(configured_region(profile)), profile)
        self._family = Family(name)
        self._citations = citations
        self._path = f"/model/{quote(name, safe='')}/converse"
        self.output_mode = self._family.output_mode
        self.think_tags = self._family.claude is None
        super().__init__(name, base_url=url, api_key=key, **options)
        # One maker's signatures mean nothing to another's models.
        self.provider += f"/{self._family.maker}" * bool(self._family.maker)

    def encode(self, request: ChatRequest, stream: bool) -> HTTPRequest:
        body = encode(request, self.provider, self._family, self._cures, citations=self._citations)
        return HTTPRequest(self._path + "-stream" * stream, body)

    def decoder(self) -> ConverseDecoder:
        return ConverseDecoder()

    def _token_limit(self, settings: ModelSettings) -> int | None:
        return self._family.max_tokens(settings)

    async def _authenticate(self, request: httpx.Request) -> None:
        if self._signer is None:
            await super()._authenticate(request)
        else:
            await self._signer.sign(request)

    def _refused(self, response: httpx.Response, body: bytes) -> ModelError:
        error = error_from_response(response, body)
        error.code = response.headers.get("x-amzn-errortype", "").partition(":")[0] or error.code
        if self._signer is not None and error.code == "ExpiredTokenException":
            self._signer.forget()  # Something else may have renewed the credentials file.
            error.retryable = True
        return error


def _known_region(address: str, name: str) -> str | None:
    """The region that the address, an ARN or the environment names."""
    found = re.search(rf"\.({_REGION})\.(?:vpce\.)?amazonaws\.com", address) or re.match(
        rf"arn:[\w-]+:bedrock:({_REGION}):", name
    )
    if found:
        return found[1]
    return os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")


def _checked(region: str | None) -> str:
    if not region or not re.fullmatch(r"[a-z0-9-]+", region):
        raise DefinitionError(
            "Bedrock needs a region, such as us-east-1: pass region= or set AWS_REGION"
        )
    return region
