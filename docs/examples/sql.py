"""Turns a question into SQL, which the database checks before it counts as an answer."""

import sqlite3
import sys
from contextlib import closing
from dataclasses import dataclass

import trio

from trio_agents import Agent, Invocation, Model
from trio_agents.guardrails import Reprompt
from trio_agents.providers import open_model

SCHEMA = "CREATE TABLE orders (id INTEGER, customer TEXT, cents INTEGER)"


@dataclass
class Query:
    sql: str


@dataclass
class CannotAnswer:
    reason: str


async def is_valid(answer: Query | CannotAnswer, invocation: Invocation) -> Reprompt | None:
    if isinstance(answer, CannotAnswer):
        return None
    if not answer.sql.lstrip().upper().startswith("SELECT"):
        return Reprompt("Write one SELECT.")
    try:
        invocation.dependencies.execute(f"EXPLAIN {answer.sql}")
    except sqlite3.Error as error:
        return Reprompt(f"The database refuses that: {error}")
    return None


async def main(model: Model) -> None:
    system = f"Write SQLite for this table: {SCHEMA}"
    agent = Agent(model, system=system, output=Query | CannotAnswer, output_validator=is_valid)
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute(SCHEMA)
        print((await agent.run("What has ada spent?", dependencies=database)).output)


async def on_a_real_model(name: str = "openai:gpt-4o-mini", url: str | None = None) -> None:
    async with open_model(name, base_url=url) as model:
        await main(model)


if __name__ == "__main__":
    trio.run(on_a_real_model, *sys.argv[1:])
