"""Callers outside Trio share one background loop."""

import contextvars
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from trio_agents import Agent
from trio_agents.testing import ScriptedModel, tool_call


def test_blocking_callers_share_one_loop_and_keep_their_context():
    who, threads = contextvars.ContextVar("who"), set()

    async def whoami() -> str:
        threads.add(threading.get_ident())
        return who.get()

    def ask(name):
        who.set(name)
        agent = Agent(ScriptedModel(tool_call("whoami"), "ok"), tools=[whoami])
        return agent.run_sync("go").tool_executions[0].result

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, "abcdef")) == list("abcdef")
    assert len(threads) == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_its_own_loop():
    agent = Agent(ScriptedModel("ok", repeat=True))
    agent.run_sync("go")
    if not (child := os.fork()):
        signal.alarm(20)
        os._exit(agent.run_sync("go").output != "ok")
    assert os.waitpid(child, 0)[1] == 0
