"""What every `DurableStore` must do."""

import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any

import trio
from attrs import evolve

from .._vocabulary.errors import ClaimLostError, UsageError
from .._vocabulary.messages import AssistantMessage, SystemMessage, UserMessage
from ..stores._plain import is_durable
from ..stores._protocol import (
    CallHeader,
    Change,
    DurableStore,
    History,
    Holder,
    Lease,
    Post,
    StoredCall,
    Turn,
    new_token,
)
from ._store_contract import check_store

_SECONDS = 30.0


def _expect(found: object, expected: object, what: str) -> None:
    if found != expected:
        raise AssertionError(f"{what}: found {found!r:.500}, and expected {expected!r:.500}")


def _turn(id: str, **details: Any) -> Turn:
    return Turn(id, (UserMessage(id), AssistantMessage("answer")), details)


class _Trial:
    """One rule's use of the store. All its ids begin with `id`, which is also its agent's name."""

    def __init__(self, store: DurableStore) -> None:
        self.store, self.id, self.lease = store, f"contract-{new_token()}", Lease()
        self._calls: set[str] = set()

    def header(self, name: str = "", **fields: Any) -> CallHeader:
        self._calls.add(id := self.id + name)
        usual = {"conversation": self.id, "state": "running", "expires": time.time() + 3600}
        return CallHeader(id=id, agent=self.id, **{"updated": time.time(), **usual, **fields})

    def call(self, *facts: Any) -> StoredCall:
        """A later write of the lease's call."""
        return StoredCall(self.header(token=self.lease.token), facts)

    async def write(self, lease: Lease | None = None, **fields: Any) -> None:
        await self.store.write(lease or self.lease, Change(**fields), _SECONDS)

    async def refused(self, lease: Lease, what: str, **fields: Any) -> None:
        with suppress(ClaimLostError):
            await self.write(lease, **fields)
            raise AssertionError(f"{what} did not raise ClaimLostError")

    async def put(self, name: str, *facts: Any, **fields: Any) -> None:
        await self.write(others=[StoredCall(self.header(name, **fields), facts)])

    async def append(self, *turns: Turn) -> None:
        await self.write(append=[(self.id, turn) for turn in turns])

    async def load(self, name: str = "") -> StoredCall:
        found = await self.store.load([self.id + name])
        _expect(len(found), 1, f"the number of calls with the id {self.id + name}")
        return evolve(found[0], facts=list(found[0].facts))

    async def turn_ids(self) -> list[str]:
        return [turn.id for turn in (await self.store.history(self.id)).turns]

    def names(self, found: Sequence[Any]) -> list[str]:
        ids = [getattr(it, "header", it).id for it in found]
        return [id.removeprefix(self.id) for id in ids if id.startswith(self.id)]

    async def clean_up(self) -> None:
        for call in await self.store.load([*self._calls]):
            await self.store.claim(lease := Lease(), call.header)
            held = StoredCall(evolve(call.header, token=lease.token))
            await self.write(lease, call=held, then="delete")
        if isinstance(held_by := await self.store.lock(lease := Lease(), self.id, 0), Holder):
            await self.store.lock(lease, self.id, 0, held_by.token)
        await self.write(lease, unlock=[self.id])
        for conversation in await self.store.conversations(self.id):
            await self.store.delete(conversation.id)


async def _turns_come_back_with_their_ids_and_details(t: _Trial) -> None:
    turns = [_turn("b", open=True, sources={"": [1.5, None, "é\0"]}), _turn("a")]
    await t.append(*turns)
    history = await t.store.history(t.id)
    found = [evolve(it, messages=tuple(it.messages)) for it in history.turns]
    _expect((found, history.length, history.is_whole), (turns, 4, True), "the history")
    _expect(list(await t.store.read(t.id)), [*turns[0].messages, *turns[1].messages], "read")


async def _a_window_gets_the_newest_turns_and_the_older_system_messages(t: _Trial) -> None:
    await t.store.add(t.id, [SystemMessage("rule"), UserMessage("a"), AssistantMessage("b")])
    await t.append(*map(_turn, "cde"))
    for history in await t.store.history(t.id, 2), await t.store.lock(t.lease, t.id, 2):
        assert isinstance(history, History)
        found = [it.id for it in history.turns], history.length, history.is_whole, [*history.system]
        _expect(found, (["d", "e"], 9, False, [SystemMessage("rule")]), "the last two turns")


