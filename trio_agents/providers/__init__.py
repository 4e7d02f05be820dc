"""Models. Importing one loads no other."""

from typing import TYPE_CHECKING

from .._lazy import lazy_names

__all__ = ["OpenAIChat"]

if TYPE_CHECKING:
    from ._openai_chat import OpenAIChat
else:
    __getattr__ = lazy_names(__name__, {"OpenAIChat": "._openai_chat"})
