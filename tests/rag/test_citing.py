"""A number stands for one passage, and a result tells which of them were cited."""

import re

import pytest

from tests.rag.files import filled
from tests.rag.helpers import WordEmbedder, finding, texts
from trio_agents import Agent, rag
from trio_agents.cli import main
from trio_agents.memory import MessageWindow
from trio_agents.rag import Content, Retrieval, retrieval_tool
from trio_agents.testing import ScriptedModel, tool_call


async def about(query):
    return [Content(f"On {query}.", source=f"{query} & co.md", metadata={"slide": 2})]


def shown(request):
    text = "\n".join(message.text for message in request.messages)
    return [(int(n), it) for n, it in re.findall(r'<passage number="(\d+)".*>\n(.*)', text)]


@pytest.mark.parametrize("window", [None, MessageWindow(9)])
@pytest.mark.parametrize("retrieval", [None, Retrieval([about])])
async def test_a_number_is_one_passage_through_a_conversation(retrieval, window):
    script = [it for n in range(6) for it in (tool_call("search", query=f"topic {n}"), "Yes.")]
    model = ScriptedModel(*script, "As I said.")
    agent = Agent(model, tools=[retrieval_tool(about)], retrieval=retrieval, window=window)
    for turn in range(7):
        result = await agent.run(f"question {turn}", conversation="c")
        passages = shown(model.requests[-1])
        assert len(dict(passages)) == len(passages) > 0
        assert [(n, result.sources[n - 1].text) for n, _ in passages] == passages


async def test_an_answer_may_cite_what_an_earlier_turn_found():
    model = ScriptedModel(tool_call("search", query="refunds"), "Yes [1].", "Still [1].")
    agent = Agent(model, tools=[retrieval_tool(about)])
    for _ in range(2):
        result = await agent.run("Refunds?", conversation="c")
        assert result.cited == {1: (await about("refunds"))[0]}


@pytest.mark.parametrize(
    ("answer", "cited", "miscited"),
    [
        ("Yes [2].", [2], []),
        ("Yes[3][1], [1, 9] and [0].", [1, 3], [0, 9]),
        ("See [2-4].", [2, 3], [4]),
        ("可以【2】", [2], []),
        ("Use `a[1]` since [2024].\n```\nb[2]\n```", [], []),
        ("[1-99999999999]", [], []),
    ],
)
async def test_cited_sources_are_told_from_retrieved_ones(answer, cited, miscited):
    result = await Agent(ScriptedModel(answer), retrieval=Retrieval([finding(*"abc")])).run("q")
    assert result.cited == {number: Content("abc"[number - 1]) for number in cited}
    assert (result.miscited, texts(result.sources)) == (miscited, ["a", "b", "c"])


async def test_the_model_can_tell_two_folders_files_apart():
    same = [
        Content("Ten days.", source="a.md", metadata={"collection": f"/srv/{year}/docs"})
        for year in (2025, 2026)
    ]
    tags = re.findall("<passage .*", rag.delimited(await Retrieval([finding(*same)])("q")))
    assert [tag.partition(" collection=")[2] for tag in tags] == ['"2025/docs">', '"2026/docs">']


