"""Two workers on PostgreSQL: `python -m tests.benchmarks.web_workers [other streams]`.

It measures how far a reader on the other worker is behind the model, how long a Stop from there
takes to reach the call, and the statements a second at two rates of tokens.
"""

import asyncio
import json
import os
import re
import statistics
import sys
import time
from contextlib import ExitStack, asynccontextmanager

import psycopg
import trio

from tests.benchmarks.web_streams import post
from tests.support.postgres import shared_server
from tests.web.support import ROOT, serve_command
from trio_agents import Agent, tool
from trio_agents.stores import PostgresStore
from trio_agents.testing import Pause, ScriptedModel, tool_call
from trio_agents.web import AgentApp

CALLS, SECONDS = 20, 5


class Clock(list):
    """An endless answer, each of whose tokens is the time at which the model wrote it."""

    def __iter__(self):
        yield tool_call("watch")
        while True:
            yield f"<{time.time()}>"
            yield Pause(1 / self[0])


@tool(read_only=True)
async def watch() -> None:
    try:
        await trio.sleep_forever()
    finally:
        print(time.time(), flush=True)


@asynccontextmanager
async def app():
    model = ScriptedModel(lambda request: Clock([int(request.messages[-1].text)]), repeat=True)
    async with PostgresStore(os.environ["DATABASE"]) as store:
        yield AgentApp(Agent(model, tools=[watch], store=store))


async def request(port, path, **body):
    reader, writer = await post(port, path, body)
    answer = await reader.read()
    writer.close()
    return json.loads(answer.partition(b"\r\n\r\n")[2])


async def follow(port, conversation, call, lags):
    reader, writer = await post(port, "/follow", {"conversation": conversation, "call": call})
    try:
        while line := await reader.readline():
            if line.startswith(b'data: {"id"'):
                lags += [time.time() - float(it) for it in re.findall(rb"<([\d.]+)>", line)]
    finally:
        writer.close()


@asynccontextmanager
async def calls(name, count, rate, owner, reader):
    """They run on `owner`, and are read through `reader`. Gives the list of their tokens' lags."""
    lags, followers = [], []
    for number in range(count):
        conversation = f"{name}{number}"
        call = (await request(owner, "/send", conversation=conversation, text=str(rate)))["call"]
        followers.append(asyncio.create_task(follow(reader, conversation, call, lags)))
    await asyncio.sleep(1)
    lags.clear()
    yield lags
    for follower in followers:
        follower.cancel()


def show(what, seconds):
    times = sorted(it * 1000 for it in seconds)
    median, high = statistics.median(times), times[len(times) * 99 // 100]
    print(f"{what}: median {median:.0f} ms, 99% {high:.0f} ms, most {times[-1]:.0f} ms")


async def measure(worker, owner, other, database, others):
    def log_statements(which):
        with psycopg.connect(database, autocommit=True) as connection:
            connection.execute(f"ALTER SYSTEM SET log_statement = '{which}'")
            connection.execute("SELECT pg_reload_conf()")
        return len(
            re.findall(r"LOG:  (execute|statement)", (shared_server()._folder / "log").read_text())
        )

    async with calls("other", others, 2, owner, owner):
        for rate in (10, 100):
            async with calls(f"at{rate}-", CALLS, rate, owner, other) as lags:
                await asyncio.sleep(2 * SECONDS)
                show(f"{CALLS} calls at {rate} tokens a second, the reader's lag", lags)
                before = await asyncio.to_thread(log_statements, "all")
                await asyncio.sleep(SECONDS)
                statements = await asyncio.to_thread(log_statements, "none") - before
                print(f"  {statements / SECONDS:.0f} statements a second")
                delays = []
                for number in range(CALLS):
                    asked = time.time()
                    await request(other, "/stop", conversation=f"at{rate}-{number}")
                    delays.append(float(worker.stdout.readline()) - asked)
                show("  from a Stop to the cancellation", delays)


def main(others=0):
    database = shared_server().new_database()
    with ExitStack() as stack:
        target = "tests.benchmarks.web_workers:app"
        workers = [
            stack.enter_context(serve_command(target, ROOT, DATABASE=database)) for _ in "ab"
        ]
        ports = [int(url.rpartition(":")[2]) for _, url in workers]
        asyncio.run(measure(workers[0][0], *ports, database, others))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