async def _turns_are_dropped_and_rewritten_in_place(t: _Trial) -> None:
    await t.append(*map(_turn, "abc"))
    rewrite = [(t.id, _turn("b", new=1)), (t.id, _turn("absent"))]
    await t.write(
        drop=[(t.id, "a"), (t.id, "absent")], rewrite=rewrite, append=[(t.id, _turn("a"))]
    )
    found = [(it.id, dict(it.details)) for it in (await t.store.history(t.id)).turns]
    _expect(found, [("b", {"new": 1}), ("c", {}), ("a", {})], "the turns")


async def _one_lease_at_a_time_has_a_conversation(t: _Trial) -> None:
    other, ours = Lease(), Holder(t.lease.token, True)
    _expect(type(await t.store.lock(t.lease, t.id, None)), History, "locking a free conversation")
    await t.write(other, unlock=[t.id])
    await t.store.delete(t.id)
    for lease, take_from in (other, None), (other, "stale"), (t.lease, None):
        _expect(await t.store.lock(lease, t.id, None, take_from), ours, "locking a held one")
    _expect(type(await t.store.lock(other, t.id, None, ours.token)), History, "taking it over")
    await t.write(other, holds=[t.id], unlock=[t.id])
    _expect(type(await t.store.lock(Lease(), t.id, None)), History, "locking it once let go of")


async def _one_lease_at_a_time_has_a_call(t: _Trial) -> None:
    async def claim(header: CallHeader) -> None:
        if await t.store.claim(lease := Lease(), header):
            winners.append(lease)

    header = t.header()
    _expect(await t.store.claim(t.lease, evolve(header, token="x")), False, "claiming no call")
    for what, state in ("a new call", "running"), ("a stored call", "undoing"):
        winners: list[Lease] = []
        async with trio.open_nursery() as nursery:
            for _ in range(8):
                nursery.start_soon(claim, evolve(header, state=state))  # type: ignore[arg-type]
        _expect(len(winners), 1, f"the winners among eight claims of {what}")
        header = (await t.load()).header
        found = header.token, header.live, header.state
        _expect(found, (winners[0].token, True, state), "its token, life and state")
    await t.write(winners[0], call=StoredCall(evolve(header, updated=header.updated + 1)))
    _expect(await t.store.claim(t.lease, header), False, "claiming one that has been updated")


async def _a_header_and_its_facts_come_back_equal(t: _Trial) -> None:
    header = t.header(state="parked", expires=math.inf, due=1.25, has_effects=True)
    facts = [
        {"a": [1, 0.1, None, True, "é\0'"]},
        {"file": bytes(range(256)) * 99, "b": "x" * 10**5},
    ]
    await t.write(call=StoredCall(header, facts))
    expected = StoredCall(evolve(header, token=t.lease.token, live=True), facts)
    _expect(await t.load(), expected, "the call")
    _expect(t.names(await t.store.load([t.id + "absent", t.id])), [""], "loading an absent call")


async def _facts_go_after_those_that_stay(t: _Trial) -> None:
    await t.write(call=StoredCall(t.header(), ["a", "b"]))
    for start, facts, expected in (2, "cd", "abcd"), (2, "e", "abe"), (3, "", "abe"), (0, "f", "f"):
        await t.write(call=t.call(*facts), start=start)
        _expect((await t.load()).facts, [*expected], f"the facts after a write at {start}")


async def _a_call_is_released_or_deleted_only_by_its_lease(t: _Trial) -> None:
    await t.write(call=StoredCall(t.header(), ["a"]))
    await t.write(Lease(), release=t.id)
    await t.refused(Lease(), "deleting another's call", call=t.call(), then="delete")
    _expect((await t.load()).header.token, t.lease.token, "its token")
    ways: list[Any] = [{"release": t.id}, {"call": t.call(), "start": 1, "then": "release"}]
    for way in ways:
        await t.write(**way)
        found = await t.load()
        _expect((found.header.live, found.facts), (False, ["a"]), "a released call")
        await t.refused(t.lease, "a write after the release", call=t.call())
        _expect(await t.store.claim(t.lease, found.header), True, "claiming it again")
    await t.write(call=t.call(), then="delete")
    _expect(list(await t.store.load([t.id])), [], "a deleted call")
    await t.refused(t.lease, "a write to a deleted call", call=t.call())


