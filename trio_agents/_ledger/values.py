"""Python values and exceptions inside facts. Each is live until it has been through a database."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol, Self, final

from attrs import field, frozen

from .._vocabulary.errors import TrioAgentsError
from .._vocabulary.json import dumps, loads
from .._vocabulary.messages import Media, UserMessage
from .._vocabulary.storing import message_from_stored, message_to_stored

_STORED = object()


class Codec(Protocol):
    def dump(self, value: Any, /) -> Any: ...
    def load(self, data: Any, /) -> Any: ...
    def load_plain(self, data: Any, /) -> Any: ...


class Value:
    """A tool's arguments, or what it remembered.

    Its stored form has one of the keys `data` (the codec's), `json` (that as text), `files`,
    `plain` (the JSON of format 1) and `lost` (why it could not be stored).
    """

    __slots__ = ("_codec", "_form", "_live")

    def __init__(self, live: Any, codec: Callable[[], Codec] | None = None) -> None:
        self._live, self._codec = live, codec
        self._form: dict[str, Any] | None = None

    @classmethod
    def from_stored(cls, form: dict[str, Any]) -> Self:
        if len(form.keys() & {"data", "json", "files", "plain", "lost"}) != 1:
            raise ValueError(f"a value has the keys {[*form]}")
        self = cls(_STORED)
        self._form = form
        return self

    def stored(self) -> dict[str, Any]:
        if self._form is None:
            try:
                self._form = self._dump()
            except Exception as error:
                self._form = {"lost": str(error)}
        return self._form

    def _dump(self) -> dict[str, Any]:
        assert self._codec is not None
        return {"data": self._codec().dump(self._live)}

    @property
    def lost(self) -> str | None:
        """Why a database could not give back an equal value."""
        return self.stored().get("lost")

    def load(self, codec: Callable[[], Codec]) -> Any:
        """Raises `ValueError` if it was not stored, or no longer fits the codec's type."""
        if self._live is not _STORED:
            return self._live
        match self.stored():
            case {"data": data}:
                return codec().load(data)
            case {"json": text}:
                return codec().load(loads(text))
            case {"files": message, "is_list": is_list}:
                parts = message_from_stored(message).parts
                return list(parts) if is_list else parts[0]
            case {"plain": data}:
                return codec().load_plain(data)
        raise ValueError(f"it could not be stored: {self.lost}")


@final
class Returned(Value):
    """A tool's result. Where it can, it has the form that the model got, to be stored once."""

    __slots__ = ()

    def _dump(self) -> dict[str, Any]:
        is_list = type(live := self._live) is list
        parts = live if is_list else [live]
        if any(isinstance(it, Media) for it in parts) and all(
            isinstance(it, Media) or type(it) is str for it in parts
        ):
            return {"files": message_to_stored(UserMessage(parts)), "is_list": is_list}
        data = super()._dump()["data"]
        if data is live and type(live) is str:
            return {"data": data}
        return {"json": dumps(data).decode()}

    def plain(self) -> Any:
        """It as JSON, for people to read."""
        from .._typing.stored_data import readable

        form = self.stored()
        if "json" in form:
            with suppress(TypeError, ValueError):  # A damaged one must not hide the other calls.
                return readable(loads(form["json"]))
        if "lost" in form and self._live is not _STORED:
            with suppress(Exception):
                return loads(dumps(self._live))
        return form.get("data", form.get("plain"))

    def load_or_plain(self, codec: Callable[[], Codec] | None) -> Any:
        if self._live is not _STORED:
            return self._live
        with suppress(Exception):
            if codec is not None:
                return self.load(codec)
        return self.plain()


@final
@frozen
class Failure:
    """An exception. `text` is its `repr`, and `live` is lost in a database.

    One of this library's also has its `message`, from which another worker makes it again.
    """

    kind: str
    text: str
    status: int | None = None
    live: BaseException | None = field(default=None, eq=False, metadata={"stored": False})
    message: str = ""

    @classmethod
    def of(cls, error: BaseException | None) -> "Failure | None":
        if error is None:
            return None
        status = getattr(error, "status", None)
        status = status if type(status) is int else None
        message = str(error) if isinstance(error, TrioAgentsError) else ""
        return cls(type(error).__name__, repr(error), status, error, message)
