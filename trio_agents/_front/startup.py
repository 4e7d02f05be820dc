"""What a server does before it takes its first call."""

from collections.abc import Iterable

import trio

from .._vocabulary.errors import StoreError
from .._vocabulary.listening import logger
from .agent import Agent

# Web servers and MCP clients give up on a program that takes long to start.
_RECOVERY_SECONDS = 20


async def recover_at_start(agents: Iterable[Agent], dependencies: object = None) -> None:
    """Undo the calls that died with an earlier process. The first call does what is left."""
    with trio.move_on_after(_RECOVERY_SECONDS):
        for agent in agents:
            try:
                await agent.recover(dependencies=dependencies)
            except StoreError as error:
                logger.error("recovery failed, and is tried again at the first call: %s", error)
