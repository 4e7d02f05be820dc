"""Each kind of step, and how chunks add up."""

import functools
import operator
import threading
from collections.abc import AsyncIterator
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.openai_chat import answer
from tests.support.server import serve
from tests.support.trips import Ledger
from trio_agents import (
    Agent,
    AssistantMessage,
    DefinitionError,
    IncompleteAnswerError,
    LimitError,
    Limits,
    Listener,
    OutputError,
    SystemMessage,
    ToolArgumentsError,
    ToolContext,
    ToolError,
    Usage,
    UsageError,
    UserMessage,
    VisibleToolError,
    tool,
)
from trio_agents.deltas import Finish
from trio_agents.events import PartialThinking
from trio_agents.pipeline import Keyed, lines, parallel, partial_json, step, template, text, total
from trio_agents.providers import OpenAIChat
from trio_agents.testing import ScriptedModel, tool_call


async def shout(chunks):
    async for chunk in chunks:
        yield chunk.upper()


async def words(sentence: str):
    for word in sentence.split():
        yield word


async def count(chunks: "AsyncIterator[str]") -> int:
    return len([chunk async for chunk in chunks])


async def read(stream):
    async with stream as chunks:
        return [chunk async for chunk in chunks]


def says(*answers):
    return ScriptedModel(*answers, repeat=True)


@dataclass
class Trip:
    city: str


@tool
async def add(a: int, b: int = 1) -> int:
    """Add."""
    return a + b


@tool(ends_call=True)
async def sign_off() -> str:
    """End."""
    return "bye"


CASES = {
    "generators": (step(words) | shout, "a b", ["A", "B"]),
    "a function gathers": (step(words) | len, "ab c", [3]),
    "a function that takes chunks": (words | step(count), "ab c", [2]),
    "a lambda that gives a coroutine": (step(lambda a: add(a)), 1, [2]),
    "a lambda that gives a generator": (step(lambda s: words(s * 2)), "a ", ["a", "a"]),
    "a class": (step(int), "7", [7]),
    "a tool": (step(add), {"a": 2, "b": 3}, [5]),
    "a tool of one parameter": (step(words) | Ledger().book, "a b", ["booked ab"]),
    "a model": (says([PartialThinking("hm"), "a", "", "b"]) | text(), "go", ["a", "", "b"]),
    "a silent model": (says([]) | text(), "go", [""]),
    "lines": (
        says(["a\r", "\nb", "\n\nc\u2028d"]) | lines(),
        "go",
        [["a"], ["b"], [""], ["c\u2028d"]],
    ),
    "no lines": (lines(), "", [[]]),
    "JSON": (
        says(['```json\n{"a": "x', 'y"}\n```']) | partial_json(),
        "go",
        [{"a": "x"}, {"a": "xy"}],
    ),
    "a JSON array": (says(["[1,", "2]"]) | partial_json(), "go", [[1], [1, 2]]),
    "a JSON scalar": (partial_json(), "null", [None]),
    "every round of an agent": (
        step(Agent(says(["One. ", tool_call("add", a=1)], ["Two", "."]), tools=[add])),
        "go",
        ["One. ", "Two", "."],
    ),
    "an agent that is silent after its tool": (
        step(Agent(says(tool_call("add", a=1), [], [], []), tools=[add])),
        "go",
        [""],
    ),
    "an agent whose tool ends the call": (
        step(Agent(says(["Here: ", tool_call("sign_off")]), tools=[sign_off])),
        "go",
        ["Here: ", "bye"],
    ),
    "an agent's default output": (
        step(Agent(says('{"city": "Rome"}'), output=Trip)),
        "go",
        [Trip("Rome")],
    ),
    "a named chain": (step(step(words) | shout, name="both") | len, "ab c", [3]),
    "a typed agent": (step(Agent(says('{"city": "Rome"}')), output=Trip), "go", [Trip("Rome")]),
    "parallel": (parallel(x=parallel(y=words)), "a b", [{"x": {"y": "a"}}, {"x": {"y": "b"}}]),
    "a silent branch": (parallel(x=words), "", [{"x": None}]),
    "JSON in a branch": (
        says(["[1,", "2]"]) | parallel(x=partial_json()),
        "go",
        [{"x": [1]}, {"x": [1, 2]}],
    ),
}


@pytest.mark.parametrize(("pipeline", "given", "expected"), CASES.values(), ids=CASES)
async def test_the_sum_of_the_chunks_is_what_invoke_gives(pipeline, given, expected):
    chunks = await read(pipeline.stream(given))
    assert chunks == expected == await read(pipeline.transform([given]))
    assert functools.reduce(operator.add, chunks) == total(chunks) == await pipeline.invoke(given)


def test_invoke_sync():
    assert (step(words) | shout).invoke_sync("a b") == "AB"


async def test_falsy_chunks_pass():
    async def same(chunks):
        async for chunk in chunks:
            yield chunk

    falsy = ["", None, 0, False, [], {}, (), b""]
    assert await read((step(same) | same).transform(falsy)) == falsy
    assert await read(parallel(x=same).transform(falsy)) == [{"x": chunk} for chunk in falsy]


@given(st.lists(st.dictionaries(st.sampled_from("xy"), st.text(max_size=2)), min_size=1))
def test_keyed_chunks_add_key_by_key(dicts):
    keys = {key for each in dicts for key in each}
    expected = {key: "".join(each.get(key, "") for each in dicts) for key in keys}
    assert sum(map(Keyed, dicts)) == total(map(Keyed, dicts)) == expected


async def test_chunks_that_do_not_add_are_never_dropped():
    async def trips(cities: str):
        for city in cities:
            yield Trip(city)

    assert await read(step(trips).stream("ab")) == [Trip("a"), Trip("b")]
    with pytest.raises(UsageError, match="chunks of Trip cannot be added"):
        await step(trips).invoke("ab")