async def _a_refused_change_writes_nothing(t: _Trial) -> None:
    await t.write(call=StoredCall(t.header(), ["a"]), append=[(t.id, _turn("kept"))])
    await t.store.lock(other := Lease(), t.id, 0)
    rest: dict[str, Any] = {"append": [(t.id, _turn("new"))], "drop": [(t.id, "kept")]}
    rest["others"] = [StoredCall(t.header("other"))]
    await t.refused(t.lease, "a lost conversation", call=t.call("b"), holds=[t.id], **rest)
    await t.refused(other, "a lost call", call=StoredCall(t.header(token=other.token)), **rest)
    await t.refused(other, "a new call whose id is in use", call=StoredCall(t.header()), **rest)
    found = await t.turn_ids(), (await t.load()).facts, [*await t.store.load([t.id + "other"])]
    _expect(found, (["kept"], ["a"], []), "the turns, the facts and the other call")


async def _other_calls_are_put_whole_unless_a_lease_has_them(t: _Trial) -> None:
    await t.put("", "a", "b", state="nested")
    await t.write(
        others=[StoredCall(t.header(), ["c"]), StoredCall(t.header(state="parked"), ["d"])]
    )
    found = await t.load()
    _expect((found.header.state, found.header.live, found.facts), ("parked", False, ["d"]), "it")
    await t.store.claim(Lease(), found.header)
    await t.put("", "e")
    _expect((await t.load()).facts, ["d"], "the facts of a call that a lease has")


async def _later_writes_stay_in_order_and_never_raise(t: _Trial) -> None:
    await t.store.write_later(Lease(), Change(holds=[t.id], append=[(t.id, _turn("refused"))]))
    for id in "abc":
        await t.store.write_later(t.lease, Change(append=[(t.id, _turn(id))]))
    await t.append(_turn("d"))
    _expect(await t.turn_ids(), [*"abcd"], "the turns")


async def _calls_are_listed_by_state_conversation_and_due_time(t: _Trial) -> None:
    newest = time.time() + 10**6
    await t.put("c", state="parked", updated=newest, due=20)
    await t.put("a", state="parked", updated=newest - 2, due=10, conversation=None)
    await t.put("b", state="running", updated=newest - 1)
    await t.put("d", state="committed", updated=newest - 3, due=10)
    queries: list[Any] = [({}, "abc"), ({"limit": 2}, "bc"), ({"limit": 0}, "")]
    queries += [({"conversation": t.id}, "bc"), ({"due_by": 10}, "a"), ({"due_by": 20}, "ac")]
    for options, expected in queries:
        found = await t.store.calls(["parked", "running"], **options)
        _expect(t.names(found), [*expected], f"the calls for {options}")


async def _posts_are_kept_in_order_and_go_with_their_call(t: _Trial) -> None:
    await t.write(call=StoredCall(t.header()))
    posts = [Post(t.id, "a", number, {"n": number}) for number in (1, 2, 10)]
    await t.store.post([*reversed(posts), Post(t.id, "b", 3, None), Post(t.id + "x", "a", 2, 0)])
    await t.store.post([Post(t.id, "a", 2, "repeated")])
    _expect([*await t.store.fetch("a", {t.id: 1, t.id + "x": 0})], posts[1:], "the posts")
    await t.write(call=t.call(), then="delete")
    await t.write(call=StoredCall(t.header()))
    _expect([*await t.store.fetch("a", {t.id: 0})], [], "the posts of a deleted call")


async def _conversations_are_listed_newest_first(t: _Trial) -> None:
    async def listed(limit: int | None = None) -> list[tuple[str, str | None]]:
        found = await t.store.conversations(t.id, limit)
        return [*zip(t.names(found), [it.title for it in found], strict=True)]

    await t.store.lock(t.lease, t.id, None)
    await t.store.set_title(t.id + "%", "Title")
    for name in "é", "a":
        await trio.sleep(0.02)
        await t.store.add(t.id + name, [UserMessage("hello")])
    await t.store.replace(t.id + "%", [UserMessage("hello")])
    await t.store.delete(t.id + "é")
    _expect(sorted(await listed()), [("%", "Title"), ("a", None)], "the list")
    _expect(t.names(await t.store.conversations(t.id + "%")), ["%"], "the list for a prefix")
    await trio.sleep(0.02)
    await t.store.add(t.id + "a", [UserMessage("again")])
    _expect(await listed(1), [("a", None)], "the newest")


