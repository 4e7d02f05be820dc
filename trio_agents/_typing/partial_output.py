"""A growing answer as values of its output type."""

from typing import Any

from .output import WRAPPER_KEY, OutputType
from .partial import PartialJSON


class PartialOutput:
    """With `typed`, each value is converted as far as it validates, and comes only if it is new."""

    def __init__(self, output: OutputType[Any], *, typed: bool) -> None:
        self._output, self._typed = output, typed
        self.restart()

    def restart(self) -> None:
        """Begin on another round's text."""
        self._parser = PartialJSON(arrays=self._output.wrapped, converted=self._typed)
        self._last: Any = None

    def feed(self, text: str) -> list[Any]:
        """Take more text. Gives one new value, or none."""
        if (value := self._parser.feed(text)) is None:
            return []
        # A model may leave the wrapper out, and the answer is accepted all the same.
        if self._output.wrapped and type(value) is dict and value.keys() == {WRAPPER_KEY}:
            value = value[WRAPPER_KEY]
        elif self._typed and self._output.wrapped and value == {}:
            return []
        if not self._typed:
            return [value]
        if (typed := self._output.partial(value)) is None or typed == self._last:
            return []
        self._last = typed
        return [typed]
