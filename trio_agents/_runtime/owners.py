"""What calls inside a call belong to."""

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import trio

from .conversations import PendingTurn
from .undo import Effect

if TYPE_CHECKING:
    from .call import Call


class Owner:
    """What inner calls run in, and hand their effects and turns to: a call, or one of its tools.

    A compensator's owner does not `adopt`, so calls that it makes commit by themselves.
    """

    _emptied: trio.Event | None = None

    def __init__(self, call: "Call[Any] | None", *, adopts: bool = True) -> None:
        self._call = call
        self.adopts = adopts
        self.effects: list[Effect] = []
        self.turns: list[PendingTurn] = []
        self.running: dict[Owner, None] = {}
        self.open = True
        self.stopped = False

    @property
    def call(self) -> "Call[Any]":
        # A call holds no reference to itself, so that it is freed without the cycle collector.
        return self._call or self  # type: ignore[return-value]

    def stop(self) -> None:
        """Reaches what runs inside at once, through any shield."""
        self.stopped = True
        for inner in list(self.running):
            inner.stop()

    def inner_ended(self, inner: "Owner") -> None:
        self.running.pop(inner, None)
        if self._emptied is not None and not self.running:
            self._emptied.set()

    async def stop_inner_calls(self) -> None:
        """Stop them, and wait, shielded, until they have been undone."""
        self.stop()
        while self.running:
            self._emptied = trio.Event()
            with trio.CancelScope(shield=True):
                await self._emptied.wait()


current_owner: ContextVar[Owner | None] = ContextVar("trio_agents.owner", default=None)