async def _a_deleted_conversation_leaves_only_what_must_be_undone(t: _Trial) -> None:
    await t.write(call=StoredCall(t.header(), ["said"]))
    await t.put("finished", "said", state="committed")
    await t.put("waiting", "said", state="parked", due=1)
    await t.put("acted", "said", state="parked", has_effects=True)
    await t.put("unsettled", "said", state="unsettled", has_effects=True)
    await t.store.delete(t.id)
    for name, expected in {
        "": ("running", t.id, ["said"]),
        "finished": ("committed", t.id, []),
        "waiting": ("undone", None, []),
        "acted": ("parked", None, ["said"]),
        "unsettled": ("unsettled", t.id, ["said"]),
    }.items():
        it = await t.load(name)
        _expect((it.header.state, it.header.conversation, it.facts), expected, f"call {name!r}")
    _expect((await t.load("acted")).header.expires <= time.time(), True, "whether it has expired")


async def _only_finished_calls_that_have_expired_are_pruned(t: _Trial) -> None:
    states = "committed", "undone", "nested", "rewindable", "parked", "acting", "unsettled"
    for state in states:
        await t.put(state, "fact", state=state, expires=1)
    await t.put("fresh", state="committed")
    await t.store.claim(t.lease, t.header("claimed", state="undone", expires=1))
    await t.store.prune()
    left = await t.store.load([t.id + name for name in (*states, "fresh", "claimed")])
    _expect({*t.names(left)}, {*states[4:], "fresh", "claimed"}, "the calls that are left")


_RULES: list[Callable[[_Trial], Awaitable[None]]] = [
    _turns_come_back_with_their_ids_and_details,
    _turns_are_dropped_and_rewritten_in_place,
    _one_lease_at_a_time_has_a_conversation,
    _a_window_gets_the_newest_turns_and_the_older_system_messages,
    _a_header_and_its_facts_come_back_equal,
    _one_lease_at_a_time_has_a_call,
    _facts_go_after_those_that_stay,
    _a_refused_change_writes_nothing,
    _a_call_is_released_or_deleted_only_by_its_lease,
    _other_calls_are_put_whole_unless_a_lease_has_them,
    _later_writes_stay_in_order_and_never_raise,
    _calls_are_listed_by_state_conversation_and_due_time,
    _posts_are_kept_in_order_and_go_with_their_call,
    _conversations_are_listed_newest_first,
    _a_deleted_conversation_leaves_only_what_must_be_undone,
    _only_finished_calls_that_have_expired_are_pruned,
]


async def check_durable_store(
    store: DurableStore,
    *,
    another_worker: Callable[[], AbstractAsyncContextManager[DurableStore]] | None = None,
) -> None:
    """Run the contracts of `Store` and `DurableStore`. A failure has a note that names the rule.

    It works with random ids, and deletes what it has made. `another_worker` opens a second store
    on the same data. What that store holds must be live until it is closed, and dead within 30 s.
    """

    async def _a_lease_ends_with_its_worker(t: _Trial) -> None:
        async def seen() -> tuple[bool, object]:
            return (await t.load()).header.live, await store.lock(Lease(), t.id, 0)

        assert another_worker is not None
        async with another_worker() as other:
            await other.lock(t.lease, t.id, 0)
            await other.write(t.lease, Change(call=StoredCall(t.header(), ["a"])), _SECONDS)
            _expect(await seen(), (True, Holder(t.lease.token, True)), "while it is open")
        with trio.move_on_after(_SECONDS):
            while (await t.load()).header.live:  # noqa: ASYNC110
                await trio.sleep(0.1)
        _expect(await seen(), (False, Holder(t.lease.token, False)), "once it is closed")
        _expect((await t.load()).facts, ["a"], "the facts")

    if not is_durable(store):
        raise UsageError(f"{type(store).__name__} keeps only conversations; use check_store")
    await check_store(store)
    for rule in [*_RULES, _a_lease_ends_with_its_worker] if another_worker else _RULES:
        try:
            await rule(trial := _Trial(store))
        except Exception as error:
            error.add_note(f"The store broke the rule:{rule.__name__.replace('_', ' ')}.")
            raise
        await trial.clean_up()
