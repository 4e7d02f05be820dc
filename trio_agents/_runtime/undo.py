"""Effects, and undoing each exactly once."""

import itertools
from collections.abc import Iterable
from functools import partial
from typing import Any, Literal

import trio
from attrs import define, field

from .._tools.context import NoDependenciesError, ToolContext
from .._tools.signatures import Compensator
from .._vocabulary.errors import ToolTimeoutError
from .._vocabulary.listening import Observer, logger
from .._vocabulary.results import UnsettledEffect
from .threads import Thread

EffectState = Literal["standing", "in_doubt", "undone", "undo_failed"]

_clock = itertools.count()


@define(eq=False)
class Effect:
    """What a compensable tool did, or may have done.

    It is `abandoned` if its tool did not return, and then must go even if the call commits.
    `replaces` has the effects of inner calls that its compensator answers for.
    """

    compensator: Compensator
    arguments: dict[str, Any]
    context: ToolContext
    observer: Observer
    state: EffectState
    result: Any = None
    error: BaseException | None = None
    thread: Thread | None = None
    replaces: list["Effect"] = field(factory=list)
    abandoned: bool = False
    order: float = field(factory=_clock.__next__)
    _claimed: bool = field(default=False, init=False)

    @property
    def can_be_undone(self) -> bool:
        thread_runs = self.thread is not None and self.thread.running
        return self.state != "in_doubt" or (self.compensator.when_unknown and not thread_runs)

    def put_before(self, inner: Iterable["Effect"]) -> None:
        """A doubt is settled after the known effects inside it, or it might undo them too."""
        self.order = min([self.order, *[effect.order - 0.5 for effect in inner]])

    def claim(self) -> bool:
        """True only once, which is why no undo runs twice."""
        claimed, self._claimed = self._claimed, True
        return not claimed

    async def undo(self, seconds: float, limiter: trio.CapacityLimiter) -> UnsettledEffect | None:
        """Run the compensator, shielded. What goes wrong is returned, and never raised."""
        call = self.context.call
        if self.can_be_undone:
            self.observer.notify("on_undo_start", call)
            try:
                await self._compensate(seconds, limiter)
            except BaseException as error:
                self.error = error
                self.observer.notify("on_undo_end", call, error)
            else:
                self._become("undone")
                self.observer.notify("on_undo_end", call, None)
                return None
        if self.state == "standing" and not isinstance(self.error, NoDependenciesError):
            self._become("undo_failed")
        return self.unsettled(self.error)

    def unsettled(self, error: BaseException | None) -> UnsettledEffect:
        """Report that it is left as it is."""
        state: Literal["in_doubt", "standing"] = (
            "in_doubt" if self.state == "in_doubt" else "standing"
        )
        unsettled = UnsettledEffect(
            self.context.call, state, self.context.idempotency_key, self.result, error
        )
        logger.error("%s", unsettled)
        return unsettled

    async def _compensate(self, seconds: float, limiter: trio.CapacityLimiter) -> None:
        keywords = self.compensator.keywords(self.arguments, self.context)
        function = partial(self.compensator.function, self.result, **keywords)
        name = f"the compensator of {self.context.call.name}"
        with trio.move_on_after(seconds, shield=True) as scope:

            def restart_clock() -> None:
                scope.deadline = trio.current_time() + seconds

            if self.compensator.is_async:
                await function()
            else:
                # The wait for a thread is bounded too, but takes nothing from the compensator.
                await Thread(limiter, restart_clock).run(function, name)
            return
        raise ToolTimeoutError(f"{name} did not finish in {seconds:g} s")

    def _become(self, state: EffectState) -> None:
        self.state = state
        for inner in self.replaces:
            inner._become(state)


def newest_first(effects: Iterable[Effect]) -> list[Effect]:
    return sorted(effects, key=lambda effect: effect.order, reverse=True)
