"""Turns any text into plain words, so that no database sees an operator.

The terms are stored, so a change to `terms` is a change of the index format.
"""

import re
import unicodedata
from operator import add
from typing import Literal

_HAN = "\u3005\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
# Thai, Lao, kana and Hangul: with Han, the scripts whose words no space marks off.
_UNSPACED = f"{_HAN}\u0e01-\u0e4e\u0e81-\u0ece\u3041-\u3096\u30a1-\u30fa\u30fc\uac00-\ud7a3"
_INDIC = "\u0900-\u0963\u0966-\u0df3"  # Their vowel signs are not \w.
_WORD = re.compile(f"([{_UNSPACED}]+)|((?:[^\\W_{_UNSPACED}]|[{_INDIC}]){{1,64}})")
_ASCII_WORD = re.compile("[a-z0-9]{1,64}")
_ASCII_FOLDED = "".join(c.lower() if c.isalnum() else " " for c in map(chr, range(128)))
_HAN_CHARACTER = re.compile(f"[{_HAN}]")
_ACCENT = re.compile("[\u0300-\u036f]")
# Sorting a run of combining marks takes quadratic time, and holds the GIL. No word has this many.
_MANY_MARKS = re.compile(r"((?:[^\w\x00-\x7f]|[\uff9e\uff9f]){256})")

MAX_QUERY_TERMS = 128
_COMMON_WORDS = """
    a about an and are as at be by can could did do does for from had has have how i if in into is
    it its me my of on or our s should so t than that the their them then there these they this to
    was we were what when where which who why will with would you your
"""
_COMMON = frozenset(_COMMON_WORDS.split())


def normalised(form: Literal["NFC", "NFKD"], text: str) -> str:
    pieces = [text] if text.isascii() else _MANY_MARKS.split(text)
    return "".join([unicodedata.normalize(form, piece) for piece in pieces])


def terms(text: str) -> list[str]:
    """Words with no case or accents. Unspaced text gives its overlapping pairs of characters."""
    if text.isascii():
        words = text.translate(_ASCII_FOLDED).split()
        return words if max(map(len, words), default=0) <= 64 else _ASCII_WORD.findall(text.lower())
    plain = _ACCENT.sub("", normalised("NFKD", text).casefold())
    found = []
    for run, word in _WORD.findall(normalised("NFC", plain)):
        if len(run) < 2:
            found.append(word or run)
        else:
            found += map(add, run, run[1:])
            found += _HAN_CHARACTER.findall(run)  # One of these can be a word.
    return found


def query_terms(query: str) -> list[str]:
    """The terms worth searching for. English's commonest count only if there are no others."""
    distinct = list(dict.fromkeys(terms(query)))
    return ([term for term in distinct if term not in _COMMON] or distinct)[:MAX_QUERY_TERMS]
