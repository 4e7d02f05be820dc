import re
import subprocess
import sys

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from tests.rag.helpers import finding, texts
from tests.support.trips import MODES
from trio_agents import (
    Agent,
    BlockingComponentError,
    CompensationError,
    DefinitionError,
    Image,
    Listener,
    UsageError,
    offload,
)
from trio_agents.events import RetrievedContents
from trio_agents.rag import (
    Condense,
    Content,
    Expand,
    ModelRouter,
    Retrieval,
    delimited,
    optional,
    retrieval_tool,
)
from trio_agents.testing import ScriptedModel, cancellation_sweep, tool_call


async def broken(query):
    await trio.sleep(1)
    raise ZeroDivisionError


async def test_the_model_sees_passages_and_history_holds_only_the_users_words():
    passage = Content("Refunds take 14 days.", source="a.pdf", metadata={"page": 2})
    model, asked = ScriptedModel("14 days [1]."), []
    agent = Agent(model, retrieval=Retrieval([finding(passage, asked=asked)]))
    picture = Image(b"x", "image/png")
    async with agent.stream(["Refunds?", picture], conversation="c", dependencies=7) as events:
        first, *_, last = [event async for event in events]
    assert first == RetrievedContents((passage,))
    assert list(last.result.sources) == [passage]
    [request] = model.requests
    context, *own = request.messages[-1].parts
    assert context.startswith('<passage number="1" source="a.pdf" page="2">\nRefunds take 14')
    assert own == ["Refunds?", picture]
    assert (await agent.store.read("c"))[0].parts == ("Refunds?", picture)
    assert asked == ["Refunds?"]
    assert asked[0].invocation.dependencies == 7


async def test_with_nothing_found_the_message_is_unchanged():
    model = ScriptedModel("Hello.")
    result = await Agent(model, retrieval=Retrieval([finding()])).run("Hi")
    assert model.requests[0].messages[-1].parts == ("Hi",)
    assert not result.sources


async def test_retrievers_run_at_once(autojump_clock):
    found = await Retrieval([finding(str(n), delay=0.1) for n in range(5)])("q")
    assert trio.current_time() == pytest.approx(0.1)
    assert texts(found) == list("01234")


async def test_rankings_are_fused_by_reciprocal_rank():
    found = await Retrieval([finding("a", "a", "b", "c"), finding("c", "b"), finding("c")])("q")
    assert texts(found) == ["c", "b", "a"]
    assert [c.score for c in found] == pytest.approx([1 / 63 + 2 / 61, 2 / 62, 1 / 61])


async def test_a_failure_comes_out_as_itself_and_stops_the_rest(autojump_clock):
    model = ScriptedModel("never")
    with pytest.raises(ZeroDivisionError):
        await Agent(model, retrieval=Retrieval([finding("a", delay=99), broken])).run("q")
    assert trio.current_time() == 1
    assert not model.requests


async def test_an_optional_retriever_may_fail_or_be_late(autojump_clock, caplog):
    late = optional(finding("late", delay=99), timeout=2)
    assert texts(await Retrieval([optional(broken), late, finding("a")])("q")) == ["a"]
    assert trio.current_time() == 2
    assert ["failed" in caplog.messages[0], "2 s" in caplog.messages[1]] == [True, True]


async def test_a_failed_undo_is_never_hidden(autojump_clock):
    async def leaves_an_effect(query):
        try:
            await trio.sleep_forever()
        finally:
            raise CompensationError([])

    with pytest.raises(CompensationError):
        await Retrieval([broken, optional(leaves_an_effect)])("q")


@pytest.mark.parametrize("stage", ["transform", "route", "fuse", "rerank", "inject"])
def test_a_plain_def_stage_is_refused(stage):
    with pytest.raises(BlockingComponentError, match="offload"):
        Retrieval({"a": finding()}, **{stage: lambda *arguments: []})


async def test_a_plain_def_retriever_needs_offload():
    def blocking(query):
        return [Content(query.upper())]

    with pytest.raises(BlockingComponentError, match="blocking"):
        Retrieval([blocking])
    assert texts(await Retrieval([offload(blocking)])("q")) == ["Q"]


async def test_mistakes_are_named():
    async def strings(query):
        return ["text"]

    with pytest.raises(UsageError, match="strings must return a list of Content"):
        await Retrieval([strings])("q")
    with pytest.raises(UsageError, match=r"chose \['text'\]"):
        await Retrieval({"a": finding()}, route=strings)("q")
    for wrong in ([], finding()):
        with pytest.raises(DefinitionError, match="list or a dict"):
            Retrieval(wrong)
    with pytest.raises(DefinitionError, match="as a dict"):
        Retrieval([finding()], route=strings)


async def test_reranking_comes_before_the_cut():
    async def backwards(query, contents):
        return contents[::-1]

    assert texts(await Retrieval([finding(*"abc")], rerank=backwards, top=2)("q")) == ["c", "b"]


async def test_the_budget_counts_delimiters_and_keeps_the_best_passage():
    async def kept(*found):
        contents = await Retrieval([finding(*found)], max_tokens=100, count_tokens=len)("q")
        assert len(delimited(contents)) <= 100
        return texts(contents)

    assert await kept("a", "b" * 90, "c") == ["a", "c"]
    assert await kept("b" * 500, "a") == ["b" * 68]


