"""Models. Importing one loads no other."""

from typing import TYPE_CHECKING

from .._lazy import lazy_names

__all__ = [
    "Anthropic",
    "Bedrock",
    "Gemini",
    "LocalModel",
    "OpenAIChat",
    "OpenAIModeration",
    "OpenAIResponses",
    "Profile",
    "open_model",
]

if TYPE_CHECKING:
    from ._anthropic import Anthropic
    from ._bedrock import Bedrock
    from ._gemini import Gemini
    from ._local import LocalModel
    from ._moderation import OpenAIModeration
    from ._open import open_model
    from ._openai_chat import OpenAIChat
    from ._openai_responses import OpenAIResponses
    from ._profiles import Profile
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "Anthropic": "._anthropic",
            "Bedrock": "._bedrock",
            "Gemini": "._gemini",
            "LocalModel": "._local",
            "OpenAIChat": "._openai_chat",
            "OpenAIModeration": "._moderation",
            "OpenAIResponses": "._openai_responses",
            "Profile": "._profiles",
            "open_model": "._open",
        },
    )
