"""What mypy and pyright infer for users. It is checked by them, and never run."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Protocol, assert_type

from trio_agents import Agent, EventStream, Result, TextStream, ToolContext, prompt, tool
from trio_agents.events import FinalResponse, PartialResponse
from trio_agents.providers import OpenAIChat
from trio_agents.stores import MemoryStore
from trio_agents.testing import ScriptedModel


@dataclass
class City:
    name: str


@tool(timeout=3)
async def find(name: str) -> City:
    return City(name)


@find.compensate
async def forget(result: City, context: ToolContext[int]) -> None:
    assert_type(context.dependencies, int)


class Desk:
    @tool
    def count(self, text: str) -> int:
        return len(text)

    @count.on_commit(idempotent=True)
    def note(self, result: int, text: str) -> None: ...


@tool
async def mayor(name: str, context: ToolContext[City]) -> AsyncIterator[str]:
    yield context.dependencies.name


# Strict mypy reports an ignore that is not needed, so each of these is an error that it catches.
@mayor.compensate  # type: ignore[arg-type]
async def wrong_result(result: int) -> None: ...


@find.compensate(when_unknown=True)  # type: ignore[arg-type]
async def never_none(result: City) -> None: ...


def dependencies() -> None:
    Agent(ScriptedModel(), tools=[mayor, find, forget], dependencies=City("Nice"))
    Agent(ScriptedModel(), tools=[mayor, find])
    Agent(ScriptedModel(), tools=[mayor], dependencies="Nice")  # type: ignore[list-item]


class Guide(Protocol):
    @prompt(user="Find {what}")
    async def find(self, what: str) -> City: ...
    def tell(self, what: str) -> TextStream: ...


async def main() -> None:
    assert_type(await find("Nice"), City)
    assert_type(Desk().count("abc"), int)
    Agent(ScriptedModel("ok"))
    async with OpenAIChat("name", retries=0) as model:
        assert_type(model, OpenAIChat)
        agent = Agent(model, tools=[find, Desk().count], store=MemoryStore())
    assert_type(await agent.run("go", conversation="c"), Result[str])
    assert_type((await agent.run("go", output=list[City])).output, list[City])
    assert_type(agent.run_sync("go", output=City).output, City)
    async with agent.stream("go", output=City) as events:
        assert_type(events, EventStream[City])
        assert_type(events.partial_values(typed=True), AsyncIterator[City])
        async for event in events:
            match event:
                case PartialResponse(text):
                    assert_type(text, str)
                case FinalResponse(result):
                    assert_type(result.output, City)
                case _:
                    pass
    guide = agent.implement(Guide)
    assert_type(guide, Guide)
    async with guide.tell("Nice") as pieces:
        assert_type([piece async for piece in pieces], list[str])