async def test_a_follow_up_is_searched_with_what_came_before():
    asked = []
    retrieval = Retrieval([finding(asked=asked)], transform=rag.follow_up)
    agent = Agent(ScriptedModel("Yes [1].", repeat=True), retrieval=retrieval)
    await agent.run("Leave?", conversation="c")
    assert asked == ["Leave?"]
    await agent.run("How long?", conversation="c")
    asked.clear()
    await agent.run("Paid?", conversation="c")
    assert sorted(asked) == ["How long?\nYes .\nPaid?", "Leave?\nHow long?\nPaid?", "Paid?"]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command line, and gives what it printed. `command.model` answers."""
    pytest.importorskip("anydoc")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_VERBOSITY", "error")
    monkeypatch.setattr(rag, "LocalEmbeddings", WordEmbedder)
    monkeypatch.setattr("trio_agents.cli.commands.ask.chosen_model", lambda _: command.model)

    def command(*words, code=0):
        assert main(words) == code
        out, err = capsys.readouterr()
        return err if code else out

    return command


def test_ask_lists_what_was_cited_and_marks_what_is_not_there(command, tmp_path):
    for year in ("2025", "2026"):
        filled(tmp_path / year, {"a.txt": f"Refunds in {year}."})
        command("ingest", year)
    command.model = ScriptedModel("Yes [1] [9].")
    assert command("ask", "Refunds in 2026?").endswith(
        "Sources:\n[1] a.txt (in 2026)\n[9] (there is no such passage)\n"
    )
    command.model = ScriptedModel("I cannot say.")
    assert "Sources" not in (out := command("ask", "Refunds?"))
    assert "cites none" in out


def test_top_is_obeyed_or_refused(command, folder):
    command("ingest", str(filled(folder, {f"{n}.txt": "word " * 300 for n in range(30)})))
    command.model = ScriptedModel("Yes.")
    command("ask", "word", "--top", "40")
    assert len(shown(command.model.requests[0])) == 40
    assert command("search", "word", "--top", "40").count(".txt\n") == 40
    for top in ("0", "1001"):
        assert "top must be" in command("ask", "word", "--top", top, code=2)


def test_the_commands_set_and_filter_by_metadata(command, tmp_path):
    for name, *pairs in (("a", "year=2024", "team=007"), ("b", "year=2026", "team=x", "team=y")):
        filled(tmp_path / name, {f"{name}.txt": "word"})
        command("ingest", name, *(f"--metadata={pair}" for pair in pairs))
    for *conditions, expected in (
        ("year=2024", "a"),
        ("year>=2025", "b"),
        ("year>=2020", "year<=2025", "a"),
        ("team=007", "team=y", "ab"),
        ("team=7", ""),
        ("team=x", "year=2024", ""),
    ):
        out = command("search", "word", *(f"--where={each}" for each in conditions))
        assert sorted(re.findall(r"(\w)\.txt", out)) == list(expected), conditions
    assert "no passage has" in command("ask", "word", "--where", "team=X", code=1)
    for wrong in ("team", "team=", "year>2024", "team!=x"):
        assert "takes KEY=VALUE" in command("search", "word", "--where", wrong, code=2)


def test_ingest_lists_each_file_that_it_did_not_read(command, folder):
    filled(folder, dict.fromkeys(["a.txt", "b.md", "c.dwg", "old/d.txt", "#recycle/e.txt"], "word"))
    out = command("ingest", str(folder), "--exclude=old/", "--exclude=*.MD", "--list-unread")
    assert out.splitlines()[:-1] == [
        "Not read: #recycle: it is a recycle bin, or the system's own",
        "Not read: b.md: it is excluded",
        "Not read: c.dwg: there is no reader for its type",
        "Not read: old: it is excluded",
    ]


async def test_a_turn_stores_only_the_passages_that_it_found_or_cited():
    script = [it for n in range(4) for it in (tool_call("search", query=f"topic {n}"), "Yes.")]
    agent = Agent(ScriptedModel(*script, "See [2]."), tools=[retrieval_tool(about)])
    for turn in range(5):
        await agent.run(f"question {turn}", conversation="c")
    turns = (await agent.store.history("c")).turns
    stored = [re.findall(r"On topic (\d)", str(turn.details)) for turn in turns]
    assert stored == [["0"], ["1"], ["2"], ["3"], ["1"]]


@pytest.mark.parametrize("retrieval", [None, Retrieval([about])])
async def test_an_answer_that_is_asked_for_again_has_the_same_sources(retrieval):
    model = ScriptedModel(tool_call("search", query="refunds"), "Yes.", "Indeed.")
    agent = Agent(model, tools=[retrieval_tool(about)], retrieval=retrieval)
    first = await agent.run("Returns?", conversation="c")
    async with agent.regenerate("c") as events:
        [event async for event in events]
    assert texts(events.result.sources) == texts(first.sources) != []
