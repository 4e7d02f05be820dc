"""Ctrl-C may land in any task, and never breaks into a commit or an undo."""

import signal

import pytest
import trio
import trio.testing

from tests.support.crashes import dead_booking
from tests.support.faulty_stores import FaultyStore
from tests.support.scripts import HI, book
from tests.support.trips import MODES, Ledger
from trio_agents import Agent, ModelError, tool
from trio_agents.stores import MemoryStore
from trio_agents.testing import ScriptedModel, tool_call


@pytest.mark.parametrize("mode", MODES)
class TestCtrlC:
    """A real signal, in a run whose main task makes the call."""

    @pytest.fixture(autouse=True)
    def _default_handler(self):
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        yield
        signal.signal(signal.SIGINT, previous)

    def interrupted(self, mode, agent):
        with pytest.raises(KeyboardInterrupt) as caught:
            trio.run(lambda: mode(agent, "go", [], conversation="c"))
        return " ".join(getattr(caught.value, "__notes__", []))

    @staticmethod
    async def interrupt() -> str:
        signal.raise_signal(signal.SIGINT)
        await trio.testing.wait_all_tasks_blocked()
        return "carried on"

    def test_in_a_tool_it_undoes_and_notes_what_it_could_not(self, mode):
        ledger = Ledger(undo_fails=["b"])
        model = ScriptedModel(book("a"), book("b"), tool_call("interrupt"))
        notes = self.interrupted(mode, Agent(model, tools=[ledger.book, self.interrupt]))
        assert ledger.standing == ["b"]
        assert "was not undone" in notes

    def test_in_a_compensator_it_waits(self, mode):
        ledger, log = Ledger(), []

        @tool
        async def hold() -> str:
            return "held"

        @hold.compensate
        async def release(result):
            log.append(await self.interrupt())

        model = ScriptedModel(book("a"), tool_call("hold"), ModelError("down"))
        self.interrupted(mode, Agent(model, tools=[ledger.book, hold]))
        assert (log, ledger.undone) == (["carried on"], ["a"])

    @pytest.mark.parametrize("waits", [False, True])
    def test_in_the_commit_it_comes_afterwards(self, mode, waits):
        async def at_once():
            signal.raise_signal(signal.SIGINT)

        ledger, store = Ledger(), FaultyStore(self.interrupt if waits else at_once, lands=True)
        agent = Agent(ScriptedModel(book("a"), "Done."), tools=[ledger.book], store=store)
        assert "had committed" in self.interrupted(mode, agent)
        assert ledger.standing == ["a"]


def test_ctrl_c_in_a_tool_interrupts_a_block_that_is_not_reading():
    async def interrupt() -> None:
        raise KeyboardInterrupt

    async def main():
        async with Agent(ScriptedModel(tool_call("interrupt")), tools=[interrupt]).stream("go"):
            await trio.sleep(99)

    clock = trio.testing.MockClock(autojump_threshold=0)
    with pytest.raises(KeyboardInterrupt):
        trio.run(main, clock=clock)
    assert clock.current_time() == 0


@pytest.mark.parametrize("mode", MODES)
def test_ctrl_c_in_a_cancelled_commit_is_raised_with_its_note(mode):
    class Interrupted(MemoryStore):
        async def add(self, conversation, messages):
            scope.cancel()

    class AfterTheCommit(trio.abc.Instrument):
        def task_exited(self, task):
            if task.name == "trio_agents call":
                signal.raise_signal(signal.SIGINT)

    async def main():
        with scope:
            await mode(Agent(ScriptedModel("ok"), store=Interrupted()), "go", [], conversation="c")

    scope = trio.CancelScope()
    with pytest.raises(KeyboardInterrupt) as caught:
        trio.run(main, instruments=[AfterTheCommit()])
    assert "had committed" in caught.value.__notes__[0]


async def test_an_exit_during_a_recovery_does_not_say_that_the_call_committed(file):
    class Exiting(list):
        def append(self, item):
            raise SystemExit

    ledger = Ledger()
    ledger.undone = Exiting()
    async with (await dead_booking(file)).store() as store:
        with pytest.raises(SystemExit) as caught:
            await Agent(HI, tools=[ledger.book], store=store).recover()
    assert "committed" not in str(getattr(caught.value, "__notes__", ""))
