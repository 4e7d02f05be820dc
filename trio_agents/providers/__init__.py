"""Models. Importing one loads no other."""

from typing import TYPE_CHECKING

from .._lazy import lazy_names

__all__ = ["LocalModel", "OpenAIChat", "OpenAIModeration", "open_model"]

if TYPE_CHECKING:
    from ._open import open_model
    from ._openai_chat import OpenAIChat
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "LocalModel": "._local",
            "OpenAIChat": "._openai_chat",
            "OpenAIModeration": "._moderation",
            "open_model": "._open",
        },
    )
