"""Listeners see everything, and break nothing."""

import pytest
import trio
import trio.testing

from tests.support.openai_chat import answer
from tests.support.scripts import BOOK
from tests.support.server import reply, serve
from tests.support.trips import MODES, Ledger
from trio_agents import Agent, DefinitionError, Listener, ModelError
from trio_agents.providers import OpenAIChat
from trio_agents.testing import ScriptedModel, tool_call


def recorder(*, chunks=False, fails=False):
    log = []

    def hook(name):
        def record(self, invocation, *details):
            log.append(name.removeprefix("on_"))
            if fails:
                raise RuntimeError("listener")

        return record

    names = [name for name in vars(Listener) if name.startswith("on_")]
    skipped = {"on_model"} | (set() if chunks else {"on_chunk"})
    return type("Recorder", (Listener,), {n: hook(n) for n in names if n not in skipped})(), log


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("fails", [False, True])
async def test_listeners_see_everything_and_break_nothing(mode, fails, caplog):
    ledger, (listener, log) = Ledger(), recorder(fails=fails)

    async def plain() -> str:
        await Agent(ScriptedModel(BOOK, "in"), tools=[ledger.book]).run("inner")

    agent = Agent(
        ScriptedModel(tool_call("plain"), ModelError("x")), tools=[plain], listeners=[listener]
    )
    with pytest.raises(ModelError):
        await mode(agent, "go", [])
    inner = "call_start request response tool_start tool_end request response provisional"
    assert " ".join(log) == (
        f"call_start request response tool_start {inner} tool_end "
        "request request_failed undo_start undo_end call_end error call_end"
    )
    assert (ledger.undone, "listener" in caplog.text) == (["a"], fails)


@pytest.mark.parametrize(("chunks", "streaming"), [(True, True), (True, False), (False, True)])
async def test_a_listener_for_chunks_makes_run_stream(chunks, streaming):
    listener, log = recorder(chunks=chunks)
    busy = reply({}, 429, {"retry-after-ms": "1"})
    async with (
        serve(busy, answer("ok")) as server,
        OpenAIChat("m", base_url=server.url, streaming=streaming) as model,
    ):
        await Agent(model, listeners=[listener]).run("go")
    assert server.requests[1].json.get("stream", False) == (chunks and streaming)
    assert ("chunk" in log, log.count("retry")) == (chunks, 1)


async def test_listeners_hear_no_end_of_a_tool_that_never_started(autojump_clock):
    ended, limiter = [], trio.CapacityLimiter(1)

    class Ends(Listener):
        def on_tool_end(self, invocation, execution):
            ended.append(execution)

    def work() -> None: ...

    model = ScriptedModel(tool_call("work"))
    async with limiter:
        with trio.move_on_after(1):
            await Agent(model, tools=[work], listeners=[Ends()], thread_limiter=limiter).run("go")
    assert (len(model.requests), ended) == (1, [])


async def test_a_listeners_class_is_refused_unless_it_needs_no_instance():
    started = []

    class Static:
        on_call_start = staticmethod(started.append)

    with pytest.raises(DefinitionError, match="pass an instance"):
        Agent(ScriptedModel(), listeners=[Listener])
    await Agent(ScriptedModel("Hello."), listeners=[Static]).run("go")
    assert len(started) == 1
