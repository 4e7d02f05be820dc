"""Turns any text into plain words, so that no database sees an operator.

The terms are stored, so a change to `terms` is a change of the index format.
"""

import re
import unicodedata
from itertools import filterfalse
from operator import add
from typing import Literal, NamedTuple

from .._vocabulary.json import mend_surrogates

_HAN = "\u3005\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
_SYLLABLES = "\u3041-\u3096\u30a1-\u30fa\u30fc\uac00-\ud7a3"  # Kana and Hangul.
# Thai, Lao, Tibetan, Burmese and Khmer.
_LETTERS = "\u0e01-\u0e4e\u0e81-\u0ece\u0f40-\u0fbc\u1000-\u103f\u1780-\u17d3"
_UNSPACED = _HAN + _SYLLABLES + _LETTERS  # The scripts whose words no space marks off.
_INDIC = "\u0900-\u0963\u0966-\u0df3"  # Their vowel signs are not \w.
_WORD = re.compile(f"([{_UNSPACED}]+)|((?:[^\\W_{_UNSPACED}]|[{_INDIC}]){{1,64}})")
_ASCII_WORD = re.compile("[a-z0-9]{1,64}")
_ASCII_FOLDED = "".join(c.lower() if c.isalnum() else " " for c in map(chr, range(128)))
_HAN_CHARACTER = re.compile(f"[{_HAN}]")
_UNSPACED_START = re.compile(f"[{_UNSPACED}]")
_LETTER_START = re.compile(f"[{_LETTERS}]")
# Accents, Hebrew's and Arabic's vowel points, and marks that only shape or join letters.
_OPTIONAL = re.compile(
    "[\xad\u0300-\u036f\u0591-\u05bd\u05bf-\u05c7\u0610-\u061a\u0640\u064b-\u065f\u0670\u093c"
    "\u200c\u200d]"
)
# Letters that people write for one another, and that Unicode does not decompose.
_SAME = {
    "\u0131": "i",
    "ø": "o",
    "ł": "l",
    "đ": "d",
    "\u0649": "\u064a",
    "\u06cc": "\u064a",
    "\u0629": "\u0647",
    "\u06a9": "\u0643",
    **dict.fromkeys("\u2010\u2013\u2212", "-"),
}
# Arabic, Persian, Devanagari, Bengali and Thai digits.
_SAME |= {chr(zero + n): str(n) for zero in (0x660, 0x6F0, 0x966, 0x9E6, 0xE50) for n in range(10)}
_VARIANT = re.compile(f"[{''.join(_SAME)}]")
_ARABIC = re.compile("[\u0621-\u064a]")
_ARABIC_ARTICLE = re.compile(r"\b[وف]?(?:[بك]?ال|لل)(?=\w\w)")
_CODE = re.compile(r"(?<![a-z0-9])[a-z0-9]{1,32}+(?:[-./_:][a-z0-9]{1,32}+){1,7}")
_DIGIT_OR_LINK = re.compile("[0-9_]")
_BETWEEN_DIGITS = re.compile("(?<=[0-9])[-./_:](?=[0-9])")
_SEPARATOR = re.compile("[-./_:]")
# Sorting a run of combining marks takes quadratic time, and holds the GIL. No word has this many.
_MANY_MARKS = re.compile(r"((?:[^\w\x00-\x7f]|[\uff9e\uff9f]){256})")

MAX_QUERY_TERMS = 128
_COMMON_WORDS = """
    a about an and are as at be by can could did do does for from had has have how i if in into is
    it its me my of on or our s should so t than that the their them then there these they this to
    was we were what when where which who why will with would you your
"""
_COMMON = frozenset(_COMMON_WORDS.split())
# Those that no other language has much use for.
_ENGLISH_WORDS = """
    about and can could did does from have how my should that the there this were what when where
    which who why with would you your
"""
_ENGLISH = frozenset(_ENGLISH_WORDS.split())
_STEM_LETTERS = 5
_FRAGMENT_LETTERS = 4
_MAX_FRAGMENTS = 256


def storable(text: str) -> str:
    """PostgreSQL refuses NUL, and UTF-8 has no half of a surrogate pair."""
    return (text if text.isascii() else mend_surrogates(text)).replace("\0", " ")


def normalised(form: Literal["NFC", "NFKD"], text: str) -> str:
    pieces = [text] if text.isascii() else _MANY_MARKS.split(text)
    return "".join([unicodedata.normalize(form, piece) for piece in pieces])


