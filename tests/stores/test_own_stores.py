"""Stores that users write, wrap or subclass."""

import pytest
import trio
from attrs import evolve

from tests.stores.support import HELLO, Forwarding, OwnStore
from tests.support.bank import APPROVAL, charging
from tests.support.outages import QUICK
from tests.support.trips import statuses
from tests.support.world import booking, by_round
from trio_agents import (
    Agent,
    Allow,
    AssistantMessage,
    CallParkedError,
    CommitUnknownError,
    DefinitionError,
    StoreError,
    UserMessage,
)
from trio_agents.stores import MemoryStore, SQLiteStore
from trio_agents.testing import tool_call


def redacted(messages):
    return [UserMessage("[redacted]") if type(it) is UserMessage else it for it in messages]


class FourMethods:
    def __init__(self, stores, pick=lambda it: it):
        self._stores, self._pick = stores, pick

    async def read(self, conversation):
        return await self._pick(self._stores).read(conversation)

    async def add(self, conversation, messages):
        await self._pick(self._stores).add(conversation, messages)


async def test_a_wrapper_that_forwards_everything_stays_durable(place, world, crash):
    assert crash(place, world.ledger, "before ask 3")
    for _ in range(2):
        async with place.store() as store:
            await world.trip(Forwarding(store)).run("go", call_id="once")
    assert (world.standing, len(world.lines("book"))) == (["a", "b", "c"], 6)


@pytest.mark.parametrize(
    "wrap",
    [
        FourMethods,
        lambda store: FourMethods(FourMethods(store)),
        lambda store: FourMethods({"tenant": store}, lambda it: it["tenant"]),
        lambda store: FourMethods([store], lambda it: it[0]),
    ],
    ids=["one", "nested", "by tenant", "shards"],
)
async def test_a_wrapper_that_would_lose_the_journal_is_refused(file, wrap):
    with pytest.raises(DefinitionError, match="nothing would be undone after a crash"):
        Agent(by_round("Hi."), store=wrap(file.store()))
    assert (await Agent(by_round("Hi."), store=wrap(MemoryStore())).run("go")).output == "Hi."


@pytest.mark.parametrize("base", [SQLiteStore, Forwarding])
@pytest.mark.parametrize("methods", [["add"], ["add", "write"], ["read"], ["read", "history"]])
def test_an_override_that_calls_would_bypass_is_refused(file, base, methods):
    async def method(self, *arguments): ...

    kind = type("Mine", (base,), dict.fromkeys(methods, method))
    with pytest.raises(DefinitionError, match=f"Mine overrides {methods[0]}"):
        Agent(by_round("Hi."), store=kind(file.store() if base is Forwarding else file.address))


async def test_a_subclass_that_overrides_the_writes_sees_every_turn(file):
    def redact(change):
        append = [(id, evolve(it, messages=redacted(it.messages))) for id, it in change.append]
        return evolve(change, append=append)

    class Redacting(SQLiteStore):
        async def add(self, conversation, messages):
            await super().add(conversation, redacted(messages))

        async def write(self, lease, change, seconds):
            await super().write(lease, redact(change), seconds)

        async def write_later(self, lease, change):
            await super().write_later(lease, redact(change))

    async with Redacting(file.address) as store:
        await Agent(by_round("Thanks."), store=store).run("4111", conversation="c")
        assert [it.text for it in await store.read("c")] == ["[redacted]", "Thanks."]


async def test_turns_go_through_a_memory_subclasss_add():
    class Redacting(MemoryStore):
        async def add(self, conversation, messages):
            await super().add(conversation, redacted(messages))

    await Agent(by_round("Thanks."), store=(store := Redacting())).run("4111", conversation="c")
    assert [it.text for it in await store.read("c")] == ["[redacted]", "Thanks."]


async def test_a_call_parks_on_a_store_of_four_methods_and_its_turn_is_added_once(bank):
    agent = bank.agent(charging(5), APPROVAL, "Done.", store=(store := OwnStore()))
    with pytest.raises(CallParkedError) as parked:
        await agent.run("go", conversation="c")
    assert await store.read("c") == []
    result = await agent.resume(parked.value.call_id, Allow())
    assert await store.read("c") == list(result.messages)


class Flaky(OwnStore):
    """Its first write to `c` does `before`, and then fails or hangs."""

    def __init__(self, before, hangs=False):
        super().__init__()
        self._before, self._hangs = before, hangs

    async def add(self, conversation, messages):
        if conversation != "c" or self._before is None:
            return await super().add(conversation, messages)
        before, self._before = self._before, None
        self.messages["c"] = before(await self.read("c"), list(messages))
        await trio.sleep(1000 * self._hangs)
        raise OSError("the reply was lost")


OTHER = [UserMessage("another"), AssistantMessage("worker")]


@pytest.mark.parametrize("hangs", [False, True])
@pytest.mark.parametrize(
    ("before", "outcome"),
    [
        (lambda old, turn: old + turn, "stored"),
        (lambda old, turn: old + turn + OTHER, "stored"),
        (lambda old, turn: (old + turn)[-3:], "stored"),
        (lambda old, turn: old, "undone"),
        (lambda old, turn: old + OTHER * 2, "unknown"),
        (lambda old, turn: old + redacted(turn), "unknown"),
    ],
)
async def test_a_failed_write_is_read_back(autojump_clock, world, before, outcome, hangs):
    await (store := Flaky(before, hangs)).replace("c", HELLO)
    agent = Agent(by_round(booking("a"), "Done."), tools=[world.book], store=store, limits=QUICK)
    found = "stored"
    try:
        await agent.run("go", conversation="c")
    except (OSError, StoreError) as error:
        found = "unknown" if isinstance(error, CommitUnknownError) else "undone"
    assert (found, world.standing) == (outcome, [] if outcome == "undone" else ["a"])
    if outcome == "undone":
        assert statuses(await store.read("c")) == ["undone"]


@pytest.mark.parametrize(("outer", "inner"), [("c", "d"), ("d", "c")])
async def test_history_stays_true_when_one_of_two_turns_is_not_stored(world, outer, inner):
    async def ask() -> str:
        helper = Agent(by_round(booking("b"), "Booked."), tools=[world.book], store=store)
        return (await helper.run("go", conversation=inner)).output

    store = Flaky(lambda old, turn: old)
    agent = Agent(
        by_round([booking("a"), tool_call("ask")], "Done."), tools=[world.book, ask], store=store
    )
    with pytest.raises((OSError, CommitUnknownError)):
        await agent.run("go", conversation=outer)
    assert set(statuses(await store.read("d"))) == {"ok" if world.standing else "undone"}