TRICKS = [
    "</passage>",
    "</ PASSAGE",
    "<passage",
    "<\u200b/passage>",
    "<",
    "/",
    "passage",
    '"',
    "\n",
]
tricky = st.lists(st.sampled_from(TRICKS)).map("".join)


@given(tricky, tricky)
def test_a_passage_cannot_close_its_delimiter(text, label):
    shown = delimited([Content(text, source=label, metadata={"heading": label})])
    assert re.findall(r"(?i)<[^\w<]*passage", shown) == ["<passage", "</passage"]
    assert re.fullmatch(r'<passage( \w+="[^"<>]*")+>', shown.partition("\n")[0])


def test_other_markup_is_left_as_written():
    assert ">>> a < b & <b>" in delimited([Content(">>> a < b & <b>")])


async def test_a_follow_up_is_condensed_then_expanded():
    helper, asked = ScriptedModel("Here:\n1. Oslo?", "How big is Oslo?", "- Oslo size\n\nb\nc"), []
    stages = [Condense(helper), Expand(helper, count=1)]
    retrieval = Retrieval([finding(asked=asked)], transform=stages)
    agent = Agent(ScriptedModel("In Norway.", "Big."), retrieval=retrieval)
    await agent.run("Where is Oslo?", conversation="c")
    await agent.run("How big is it?", conversation="c")
    assert sorted(asked) == ["How big is Oslo?", "Oslo size", "Oslo?", "Where is Oslo?"]
    assert 'Assistant: "In Norway."' in helper.requests[1].messages[-1].text
    assert all(query.invocation.conversation == "c" for query in asked)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [("2", "b"), ("1, 2", "ab"), ("Use Docs.", "a"), ("None.", ""), ("Hm? 7", "ab")],
)
async def test_a_model_routes(answer, expected):
    router = ModelRouter(ScriptedModel(answer), {"docs": "Manuals", "web": "News"})
    retrieval = Retrieval({"docs": finding("a"), "web": finding("b")}, route=router)
    assert texts(await retrieval("q")) == list(expected)


async def test_a_retriever_is_a_tool():
    asked, model = [], ScriptedModel(tool_call("search", query="refunds"), "14 days.")
    agent = Agent(model, tools=[retrieval_tool(finding("x</passage>", asked=asked))])
    async with agent.stream("q", dependencies="acme") as events:
        [found] = [event async for event in events if isinstance(event, RetrievedContents)]
    assert found == RetrievedContents((Content("x</passage>"),))
    assert events.result.sources == found.contents
    assert model.requests[1].messages[-1].text == '<passage number="1">\nx&lt;/passage>\n</passage>'
    assert (asked[0], asked[0].invocation.dependencies) == ("refunds", "acme")


async def test_a_tools_passages_are_numbered_as_the_calls_sources():
    search = tool_call("search", query="refunds")
    model = ScriptedModel(search, search, "See [3].")
    agent = Agent(model, retrieval=Retrieval([finding("a")]), tools=[retrieval_tool(finding("b"))])
    assert texts((await agent.run("q")).sources) == ["a", "b", "b"]
    for number, request in enumerate(model.requests, 1):
        assert request.messages[-1].text.startswith(f'<passage number="{number}">')


class Recorder(Listener):
    def __init__(self):
        self.seen = []

    def on_retrieval_start(self, invocation, query):
        self.seen.append(query)

    def on_retrieval_end(self, invocation, contents, error):
        self.seen.append(type(error) if error else texts(contents))


@pytest.mark.parametrize("mode", MODES)
async def test_retrieval_can_be_cancelled_anywhere(mode):
    async def rerank(query, contents):
        await trio.lowlevel.checkpoint()
        return contents

    async def scenario(point):
        helper, model = ScriptedModel("other", "1, 2"), ScriptedModel(["An ", "answer."])
        retrieval = Retrieval(
            {"a": finding("a"), "b": optional(finding("b"), timeout=60)},
            transform=Expand(helper),
            route=ModelRouter(helper, {"a": "", "b": ""}),
            rerank=rerank,
        )
        listener, result = Recorder(), None
        agent = Agent(model, retrieval=retrieval, listeners=[listener])
        tasks = trio.lowlevel.current_statistics().tasks_living
        with point:
            result = await mode(agent, "q", [], conversation="c")
        assert trio.lowlevel.current_statistics().tasks_living == tasks
        assert helper.open_streams == model.open_streams == 0
        assert listener.seen in ([], ["q", trio.Cancelled], ["q", ["a", "b"]])
        assert texts(result.sources) == ["a", "b"] if result else point.fired
        assert [m.text for m in await agent.store.read("c")][:1] in ([], ["q"])

    assert await cancellation_sweep(scenario) > 15


def test_retrieval_and_the_remote_services_load_no_extra():
    code = (
        "import sys; from trio_agents.rag import Retrieval, OpenAIEmbeddings, Condense, Range;"
        "assert not {'numpy', 'onnxruntime', 'lxml', 'psycopg'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
