"""The jobs of wide.py, with the agent as a pipeline's step. `python wide_pipelines.py [JOB ...]`

A function makes the messages, the agent answers, and a last step upper-cases the text: a function
under `invoke`, and a generator in a stream. In a nested job each level is such a pipeline.
Needs langchain, langchain-openai and uvloop.
"""

import sys
from contextlib import nullcontext
from dataclasses import replace

import trio
from _chat_server import ANSWER, running
from _cpu import cpu_seconds, peak_bytes
from wide import JOBS

from trio_agents import Agent, AssistantMessage, Image, Limits, UserMessage
from trio_agents.pipeline import step
from trio_agents.providers import OpenAIChat


def trio_agents(url, job):
    model = OpenAIChat(job.script, base_url=url, api_key="unused")
    limits = Limits(rounds=999, depth=999)
    agent = Agent(model, tools=job.functions(trio_agents, url), limits=limits)
    kinds = {"user": UserMessage, "assistant": AssistantMessage}
    history = [kinds[message["role"]](message["content"]) for message in job.history]

    async def ask(question):
        picture = [Image(job.picture, "image/png")] if job.image else []
        return [*history, UserMessage([question, *picture])]

    async def shout(text):
        return text.upper()

    async def shout_each(pieces):
        async for piece in pieces:
            yield piece.upper()

    whole, streaming = step(ask) | agent | shout, step(ask) | agent | shout_each

    async def run():
        if not job.streamed:
            return await whole.invoke("go", limits=limits)
        async with streaming.stream("go", limits=limits) as pieces:
            return "".join([piece async for piece in pieces])

    return run


def langchain(url, job):
    from langchain.agents import create_agent
    from langchain_core.messages import convert_to_messages
    from langchain_core.runnables import RunnableLambda
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=job.script, base_url=url, api_key="unused")
    agent = create_agent(model, job.functions(langchain, url))
    history, config = convert_to_messages(job.history), {"recursion_limit": 999}

    async def ask(question):
        picture = (
            [{"type": "image_url", "image_url": {"url": job.picture_url}}] if job.image else []
        )
        content = [{"type": "text", "text": question}, *picture] if picture else question
        return {"messages": [*history, ("user", content)]}

    async def shout(state):
        return state["messages"][-1].content.upper()

    async def shout_each(messages):
        async for message, _ in messages:
            if message.type != "tool":
                yield message.content.upper()

    whole = RunnableLambda(ask) | agent | shout
    streaming = RunnableLambda(ask) | agent.bind(stream_mode="messages") | shout_each

    async def run():
        if not job.streamed:
            return await whole.ainvoke("go", config)
        return "".join([piece async for piece in streaming.astream("go", config)])

    return run


def cpu_ms(library, url, job, times):
    def contestant():
        run = library(url, job)

        async def checked():
            assert await run() == "".join(ANSWER).upper()

        return nullcontext(checked)

    [seconds] = cpu_seconds({library.__name__: contestant}, times=times).values()
    return 1000 * seconds


def cells(url, size, job, times):
    for mode in (replace(job, streamed=False), replace(job, streamed=True)):
        ours, theirs = (
            cpu_ms(trio_agents, url, mode, times * 5),
            cpu_ms(langchain, url, mode, times),
        )
        yield from (f"{ours:.2f}", f"{theirs:,.1f}", f"{theirs / ours:.1f}")
    small, large = mode.tenfold(size)
    more, less = (cpu_ms(trio_agents, url, each, times * 5) for each in (large, small))
    yield f"{more / less:.1f}"
    most, least = (trio.run(peak_bytes, nullcontext(trio_agents(url, it))) for it in (large, small))
    yield f"{most / least:.1f}"


def main(*chosen):
    print("| Job | `invoke` | LangChain | Ratio | `stream` | LangChain | Ratio ", end="")
    print("| Time for ten times the size | Memory for ten times the size |\n" + "| --- " * 9 + "|")
    with running() as url:
        for title, details in JOBS.items():
            if not chosen or any(word in title for word in chosen):
                print(f"| {title} |", " | ".join(cells(url, *details)), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
