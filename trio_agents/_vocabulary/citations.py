"""The numbers by which an answer cites its passages."""

import re

_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
# With the brackets and commas of Chinese and Japanese too.
_CITATION = re.compile(
    r"[\[\u3010\uff3b](?:\^|passages?|sources?)?([-\d ,;\u2013\u3001\uff0c]{1,80})[\]\u3011\uff3d]",
    re.IGNORECASE,
)
_RANGE = re.compile(r"(\d+)(?: ?[-\u2013] ?(\d+))?")
_YEARS = 1000


def cited_numbers(text: str, highest: int) -> list[int]:
    """Those in [1], [1, 2] and [1-3], in order of size. Code cites nothing, and nor does a year."""
    numbers: set[int] = set()
    for citation in _CITATION.findall(_CODE.sub("", text)):
        ranges = [(int(first), int(last or first)) for first, last in _RANGE.findall(citation)]
        if all(max(each) < max(highest + 1, _YEARS) for each in ranges):
            numbers.update(n for first, last in ranges for n in range(first, last + 1))
    return sorted(numbers)
