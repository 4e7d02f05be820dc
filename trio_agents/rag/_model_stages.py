"""The stages that ask a chat model."""

import re
from collections.abc import Mapping

from .._models.protocol import Model, ask, full_model
from .._vocabulary.errors import DefinitionError
from .._vocabulary.json import dumps
from .._vocabulary.messages import AssistantMessage, SystemMessage, UserMessage
from .._vocabulary.requests import ChatRequest
from ._retrieval import require_positive
from ._stages import Query, shortened

_LIST_MARK = re.compile(r"^\s*(?:[-*•]|\d+[.)])\s+")


async def _answer(model: Model, instructions: str, text: str) -> str:
    """What the model says, or nothing if it was cut off."""
    response = await ask(model, ChatRequest((SystemMessage(instructions), UserMessage(text))))
    return response.text.strip() if response.finish_reason == "stop" else ""


class Condense:
    """Rewrites a follow-up so that it stands alone, from the last `messages` before it.

    The first message of a conversation is searched for as it is, with no request.
    """

    def __init__(self, model: Model, *, messages: int = 6) -> None:
        require_positive(messages=messages)
        self._model, self._messages = full_model(model), messages

    async def __call__(self, query: Query, /) -> str:
        spoken = [m for m in query.history if isinstance(m, UserMessage | AssistantMessage)]
        recent = [m for m in spoken if m.text][-self._messages :]
        if not recent:
            return query
        lines = [
            f"{'User' if isinstance(m, UserMessage) else 'Assistant'}: {_quoted(m.text)}"
            for m in recent
        ]
        instructions = (
            "Rewrite the follow-up as one question that can be understood without the "
            "conversation. Keep its language. Do not answer it. Write only the question."
        )
        text = "\n".join([*lines, f"Follow-up: {_quoted(query)}"])
        return (await _answer(self._model, instructions, text)).strip('"') or query


def _quoted(text: str) -> str:
    """On one line, so that it cannot pose as another speaker's."""
    return dumps(shortened(text)).decode()


class Expand:
    """Searches for the query, and for up to `count` other wordings of it."""

    def __init__(self, model: Model, *, count: int = 3) -> None:
        require_positive(count=count)
        self._model, self._count = full_model(model), count

    async def __call__(self, query: Query, /) -> list[str]:
        instructions = (
            f"Write {self._count} search queries that ask the same as the user's message in other "
            "words. Keep its language. Do not answer it. Write only the queries, one to a line."
        )
        answer = await _answer(self._model, instructions, shortened(query))
        lines = [_LIST_MARK.sub("", line).strip() for line in answer.splitlines()]
        return [query, *[line for line in lines if line and line[-1] != ":"][: self._count]]


class ModelRouter:
    """Lets a model choose retrievers from their `descriptions`, which are given by name.

    If its answer is neither a choice nor "none", the query goes to all of them.
    """

    def __init__(self, model: Model, descriptions: Mapping[str, str]) -> None:
        if not descriptions:
            raise DefinitionError("a router needs the description of one or more retrievers")
        self._model = full_model(model)
        self._names = {str(number): name for number, name in enumerate(descriptions, 1)}
        choices = [f"{n}. {name}: {descriptions[name]}" for n, name in self._names.items()]
        self._instructions = "\n".join(
            [
                "Which of these sources could help to answer the user's message?",
                *choices,
                "Write only their numbers, with commas between them, or the word none.",
            ]
        )

    async def __call__(self, query: Query, /) -> list[str]:
        answer = await _answer(self._model, self._instructions, shortened(query))
        words = re.findall(r"[\w-]+", answer.casefold())
        if words == ["none"]:
            return []
        chosen = [name for n, name in self._names.items() if n in words or name.casefold() in words]
        return chosen or list(self._names.values())
