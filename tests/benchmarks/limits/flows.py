"""Pipelines, windows, the asyncio bridge and the command."""

import asyncio
import sys
from collections.abc import AsyncIterator

import trio
from pytest import raises

import trio_agents as ta
from tests.support.protocols import CHAT
from trio_agents import Limits
from trio_agents.asyncio import AsyncioAgent
from trio_agents.memory import SummaryWindow, estimate_tokens
from trio_agents.pipeline import step
from trio_agents.testing import ScriptedModel

from .trials import MIB, row, scripted, takes


@row("Chunks between two steps of a pipeline")
async def _():
    async def made_while_unread(chunk, limits):
        made = []

        async def write(_: str) -> AsyncIterator[str]:
            for _ in range(1000):
                made.append(None)
                yield chunk

        async def wait(chunks: AsyncIterator[str]) -> AsyncIterator[int]:
            await trio.sleep(1)
            ahead = len(made)
            assert len([None async for _ in chunks]) == 1000
            yield ahead

        with takes(1):
            return await (step(write) | wait).invoke("go", limits=limits)

    assert await made_while_unread("x", Limits()) in (256, 257)
    assert await made_while_unread("x", Limits(buffer=10)) in (10, 11)
    assert await made_while_unread("x" * MIB, Limits()) in (16, 17)


@row("Time for chunks that came before a step's error to reach the stream")
async def _():
    async def fail(_: str) -> AsyncIterator[int]:
        for number in range(100):
            yield number
        raise ZeroDivisionError

    async def dawdle(chunks: AsyncIterator[int]) -> AsyncIterator[int]:
        async for chunk in chunks:
            yield chunk
            await trio.sleep(2)

    seen = []
    with takes(5), raises(ZeroDivisionError):
        async with (step(fail) | dawdle).stream("go") as chunks:
            async for chunk in chunks:
                seen.append(chunk)
    assert seen == [0, 1, 2]


@row("One request for a summary")
async def _():
    window = SummaryWindow(writer := ScriptedModel("In short.", repeat=True), max_messages=8)
    history = [ta.UserMessage("x" * 3000), ta.AssistantMessage("a")] * 100
    await scripted("a", window=window).run("go", history=history)
    assert 7000 < max(estimate_tokens(it.messages[-1]) for it in writer.requests) < 8200


@row("Summaries that a `SummaryWindow` keeps")
async def _():
    window = SummaryWindow(writer := ScriptedModel("In short.", repeat=True), max_messages=8)
    agent = scripted("a", window=window)
    for number in (*range(1025), 1, 0):
        await agent.run("go", history=[ta.UserMessage(str(number)), ta.AssistantMessage("a")] * 9)
    assert len(writer.requests) == 1026


@row("Events that the asyncio bridge reads ahead")
async def _():
    made = []

    class Counted(list):
        def __iter__(self):
            return (made.append(None) or "x" for _ in range(5000))

    async def made_while_unread(buffer):
        made.clear()
        agent = AsyncioAgent(ScriptedModel(Counted()), limits=Limits(buffer=buffer))
        async with agent.stream_text("go") as pieces:
            await asyncio.sleep(1)
            ahead = len(made) - buffer
            assert "".join([piece async for piece in pieces]) == "x" * 5000
        return ahead

    assert 256 <= await trio.to_thread.run_sync(asyncio.run, made_while_unread(1000)) <= 513
    assert 10 <= await trio.to_thread.run_sync(asyncio.run, made_while_unread(10)) <= 21


@row("A terminal control string in model text")
async def _():
    answer = CHAT.answer("\x1b]" + "x" * 2048 + "\x07a\x1b]b\nc\x1b]", *["y" * 1000] * 1000)
    async with CHAT.served(answer) as (server, _):
        options = ["--model", "openai:m", "--base-url", server.url]
        command = [sys.executable, "-m", "trio_agents", "chat", *options, "go"]
        done = await trio.run_process(command, capture_stdout=True)
    assert done.stdout.decode() == "a\nc" + "y" * (10**6 - 2048) + "\n"
