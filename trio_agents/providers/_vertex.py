"""Gemini and Claude on Google's Vertex AI."""

import os
import re
from collections.abc import Mapping
from typing import Unpack
from urllib.parse import quote

from .._http.body import Body
from .._http.keys import ApiKey, Vendor
from .._http.reply import Reply
from .._vocabulary.errors import DefinitionError
from .._vocabulary.requests import ChatRequest
from ._anthropic import MessagesModel
from ._claude import Claude
from ._credentials import GoogleToken
from ._gemini import GenerateContentModel, version_for
from ._http_model import HTTPModel, HTTPRequest, ModelOptions


def _host(location: str) -> str:
    if not re.fullmatch(r"[a-z0-9-]+", location):
        raise DefinitionError(f"{location!r} is no location, such as global or europe-west4")
    if location in ("us", "eu"):
        return f"aiplatform.{location}.rep.googleapis.com"
    return f"{location}-aiplatform.googleapis.com".removeprefix("global-")


class _OnVertex(HTTPModel):
    """Puts the project and the location before each path. The project may be the credentials'."""

    def __init__(
        self,
        name: str,
        *,
        project: str | None,
        location: str | None,
        base_url: str | None,
        url_variable: str,
        version: str,
        api_key: ApiKey | None,
        **options: Unpack[ModelOptions],
    ) -> None:
        self._location = location or os.environ.get("GOOGLE_CLOUD_LOCATION") or "global"
        self._project = project or os.environ.get("GOOGLE_CLOUD_PROJECT")
        # Private Service Connect has its endpoints under the second domain.
        domains = ("aiplatform.googleapis.com", "p.googleapis.com")
        vendor = Vendor(f"https://{_host(self._location)}", (), url_variable, domains)
        url, key = vendor.resolve(base_url, api_key)
        if api_key is None and vendor.trusts(url):
            key = GoogleToken()
        self._token = key if isinstance(key, GoogleToken) else None
        if not (self._project or self._token):
            raise _no_project()
        self._version = version_for(url, version)
        super().__init__(name, base_url=url, api_key=key, **options)

    async def _open(self, path: str, body: Body, headers: Mapping[str, str] | None) -> Reply:
        project = self._project
        if (token := self._token) is not None:
            self._client.check()
            await token.current()
            project = project or token.project
            if token.quota_project:
                headers = {"x-goog-user-project": token.quota_project, **(headers or {})}
        if not project:
            raise _no_project()
        place = f"{self._version}/projects/{quote(project, safe=':')}/locations/{self._location}"
        return await super()._open(place + path, body, headers)


def _no_project() -> DefinitionError:
    return DefinitionError("Vertex AI needs a project: pass project= or set GOOGLE_CLOUD_PROJECT")


class VertexGemini(_OnVertex, GenerateContentModel):
    """A Gemini model on Vertex AI. `name` may also be a path, such as `endpoints/123`.

    With no `api_key` it uses Google's default credentials, which needs the `vertex` extra.
    """

    def __init__(
        self,
        name: str,
        *,
        project: str | None = None,
        location: str | None = None,
        base_url: str | None = None,
        api_key: ApiKey | None = None,
        **options: Unpack[ModelOptions],
    ) -> None:
        self._set_up(name, "/" + quote(name if "/" in name else f"publishers/google/models/{name}"))
        super().__init__(
            name,
            project=project,
            location=location,
            base_url=base_url,
            url_variable="GOOGLE_VERTEX_BASE_URL",
            version="v1beta1",
            api_key=api_key,
            **options,
        )


class VertexAnthropic(_OnVertex, MessagesModel):
    """A Claude model on Vertex AI. With `citations`, answers cite their documents.

    With no `api_key` it uses Google's default credentials, which needs the `vertex` extra.
    """

    def __init__(
        self,
        name: str,
        *,
        project: str | None = None,
        location: str | None = None,
        base_url: str | None = None,
        api_key: ApiKey | None = None,
        citations: bool = False,
        **options: Unpack[ModelOptions],
    ) -> None:
        self._set_up(Claude(name, for_certain=True), citations)
        super().__init__(
            name,
            project=project or os.environ.get("ANTHROPIC_VERTEX_PROJECT_ID"),
            location=location or os.environ.get("CLOUD_ML_REGION"),
            base_url=base_url,
            url_variable="ANTHROPIC_VERTEX_BASE_URL",
            version="v1",
            api_key=api_key,
            **options,
        )

    def encode(self, request: ChatRequest, stream: bool) -> HTTPRequest:
        _, body, headers = super().encode(request, stream)
        model = quote(body.pop("model"), safe="@")
        body["anthropic_version"] = "vertex-2023-10-16"
        method = "streamRawPredict" if stream else "rawPredict"
        return HTTPRequest(f"/publishers/anthropic/models/{model}:{method}", body, headers)
