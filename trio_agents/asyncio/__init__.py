"""Agents for asyncio programs. Calls run on a Trio thread, and your code on your own loop."""

from ._agent import AsyncioAgent
from ._streams import AsyncioStream
from ._to_asyncio import on_asyncio
from ._to_trio import enter_in_trio, run_in_trio

__all__ = ["AsyncioAgent", "AsyncioStream", "enter_in_trio", "on_asyncio", "run_in_trio"]
