"""Work that outgrows the model's context, and what a provider is told that it can cache."""

from itertools import pairwise

import pytest

from trio_agents import (
    Agent,
    AssistantMessage,
    Content,
    ContextLengthError,
    Limits,
    SystemMessage,
    ToolResultMessage,
    UserMessage,
)
from trio_agents.memory import MessageWindow, SummaryWindow, TokenWindow, estimate_tokens
from trio_agents.rag import Retrieval
from trio_agents.testing import ScriptedModel, tool_call


def size(messages):
    return sum(map(estimate_tokens, messages))


def holding(tokens, answer):
    """A model that refuses a request of more tokens."""

    def checked(request):
        return ContextLengthError("full") if size(request.messages) > tokens else answer(request)

    return ScriptedModel(checked, repeat=True)


def calls_in(request):
    return [
        call for it in request.messages if type(it) is AssistantMessage for call in it.tool_calls
    ]


def changed_prefixes(requests):
    pairs = pairwise(request.messages for request in requests)
    return sum(later[: len(earlier)] != earlier for earlier, later in pairs)


async def page(number: int) -> str:
    return f"Page {number}. " + "word " * 600


@pytest.mark.parametrize("window", [None, TokenWindow(20_000), MessageWindow(30), "summary"])
async def test_200_rounds_finish_on_a_model_that_holds_twenty(window):
    def answer(request):
        made = len(calls_in(request))
        assert not made or request.messages[-1].text.startswith(f"Page {made - 1}. word")
        return tool_call("page", number=made) if made < 200 else "Done."

    window = SummaryWindow(ScriptedModel(), max_tokens=20_000) if window == "summary" else window
    agent = Agent(holding(20_500, answer), tools=[page], window=window, limits=Limits(rounds=201))
    result = await agent.run("Read", conversation="c")
    assert all(
        len(it.text) > 3000 for it in await agent.store.read("c") if type(it) is ToolResultMessage
    )
    assert len(result.tool_executions) == 200 and len(agent.model.requests) <= 203
    assert changed_prefixes(agent.model.requests) < 50


@pytest.mark.parametrize("window", [None, TokenWindow(3000)])
async def test_a_result_that_is_too_large_comes_as_its_start_and_can_be_read_to_its_end(window):
    whole, read = "".join(f"{number} " for number in range(6000)), []

    async def dump() -> str:
        return whole

    def answer(request):
        if not (calls := calls_in(request)):
            assert [it.name for it in request.tools] == ["dump"]
            return tool_call("dump")
        text, _, note = request.messages[-1].text.partition("\n\n[Cut here.")
        read.append(text)
        start = note.rpartition("start=")[2].rstrip(")]")
        return tool_call("read_tool_result", id=calls[0].id, start=int(start)) if note else "Done."

    agent = Agent(holding(3000, answer), tools=[dump], window=window, limits=Limits(rounds=99))
    await agent.run("Dump")
    assert "".join(read) == whole


async def test_what_cannot_be_made_to_fit_is_the_vendors_error():
    agent = Agent(holding(100, lambda request: "Hello."))
    with pytest.raises(ContextLengthError):
        await agent.run("word " * 1000)
    assert len(agent.model.requests) == 1


@pytest.mark.parametrize("kind", [MessageWindow, TokenWindow])
async def test_a_window_drops_in_steps_that_any_worker_finds_alike(new_store, kind):
    limit, cost = (40, len) if kind is MessageWindow else (600, size)
    model, exact = (
        ScriptedModel("An answer.", repeat=True),
        ScriptedModel("An answer.", repeat=True),
    )
    store = new_store()
    for number in range(100):
        prompt = f"Question {number}." + " so" * (number % 7)
        store = new_store() if number % 40 == 39 else store
        await Agent(model, store=store, window=kind(limit)).run(prompt, conversation="c")
        await Agent(exact, store=store, window=kind(limit, exact=True)).run(
            prompt, conversation="d"
        )
    assert all(limit / 2 <= cost(it.messages) <= limit for it in model.requests[40:])
    assert changed_prefixes(model.requests) * 4 < changed_prefixes(exact.requests)
    history = (await store.read("c"))[:-2]
    await Agent(model, window=kind(limit)).run(prompt, history=history)
    assert model.requests[-1].messages == model.requests[-2].messages


async def test_with_a_window_a_turn_reads_little_more_than_it_sends(store):
    class Counting:
        def __getattr__(self, name):
            return getattr(store, name)

        async def lock(self, *arguments):
            read.extend((history := await store.lock(*arguments)).turns)
            return history

    read, old = [], [UserMessage("Old"), AssistantMessage("Older.")] * 2000
    await store.add("c", [SystemMessage("Be kind."), *old])
    agent = Agent(ScriptedModel("New."), store=Counting(), window=MessageWindow(10))
    await agent.run("Hi", conversation="c")
    assert len(read) <= 6 and agent.model.requests[0].messages[0] == SystemMessage("Be kind.")


async def test_a_summary_is_stored_and_goes_with_its_turn(new_store):
    summariser, model = (
        ScriptedModel("All so far.", repeat=True),
        ScriptedModel("Fine.", repeat=True),
    )

    def restarted():
        return Agent(model, store=new_store(), window=SummaryWindow(summariser, max_messages=10))

    for number in range(6):
        await restarted().run(f"Question {number}", conversation="c")
    assert len(summariser.requests) == 1
    await restarted().run("Question 6", conversation="c")
    assert len(summariser.requests) == 1 and "All so far." in model.requests[-1].messages[0].text
    await restarted().rewind("c", turns=4)
    await restarted().run("Again", conversation="c")
    assert model.requests[-1].messages[0].text == "Question 0"


async def test_a_request_says_what_the_next_will_begin_with():
    async def retrieve(query):
        return [Content("A passage.")]

    model = ScriptedModel("Hello.", repeat=True)
    await Agent(model, system="Be kind.").run("Hi")
    await Agent(model, system="Be kind.", tools=[page]).run("Hi")
    agent = Agent(model, system="Be kind.", retrieval=Retrieval([retrieve]))
    for _ in range(2):
        await agent.run("Hi", conversation="ann's")
    lone, with_tools, first, second = [request.reuse for request in model.requests]
    assert (lone, with_tools.prefixes, first.prefixes, second.prefixes) == (
        None,
        (1, 2),
        (1,),
        (1, 3),
    )
    assert first.key == second.key and "ann" not in first.key
