"""Calls under every kind of fault at once. `python soak.py [KIND] [CALLS]`, on Linux.

KIND is `http`, for calls to a failing server, or `memory` or `sqlite`, for orders on that store:
with commit actions, approvals, handoffs, steering, files, transactions, a runner and rewinds. It
checks each call's effects and history, and prints what the process holds as it goes.
"""

import argparse
import gc
import logging
import os
import random
import tempfile
import threading
from collections import Counter

import trio
from _chat_server import running
from _soak_orders import Orders, seen
from scale import descriptors, resident_kib

from trio_agents import (
    Agent,
    AssistantMessage,
    Calls,
    CompensationError,
    Limits,
    ToolContext,
    ToolResultMessage,
    TrioAgentsError,
    VisibleToolError,
    tool,
)
from trio_agents.providers import OpenAIChat
from trio_agents.stores import MemoryStore, SQLiteStore

chance, outcomes = random.Random(2), Counter()


class PlannedError(Exception):
    pass


def charge_now(context):
    if chance.random() < 0.01:
        raise VisibleToolError("declined")
    context.dependencies.add(context.idempotency_key)
    if chance.random() < 0.01:
        raise PlannedError
    return "charged"


@tool
async def charge(task: str, context: ToolContext) -> str:
    await trio.sleep(chance.random() * 0.01)
    return charge_now(context)


@tool
def charge_in_thread(task: str, context: ToolContext) -> str:
    return charge_now(context)


async def refund(result: str, context: ToolContext) -> None:
    await trio.lowlevel.checkpoint()
    if chance.random() < 0.02:
        raise PlannedError
    context.dependencies.remove(context.idempotency_key)  # A second undo would raise KeyError.


charge.compensate(refund, when_unknown=True)
charge_in_thread.compensate(refund)


async def make_call(agent, options):
    if chance.random() < 0.3:
        await agent.run("go", **options)
        return True
    stream = chance.choice([agent.stream, agent.stream_text])("go", **options)
    slow, stops = chance.random() < 0.03, chance.random() < 0.1
    async with stream:
        async for _ in stream:
            if slow:
                await trio.sleep(0.3)
            if stops and chance.random() < 0.3:
                if chance.random() < 0.5:
                    break
                stream.cancel()
    return stream.committed


async def one_call(agent, conversation):
    standing, named, committed, outcome = set(), set(), False, "stopped"
    try:
        with trio.move_on_after(chance.random() * 0.5 if chance.random() < 0.2 else 60):
            options = {"conversation": conversation, "dependencies": standing}
            committed = await make_call(agent, options)
    except CompensationError as error:
        named, outcome = {effect.idempotency_key for effect in error.effects}, "CompensationError"
        assert not any(isinstance(effect.error, KeyError) for effect in error.effects)
        for record in await Calls(agent.store).list("unsettled"):
            if record.conversation == conversation:  # It would stay on record for ever.
                await Calls(agent.store).resolve(record.id)
    except (TrioAgentsError, PlannedError) as error:
        outcome = type(error).__name__
    outcomes["committed" if committed else outcome] += 1
    history = await agent.store.read(conversation)
    await agent.store.delete(conversation)
    asked = [c.id for m in history if isinstance(m, AssistantMessage) for c in m.tool_calls]
    results = [message for message in history if isinstance(message, ToolResultMessage)]
    assert asked == [result.call_id for result in results]
    assert sum(result.status == "ok" for result in results) == (len(standing) if committed else 0)
    assert committed or standing == named, (standing, named)


async def in_stages(one, calls, at_once):
    async def work(numbers):
        for number in numbers:
            await one(number)

    for stage in range(1, 11):
        numbers = iter(range((stage - 1) * calls // 10, stage * calls // 10))
        async with trio.open_nursery() as nursery:
            for _ in range(at_once):
                nursery.start_soon(work, numbers)
        print(
            f"{stage * calls // 10:7} calls {resident_kib() / 1024:6.1f} MiB",
            f"{len(gc.get_objects())} objects",
            f"{trio.lowlevel.current_statistics().tasks_living} tasks",
            f"{threading.active_count()} threads {descriptors()} descriptors",
            flush=True,
        )


async def over_http(url, calls):
    limits = Limits(buffer=4, slow_consumer_timeout=0.25)
    async with OpenAIChat("rounds=2,calls=2,faults=40", base_url=url, timeout=1.5) as model:
        agents = [Agent(model, tools=[it], limits=limits) for it in (charge, charge_in_thread)]
        await in_stages(lambda number: one_call(agents[number % 10 == 0], str(number)), calls, 200)
    print(dict(outcomes.most_common()))
    assert outcomes["committed"] > calls / 4


async def on_store(store, folder, calls):
    orders = Orders(store, folder)
    async with store, orders.agent.background() as orders.runner:
        await in_stages(lambda number: orders.one(f"order-{number}"), calls, 30)
        assert not (orders.runner.running or await Calls(store).list() or os.listdir(folder))
    print(dict(sorted(seen.items())))


def main(kind, calls):
    if kind == "http":
        with running() as url:
            return trio.run(over_http, url, calls)
    with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as files:
        store = SQLiteStore(f"{data}/store") if kind == "sqlite" else MemoryStore(max_finished=100)
        trio.run(on_store, store, files, calls)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", nargs="?", choices=["http", "memory", "sqlite"], default="http")
    parser.add_argument("calls", nargs="?", type=int, default=100_000)
    logging.disable(logging.ERROR)
    main(**vars(parser.parse_args()))
