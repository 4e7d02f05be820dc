"""Faults and races that are made to happen, through a store's public methods."""

import time

import trio

from trio_agents import StoreError
from trio_agents.stores import Change, Lease


def tells_of(change, fact):
    """Whether a write to a persistent store holds a fact with this name."""
    return change.call is not None and any(it["fact"] == fact for it in change.call.facts)


def leaves_it(change, state):
    return change.call is not None and change.call.header.state == state


def fail_once(store, when, error=StoreError, *, lands=False):
    """The first write for which `when(change)` is true raises `error`."""

    async def failing(lease, change, seconds):
        if not when(change):
            return await write(lease, change, seconds)
        store.write = write
        if lands:
            await write(lease, change, seconds)
        raise error("no reply")

    write, store.write = store.write, failing


def before_each_write(store, act):
    async def watched(lease, change, seconds):
        act(change)
        await write(lease, change, seconds)

    write, store.write = store.write, watched


def before_the_next(store, method, act):
    """Await `act()` once, when this method of the store is next called."""

    async def delayed(*arguments, **options):
        setattr(store, method, real)
        await act()
        return await real(*arguments, **options)

    real = getattr(store, method)
    setattr(store, method, delayed)


async def take_for_dead(store, call_id=None):
    """Take a live call from its worker, as another does once that worker has been silent."""
    [header] = [it for it in await store.calls(["running"]) if call_id in (None, it.id)]
    lease = Lease()
    assert await store.claim(lease, header)
    await store.write(lease, Change(release=header.id), 30)


def skip_time(monkeypatch, seconds):
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + seconds)


def at_a_pause(monkeypatch, act):
    """Whoever waits by looking again and again never gets this done, unless they pause."""
    sleep = trio.sleep

    async def pause(seconds):
        if seconds:
            act()
        await sleep(0)

    monkeypatch.setattr(trio, "sleep", pause)
