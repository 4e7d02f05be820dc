"""A file's text as the model sees it, and the way back to bytes as that file writes them."""

import codecs
import json
import re
from bisect import bisect_left
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from typing import Self
from unicodedata import normalize

from attrs import frozen

DEFAULT_CODE_PAGE = "cp1252"
_LINE = re.compile(r"^.*\n", re.MULTILINE)
_MARK = "\ufeff"
# The mark of UTF-32-LE begins with that of UTF-16-LE, so it comes first.
_UNICODE = ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")


def unix_line_ends(text: str) -> str:
    """A carriage return alone ends a line only in text that has no line feed."""
    return text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")


@frozen
class TextFile:
    """`raw` has the file's own line ends, and a surrogate for each byte that has no meaning."""

    raw: str = ""
    encoding: str = "utf-8"
    mark: str = ""

    @classmethod
    def decode(cls, data: bytes, code_page: str | None, *, is_whole: bool = True) -> Self | None:
        """`None` unless it is text. What is not Unicode is taken to be in the code page."""
        marked = next((it for it in _UNICODE if data.startswith(_MARK.encode(it))), None)
        unicode = marked or json.detect_encoding(data)
        lenient = marked or code_page or DEFAULT_CODE_PAGE
        for encoding, errors in ((unicode, "strict"), (lenient, "surrogateescape")):
            with suppress(UnicodeError):
                raw = codecs.getincrementaldecoder(encoding)(errors).decode(data, is_whole)
                # Many a binary file passes for UTF-16, but with no line end.
                if "\x00" in raw or (b"\x00" in data and not marked and "\n" not in raw):
                    return None
                return cls(raw[1:], encoding, _MARK) if marked else cls(raw, encoding)
        return None

    @property
    def is_unicode(self) -> bool:
        return self.encoding in _UNICODE

    @cached_property
    def text(self) -> str:
        """Of the same length as `raw` would be with Unix line ends."""
        text = unix_line_ends(self.raw)
        return text if text.isascii() else re.sub("[\udc80-\udcff]", "\ufffd", text)

    def _with_own_line_ends(self, text: str) -> str:
        """Those that the file has most of."""
        feeds = self.raw.count("\n")
        if not feeds:
            return unix_line_ends(text).replace("\n", "\r") if "\r" in self.raw else text
        end = "\r\n" if self.raw.count("\r\n") * 2 > feeds else "\n"
        return text.replace("\r\n", "\n").replace("\n", end)

    def _encode(self, raw: str) -> bytes:
        return (self.mark + raw).encode(self.encoding, "surrogateescape")

    def rewritten(self, text: str) -> bytes:
        """With this as all its text. Raises `UnicodeEncodeError`."""
        raw = self._with_own_line_ends(text.removeprefix(self.mark))
        if 0 < self.raw.count("\r\n") < self.raw.count("\n"):
            # Its line ends are mixed, so each line that it had before keeps its own.
            had = defaultdict[str, list[str]](list)
            for line in reversed(_LINE.findall(self.raw)):
                had[unix_line_ends(line)].append(line)
            raw = _LINE.sub(lambda it: (had[unix_line_ends(it[0])] or [it[0]]).pop(), raw)
        return self._encode(raw)

    def spelling_of(self, text: str) -> str:
        """An accent may be a character of its own or part of a letter, and they look the same."""
        spellings = text, normalize("NFC", text), normalize("NFD", text)
        return next((it for it in spellings if it in self.text), text)

    def in_utf_8(self) -> "TextFile":
        return TextFile(self.raw)

    def edited(self, old: str, new: str) -> bytes:
        """With `new` for each `old` in its `text`, and the rest untouched, mixed line ends too."""
        raw, new = self.raw, self._with_own_line_ends(new)
        # The places in `text` of the line ends that are a character longer in `raw`.
        longer = [it.start() - count for count, it in enumerate(re.finditer("\r\n", raw))]
        kept, start = [], 0
        for piece in self.text.split(old):
            end = start + len(piece)
            kept.append(raw[start + bisect_left(longer, start) : end + bisect_left(longer, end)])
            start = end + len(old)
        return self._encode(new.join(kept))
