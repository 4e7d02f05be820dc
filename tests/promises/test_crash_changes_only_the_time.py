"""Promise 12: after a crash, code gets the values that it would have got live."""

import math
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from typing import Any, NamedTuple

import attrs
import pydantic
import pytest

from tests.support.crashes import Remains, hanging
from tests.support.faults import skip_time
from tests.support.parking import ask_later, pay
from tests.support.scripts import BOOK, HI, PAY
from tests.support.shop import parked
from tests.support.world import Booking, by_round, die_during, plain_key
from trio_agents import (
    Agent,
    Allow,
    Calls,
    DefinitionError,
    LimitError,
    Limits,
    ToolContext,
    ToolError,
    Usage,
    tool,
)
from trio_agents.testing import ScriptedModel, tool_call


class Receipt(NamedTuple):
    amount: Decimal
    signature: bytes


async def test_a_compensator_gets_types_and_only_dependencies_that_are_lent(file):
    got = []

    @tool
    def charge(trip: Booking, tip: int = 2) -> Receipt:
        """Charge."""
        return Receipt(Decimal("9.90"), b"\xff")

    @charge.compensate
    def refund(result, trip, tip, context: ToolContext):
        got.extend([result, trip, tip, context.dependencies, plain_key(context.idempotency_key)])

    call = tool_call("charge", trip={"item": "a", "day": "2030-01-02"})
    agent = hanging(file.store(resumable_for=0), [charge], call)
    async with die_during(agent, dependencies="Ann's secret", call_id="id"):
        pass
    assert all(
        b"secret" not in path.read_bytes() for path in file.folder.glob("*.db*") if path.is_file()
    )
    async with file.store() as store:
        other = Agent(ScriptedModel("hello"), tools=[charge], store=store)
        await other.run("hi", dependencies="Bob's secret")
        assert (
            "needs the call's dependencies" in (await other.recover()).unsettled[0].tools[0].error
        )
        ours = Agent(ScriptedModel(), tools=[charge], store=store, dependencies="the agent's")
        assert (await ours.recover()).unsettled
        await ours.recover(dependencies="ours")
    receipt, trip = Receipt(Decimal("9.90"), b"\xff"), Booking("a", date(2030, 1, 2))
    assert got == [receipt, trip, 2, "ours", "id:1:1.0"]
    assert type(got[0]) is Receipt


async def test_a_result_gets_the_type_that_only_its_compensator_names(file):
    @tool
    async def book(item: str):
        return {7: b"seat"}

    @book.compensate
    async def unbook(result: dict[int, bytes]) -> None:
        undone.append(result)

    undone, remains = [], Remains(file)
    async with file.store() as store:
        await Agent(by_round(BOOK, remains.then("ok")), tools=[book], store=store).run("go")
    async with remains.store() as store:
        await Agent(HI, tools=[book], store=store).recover()
    assert undone == [{7: b"seat"}]


def test_a_result_that_could_not_come_back_is_refused_at_once(file):
    @tool
    async def connect() -> Callable[[], int]:
        """Connect."""

    connect.compensate(lambda result: None)
    with pytest.raises(DefinitionError, match="result of connect would not outlast a crash"):
        Agent(ScriptedModel(), tools=[connect], store=file.store())


@pytest.mark.parametrize("call_id", [None, "id"])
async def test_a_result_that_cannot_be_stored_fails_the_call_and_is_undone_live(file, call_id):
    undone, value = [], threading.Lock()
    odd = tool(lambda: value, name="odd")
    odd.compensate(lambda result: undone.append(result))
    async with file.store() as store:
        agent = Agent(ScriptedModel(tool_call("odd")), tools=[odd], store=store)
        with pytest.raises(ToolError, match="would not outlast a crash"):
            await agent.run("go", call_id=call_id)
    assert (undone, file.open_rows()) == ([value], 0)


async def test_a_compensator_that_uses_no_dependencies_needs_none(file):
    @tool
    async def hold(context: ToolContext[str]) -> None:
        held[context.idempotency_key] = context.dependencies

    @hold.compensate
    async def release(result, context: ToolContext[str]):
        del held[context.idempotency_key]

    held = {}
    async with die_during(hanging(file.store(), [hold], tool_call("hold")), dependencies="Ann"):
        pass
    async with file.store() as store:
        assert (await Agent(HI, tools=[hold], store=store).recover()).undone
    assert held == {}


async def test_usage_and_the_count_of_tool_calls_carry_over(file):
    model = by_round([PAY, Usage(3, 4)], ["ok", Usage(10, 20)])
    async with file.store() as store:
        agent = Agent(model, tools=[pay], store=store, approver=ask_later)
        await parked(agent)
        assert (await agent.resume("id", Allow())).usage == Usage(13, 24)
        agent = Agent(by_round(PAY, PAY), tools=[pay], store=store, approver=ask_later)
        await parked(agent, call_id="twice")
        with pytest.raises(LimitError, match="tool_calls"):
            await agent.resume("twice", Allow(), limits=Limits(tool_calls=1))


