"""A passage as an index stores it."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import frozen

from .._vocabulary.errors import DefinitionError
from .._vocabulary.json import dumps, loads
from .._vocabulary.results import Content
from ._embedding import searchable_text
from ._filters import Scalar, attributes_of, checked_text
from ._keywords import storable, terms

MAX_ID_CHARACTERS = 500
_EXTENSION = re.compile(r"\.[A-Za-z][A-Za-z0-9]{0,7}$")
_CAPITAL_IN_A_NAME = re.compile("(?<=[a-z])(?=[A-Z])")


@frozen
class Row:
    """`digest` names the text that was embedded. The last three are those of an ingested file."""

    id: str
    text: str
    source: str | None
    metadata: str
    digest: bytes
    attributes: Mapping[str, Sequence[Scalar]]
    terms: str
    collection: str | None = None
    document: str | None = None
    version: str | None = None


def _digest(value: object) -> bytes:
    return hashlib.blake2b(dumps(value), digest_size=16).digest()


def _terms_of(content: Content, collection: str | None) -> str:
    """Names are keywords, but are not embedded, so a file can move at no cost."""
    folder = re.split(r"[/\\]", collection or "")[-1]
    files = (content.source or "", str(content.metadata.get("attachment", "")))
    names = " ".join([folder, *(_EXTENSION.sub("", name) for name in files)])
    parted = _CAPITAL_IN_A_NAME.sub(" ", names)
    found = dict.fromkeys(terms(names if parted == names else f"{names} {parted}"))
    return " ".join([*found, *terms(searchable_text(content))])


def stored_terms(text: str, source: str | None, metadata: str, collection: str | None) -> str:
    return _terms_of(Content(text, source=source, metadata=loads(metadata)), collection)


def row_of(
    content: Content, origin: tuple[str, str, int] | None = None, version: str | None = None
) -> Row:
    """`origin` is an ingested passage's collection, its file, and its position there."""
    if not isinstance(content, Content):
        raise DefinitionError(f"an index holds Content, not {type(content).__name__}")
    source = None if content.source is None else checked_text(content.source, "a source")
    attributes = attributes_of(content.metadata, source)
    id = content.id or _digest(origin or [content.text, sorted(attributes.items())]).hex()
    if len(checked_text(id, "an id")) > MAX_ID_CHARACTERS:
        raise DefinitionError(f"an id has at most {MAX_ID_CHARACTERS} characters")
    collection, document = origin[:2] if origin else (None, None)
    stored = storable(content.text), source, dumps(content.metadata).decode()
    searched = _digest(searchable_text(content)), attributes, _terms_of(content, collection)
    return Row(id, *stored, *searched, collection, document, version)


def tenants_of(metadata: Mapping[str, Any], key: str) -> frozenset[object]:
    """Whose a passage is: one tenant's, a list of them, or else `None`'s."""
    value = metadata.get(key)
    return frozenset((value or [None]) if isinstance(value, list | tuple) else [value])
