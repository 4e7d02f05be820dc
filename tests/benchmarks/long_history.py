"""CPU for one turn after 1,000 messages: `python long_history.py path/to/yardstick/server.py`.

Needs pydantic-ai-slim[openai], openai-agents, langchain, langchain-openai, agno and uvloop.
Each library is handed the history as its own messages, which are built beforehand.
"""

import subprocess
import sys
from contextlib import asynccontextmanager
from functools import partial

from _cpu import cpu_seconds

from trio_agents import Agent, AssistantMessage, UserMessage
from trio_agents.memory import MessageWindow, SummaryWindow, TokenWindow
from trio_agents.providers import OpenAIChat

SCRIPT, SYSTEM, QUESTION = "t0-n20-p0", "You are a travel assistant.", "And tomorrow?"
ANSWER = "".join(f" w{n % 10}" for n in range(20)).strip()


def turns(messages=1000):
    return [(f"Question {n}. " + "word " * 15, "word " * 50) for n in range(messages // 2)]


def as_dicts():
    roles = ("user", "assistant")
    return [{"role": r, "content": t} for turn in turns() for r, t in zip(roles, turn, strict=True)]


def checked(ask, text_of):
    async def job():
        assert text_of(await ask()).strip() == ANSWER

    return job


@asynccontextmanager
async def trio_agents(url, *, stored=False, window=lambda model: None, messages=1000):
    history = [it for q, a in turns(messages) for it in (UserMessage(q), AssistantMessage(a))]
    async with OpenAIChat(SCRIPT, base_url=url, api_key="unused") as model:
        agent = Agent(model, system=SYSTEM, window=window(model))

        async def ask():
            if not stored:
                return await agent.run(QUESTION, history=history)
            await agent.store.replace("c", history)
            return await agent.run(QUESTION, conversation="c")

        yield checked(ask, lambda result: result.output)


@asynccontextmanager
async def pydantic_ai(url):
    from pydantic_ai import Agent
    from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart, UserPromptPart
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    history = []
    for question, answer in turns():
        history += ModelRequest([UserPromptPart(question)]), ModelResponse([TextPart(answer)])
    model = OpenAIChatModel(SCRIPT, provider=OpenAIProvider(base_url=url, api_key="unused"))
    agent = Agent(model, instructions=SYSTEM)
    yield checked(partial(agent.run, QUESTION, message_history=history), lambda it: it.output)


@asynccontextmanager
async def openai_agents(url):
    from agents import Agent, OpenAIChatCompletionsModel, Runner
    from openai import AsyncOpenAI

    async with AsyncOpenAI(base_url=url, api_key="unused") as client:
        model = OpenAIChatCompletionsModel(SCRIPT, client)
        agent = Agent("travel", instructions=SYSTEM, model=model)
        items = [*as_dicts(), {"role": "user", "content": QUESTION}]
        yield checked(partial(Runner.run, agent, items), lambda result: result.final_output)


@asynccontextmanager
async def langchain(url):
    import httpx
    from langchain.agents import create_agent
    from langchain_core.messages import convert_to_messages
    from langchain_openai import ChatOpenAI

    # Its default client is shared by the process, and would outlive this event loop.
    async with httpx.AsyncClient() as client:
        model = ChatOpenAI(model=SCRIPT, base_url=url, api_key="unused", http_async_client=client)
        agent = create_agent(model, [], system_prompt=SYSTEM)
        state = {"messages": convert_to_messages([*as_dicts(), ("user", QUESTION)])}
        yield checked(partial(agent.ainvoke, state), lambda it: it["messages"][-1].content)


@asynccontextmanager
async def agno(url):
    from agno.agent import Agent
    from agno.models.message import Message
    from agno.models.openai import OpenAIChat

    model = OpenAIChat(id=SCRIPT, base_url=url, api_key="unused")
    agent = Agent(model=model, instructions=SYSTEM, telemetry=False)
    messages = [*(Message(**it) for it in as_dicts()), Message(role="user", content=QUESTION)]
    yield checked(partial(agent.arun, messages), lambda result: result.content)


def main(server_script):
    with subprocess.Popen([sys.executable, server_script], stdout=subprocess.PIPE) as server:
        try:
            url = f"http://127.0.0.1:{int(server.stdout.readline())}/v1"
            stored = partial(trio_agents, url, stored=True)
            entrants = {
                "trio_agents, history=": partial(trio_agents, url),
                "trio_agents, MemoryStore": stored,
                "trio_agents, MessageWindow": partial(stored, window=lambda _: MessageWindow(40)),
                "trio_agents, TokenWindow": partial(stored, window=lambda _: TokenWindow(8000)),
                "trio_agents, SummaryWindow": partial(
                    stored, window=partial(SummaryWindow, max_tokens=8000)
                ),
                "trio_agents, 10,000 messages": partial(stored, messages=10_000),
            }
            for peer in (pydantic_ai, openai_agents, langchain, agno):
                entrants[peer.__name__] = partial(peer, url)
            seconds = cpu_seconds(entrants, times=5)
            best = min(taken for name, taken in seconds.items() if "trio_agents" not in name)
            print("| | ms | Ratio to the cheapest peer |\n| --- | --- | --- |")
            for name, taken in seconds.items():
                print(f"| {name} | {1e3 * taken:.1f} | {taken / best:.2f} |")
        finally:
            server.terminate()


if __name__ == "__main__":
    main(sys.argv[1])
