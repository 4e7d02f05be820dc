"""Agents for asyncio programs. Calls run on a Trio thread, and your code on your own loop."""

from ._agent import AsyncioAgent
from ._background import AsyncioCallHandle, AsyncioRunner
from ._calls import AsyncioCalls
from ._streams import AsyncioStream
from ._to_asyncio import on_asyncio
from ._to_trio import enter_in_trio, run_in_trio
from ._transaction import AsyncioTransaction, transaction

__all__ = [
    "AsyncioAgent",
    "AsyncioCallHandle",
    "AsyncioCalls",
    "AsyncioRunner",
    "AsyncioStream",
    "AsyncioTransaction",
    "enter_in_trio",
    "on_asyncio",
    "run_in_trio",
    "transaction",
]
