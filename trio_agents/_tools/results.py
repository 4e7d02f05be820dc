"""A tool's result as the model gets it, and as a store keeps it."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from .._typing.hints import ANY, hint_for
from .._typing.plain import EncodingError, quick_json, to_plain
from .._typing.shown import ShownAs
from .._vocabulary.errors import DefinitionError
from .._vocabulary.json import dumps
from .._vocabulary.messages import Document, Image, InputPart, Media
from .signatures import Compensator, result_type

if TYPE_CHECKING:
    from .._typing.storage import Codec

__all__ = ["EncodingError", "render", "result_codec"]


def render(result: Any) -> InputPart | list[InputPart]:
    """Text and files as they are, and the rest as JSON. Raises `EncodingError`.

    A file inside a record follows the JSON, which has a note in its place.
    """
    if isinstance(result, str | Image | Document):
        return result
    if isinstance(result, ShownAs):
        return _each(result.parts)
    if isinstance(result, list | tuple) and any(
        issubclass(it, Media) for it in set(map(type, result))
    ):
        return _each(result)
    if (data := quick_json(result)) is not None:
        return data.decode()
    files: list[Any] = []

    def attach(file: Media) -> str:
        files.append(file)
        return f"[attached file {len(files)}: {file.name or file.media_type or file.url}]"

    plain = to_plain(result, attach)
    try:
        text = dumps(plain).decode()
    except (ValueError, RecursionError) as error:  # Such as an integer of 5,000 digits.
        raise EncodingError(str(error)) from None
    return [text, *files] if files else text


def _each(items: Iterable[Any]) -> list[InputPart]:
    parts = [render(item) for item in items]
    return [each for part in parts for each in (part if isinstance(part, list) else [part])]


def result_codec(
    function: Callable[..., Any], actions: Sequence[Compensator], tool: str
) -> "Codec":
    from .._typing.storage import codec_for

    refusals = []
    for annotation in [result_type(function), *[it.result_type for it in actions]]:
        try:
            if hint_for(annotation).members != ANY.members:
                return codec_for(annotation)
        except DefinitionError as error:
            refusals.append(error)
    if refusals and actions:
        raise DefinitionError(f"the result of {tool} would not outlast a crash: {refusals[0]}")
    return codec_for(Any)
