"""A result that a model is shown otherwise than a program gets it."""

from typing import Any


class ShownAs(dict[str, Any]):
    """To a program, and once it is stored, this is just a dict. The model gets `parts`."""

    __slots__ = ("parts",)

    def __init__(self, value: dict[str, Any], parts: list[Any]) -> None:
        super().__init__(value)
        self.parts = parts
