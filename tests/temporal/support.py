"""Ways to wait for a workflow."""

import asyncio
import time

import pytest
from temporalio.client import WorkflowFailureError
from temporalio.exceptions import CancelledError

from trio_agents.temporal import AgentWorkflow


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


async def failure_of(handle):
    with pytest.raises(WorkflowFailureError) as caught:
        await handle.result()
    return caught.value.cause


async def was_cancelled(handle):
    return isinstance(await failure_of(handle), CancelledError)


async def awaiting(handle, query=AgentWorkflow.awaiting):
    while not (answer := await handle.query(query)):  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    return answer
