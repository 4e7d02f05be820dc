"""Several calls and tools as one operation."""

from collections.abc import Awaitable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Self, TypeVar, overload

import trio
from trio.lowlevel import enable_ki_protection

from .._calling.options import checked_metadata
from .._ledger import facts
from .._runtime import results
from .._runtime.call import Call
from .._runtime.control import Frame, current_frame
from .._runtime.direct import run_tool
from .._runtime.journal import ANY_AGENT
from .._runtime.limits import DEFAULT_LIMITS, Limits
from .._runtime.outcome import leaves, notice_interrupt
from .._runtime.plan import attach
from .._tools.approval import Approver
from .._tools.tool import Tool
from .._vocabulary.errors import CallStoppedError, UsageError
from .._vocabulary.listening import Listener, hooks_of
from .._vocabulary.requests import Usage
from .._vocabulary.results import Result
from ..stores._protocol import Store

T = TypeVar("T")


def begin_transaction(call: Call[Any], store: Store | None) -> None:
    """For work that has no turn of its own. With no `store`, the first durable agent's keeps it."""
    call.begin()
    if store is not None:
        call.log.join(attach(store)[0], ANY_AGENT)


class Transaction:
    """What `transaction` gives. It can be entered once."""

    _block: AbstractAsyncContextManager[trio.Nursery]
    _frame: Frame

    def __init__(
        self,
        store: Store | None,
        approver: Approver | None,
        dependencies: object,
        metadata: Mapping[str, Any] | None,
        listeners: Iterable[Listener],
        limits: Limits,
    ) -> None:
        self._store, self._approver, self._dependencies = store, approver, dependencies
        self._metadata = None if metadata is None else checked_metadata(metadata)
        self._hooks, self._limits = hooks_of(listeners), limits
        self._call: Call[Any] | None = None
        self._left = trio.Event()

    @property
    def id(self) -> str:
        """That of its record, once it has been entered."""
        return self._entered().invocation.id

    @property
    def committed(self) -> bool:
        return self._call is not None and self._call.committed

    @property
    def usage(self) -> Usage:
        """That of all the calls in it."""
        return self._entered().observer.usage

    @overload
    async def run(self, tool: Tool[..., Awaitable[T], Any], /, **arguments: Any) -> T: ...
    @overload
    async def run(self, tool: Tool[..., T, Any], /, **arguments: Any) -> T: ...
    async def run(self, tool: Any, /, **arguments: Any) -> Any:
        """Run a tool as part of the transaction, and give its result.

        It raises what the tool raises, or `ToolDeniedError` if it is not approved.
        """
        self._entered()
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._frame.state != "open":
            raise CallStoppedError("the transaction has ended")
        previous = current_frame.set(self._frame)
        try:
            return await run_tool(
                tool if isinstance(tool, Tool) else Tool(tool),
                arguments,
                self._limits,
                approver=self._approver,
                dependencies=self._dependencies,
            )
        finally:
            current_frame.reset(previous)

    def _entered(self) -> Call[Any]:
        if self._call is None:
            raise UsageError("a transaction does nothing until it is entered: use `async with`")
        return self._call

    async def _work(self, call: Call[Any]) -> Result[Any]:
        await self._left.wait()
        assert call.entry is not None
        call.log.add(facts.Answered(call.entry.key, "stop"))
        return results.nothing(call.observer)

    @enable_ki_protection
    async def __aenter__(self) -> Self:
        if self._call is not None:
            raise UsageError("this transaction has been entered already; ask for another")
        await trio.lowlevel.checkpoint_if_cancelled()
        call: Call[Any] = Call(
            self._work,
            self._limits,
            self._hooks,
            dependencies=self._dependencies,
            metadata=self._metadata,
        )
        begin_transaction(call, self._store)
        self._call, self._frame = call, call.own_frame
        self._frame.is_block = True
        self._block = trio.open_nursery()
        (await self._block.__aenter__()).start_soon(call.live, name="trio_agents transaction")
        self._previous = current_frame.set(self._frame)
        await trio.lowlevel.cancel_shielded_checkpoint()
        return self

    @enable_ki_protection
    async def __aexit__(
        self, kind: object, raised: BaseException | None, traceback: object
    ) -> None:
        call, outside = self._entered(), [] if raised is None else [raised]
        current_frame.reset(self._previous)
        if raised is not None:
            call.fail(raised)
            call.abort()
        self._left.set()
        try:
            # The block's own exception does not go through the nursery, which would wrap it.
            await self._block.__aexit__(None, None, None)
            if call.committed:
                await notice_interrupt()
        except BaseException as group:
            outside += leaves(group)
        self._frame.state = "closed"
        if outside or call.errors or not call.committed:
            known = [it for it in outside if it in call.errors or not call.repeats_itself(it)]
            error = call.error(*known) or CallStoppedError("the call around this one stopped")
            if error is not raised:
                raise error


def transaction(
    *,
    store: Store | None = None,
    approver: Approver | None = None,
    dependencies: object = None,
    metadata: Mapping[str, Any] | None = None,
    listeners: Iterable[Listener] = (),
    limits: Limits | None = None,
) -> Transaction:
    """For `async with`. The calls in the block commit when it exits cleanly, and else are undone.

    Their success is provisional until then, and none of them can park. The block's record goes
    to `store`, or to that of the first durable agent in it. `approver` and `dependencies` are for
    the tools that `Transaction.run` runs.
    """
    return Transaction(store, approver, dependencies, metadata, listeners, limits or DEFAULT_LIMITS)