def _folded(text: str) -> str:
    if text.isascii():
        return text.lower()
    plain = _OPTIONAL.sub("", normalised("NFKD", text).casefold())
    plain = normalised("NFC", _VARIANT.sub(lambda it: _SAME[it[0]], plain))
    return _ARABIC_ARTICLE.sub("", plain) if _ARABIC.search(plain) else plain


def _codes(plain: str) -> list[str]:
    """Words that are linked as in AB-12-3 or max_size."""
    mixed = " ".join(filterfalse(str.isalpha, plain.split()))  # Searching all is much slower.
    return list(filter(_DIGIT_OR_LINK.search, _CODE.findall(mixed)))


def _joined(code: str) -> str:
    """A code as one term, so that AB-12-3 is neither AB-3-12 nor AB-1-23."""
    return _SEPARATOR.sub("", _BETWEEN_DIGITS.sub("x", code))[:64]


def _words(plain: str) -> list[str]:
    """A run of unspaced text is one word."""
    if not plain.isascii():
        return [run or word for run, word in _WORD.findall(plain)]
    found = plain.translate(_ASCII_FOLDED).split()
    return found if max(map(len, found), default=0) <= 64 else _ASCII_WORD.findall(plain)


def _pairs(run: str) -> list[str]:
    return list(map(add, run, run[1:])) or [run]


def _terms(words: list[str]) -> list[str]:
    found = []
    for word in words:
        if len(word) > 1 and not word.isascii() and _UNSPACED_START.match(word):
            found += _pairs(word)
            found += _HAN_CHARACTER.findall(word)  # One of these can be a word.
        else:
            found.append(word)
    return found


def terms(text: str) -> list[str]:
    """Words with no case or accents. Unspaced text gives its overlapping pairs of characters."""
    words = _words(plain := _folded(text))
    return (words if plain.isascii() else _terms(words)) + [*map(_joined, _codes(plain))]


class Keywords(NamedTuple):
    """What to look for. The databases stem only English, so other queries look for more.

    A database finds passages that have one of `terms`, or a word that starts with one of `stems`.
    `fragments`, each with its weight, and `codes` then help to rank those.
    """

    terms: list[str]
    stems: list[str]
    fragments: dict[str, float]
    codes: list[str]
    is_english: bool


def _fragments(word: str) -> list[str]:
    """What the terms of a passage hold if it has this word in another form, or in a compound."""
    if _LETTER_START.match(word):
        pairs = _pairs(word)
        return [" ".join(pairs[at : at + 3]) for at in range(max(len(pairs) - 2, 1))]
    if _UNSPACED_START.match(word):
        return _pairs(word)
    spaced, size = f" {word} ", _FRAGMENT_LETTERS
    if any(map(str.isdigit, word)):
        return [spaced]
    return [spaced[at : at + size] for at in range(max(len(spaced) - size + 1, 1))]


def _is_code(word: str) -> bool:
    return any(map(str.isdigit, word)) and len(word) >= (4 if word.isdigit() else 3)


def keywords_of(query: str) -> Keywords:
    """English's commonest words count only if there are no others."""
    every = list(dict.fromkeys(_words(plain := _folded(query))))
    words, linked = [word for word in every if word not in _COMMON] or every, _codes(plain)
    joined = [*map(_joined, linked)]
    # A code's words in a row match too, as where it is part of a longer one.
    spaced = [_SEPARATOR.sub(" ", code) for code in linked]
    lone = filter(_is_code, _words(_CODE.sub(" ", plain)))
    codes = list(dict.fromkeys([*joined, *spaced, *lone]))[:MAX_QUERY_TERMS]
    wanted = list(dict.fromkeys(joined + _terms(words)))[:MAX_QUERY_TERMS]
    if all(map(str.isascii, every)) and not _ENGLISH.isdisjoint(every):
        return Keywords(wanted, [], {}, codes, is_english=True)
    long = [t for t in wanted if len(t) >= _STEM_LETTERS and not any(map(str.isdigit, t))]
    fragments: dict[str, float] = {}
    for word in words:
        own = _fragments(word)
        # A long word counts for more than a short one, but not for each of its letters.
        weight = 1 if _UNSPACED_START.match(word) else len(own) ** -0.5
        fragments.update(dict.fromkeys(own[: max(_MAX_FRAGMENTS - len(fragments), 0)], weight))
    stems = list(dict.fromkeys(term[:_STEM_LETTERS] for term in long))
    wanted = [term for term in wanted if term not in stems]
    return Keywords(wanted, stems, fragments, codes, is_english=False)
