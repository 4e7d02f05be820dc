"""A database, and the links by which workers reach it or fail to."""

import json
import math

import trio
from attrs import evolve

from trio_agents import CommitUnknownError, StoreError
from trio_agents.stores import Holder, MemoryStore, StoredCall


class Database(MemoryStore):
    """It keeps facts as JSON, and takes the leases of a link that is down for dead."""

    persistent = leases_expire = True

    def __init__(self):
        super().__init__()
        self.links = {}

    def _seen(self, header):
        return evolve(header, live=header.live and self.links[header.token].is_up)

    async def claim(self, lease, header):
        return await super().claim(lease, header)

    async def write(self, lease, change, seconds):
        for call in filter(None, [change.call, *change.others]):
            assert json.loads(json.dumps(call.facts)) == list(call.facts)
        await super().write(lease, change, seconds)

    async def lock(self, lease, conversation, last, take_from=None):
        found = await super().lock(lease, conversation, last, take_from)
        return (
            Holder(found.token, self.links[found.token].is_up) if type(found) is Holder else found
        )

    async def load(self, call_ids):
        return [StoredCall(self._seen(it.header), it.facts) for it in await super().load(call_ids)]

    async def calls(self, states, **filters):
        return [self._seen(it) for it in await super().calls(states, **filters)]


def _forwarded(name):
    async def method(self, *arguments, **options):
        await trio.lowlevel.checkpoint()
        self._require_up()
        found = await getattr(self.store, name)(*arguments, **options)
        await trio.lowlevel.checkpoint()
        return found

    return method


class Link:
    """A `DurableStore` in front of another.

    `next_write` is `"refused"`, or else `"landed"` or `"lost"` with an outcome that is unknown.
    """

    persistent = True
    next_write = None
    down_until = -math.inf

    def __init__(self, store, moment):
        self.store, self._moment, self._later = store, moment, []
        self.leases_expire = store.leases_expire
        self.resumable_for, self.keep_results_for = store.resumable_for, store.keep_results_for

    @property
    def is_up(self):
        return trio.current_time() >= self.down_until

    def _require_up(self):
        if not self.is_up:
            raise StoreError("the link is down")

    read, add, replace, delete = map(_forwarded, ["read", "add", "replace", "delete"])
    history, load, calls, post = map(_forwarded, ["history", "load", "calls", "post"])
    fetch, conversations = map(_forwarded, ["fetch", "conversations"])
    set_title, prune = map(_forwarded, ["set_title", "prune"])

    async def _change(self, name, lease, *arguments):
        getattr(self.store, "links", {})[lease.token] = self
        with trio.CancelScope(shield=True):
            await trio.lowlevel.checkpoint()
            self._moment(f"before {name}")
            self._require_up()
            await self.catch_up()
            fault, self.next_write = self.next_write, None
            if fault == "refused":
                raise StoreError("the disk is full")
            found = None if fault == "lost" else await getattr(self.store, name)(lease, *arguments)
            self._moment(f"after {name}")
            await trio.lowlevel.checkpoint()
        if fault or not self.is_up:
            raise CommitUnknownError("the connection was cut, and the write cannot be read back")
        return found

    async def lock(self, lease, conversation, last, take_from=None):
        return await self._change("lock", lease, conversation, last, take_from)

    async def claim(self, lease, header):
        return await self._change("claim", lease, header)

    async def write(self, lease, change, seconds):
        await self._change("write", lease, change, seconds)

    async def write_later(self, lease, change):
        getattr(self.store, "links", {})[lease.token] = self
        self._later.append((lease, change))
        await self.catch_up()

    async def come_back(self):
        while not self.is_up and self.down_until < math.inf:  # noqa: ASYNC110
            await trio.sleep_until(self.down_until)
        await self.catch_up()

    async def catch_up(self):
        while self._later and self.is_up:
            await self.store.write_later(*self._later.pop(0))
