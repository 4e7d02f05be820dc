"""Passages as a model sees them: each between two tags, under a number.

A tool's passages stay in the history with their numbers. A later call counts those among its
sources, and gives new passages the numbers that are free, so `[n]` is always `sources[n - 1]`.
"""

import html
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import count, islice
from typing import Any

from .messages import Message, ToolResultMessage
from .results import NO_PASSAGE, Content

_MAX_LABEL_CHARACTERS = 300
_START = '<passage number="'
# Only what could be read as our own tag is escaped, so that code and markup stay as written.
_OUR_TAG = re.compile(r"<(?=[^\w<]*+passage)", re.IGNORECASE)
_PASSAGE = re.compile(r'<passage number="([1-9]\d{0,3})"((?: \w+="[^"]*")*)>\n(.*)', re.DOTALL)
_LABEL = re.compile(r'(\w+)="([^"]*)"')
_NUMBER = re.compile(r'(?<=<passage number=")\d+')


def tagged(number: int, text: str, labels: Mapping[str, object]) -> str:
    """One passage. Its text can neither close its tag, nor open another."""
    attributes = ""
    for name, value in labels.items():
        if value:
            line = " ".join(str(value)[:_MAX_LABEL_CHARACTERS].split())
            attributes += f' {name}="{html.escape(line)}"'
    return f'{_START}{number}"{attributes}>\n{_OUR_TAG.sub("&lt;", text)}\n</passage>'


def renumbered(text: str, numbers: Sequence[int]) -> str:
    """Give the passages that are numbered from 1 these numbers."""
    new = {str(old): str(number) for old, number in enumerate(numbers, 1)}
    return _NUMBER.sub(lambda old: new.get(old[0], old[0]), text)


def _by_number(passages: Mapping[int, Content]) -> tuple[Content, ...]:
    return tuple([passages.get(n, NO_PASSAGE) for n in range(1, max(passages, default=0) + 1)])


def _content(text: str, attributes: str) -> Content:
    labels: dict[str, Any] = {name: html.unescape(it) for name, it in _LABEL.findall(attributes)}
    for name in labels.keys() & {"page", "slide"}:
        with suppress(ValueError):
            labels[name] = int(labels[name])
    return Content(text, source=labels.pop("source", None), metadata=labels)


def passages_in(messages: Iterable[Message]) -> tuple[Content, ...]:
    """Those that tools gave, by number, with the labels that the model was shown."""
    passages = {}
    for message in messages:
        if type(message) is ToolResultMessage and (text := message.text).startswith(_START):
            for piece in text.split("\n</passage>"):
                if found := _PASSAGE.fullmatch(piece.removeprefix("\n")):
                    passages[int(found[1])] = _content(found[3], found[2])
    return _by_number(passages) if passages else ()


def with_more(
    sources: Sequence[Content], contents: Sequence[Content]
) -> tuple[tuple[Content, ...], list[int]]:
    """The sources with `contents` at the lowest numbers that are free, and those numbers."""
    passages = {n: each for n, each in enumerate(sources, 1) if each != NO_PASSAGE}
    numbers = list(islice((n for n in count(1) if n not in passages), len(contents)))
    return _by_number(passages | dict(zip(numbers, contents, strict=True))), numbers