async def test_a_plain_function_runs_in_a_thread():
    assert await step(lambda _: threading.get_ident()).invoke(None) != threading.get_ident()


async def test_a_template_never_reads_values_as_templates():
    prompt = template("{a} and {{b}}", system="Speak {language}.")
    assert await prompt.invoke({"a": "{language}", "language": "{a}", "spare": 1}) == [
        SystemMessage("Speak {a}."),
        UserMessage("{language} and {b}"),
    ]
    assert await (says("hi") | template("Say {it}")).invoke("go") == [UserMessage("Say hi")]
    with pytest.raises(UsageError, match="language"):
        await prompt.invoke({"a": 1})


async def test_an_agent_takes_messages_and_the_runs_options():
    seen = []

    async def look(context: ToolContext) -> str:
        """Look."""
        seen.append(context.dependencies)
        return "ok"

    model = says(tool_call("look"), "hi")
    agent, private = Agent(model, tools=[look]), Agent(says("bye"))
    pipeline = (
        template("{q}", system="Be brief.") | agent | tool(look) | step(private, conversation=None)
    )
    assert await pipeline.invoke("go", conversation="c", dependencies="db") == "bye"
    assert model.requests[0].messages == (SystemMessage("Be brief."), UserMessage("go"))
    assert seen == ["db", "db"]
    assert (len(await agent.store.read("c")), await private.store.read("c")) == (4, [])

    earlier = [UserMessage("a"), AssistantMessage("b"), UserMessage("c")]
    await step(agent).invoke(earlier)
    assert list(model.requests[2].messages) == earlier


async def test_a_model_over_a_socket():
    async with (
        serve(answer("a\n", "b")) as server,
        OpenAIChat("m", base_url=server.url) as model,
    ):
        assert await (template("List {what}") | model | lines()).invoke("it") == ["a", "b"]
        assert (await step(model).invoke("go")).to_response().text == "a\nb"
    assert server.requests[0].json["messages"] == [{"role": "user", "content": "List it"}]


async def test_an_agent_streams_only_if_its_pieces_are_looked_at():
    async with (
        serve(*[answer("a", "b")] * 4) as server,
        OpenAIChat("m", base_url=server.url) as model,
    ):
        agent = step(Agent(model))
        assert await agent.invoke("go") == "ab"
        assert await (step(agent | len, name="size") | str).invoke("go") == "2"
        assert await (agent | count).invoke("go") == 2
        assert await read((agent | len).stream("go")) == [2]
    assert [bool(it.json.get("stream")) for it in server.requests] == [False, False, True, True]


async def test_a_cut_off_answer_is_an_error():
    model = says(["half", Finish("length")])
    with pytest.raises(IncompleteAnswerError):
        await (model | text()).invoke("go")
    assert await (step(model, accept_incomplete=True) | text()).invoke("go") == "half"
    with pytest.raises(OutputError):
        await partial_json().invoke('{"a": 1')


async def test_tokens_are_summed_and_capped_across_steps():
    pipeline = step(says(["a", Usage(1, 2)])) | Agent(says(["b", Usage(10, 20)]))
    await read(stream := pipeline.stream("go"))
    assert stream.result.usage == Usage(11, 22)
    with pytest.raises(LimitError):
        await pipeline.invoke("go", limits=Limits(tokens=32))


async def test_a_tool_that_does_not_run_fails_the_pipeline():
    @tool(approval=True)
    async def pay(amount: int) -> str:
        """Pay."""
        if not amount:
            raise VisibleToolError("nothing to pay")
        return "paid"

    async def approver(request):
        return request.call.arguments["amount"] < 10

    with pytest.raises(DefinitionError, match="approver"):
        step(pay)
    paying = step(pay, approver=approver)
    assert await paying.invoke(1) == "paid"
    for amount, failure in [(0, VisibleToolError), ("1", ToolArgumentsError), (10, ToolError)]:
        with pytest.raises(failure):
            await paying.invoke(amount)


async def test_listeners_see_each_steps_chunks():
    seen, parents = {}, []

    class Watch(Listener):
        def on_step_chunk(self, invocation, step, chunk):
            seen.setdefault(step, []).append(chunk)

        def on_call_start(self, invocation):
            parents.append((invocation.id, invocation.parent_id))

    pipeline = Agent(says(["a", "b"]), name="writer") | parallel(x=shout, y=step(len, name="size"))
    await pipeline.invoke("go", listeners=[Watch()])
    assert total(seen.pop("parallel")) == {"x": "AB", "y": 2}
    assert seen == {"writer": ["a", "b"], "shout": ["A", "B"], "size": [2]}
    assert [parent for _, parent in parents] == [None, parents[0][0]]


def blocking_generator(chunks):
    yield from chunks


@pytest.mark.parametrize(
    "build",
    [
        lambda: step("text"),
        lambda: step(blocking_generator),
        lambda: step(lambda a, b: a),
        lambda: step(len, output=int),
        lambda: parallel(),
        lambda: template("{user.password}"),
        lambda: template("{}"),
    ],
)
def test_what_cannot_work_is_refused_when_it_is_built(build):
    with pytest.raises(DefinitionError):
        build()


async def test_wrong_input_is_named():
    with pytest.raises(UsageError, match="template"):
        await step(says("x")).invoke({"topic": "a"})
    with pytest.raises(UsageError, match="not int"):
        await text().invoke(1)
    with pytest.raises(UsageError, match="dict of its arguments"):
        await step(add).invoke(1)
    with pytest.raises(TypeError, match="listener"):
        await text().invoke("", listener=[])
