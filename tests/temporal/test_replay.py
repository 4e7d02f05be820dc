"""Workflows that 0.2.0 began replay. Their histories were recorded with that release."""

from pathlib import Path

import pytest

from tests.asyncio_bridge.support import in_asyncio

pytest.importorskip("temporalio")

from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from tests.temporal.workflows import TwoCalls
from trio_agents.temporal import AgentWorkflow

RECORDED = sorted(Path(__file__).with_name("histories-0.2").glob("*.json"))


@in_asyncio
async def test_each_history_replays():
    async def histories():
        for path in RECORDED:
            yield WorkflowHistory.from_json(path.stem, path.read_text())

    restrictions = SandboxRestrictions.default.with_passthrough_modules("trio_agents")
    runner = SandboxedWorkflowRunner(restrictions=restrictions)
    replayer = Replayer(workflows=[AgentWorkflow, TwoCalls], workflow_runner=runner)
    assert (await replayer.replay_workflows(histories())).replay_failures == {}
    assert len(RECORDED) == 7
