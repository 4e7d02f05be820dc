"""Models. Importing one loads no other."""

from typing import TYPE_CHECKING

from .._lazy import lazy_names

__all__ = [
    "Anthropic",
    "Bedrock",
    "Decoder",
    "EntraToken",
    "EventStreamDecoder",
    "Gemini",
    "GoogleToken",
    "HTTPModel",
    "HTTPRequest",
    "LocalModel",
    "OpenAIChat",
    "OpenAIModeration",
    "OpenAIResponses",
    "Profile",
    "VertexAnthropic",
    "VertexGemini",
    "open_model",
    "repair_history",
]

if TYPE_CHECKING:
    from ._anthropic import Anthropic
    from ._bedrock import Bedrock
    from ._credentials import EntraToken, GoogleToken
    from ._decoder import Decoder, EventStreamDecoder
    from ._gemini import Gemini
    from ._history import repair_history
    from ._http_model import HTTPModel, HTTPRequest
    from ._local import LocalModel
    from ._moderation import OpenAIModeration
    from ._open import open_model
    from ._openai_chat import OpenAIChat
    from ._openai_responses import OpenAIResponses
    from ._profiles import Profile
    from ._vertex import VertexAnthropic, VertexGemini
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "Anthropic": "._anthropic",
            "Bedrock": "._bedrock",
            "Decoder": "._decoder",
            "EntraToken": "._credentials",
            "EventStreamDecoder": "._decoder",
            "Gemini": "._gemini",
            "GoogleToken": "._credentials",
            "HTTPModel": "._http_model",
            "HTTPRequest": "._http_model",
            "LocalModel": "._local",
            "OpenAIChat": "._openai_chat",
            "OpenAIModeration": "._moderation",
            "OpenAIResponses": "._openai_responses",
            "Profile": "._profiles",
            "VertexAnthropic": "._vertex",
            "VertexGemini": "._vertex",
            "open_model": "._open",
            "repair_history": "._history",
        },
    )
