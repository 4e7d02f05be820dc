"""Reads JSON while it is still being written, in time linear in its length."""

import json
import re
from collections.abc import Callable
from typing import Any

from .._vocabulary.json import loads

MAX_DEPTH = 200

# Each value is a copy of whatever is still open, and the text pays for the copying: a new value
# is made once enough characters have come for the items and the string that must be copied.
_ITEMS_PER_CHARACTER = 64
_STRING_PER_CHARACTER = 2048
_CONVERSIONS_PER_CHARACTER = 4

_LONGEST_WORD = 4400  # Python refuses integers of more than 4,300 digits.
_THINK, _THINK_END = "<think>", "</think>"
_OBJECT_START = re.compile(r"<think>|\{")
# Prose has brackets too, so an array counts only where it begins a line.
_ANY_START = re.compile(r"<think>|\{|\n[ \t]*\[")
_UNFINISHED_START = re.compile(r"(\n)[ \t]*\Z|(<[think]{0,5})\Z")
_TOKEN = re.compile(r"\s*(?:([-+.\w]+)|(\S))")
_STRING_RUN = re.compile(r'[^"\\]*(?:\\(?:u[0-9a-fA-F]{4}|[^u])[^"\\]*)*')
_LONGEST_ESCAPE = len(r"\u0000")
_decode_string = json.JSONDecoder(strict=False).decode


class PartialJSON:
    """Finds the first object or array in text, past any prose, code fence or `<think>` block.

    A string appears as it grows, a number or a constant once it is whole, and a key with its
    value. Values never change once they are given out, but they share their finished parts.
    At a fault, or past `MAX_DEPTH`, the value stops growing: judging the text is left to others.
    With `converted`, values come less often, as the reader then walks the whole of each.
    """

    def __init__(self, *, arrays: bool = True, converted: bool = False) -> None:
        self._converted = converted
        self._items = self._characters = 0
        self._start = _ANY_START if arrays else _OBJECT_START
        self._read: Callable[[str, int], int] = self._seek
        self._unread = "\n"
        self._root: Any = None
        self._open: list[Any] = []
        self._keys: list[str | None] = []  # For each open container, the key being filled.
        self._expected = ""
        self._pieces: list[str] = []
        self._string_length = 0
        self._in_string_value = self._changed = False
        self._credit = 0

    def feed(self, text: str) -> Any:
        """Take more text. Gives a new value, or `None` if there is none yet."""
        self._credit += len(text)
        self._characters += len(text)
        text, self._unread, at = self._unread + text, "", 0
        try:
            while at < len(text):
                at = self._read(text, at)
        except ValueError:
            self._read = self._ignore
        if not self._changed:
            return None
        items = sum(map(len, self._open))
        cost = items // _ITEMS_PER_CHARACTER + self._string_length // _STRING_PER_CHARACTER
        if self._converted and self._open:
            cost += self._items // _CONVERSIONS_PER_CHARACTER
            cost += self._characters // _STRING_PER_CHARACTER
        return self.flush() if cost <= self._credit else None

    def flush(self) -> Any:
        """The newest value, or `None` if it has been given already."""
        if not self._changed:
            return None
        self._changed, self._credit = False, 0
        if not self._open:
            return self._root
        inner: Any = None
        if self._in_string_value:
            inner = "".join(self._pieces)
            self._pieces = [inner]
        for container, key in zip(reversed(self._open), reversed(self._keys), strict=True):
            copy = container.copy()
            if inner is not None:
                if key is None:
                    copy.append(inner)
                else:
                    copy[key] = inner
            inner = copy
        return inner

    # Each state reads from `at`, and returns how far it got.

    def _seek(self, text: str, at: int) -> int:
        found = self._start.search(text, at)
        if found is None:
            if unfinished := _UNFINISHED_START.search(text, at):
                self._unread = unfinished[1] or unfinished[2]
            return len(text)
        if found[0] == _THINK:
            self._read = self._skip_thinking
        else:
            self._read = self._tokens
            self._push(found[0][-1])
            self._changed = False  # It may yet turn out to be prose.
        return found.end()

    def _skip_thinking(self, text: str, at: int) -> int:
        end = text.find(_THINK_END, at)
        if end < 0:
            self._unread = text[-len(_THINK_END) :]
            return len(text)
        self._read = self._seek
        return end + len(_THINK_END)

    def _ignore(self, text: str, at: int) -> int:
        return len(text)

    def _tokens(self, text: str, at: int) -> int:
        token = _TOKEN.match(text, at)
        if token is None:
            return len(text)
        word, mark = token.groups()
        try:
            if word is None:
                self._take_mark(mark)
            elif self._expected != "value" or len(word) > _LONGEST_WORD:
                raise ValueError
            elif token.end() == len(text):
                self._unread = word
            else:
                self._add(loads(word))
                self._changed = True
        except ValueError:
            if len(self._open) > 1 or self._open[0] or self._keys[0] is not None:
                raise
            self._open, self._keys, self._read = [], [], self._seek  # Prose, such as "{name}".
            return at
        return token.end()

    def _take_mark(self, mark: str) -> None:
        expected, in_object = self._expected, type(self._open[-1]) is dict
        if mark == '"' and expected in ("key", "value"):
            self._read = self._string
            if expected == "value":
                self._in_string_value = self._changed = True
        elif mark == expected:
            self._expected = "key" if mark == "," and in_object else "value"
        elif mark in "{[" and expected == "value":
            self._push(mark)
        elif mark == "]}"[in_object] and self._keys[-1] is None:
            self._keys.pop()
            closed = self._open.pop()
            if self._open:
                self._add(closed)
            else:
                self._root, self._read = closed, self._ignore
                self._changed = self._changed or not closed
        else:
            raise ValueError

    def _string(self, text: str, at: int) -> int:
        end = _STRING_RUN.match(text, at).end()  # type: ignore[union-attr]
        run, closed = text[at:end], text.startswith('"', end)
        if not closed and len(text) - end >= _LONGEST_ESCAPE:
            raise ValueError
        piece = _decode_string(f'"{run}"') if "\\" in run else run
        if not closed:
            if "\ud800" <= piece[-1:] <= "\udbff" and run[-1].isascii():
                piece, end = piece[:-1], end - _LONGEST_ESCAPE  # Its other half is to come.
            self._unread = text[end:]
        if piece:
            self._pieces.append(piece)
            self._string_length += len(piece)
            self._changed = self._changed or self._in_string_value
        if not closed:
            return len(text)
        string = "".join(self._pieces)
        if self._in_string_value:
            self._add(string)
        else:
            self._keys[-1], self._expected = string, ":"
        self._pieces, self._string_length, self._in_string_value = [], 0, False
        self._read = self._tokens
        return end + 1

    def _push(self, bracket: str) -> None:
        if len(self._open) >= MAX_DEPTH:
            raise ValueError
        self._open.append({} if bracket == "{" else [])
        self._keys.append(None)
        self._expected = "key" if bracket == "{" else "value"
        self._changed = True

    def _add(self, value: Any) -> None:
        self._items += 1
        if (key := self._keys[-1]) is None:
            self._open[-1].append(value)
        else:
            self._open[-1][key] = value
        self._keys[-1], self._expected = None, ","
