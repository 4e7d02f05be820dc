"""Amazon Bedrock's Converse protocol."""

import os
import re
from collections.abc import Mapping
from typing import Any, Unpack
from urllib.parse import quote

import httpx

from ..._http.keys import Vendor
from ..._http.reply import Reply
from ..._http.service import Body
from ..._vocabulary.errors import DefinitionError, ModelError
from ..._vocabulary.json import dumps, loads
from ..._vocabulary.requests import ChatRequest
from .._claude import BINDING_BETA, drop_stale_thinking, has_stale_thinking
from .._http_model import HTTPModel, ModelOptions
from .decoder import ConverseDecoder
from .encoder import MODEL_FIELDS, Family, encode
from .signing import Signer, configured_region

_URL_VARIABLE = "AWS_ENDPOINT_URL_BEDROCK_RUNTIME"
_REGION = r"[a-z]{2,4}(?:-[a-z]+)+-\d+"


class Bedrock(HTTPModel):
    """A model on Amazon Bedrock. `name` is a model id, an inference profile or an ARN.

    With no bearer `api_key`, requests are signed with the AWS credential chain, which needs the
    `bedrock` extra. With `citations`, answers cite the documents that they were given.
    """

    protocol = "bedrock"

    def __init__(
        self,
        name: str,
        *,
        region: str | None = None,
        base_url: str | None = None,
        api_key: str | None = None,
        citations: bool = False,
        **options: Unpack[ModelOptions],
    ) -> None:
        address = base_url or os.environ.get(_URL_VARIABLE)
        region = region or _known_region(address or "", name)
        if not (region or address):
            region = _checked(configured_region())
        home = f"https://bedrock-runtime.{_checked(region)}.amazonaws.com" if region else ""
        others = (
            f"bedrock-runtime-fips.{region}.amazonaws.com",
            f"bedrock-runtime.{region}.vpce.amazonaws.com",
        )
        vendor = Vendor(home, ("AWS_BEARER_TOKEN_BEDROCK",), _URL_VARIABLE, others, needs_key=False)
        url, key = vendor.resolve(base_url, api_key)
        self._signer = None if key else Signer(region or _checked(configured_region()))
        self._family = Family(name)
        self._citations = citations
        self._path = f"/model/{quote(name, safe='')}/converse"
        self.output_mode = self._family.output_mode
        headers = {"authorization": f"Bearer {key}"} if key else {}
        super().__init__(name, url, headers, key, **options)
        # One maker's signatures mean nothing to another's models.
        self.provider += f"/{self._family.maker}" * bool(self._family.maker)

    def _encode(self, request: ChatRequest, stream: bool) -> tuple[str, dict[str, Any]]:
        body = encode(request, self.provider, self._family, citations=self._citations)
        return self._path + "-stream" * stream, body

    def _decoder(self) -> ConverseDecoder:
        return ConverseDecoder()

    async def _sign(self, request: httpx.Request) -> None:
        if self._signer is not None:
            await self._signer.sign(request)
            # AWS quotes the session token back when it finds a signature wrong.
            self._secrets.add(request.headers.get("x-amz-security-token", ""))

    def _explain(self, response: httpx.Response, body: bytes) -> ModelError:
        error = super()._explain(response, body)
        error.code = response.headers.get("x-amzn-errortype", "").partition(":")[0] or error.code
        if self._signer is not None and error.code == "ExpiredTokenException":
            self._signer.forget()  # Something else may have renewed the credentials file.
            error.retryable = True
        return error

    async def _open(self, path: str, body: Body, headers: Mapping[str, str] | None) -> Reply:
        try:
            return await super()._open(path, body, headers)
        except ModelError as error:
            if not has_stale_thinking(error):
                raise
        again = loads(b"".join(body))
        drop_stale_thinking(fields := again.setdefault(MODEL_FIELDS, {}))
        fields.setdefault("anthropic_beta", []).append(BINDING_BETA)
        return await super()._open(path, Body(dumps(again)), headers)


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
