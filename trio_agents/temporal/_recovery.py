"""A worker's recovery loop. It resumes no call, as only a call's workflow may."""

from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

import trio

from .._front.agent import Agent
from .._ledger.records import CallRecord
from .._runtime.lookup import Lending
from .._runtime.recovery import Recovery
from .._vocabulary.listening import logger
from ._payloads import WORKFLOW_KEY


async def keep_recovering(
    agent: Agent[Any], every: float, tell_workflow: Callable[[CallRecord], Awaitable[None]]
) -> NoReturn:
    """It also tells a workflow, once, that its call has been decided on in the store."""
    recovery, told = Recovery(agent._plan, Lending(asked=True)), set[tuple[str, float]]()
    while True:
        try:
            waiting = (await recovery.run()).waiting
            decided = {(it.id, it.updated): it for it in waiting if it.decided}
            told &= decided.keys()
            for version, record in decided.items():
                if version not in told and record.metadata.get(WORKFLOW_KEY):
                    await tell_workflow(record)
                    told.add(version)
        except Exception as error:
            logger.error("recovery failed, and is tried again: %r", error)
        await trio.sleep(every)
