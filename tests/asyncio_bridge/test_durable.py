"""Recovering, resuming and abandoning from asyncio."""

import asyncio
from functools import partial

import pytest

from tests.asyncio_bridge.support import BOOK, FOREVER, Seats, in_asyncio
from tests.support.world import by_round, die_during
from trio_agents import (
    Agent,
    CallParkedError,
    CompensationError,
    ModelError,
    OnCommitError,
    Park,
    UsageError,
    tool,
)
from trio_agents.asyncio import AsyncioAgent, enter_in_trio, run_in_trio
from trio_agents.stores import SQLiteStore
from trio_agents.testing import tool_call


async def leave_a_dead_call(path, seats):
    agent = AsyncioAgent(by_round(BOOK, FOREVER), tools=[seats.book], store=SQLiteStore(path))
    async with enter_in_trio(die_during(agent.agent)):
        pass
    seats.undone.clear()


@pytest.mark.parametrize("retired", [False, True])
@in_asyncio
async def test_recovery_runs_compensators_on_the_callers_loop(tmp_path, retired):
    seats = Seats()
    await leave_a_dead_call(tmp_path / "db", seats)
    own, extra = ([], [seats.book]) if retired else ([seats.book], [])
    async with enter_in_trio(SQLiteStore(tmp_path / "db")) as store:
        report = await AsyncioAgent(by_round(), tools=own, store=store).recover(tools=extra)
    assert (len(report.undone), seats.undone) == (1, ["a"])


@in_asyncio
async def test_cancelling_keep_recovering_waits_for_the_undo(tmp_path):
    await leave_a_dead_call(tmp_path / "db", Seats())
    seats = Seats(seconds=1)
    async with enter_in_trio(SQLiteStore(tmp_path / "db")) as store:
        agent = AsyncioAgent(by_round(), store=store)
        task = asyncio.create_task(agent.keep_recovering(tools=[seats.book]))
        await seats.undoing.wait()
        await agent.wait_for_calls()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert seats.undone == ["a"]


@in_asyncio
async def test_a_parked_call_is_resumed_or_abandoned(tmp_path):
    seats, paid = Seats(), []

    @tool(approval=True)
    async def pay() -> None:
        paid.append(asyncio.get_running_loop())

    async def park(request):
        return Park()

    async with enter_in_trio(SQLiteStore(tmp_path / "db")) as store:
        model = by_round(BOOK, tool_call("pay"), "Done.")
        agent = AsyncioAgent(model, tools=[seats.book, pay], approver=park, store=store)
        for call_id in ("kept", "dropped"):
            with pytest.raises(CallParkedError):
                await agent.run("go", call_id=call_id)
        assert (await agent.resume("kept", True)).output == "Done."
        assert (paid, seats.undone) == ([asyncio.get_running_loop()], [])
        assert (await agent.abandon("dropped")).state == "undone"
        assert (seats.booked, seats.undone) == (["a", "a"], ["a"])
        with pytest.raises(UsageError, match="no call"):
            await agent.resume("unknown")


class Mailer:
    def __init__(self):
        self.sent = []

    async def __call__(self, result: str) -> None:
        self.sent.append(result)

    async def send(self, result: str) -> None:
        self.sent.append(result)


async def send_with(mailer, result: str) -> None:
    mailer.sent.append(result)


@pytest.mark.parametrize(
    "form", [lambda it: it, lambda it: it.send, lambda it: partial(send_with, it)]
)
@pytest.mark.parametrize("role", ["compensate", "on_commit"])
@in_asyncio
async def test_a_trio_worker_finds_what_an_asyncio_one_has_recorded(role, form, tmp_path):
    def queue_for(mailer):
        async def queue() -> str:
            return "queued"

        getattr(made := tool(queue), role)(form(mailer))
        return made

    broken, working = Mailer(), Mailer()
    broken.sent = None
    model = by_round(tool_call("queue"), ModelError("down") if role == "compensate" else "Done.")
    async with enter_in_trio(SQLiteStore(tmp_path / "db")) as store:
        with pytest.raises((CompensationError, OnCommitError)):
            await AsyncioAgent(model, tools=[queue_for(broken)], store=store).run("go", call_id="a")
    async with enter_in_trio(SQLiteStore(tmp_path / "db")) as store:
        await run_in_trio(Agent(model, tools=[queue_for(working)], store=store).retry, "a")
    assert working.sent == ["queued"]
