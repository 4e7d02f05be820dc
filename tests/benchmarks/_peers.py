"""One job in each library, written as its manual shows, on default settings.

Each function takes the server's URL and a `Job`, and gives an async function that does it once.
"""

import base64
from dataclasses import dataclass, replace
from functools import cached_property


@dataclass(frozen=True)
class Job:
    tools: int = 1
    messages: int = 0
    result: int = 10
    arguments: int = 10
    image: int = 0
    rounds: int = 1
    depth: int = 0
    tokens: int = 0
    pace: int = 0
    at_once: int = 1
    streamed: bool = False

    @property
    def script(self):
        return f"rounds={self.rounds},size={self.arguments},tokens={self.tokens},pace={self.pace}"

    @property
    def history(self):
        roles = ("user", "assistant")
        return [
            {"role": roles[n % 2], "content": f"Message {n}. " * 8} for n in range(self.messages)
        ]

    @cached_property
    def picture(self):
        return b"\x89PNG\r\n\x1a\n" + bytes(self.image)

    @property
    def picture_url(self):
        return "data:image/png;base64," + base64.b64encode(self.picture).decode()

    def tenfold(self, size):
        """A small job and a large one, with ten times its `size`. One of them is this one."""
        amount = getattr(self, size)
        large = amount if amount >= 10 else amount * 10
        return replace(self, **{size: large // 10}), replace(self, **{size: large})

    def functions(self, library, url):
        """Its tools. In a nested job, the first runs the same job one level down."""
        inner = self.depth and library(url, replace(self, depth=self.depth - 1))
        result = "r" * self.result

        def named(number):
            async def work(task: str) -> str:
                """Do a task."""
                assert len(task) == self.arguments
                return await inner() if inner else result

            work.__name__ = f"work_{number}"
            return work

        return [named(number) for number in range(self.tools)]


def our_agent(url, job):
    """The agent, the prompt and the call's options."""
    from trio_agents import Agent, AssistantMessage, Image, Limits, UserMessage
    from trio_agents.providers import OpenAIChat

    model = OpenAIChat(job.script, base_url=url, api_key="unused")
    agent = Agent(model, tools=job.functions(trio_agents, url), limits=Limits(rounds=999, depth=99))
    kinds = {"user": UserMessage, "assistant": AssistantMessage}
    history = [kinds[message["role"]](message["content"]) for message in job.history]
    return (
        agent,
        ["go", Image(job.picture, "image/png")] if job.image else "go",
        {"history": history},
    )


def trio_agents(url, job):
    agent, prompt, options = our_agent(url, job)

    async def run():
        if not job.streamed:
            return (await agent.run(prompt, **options)).output
        async with agent.stream_text(prompt, **options) as pieces:
            return "".join([piece async for piece in pieces])

    return run


def agno(url, job):
    from agno.agent import Agent
    from agno.media import Image
    from agno.models.message import Message
    from agno.models.openai import OpenAIChat

    model = OpenAIChat(id=job.script, base_url=url, api_key="unused")
    agent = Agent(model=model, tools=job.functions(agno, url), telemetry=False)
    prompt = [Message(**m) for m in [*job.history, {"role": "user", "content": "go"}]]
    image = Image(content=job.picture, mime_type="image/png", format="png")
    options = {"images": [image]} if job.image else {}
    prompt = prompt if job.messages else "go"

    async def run():
        if not job.streamed:
            return (await agent.arun(prompt, **options)).content
        events = agent.arun(prompt, stream=True, **options)
        return "".join([e.content or "" async for e in events if e.event == "RunContent"])

    return run


def openai_agents(url, job):
    from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool
    from openai import AsyncOpenAI

    model = OpenAIChatCompletionsModel(job.script, AsyncOpenAI(base_url=url, api_key="unused"))
    agent = Agent("a", model=model, tools=[*map(function_tool, job.functions(openai_agents, url))])
    history = job.history

    async def run():
        content = [{"type": "input_image", "image_url": job.picture_url}] if job.image else "go"
        prompt = [*history, {"role": "user", "content": content}]
        if not job.streamed:
            return (await Runner.run(agent, prompt, max_turns=999)).final_output
        result = Runner.run_streamed(agent, prompt, max_turns=999)
        async for _ in result.stream_events():
            pass
        return result.final_output

    return run


def langchain(url, job):
    from langchain.agents import create_agent
    from langchain_core.messages import convert_to_messages
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=job.script, base_url=url, api_key="unused")
    agent = create_agent(model, job.functions(langchain, url))
    history = convert_to_messages(job.history)

    async def run():
        content = (
            [{"type": "image_url", "image_url": {"url": job.picture_url}}] if job.image else "go"
        )
        question, config = {"messages": [*history, ("user", content)]}, {"recursion_limit": 999}
        if not job.streamed:
            return (await agent.ainvoke(question, config))["messages"][-1].text
        messages = agent.astream(question, config, stream_mode="messages")
        return "".join([message.text async for message, _ in messages if message.type != "tool"])

    return run


def pydantic_ai(url, job):
    from pydantic_ai import Agent, BinaryContent, UsageLimits
    from pydantic_ai import messages as m
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel(job.script, provider=OpenAIProvider(base_url=url, api_key="unused"))
    agent = Agent(model, tools=job.functions(pydantic_ai, url))
    history = [
        m.ModelRequest([m.UserPromptPart(message["content"])])
        if message["role"] == "user"
        else m.ModelResponse([m.TextPart(message["content"])])
        for message in job.history
    ]
    prompt = ["go", BinaryContent(job.picture, media_type="image/png")] if job.image else "go"
    options = {"message_history": history, "usage_limits": UsageLimits(request_limit=999)}

    async def run():
        if not job.streamed:
            return (await agent.run(prompt, **options)).output
        async with agent.run_stream(prompt, **options) as result:
            return await result.get_output()

    return run


PEERS = [agno, openai_agents, langchain, pydantic_ai]
