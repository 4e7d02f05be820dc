"""Text from a model, a tool or a document, made safe to print."""

import re
import unicodedata

# ECMA-48: control sequences, control strings (which a line's end also closes here), and the rest.
_SEQUENCE = re.compile(
    r"(?:\x1b\[|\x9b)[0-?]{0,256}+[ -/]{0,8}+(?:[@-~]|(?P<csi>\Z))"
    r"|(?:\x1b[\]PX^_]|[\x90\x98\x9d-\x9f])[^\x07\x1b\x9c\n]{0,2048}+(?:[\x07\x9c]|(?P<string>\Z))?"
    r"|\x1b[ -/]{0,8}+(?:[0-~]|(?P<escape>\Z))"
)
# Every control but tab and line feed, and the marks that reorder what is shown.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class EscapeFilter:
    """Strips escape sequences and control characters from text that arrives in pieces."""

    def __init__(self) -> None:
        self._unfinished = ""

    def __call__(self, piece: str) -> str:
        text, self._unfinished = self._unfinished + piece, ""
        return _CONTROL.sub("", _SEQUENCE.sub(self._drop, text))

    def _drop(self, sequence: re.Match[str]) -> str:
        if sequence.lastgroup:
            self._unfinished = sequence[0]
        return ""


def strip_escapes(text: str) -> str:
    """Whole text without its escape sequences and control characters."""
    return EscapeFilter()(text)


def one_line(text: str) -> str:
    """`strip_escapes`, on one line, so that the text cannot pose as another line of ours."""
    return " ".join(strip_escapes(text).split())


def spelled_out(text: str) -> str:
    """With an escape, such as `\\x1b`, for each character that a terminal would not show."""
    if text.isprintable():
        return text
    return "".join([char if char.isprintable() else ascii(char)[1:-1] for char in text])


def dollars(cost: float) -> str:
    """A cheap request costs a few millionths."""
    return f"${cost:,.{6 if 0 < cost < 0.001 else 4}f}"


def rows_taken(text: str, columns: int) -> int:
    """How many rows of a terminal this text fills, if it begins at the start of one."""
    rows, column = 1, 0
    for char in text:
        if char == "\n":
            rows, column = rows + 1, 0
        elif char == "\t":
            column = max(column, min(column // 8 * 8 + 8, columns - 1))
        elif unicodedata.category(char) not in ("Mn", "Me", "Cf"):
            width = 2 if unicodedata.east_asian_width(char) in ("W", "F") else 1
            rows, column = (rows + 1, width) if column + width > columns else (rows, column + width)
    return rows
