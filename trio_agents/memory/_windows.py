"""Windows that leave out the oldest turns."""

from collections.abc import Callable, Sequence
from typing import TypeAlias
from weakref import WeakKeyDictionary

from .._vocabulary.errors import DefinitionError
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
    UserMessage,
)
from .._vocabulary.results import Invocation

Cost: TypeAlias = Callable[[Message], int]

_BYTES_PER_TOKEN = 3
_TOKENS_PER_MESSAGE = 4
_TOKENS_PER_FILE = 1600
_DOCUMENT_BYTES_PER_TOKEN = 30

_questions: WeakKeyDictionary[Invocation, Message] = WeakKeyDictionary()


def estimate_tokens(message: Message) -> int:
    """A guess that needs no tokenizer: a token for three bytes of text, and 1,600 for an image."""
    size = 0
    for part in [message.text] if isinstance(message, SystemMessage) else message.parts:
        match part:
            case str(text) | Text(text) | Thinking(text):
                size += len(text) if text.isascii() else len(text.encode(errors="replace"))
            case ToolCall():
                size += len(part.name) + len(dumps(part.arguments))
            case ProviderPart():
                size += len(dumps(part.data))
            case Media():
                size += _file_tokens(part) * _BYTES_PER_TOKEN
    return _TOKENS_PER_MESSAGE + -(-size // _BYTES_PER_TOKEN)


def _file_tokens(file: Media) -> int:
    if isinstance(file, Image) or file.data is None:
        return _TOKENS_PER_FILE
    if file.media_type.lower().startswith("text/"):
        return len(file.data) // _BYTES_PER_TOKEN
    return max(_TOKENS_PER_FILE, len(file.data) // _DOCUMENT_BYTES_PER_TOKEN)


def one_each(message: Message) -> int:
    return 1


def positive(name: str, value: int) -> int:
    if type(value) is not int or value < 1:
        raise DefinitionError(f"{name} must be a whole number above zero, not {value!r}")
    return value


def split(
    messages: Sequence[Message], invocation: Invocation
) -> tuple[list[Message], list[Message], Sequence[Message]]:
    """The system messages before the current turn, the rest of what is before it, and the turn."""
    start = _start_of_turn(messages, invocation)
    earlier = messages[:start]
    system: list[Message] = [message for message in earlier if type(message) is SystemMessage]
    past: list[Message] = [message for message in earlier if type(message) is not SystemMessage]
    return system, past, messages[start:]


def _start_of_turn(messages: Sequence[Message], invocation: Invocation) -> int:
    # Feedback on a wrong answer is a user's message too, so the first round's is remembered.
    backwards = range(len(messages) - 1, -1, -1)
    if (question := _questions.get(invocation)) is not None:
        for at in backwards:
            if messages[at] is question:
                return at
    for at in backwards:
        if isinstance(messages[at], UserMessage):
            _questions[invocation] = messages[at]
            return at
    return 0


def first_that_fits(past: Sequence[Message], room: int, cost: Cost) -> int:
    """Where the newest whole turns that fit in `room` begin.

    A turn begins with a user's message, so no cut comes between a tool call and its result.
    """
    start = len(past)
    for at in range(len(past) - 1, -1, -1):
        room -= cost(past[at])
        if room < 0:
            return start
        if isinstance(past[at], UserMessage):
            start = at
    return 0


class _Window:
    def __init__(self, size: int, cost: Cost) -> None:
        self._size = size
        self._cost = cost

    async def shape(
        self, messages: Sequence[Message], invocation: Invocation, /
    ) -> Sequence[Message]:
        """The system messages, the newest earlier turns that fit, and all of the current turn."""
        system, past, turn = split(messages, invocation)
        room = self._size - sum(map(self._cost, [*system, *turn]))
        start = first_that_fits(past, room, self._cost)
        return [*system, *past[start:], *turn] if start else messages


class MessageWindow(_Window):
    """Sends at most `max_messages`, unless the system messages and the current turn are more."""

    def __init__(self, max_messages: int) -> None:
        super().__init__(positive("max_messages", max_messages), one_each)


class TokenWindow(_Window):
    """Sends at most `max_tokens`, unless the system messages and the current turn are more.

    `count` gives a message's tokens, on the loop. Tool schemas and the answer are not counted.
    """

    def __init__(self, max_tokens: int, *, count: Cost = estimate_tokens) -> None:
        super().__init__(positive("max_tokens", max_tokens), count)
