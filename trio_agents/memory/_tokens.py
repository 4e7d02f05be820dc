"""Guesses how many tokens a message takes."""

from collections.abc import Callable
from typing import TypeAlias

from .._vocabulary.json import dumps
from .._vocabulary.messages import (
    Image,
    Media,
    Message,
    ProviderPart,
    SystemMessage,
    Text,
    Thinking,
    ToolCall,
)

Cost: TypeAlias = Callable[[Message], int]

BYTES_PER_TOKEN = 3
_TOKENS_PER_MESSAGE = 4
_TOKENS_PER_FILE = 1600
_DOCUMENT_BYTES_PER_TOKEN = 30


def estimate_tokens(message: Message) -> int:
    """A guess that needs no tokenizer: a token for three bytes of text, and 1,600 for an image."""
    size = 0
    for part in [message.text] if isinstance(message, SystemMessage) else message.parts:
        if isinstance(part, (str, Text, Thinking)):
            text = part if isinstance(part, str) else part.text
            size += len(text) if text.isascii() else len(text.encode(errors="replace"))
        elif isinstance(part, ToolCall):
            size += len(part.name) + len(dumps(part.arguments))
        elif isinstance(part, ProviderPart):
            size += len(dumps(part.data))
        else:
            size += _file_tokens(part) * BYTES_PER_TOKEN
    return _TOKENS_PER_MESSAGE + -(-size // BYTES_PER_TOKEN)


def _file_tokens(file: Media) -> int:
    if isinstance(file, Image) or file.data is None:
        return _TOKENS_PER_FILE
    if file.media_type.lower().startswith("text/"):
        return len(file.data) // BYTES_PER_TOKEN
    return max(_TOKENS_PER_FILE, len(file.data) // _DOCUMENT_BYTES_PER_TOKEN)