class Aliased(pydantic.BaseModel):
    booking_id: str | None = pydantic.Field(None, alias="bookingId")


class Guarded(pydantic.BaseModel):
    token: pydantic.SecretStr
    row: int | None = pydantic.Field(None, exclude=True)


@attrs.define
class Private:
    seat: str
    _token: str = ""


@dataclass
class GateBooking(Booking):
    gate: str


@dataclass
class SetLater:
    id: str = field(init=False, default="")

    def numbered(self, id):
        self.id = id
        return self


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Aliased, Aliased(bookingId="B7")),
        (Guarded, Guarded(token="t-123", row=7)),
        (Private, Private("1A", "t-123")),
        (Booking, GateBooking("a", date(2030, 1, 2), "G2")),
        (SetLater, SetLater().numbered("B7")),
        (dict[str, Any], {"amount": Decimal("1.10"), "ids": {1: "a"}, "pair": (1, b"\xff")}),
        (float, math.inf),
        (str, "caf\udce9\0.txt"),
    ],
    ids=lambda it: getattr(it, "__name__", ""),
)
async def test_a_compensator_gets_an_equal_result_of_the_same_type(file, kind, value):
    async def hold() -> kind:
        return value

    remains, got, held = Remains(file), [], tool(hold)
    held.compensate(lambda result: got.append(result))
    async with file.store() as store:
        await Agent(by_round(tool_call("hold"), remains.then("ok")), tools=[held], store=store).run(
            "go"
        )
    async with remains.store() as store:
        await Agent(HI, tools=[held], store=store).recover()
    assert (got, type(got[0])) == ([value], type(value))


async def test_a_memory_store_refuses_no_type_and_keeps_the_very_value():
    class Connection(str):
        def __call__(self):
            return 1

    async def connect() -> Callable[[], int]:
        return connection

    connection, got, connects = Connection(), [], tool(connect)
    connects.compensate(lambda result: got.append(result))
    agent = Agent(by_round(tool_call("connect"), PAY), tools=[connects, pay], approver=ask_later)
    await parked(agent)
    await agent.abandon("id")
    assert [it is connection for it in got] == [True]


async def test_a_commit_action_that_a_crash_cut_off_runs_again_with_the_same_values(file):
    @tool
    async def mail(day: date, copies: int = 2) -> Receipt:
        return Receipt(Decimal("0.10"), b"\xff")

    @mail.on_commit
    async def send(result, day, copies, context: ToolContext):
        if not sent:
            remains.take()
        sent.append((result, day, copies, context.idempotency_key))

    remains, sent, model = Remains(file), [], by_round(tool_call("mail", day="2030-01-02"), "ok")
    async with file.store() as store:
        await Agent(model, tools=[mail], store=store).run("go")
    async with remains.store() as store:
        assert (await Agent(HI, tools=[mail], store=store).recover()).completed
    assert sent == [sent[0]] * 2


class Accounts:
    """Its tool charges whichever user is the call's dependencies."""

    def __init__(self):
        self.owed, self.tries = Counter(), 0

        @tool
        async def charge(context: ToolContext[str]) -> None:
            self.owed[context.dependencies] += 90

        @charge.compensate
        async def refund(result, context: ToolContext[str]):
            self.tries += 1
            self.owed[context.dependencies] -= 90

        self.tools = [charge, pay]

    def agent(self, store, *rounds, **options):
        return Agent(
            by_round(*rounds), tools=self.tools, store=store, approver=ask_later, **options
        )


async def test_one_tenants_call_never_lends_its_dependencies_to_anothers(file, caplog):
    accounts, remains = Accounts(), Remains(file)
    async with file.store() as store:
        await accounts.agent(
            store, tool_call("charge"), remains.then("ok"), dependencies="ann"
        ).run("go", conversation="c")
    for _ in range(2):
        async with remains.store() as store:
            await accounts.agent(store, "Hello.", dependencies="bob").run("hi", conversation="c")
            assert [it.state for it in await Calls(store).list()] == ["dead"]
        [message] = caplog.messages
        assert "needs the call's dependencies" in message
        caplog.clear()
    assert (+accounts.owed, -accounts.owed, accounts.tries) == ({"ann": 90}, {}, 1)
    async with remains.store() as store:
        assert (await accounts.agent(store, dependencies="ann").recover()).undone
    assert accounts.owed == {"ann": 0}


@pytest.mark.parametrize("asked", [False, True])
async def test_one_recovery_gives_each_call_its_own_tenants_dependencies(store, monkeypatch, asked):
    async def user_of(record):
        return record.metadata["user"]

    accounts = Accounts()
    agent = accounts.agent(store, tool_call("charge"), PAY, dependencies_for=user_of)
    for user in ("ann", "bob"):
        await parked(agent, call_id=user, dependencies=user, metadata={"user": user})
    assert accounts.owed == {"ann": 90, "bob": 90}
    skip_time(monkeypatch, 8 * 86_400)
    await (
        agent.recover(dependencies="eve")
        if asked
        else agent.run("hi", model=HI, dependencies="eve")
    )
    assert accounts.owed == {"ann": 0, "bob": 0}
