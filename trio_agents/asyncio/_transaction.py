"""A transaction whose block runs on asyncio."""

import asyncio
from collections.abc import Awaitable, Iterable, Mapping
from typing import Any, Self, TypeVar, overload

from .._front import transaction as on_trio
from .._runtime.limits import Limits
from .._tools.approval import Approver
from .._tools.tool import Tool
from .._vocabulary.listening import Listener
from .._vocabulary.requests import Usage
from ..stores._protocol import Store
from ._options import bridged_tool, on_callers_loop
from ._to_trio import Held, Job, run_in_trio

T = TypeVar("T")

open_transactions: set[Job[Any]] = set()


class AsyncioTransaction:
    """What `transaction` gives. It can be entered once."""

    _held: Held[on_trio.Transaction]

    def __init__(self, inner: on_trio.Transaction) -> None:
        self._inner = inner

    @property
    def id(self) -> str:
        """That of its record, once it has been entered."""
        return self._inner.id

    @property
    def committed(self) -> bool:
        return self._inner.committed

    @property
    def usage(self) -> Usage:
        """That of all the calls in it."""
        return self._inner.usage

    @overload
    async def run(self, tool: Tool[..., Awaitable[T], Any], /, **arguments: Any) -> T: ...
    @overload
    async def run(self, tool: Tool[..., T, Any], /, **arguments: Any) -> T: ...
    async def run(self, tool: Any, /, **arguments: Any) -> Any:
        """Run a tool as part of the transaction, and give its result.

        It raises what the tool raises, or `ToolDeniedError` if it is not approved.
        """
        return await run_in_trio(self._inner.run, bridged_tool(tool), **arguments)

    async def __aenter__(self) -> Self:
        held = Held(self._inner, group=open_transactions)
        await held.__aenter__()
        self._held = held
        return self

    async def __aexit__(self, kind: Any, raised: BaseException | None, traceback: Any) -> None:
        if raised is None:
            try:
                await asyncio.sleep(0)  # A cancellation that is due must win over the commit.
            except asyncio.CancelledError as cancellation:
                raised = cancellation
        await self._held.__aexit__(kind, raised, traceback)


def transaction(
    *,
    store: Store | None = None,
    approver: Approver | None = None,
    dependencies: object = None,
    metadata: Mapping[str, Any] | None = None,
    listeners: Iterable[Listener] = (),
    limits: Limits | None = None,
) -> AsyncioTransaction:
    """`trio_agents.transaction`, for asyncio. Cancelling the task waits for the undo.

    The calls in the block, and in tasks that it starts, commit when it exits cleanly.
    """
    return AsyncioTransaction(
        on_trio.transaction(
            store=store,
            dependencies=dependencies,
            metadata=metadata,
            listeners=listeners,
            limits=limits,
            **on_callers_loop({"approver": approver}),
        )
    )
