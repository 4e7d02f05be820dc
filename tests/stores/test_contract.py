"""The contracts that users run on their own stores."""

import pytest
from attrs import evolve

from tests.stores.support import Forwarding, OwnStore, count
from trio_agents import ClaimLostError, UsageError
from trio_agents.stores import Change, History, Holder, Lease, MemoryStore
from trio_agents.testing import check_durable_store, check_store

TABLES = "conversations", "history", "headers", "facts", "posts", "values", "uses"


async def test_memory_keeps_the_contract_bare_and_wrapped():
    await check_durable_store(MemoryStore())
    await check_durable_store(Forwarding(MemoryStore()))


@pytest.mark.parametrize("wrap", [lambda store: store, Forwarding], ids=["bare", "wrapped"])
async def test_databases_keep_the_contract_and_are_left_empty(place, wrap):
    async with place.store() as store:
        await check_durable_store(wrap(store), another_worker=place.store)
    assert {name: count(place, name) for name in TABLES} == dict.fromkeys(TABLES, 0)


async def test_a_store_of_four_methods_keeps_only_the_smaller_contract():
    await check_store(OwnStore())
    with pytest.raises(UsageError, match="use check_store"):
        await check_durable_store(OwnStore())


async def test_the_smaller_contract_catches_a_store_that_folds_case():
    class Folding(MemoryStore):
        async def add(self, conversation, messages):
            await super().add(conversation.lower(), messages)

    with pytest.raises(AssertionError) as caught:
        await check_store(Folding())
    assert "ids that look alike" in caught.value.__notes__[0]


class Faulty(MemoryStore):
    def alter(self, change):
        return change

    async def write(self, lease, change, seconds):
        await super().write(lease, self.alter(change), seconds)


class ForgetsDetails(Faulty):
    def alter(self, change):
        return evolve(change, append=[(id, evolve(it, details={})) for id, it in change.append])


class AppendsRewrites(Faulty):
    def alter(self, change):
        return evolve(change, rewrite=(), append=[*change.rewrite, *change.append])


class IgnoresHolds(Faulty):
    def alter(self, change):
        return evolve(change, holds=())


class IgnoresStart(Faulty):
    def alter(self, change):
        return evolve(change, start=10**6)


class NeverReleases(Faulty):
    def alter(self, change):
        return evolve(change, release=None)


class WritesTurnsFirst(Faulty):
    async def write(self, lease, change, seconds):
        await super().write(lease, Change(drop=change.drop), seconds)
        await super().write(lease, change, seconds)


class SwallowsRefusals(Faulty):
    async def write(self, lease, change, seconds):
        await self.write_later(lease, change)


class RaisesLater(Faulty):
    async def write_later(self, lease, change):
        await self.write(lease, change, 1)


class StealsLocks(Faulty):
    async def lock(self, lease, conversation, last, take_from=None):
        found = await super().lock(lease, conversation, last)
        if isinstance(found, Holder) and take_from:
            return await super().lock(lease, conversation, last, found.token)
        return found


class LosesSystemMessages(Faulty):
    async def history(self, conversation, last=None):
        found = await super().history(conversation, last)
        return History(found.turns, found.length, found.is_whole)


class ClaimsByTokenAlone(Faulty):
    async def claim(self, lease, header):
        for call in await self.load([header.id]):
            header = evolve(header, updated=call.header.updated)
        return await super().claim(lease, header)


class ListsTheOldest(Faulty):
    async def calls(self, states, *, limit=None, **options):
        return (await super().calls(states, **options))[:limit]


class SortsPostsAsText(Faulty):
    async def fetch(self, topic, after):
        return sorted(await super().fetch(topic, after), key=lambda post: str(post.number))


class NeverPrunes(Faulty):
    async def prune(self):
        pass


class KeepsDeletedWords(Faulty):
    async def delete(self, conversation):
        headers = await self.calls(["committed"], conversation=conversation)
        calls = await self.load([it.id for it in headers])
        await super().delete(conversation)
        await self.write(Lease(), Change(others=calls), 1)


@pytest.mark.parametrize(
    ("faulty", "rule"),
    [
        (ForgetsDetails, "ids and details"),
        (AppendsRewrites, "rewritten in place"),
        (IgnoresHolds, "refused change"),
        (IgnoresStart, "those that stay"),
        (NeverReleases, "released or deleted"),
        (WritesTurnsFirst, "refused change"),
        (SwallowsRefusals, "refused change"),
        (RaisesLater, "never raise"),
        (StealsLocks, "has a conversation"),
        (LosesSystemMessages, "system messages"),
        (ClaimsByTokenAlone, "has a call"),
        (ListsTheOldest, "listed by state"),
        (SortsPostsAsText, "posts are kept in order"),
        (NeverPrunes, "pruned"),
        (KeepsDeletedWords, "deleted conversation"),
    ],
)
async def test_a_planted_fault_is_caught_and_its_rule_named(faulty, rule):
    with pytest.raises((AssertionError, ClaimLostError)) as caught:
        await check_durable_store(faulty())
    assert rule in caught.value.__notes__[0]


async def test_a_store_that_takes_other_workers_for_dead_is_caught(file):
    class Suspicious(Forwarding):
        async def load(self, ids):
            calls = await self.inner.load(ids)
            return [
                evolve(it, header=evolve(it.header, live=False)) if opened else it for it in calls
            ]

    opened = []
    async with file.store() as store:
        with pytest.raises(AssertionError) as caught:
            await check_durable_store(
                Suspicious(store), another_worker=lambda: opened.append(1) or file.store()
            )
    assert "ends with its worker" in caught.value.__notes__[0]
