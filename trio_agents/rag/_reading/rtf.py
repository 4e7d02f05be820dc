"""Amends RTF, so that the converter keeps what a reader of the page would see."""

import re

from .outline import LEVEL, LOWERED, RAISED

# Each pattern passes over an escaped backslash first, as what follows one is text.
_UNSEEN = re.compile(rb"\\\\|\\(?:v|deleted)(0?)\b")
# A property holds to the end of its group, or to the word that resets it.
_SHIFTED = re.compile(
    rb"\\\\|\\(super|sub|up[1-9]\d*|dn[1-9]\d*)\b ?"
    rb"((?:[^\\{}]|\\(?!(?:nosupersub|plain|super|sub|up\d+|dn\d+|par|cell)\b).)*+)",
    re.DOTALL,
)
_CHECK_BOX = re.compile(rb"\{\\field(?:(?!\\field).){0,999}?\\fftype1\b((?:\\\w+|\s)*)", re.DOTALL)
_TICKED = re.compile(rb"\\ffres1\b|\\ffres25\b.*\\ffdefres1\b", re.DOTALL)
_HEADING_STYLE = re.compile(rb"(\{\\s\d+[^{};]{0,999}?) ?(heading ([1-9]);)", re.IGNORECASE)


def _character(character: str) -> bytes:
    return rb"{\uc1\u%d?}" % (ord(character) - 0x10000 * (ord(character) > 0x7FFF))


def _shifted(run: re.Match[bytes]) -> bytes:
    if run[1] is None:
        return run[0]
    mark = RAISED if run[1].startswith((b"super", b"up")) else LOWERED
    return _character(mark) + run[2] + _character(LEVEL)


def amended(data: bytes) -> bytes:
    data = _UNSEEN.sub(lambda word: word[0] if word[1] is None else rb"\strike" + word[1], data)
    data = _CHECK_BOX.sub(lambda b: _character("☒" if _TICKED.search(b[1]) else "☐") + b[0], data)
    data = _HEADING_STYLE.sub(
        lambda style: rb"%s\outlinelevel%d %s" % (style[1], int(style[3]) - 1, style[2]), data
    )
    return _SHIFTED.sub(_shifted, data)
