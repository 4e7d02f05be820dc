"""A job in a stored conversation, in each library that stores them.

Each is an async context manager over a `Place`, or `None` for memory, and gives a `Talk`.
"""

from collections.abc import Callable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from typing import NamedTuple

import _peers


class Talk(NamedTuple):
    """Each takes a conversation's id. `fill` stores the job's history, and `count` counts it."""

    fill: Callable
    run: Callable
    count: Callable


def turns(history):
    return [history[at : at + 2] for at in range(0, len(history), 2)]


@asynccontextmanager
async def trio_agents(place, url, job):
    from trio_agents.stores._tables import Change

    from trio_agents import Agent, messages_to_json
    from trio_agents.stores import MemoryStore

    plain, prompt, options = _peers.our_agent(url, job)
    tools = job.functions(_peers.trio_agents, url)

    async def fill(id):
        if not place:
            return await store.add(id, options["history"])
        rows = [(id, messages_to_json(turn)) for turn in turns(options["history"])]
        await store.database.writer.write(Change(turns=rows), 60)  # As an `add` each, but quicker.

    async def run(id):
        if not job.streamed:
            return (await agent.run(prompt, conversation=id)).output
        async with agent.stream_text(prompt, conversation=id) as pieces:
            return "".join([piece async for piece in pieces])

    async def count(id):
        return len(await store.read(id))

    async with place.store() if place else MemoryStore() as store:
        agent = Agent(plain.model, tools=tools, limits=plain.limits, store=store)
        yield Talk(fill, run, count)


@asynccontextmanager
async def langgraph(place, url, job, durability="exit"):
    """With `durability="exit"`, its cheapest, which stores nothing until the call ends."""
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    def config(id):
        return {"recursion_limit": 999, "configurable": {"thread_id": id}}

    async def fill(id):
        await agent.aupdate_state(config(id), {"messages": job.history})

    async def run(id):
        image = job.image and [{"type": "image_url", "image_url": {"url": job.picture_url}}]
        question = {"messages": [("user", image or "go")]}
        if not job.streamed:
            state = await agent.ainvoke(question, config(id), durability=durability)
            return state["messages"][-1].text
        messages = agent.astream(
            question, config(id), stream_mode="messages", durability=durability
        )
        return "".join([message.text async for message, _ in messages if message.type != "tool"])

    async def count(id):
        return len((await agent.aget_state(config(id))).values.get("messages", ()))

    kind = place and (AsyncPostgresSaver if place.is_postgres else AsyncSqliteSaver)
    async with kind.from_conn_string(place.address) if kind else nullcontext(InMemorySaver()) as it:
        if place:
            await it.setup()
        model = ChatOpenAI(model=job.script, base_url=url, api_key="unused")
        agent = create_agent(model, job.functions(_peers.langchain, url), checkpointer=it)
        yield Talk(fill, run, count)


@asynccontextmanager
async def agno(place, url, job):
    """With its blocking databases, which cost less than its async ones."""
    from agno.agent import Agent
    from agno.db.in_memory import InMemoryDb
    from agno.db.postgres import PostgresDb
    from agno.db.sqlite import SqliteDb
    from agno.media import Image
    from agno.models.message import Message
    from agno.models.openai import OpenAIChat
    from agno.run.agent import RunOutput
    from agno.run.base import RunStatus
    from agno.session import AgentSession

    if place and place.is_postgres:
        db = PostgresDb(db_url=place.address.replace("postgresql", "postgresql+psycopg"))
    else:
        db = SqliteDb(db_file=place.address) if place else InMemoryDb()
    agent = Agent(
        id="a",
        model=OpenAIChat(id=job.script, base_url=url, api_key="unused"),
        tools=job.functions(_peers.agno, url),
        db=db,
        add_history_to_context=True,
        num_history_runs=10**6,
        telemetry=False,
    )
    image = Image(content=job.picture, mime_type="image/png", format="png")
    options = {"images": [image]} if job.image else {}

    async def fill(id):
        db.upsert_session(AgentSession(id, agent_id="a", session_data={}, created_at=1))
        for at, turn in enumerate(turns(job.history)):
            fields = {"agent_id": "a", "session_id": id, "status": RunStatus.completed}
            done = RunOutput(f"{id}-{at}", messages=[Message(**it) for it in turn], **fields)
            db.upsert_run(done, id, run_index=at)

    async def run(id):
        if not job.streamed:
            result = await agent.arun("go", session_id=id, **options)
            assert len(result.messages) > job.messages
            return result.content
        events = agent.arun("go", session_id=id, stream=True, **options)
        return "".join([e.content or "" async for e in events if e.event == "RunContent"])

    async def count(id):
        return len(agent.get_session(id).get_messages())

    yield Talk(fill, run, count)
    if place:
        db.db_engine.dispose()


@asynccontextmanager
async def openai_agents(place, url, job):
    from agents import Agent, OpenAIChatCompletionsModel, Runner, SQLiteSession, function_tool
    from agents.extensions.memory import SQLAlchemySession
    from openai import AsyncOpenAI
    from sqlalchemy.ext.asyncio import create_async_engine

    model = OpenAIChatCompletionsModel(job.script, AsyncOpenAI(base_url=url, api_key="unused"))
    tools = [*map(function_tool, job.functions(_peers.openai_agents, url))]
    agent, sessions, engine = Agent("a", model=model, tools=tools), {}, None

    async def fill(id):
        if engine:
            sessions[id] = SQLAlchemySession(id, engine=engine, create_tables=True)
        else:
            sessions[id] = SQLiteSession(id, place.address if place else ":memory:")
            stack.callback(sessions[id].close)
        await sessions[id].add_items(job.history)

    async def run(id):
        image = job.image and [{"type": "input_image", "image_url": job.picture_url}]
        prompt = [{"role": "user", "content": image}] if image else "go"
        options = {"max_turns": 999, "session": sessions[id]}
        if not job.streamed:
            return (await Runner.run(agent, prompt, **options)).final_output
        result = Runner.run_streamed(agent, prompt, **options)
        async for _ in result.stream_events():
            pass
        return result.final_output

    async def count(id):
        return len(await sessions[id].get_items())

    async with AsyncExitStack() as stack:
        if place and place.is_postgres:
            engine = create_async_engine(place.address.replace("postgresql", "postgresql+asyncpg"))
            stack.push_async_callback(engine.dispose)
        yield Talk(fill, run, count)


PEERS = [agno, openai_agents, langgraph]
