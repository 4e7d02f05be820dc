"""What a type checker infers through `|`. It is checked, and never run."""

from collections.abc import AsyncIterator
from typing import assert_type

from trio_agents import Agent, ChatChunk, tool
from trio_agents.pipeline import Keyed, Step, lines, parallel, step, template, text, total
from trio_agents.providers import OpenAIChat


async def sizes(chunks: AsyncIterator[str]) -> AsyncIterator[int]:
    async for chunk in chunks:
        yield len(chunk)


async def digits(number: int) -> AsyncIterator[str]:
    yield str(number)


async def half(number: int) -> float:
    return number / 2


def encode(whole: str) -> bytes:
    return whole.encode()


@tool
async def book(item: str) -> bool:
    return True


async def main(model: OpenAIChat, agent: Agent[str], judge: Agent[bool]) -> None:
    assert_type(step(sizes), Step[str, int])
    assert_type(step(digits), Step[int, str])
    assert_type(step(half), Step[int, float])
    assert_type(step(encode), Step[str, bytes])
    assert_type(step(digits) | sizes | half, Step[int, float])
    assert_type(step(sizes) | digits | encode, Step[str, bytes])
    assert_type(digits | step(sizes), Step[int, int])
    assert_type(sizes | step(half), Step[str, float])
    assert_type(step(digits) | (lambda whole: whole.split()), Step[int, list[str]])
    assert_type(await (template("{a}") | model).invoke("a"), ChatChunk)
    assert_type(await (model | lines()).invoke("a"), list[str])
    assert_type(await (text() | agent).invoke("a"), str)
    assert_type(await (text() | judge).invoke("a"), bool)
    assert_type(await step(judge).invoke("a"), bool)
    assert_type(await step(judge, output=str).invoke("a"), str)
    assert_type(await (text() | book).invoke("a"), bool)
    assert_type(await step(agent, output=float).invoke("a"), float)
    assert_type(await (agent | parallel(a=sizes, b=agent, c=book)).invoke("a"), Keyed)
    async with (agent | step(sizes)).stream("a") as chunks:
        assert_type(total([chunk async for chunk in chunks]), int)

    sized = step(sizes)
    step(half) | sized  # type: ignore[operator]
    step(half) | encode  # type: ignore[operator]
    await step(half).invoke("a")  # type: ignore[arg-type]
