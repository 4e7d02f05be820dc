"""`Calls`, from asyncio."""

from .._front.calls import Calls
from ..stores._protocol import Store
from ._relay import Relay, relayed


class AsyncioCalls(Relay):
    """The calls on record in a store. It has the methods of `Calls`, for asyncio."""

    def __init__(self, store: Store) -> None:
        self._inner = Calls(store)

    list = relayed(Calls.list)
    get = relayed(Calls.get)
    decide = relayed(Calls.decide)
    resolve = relayed(Calls.resolve)
