"""OpenAI's moderation endpoint."""

from typing import Any, Unpack

from .._http.keys import ApiKey
from .._http.service import HTTPService, ServiceOptions
from .._vocabulary.errors import UnsupportedFeatureError
from .._vocabulary.json import dumps, loads
from .._vocabulary.listening import observed
from .._vocabulary.messages import Image, UserMessage
from ..guardrails import Reject
from ._encoding import text_of, url_of
from ._endpoints import find_endpoint


class OpenAIModeration(HTTPService):
    """Rejects a message whose text or images OpenAI flags. If it cannot tell, it raises.

    The endpoint reads no documents. One in a text format is sent as text, and any other file
    is refused, unless `pass_documents` lets it through unchecked.
    """

    def __init__(
        self,
        name: str = "omni-moderation-latest",
        *,
        base_url: str | None = None,
        api_key: ApiKey | None = None,
        pass_documents: bool = False,
        **options: Unpack[ServiceOptions],
    ) -> None:
        endpoint = find_endpoint(None, base_url, api_key)
        super().__init__(endpoint.url, endpoint.headers, endpoint.key, **options)
        self.name = name
        self._pass_documents = pass_documents

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, host={self._base_url.host!r})"

    async def moderate(self, message: UserMessage, /) -> Reject | None:
        """The reason of a rejection names the categories, and never quotes the message."""
        for content in self._inputs(message):
            with observed("moderation", self.name):
                body = dumps({"model": self.name, "input": content})
                verdict = await self._post("/moderations", body, _verdict)
            if verdict is not None:
                return verdict
        return None

    def _inputs(self, message: UserMessage) -> list[Any]:
        """The input of each request. A request may hold only one image."""
        texts: list[str] = []
        images: list[list[dict[str, Any]]] = []
        for part in message.parts:
            if isinstance(part, str):
                texts.append(part)
            elif isinstance(part, Image):
                images.append([{"type": "image_url", "image_url": {"url": url_of(part)}}])
            elif (text := text_of(part)) is not None:
                texts.append(text)
            elif not self._pass_documents:
                raise UnsupportedFeatureError(
                    "OpenAI's moderation reads only text and images; "
                    "pass_documents=True lets other documents through unchecked"
                )
        if not (text := "\n\n".join(texts)):
            return images
        if not images:
            return [text]
        return [[{"type": "text", "text": text}, *images[0]], *images[1:]]


def _verdict(body: bytes) -> Reject | None:
    results = loads(body)["results"]
    if not results or any(type(result["flagged"]) is not bool for result in results):
        raise ValueError("it holds no verdict")
    if not (flagged := [result for result in results if result["flagged"]]):
        return None
    names = {name for it in flagged for name, hit in (it.get("categories") or {}).items() if hit}
    return Reject(f"moderation flagged the message: {', '.join(sorted(names)) or 'no category'}")
