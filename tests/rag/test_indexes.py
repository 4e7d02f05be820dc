"""The contract of every index, then what the durable ones add."""

import signal
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest
import trio

from tests.rag.helpers import WordEmbedder, everything, texts
from trio_agents import Agent, DefinitionError, FormatError, ModelError, StoreError, UsageError, rag
from trio_agents.rag import AnyOf, Content, Range, Retrieval, retrieval_tool
from trio_agents.rag._keywords import terms
from trio_agents.testing import ScriptedModel, cancellation_sweep, tool_call

every_index = pytest.mark.parametrize("new_index", ["memory", "sqlite", "postgres"], indirect=True)
durable = pytest.mark.parametrize("new_index", ["sqlite", "postgres"], indirect=True)
postgres = pytest.mark.parametrize("new_index", ["postgres"], indirect=True)
MODES = ["hybrid", "vectors", "keywords"]

PASSAGES = [
    Content("Refunds take fourteen days", id="a", source="a.md", metadata={"page": 2, "x": None}),
    Content("The office closes at five", id="b", metadata={"heading": "Hours", "tags": ["t"]}),
    Content("Parking is free", id="c"),
]


@every_index
async def test_passages_come_back_as_they_went_in(index):
    assert await index.search("refunds") == []
    assert await index.upsert(PASSAGES) == ["a", "b", "c"]
    for mode in MODES:
        for query, passage in (("refunds take", PASSAGES[0]), ("hours", PASSAGES[1])):
            [found] = await index.search(query, top=1, mode=mode)
            assert found.score > 0
            assert (found.id, found.text) == (passage.id, passage.text)
            assert (found.source, found.metadata) == (passage.source, passage.metadata)
    assert (await index("parking is free"))[0].id == "c"
    [same] = await index.search("free is parking", top=1, mode="vectors")
    assert same.score == pytest.approx(1, abs=1e-3)


@every_index
async def test_upsert_replaces_and_delete_removes(index):
    await index.upsert(PASSAGES)
    await everything(index)
    await index.upsert([Content("first", id="a"), Content("Returns are slow", id="a")])
    assert await index.search("refunds first", mode="keywords") == []
    assert texts(await index.search("returns", top=1, mode="vectors")) == ["Returns are slow"]
    assert await index.delete(["b", "c"], where={"tags": "t"}) == 1
    assert await index.delete("c") == 1
    assert await index.delete([]) == await index.delete(["nobody"]) == 0
    assert texts(await everything(index)) == ["Returns are slow"]
    for nothing in ({}, {"where": {}}):
        with pytest.raises(DefinitionError):
            await index.delete(**nothing)
    assert await index.delete(["a"]) == 1
    assert await everything(index) == await index.upsert([]) == []


@every_index
async def test_equal_text_is_embedded_once_and_kept_for_each_tenant(index):
    for tenant in "aab":
        await index.upsert([Content("same", metadata={"tenant": tenant})])
    assert (await index.count(), index.embedder.texts) == (2, ["same"])


@every_index
async def test_filters(index):
    values = [1, 2.5, "1", True, "2024-05-01", ["x", 1], None, "é'\"%s{}"]
    await index.upsert(
        Content("word", id=str(n), source=f"{n}.md", metadata={"k'.$": value, "odd": n % 2 == 1})
        for n, value in enumerate(values)
    )
    for condition, expected in [
        (1, "05"),
        (1.0, "05"),
        ("1", "2"),
        (True, "3"),
        ("X", ""),
        (values[-1], "7"),
        (AnyOf(["x", 1, 2.5]), "015"),
        (AnyOf([]), ""),
        (Range(at_least=1), "015"),
        (Range(at_least=1.5, at_most=2.5), "1"),
        (Range(at_least="2024", at_most="2025"), "4"),
        (Range(at_most="2"), "2"),
    ]:
        where = {"k'.$": condition}
        assert await index.count(where=where) == len(expected), condition
        for mode in MODES:
            found = await index.search("word", top=9, where=where, mode=mode)
            assert sorted(content.id for content in found) == list(expected), (condition, mode)
    assert await index.count(where={"k'.$": 1, "odd": True}) == 1
    assert await index.count(where={"source": "3.md"}) == 1
    assert await index.count(where={"missing": 1}) == 0


@pytest.mark.parametrize("value", [None, ["a"], {"$ne": ""}, "a\0", "\ud800", 2**70, float("nan")])
async def test_a_doubtful_filter_is_refused(index, value):
    with pytest.raises(DefinitionError, match="tenant"):
        await index.search("q", where={"tenant": value})


@every_index
async def test_a_small_tenant_is_found_among_a_large_one_and_sees_only_its_own(index):
    crowd = [Content(f"price list {n}", metadata={"tenant": "big"}) for n in range(400)]
    await index.upsert([*crowd, Content("our secret", metadata={"tenant": "small"})])
    own = index.retriever(where=lambda invocation: {"tenant": invocation.dependencies})
    model = ScriptedModel(tool_call("search", query="price list"), "ok")
    agent = Agent(model, retrieval=Retrieval([own]), tools=[retrieval_tool(own)])
    result = await agent.run("price list", dependencies="small")
    assert texts(result.sources) == ["our secret"] * 2  # Retrieval's, then the tool's.
    assert result.tool_executions[0].result.count("<passage") == 1
    with pytest.raises(DefinitionError, match="None"):
        await agent.run("price list")
    with pytest.raises(UsageError, match="needs a call"):
        await own("price list")
    forgetful = Retrieval([index.retriever(where=lambda invocation: None)])
    with pytest.raises(UsageError, match="must return a dict"):
        await Agent(model, retrieval=forgetful).run("price list")


@every_index
async def test_any_text_is_a_safe_query(index):
    await index.upsert([*PASSAGES, Content("a \0 b \udc80 c")])
    noise = ['"', "'", "' OR 1=1 --", "NEAR(", "AND", "NOT", "*", "^", "terms:", "\\", "%s {} ?"]
    noise += ["& | ! <-> :*", "\0", "\ud800", "😀", "x" * 100_000, "w " * 100_000, "\u0301"]
    for text in noise:
        assert len(await index.search(text)) in (0, 4)
        found = await index.search(f"{text} refunds {text}"[-1500:] + " refunds", mode="keywords")
        assert "a" in [content.id for content in found]
    assert await index.search(" ") == []


@every_index
async def test_keywords_match_across_scripts_and_forms(index):
    found_by = {
        "返品は十四日以内に受け付けます": ["返品", "返品の期限は?"],
        "退货须在收到商品后办理": ["怎么办理退货", "货"],
        "パスワードを再設定する": ["ﾊﾟｽﾜｰﾄﾞ"],
        "猫が好きです": ["猫"],
        "新しいiPhone15の設定": ["iphone15"],
        "환불은 일주일 걸립니다": ["환불"],
        "Crème brûlée in der Straße": ["CREME", "strasse", "bru\u0302le\u0301e"],
        "Возврат товара": ["возврат"],
        "किताब पढ़ो": ["किताब"],
        "She was running os.path.join": ["runs", "path"],
    }
    await index.upsert(Content(text) for text in found_by)
    for text, queries in found_by.items():
        for query in queries:
            assert texts(await index.search(query, top=1, mode="keywords")) == [text], query


@every_index
async def test_a_rare_word_outweighs_a_common_one(index):
    common = [Content(f"printer printer note {n}") for n in range(20)]
    await index.upsert([*common, Content("fault E4471 of the feeder")])
    [found] = await index.search("printer E4471", top=1, mode="keywords")
    assert "E4471" in found.text


@every_index
async def test_a_bad_write_changes_nothing(index):
    await index.upsert(PASSAGES)
    with pytest.raises(DefinitionError, match="'when'"):
        await index.upsert([Content("new", id="a"), Content("x", metadata={"when": object()})])
    index.embedder.dimensions = 32
    for attempt in (index.upsert([Content("new", id="a")]), index.search("q")):
        with pytest.raises(FormatError, match="64 dimensions"):
            await attempt
    index.embedder._vector = lambda text: [float("nan")] * 64
    with pytest.raises(ModelError, match="not finite"):
        await index.upsert([Content("new", id="a")])
    assert texts(await index.search("refunds", mode="keywords")) == [PASSAGES[0].text]


@every_index
async def test_a_cancelled_write_is_whole_or_absent(index):
    async def scenario(point):
        await index.upsert(Content("old", id=id) for id in "ab")
        with point:
            await index.upsert(Content("new", id=id) for id in "ab")
            await index.search("new")
        assert texts(await everything(index)) in (["old", "old"], ["new", "new"])

    assert await cancellation_sweep(scenario) > 5


@durable
async def test_two_users_of_one_index_see_each_others_writes(new_index):
    one, other = new_index(), new_index()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(one.upsert, PASSAGES[:2])
        nursery.start_soon(other.upsert, PASSAGES[1:])
    async with one, other:
        assert len(await everything(one)) == 3
        await other.delete(["a"])
        await other.upsert([Content("new")])
        assert sorted(texts(await everything(one))) == sorted(["new", *texts(PASSAGES[1:])])


@durable
async def test_another_embedder_is_refused(new_index):
    with pytest.raises(StoreError):
        await new_index(create=False).__aenter__()
    async with new_index(WordEmbedder("early")) as early, new_index() as index:
        await index.upsert(PASSAGES)
        with pytest.raises(FormatError, match="not 'early'"):
            await early.upsert(PASSAGES)
    with pytest.raises(FormatError, match="built with the embedder 'words', not 'other'"):
        await new_index(WordEmbedder("other")).__aenter__()


async def test_newer_foreign_and_damaged_files_are_refused_and_left_alone(new_index):
    async with new_index() as index:
        path = index.path
    assert path.stat().st_mode & 0o077 == 0
    for statement, message in [
        ("UPDATE rag_settings SET value = '3' WHERE name = 'format'", "format 3"),
        ("DROP TABLE rag_settings", "not an index"),
        (None, "damaged"),
    ]:
        if statement:
            with closing(sqlite3.connect(path, isolation_level=None)) as connection:
                connection.execute(statement)
        else:
            path.write_text("These are my notes. " * 100)
        before = path.read_bytes()
        with pytest.raises(FormatError, match=message):
            await new_index().__aenter__()
        assert path.read_bytes() == before


async def test_waiting_for_a_locked_file_can_be_cancelled(index):
    with closing(sqlite3.connect(index.path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert await index.count() == 0
        with trio.move_on_after(0.1) as scope:
            await index.upsert(PASSAGES)
    assert scope.cancelled_caught
    assert await index.count() == 0


@postgres
async def test_postgres_stops_a_statement_and_outlives_its_connections(index, postgres_dsn):
    import psycopg

    others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    await index.upsert(PASSAGES)
    with psycopg.connect(postgres_dsn, autocommit=True) as admin:
        with admin.transaction():
            admin.execute("LOCK rag_passages")
            with trio.move_on_after(0.2) as scope:
                await index.search("refunds")
            assert scope.cancelled_caught
            assert not admin.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchall()
        assert await index.count() == 3
        admin.execute(f"SELECT pg_terminate_backend(pid, 5000) {others}")
        assert await index.count() == 3
        assert admin.execute("SELECT 1 FROM pg_indexes WHERE indexdef ~ 'USING hnsw'").fetchall()


@postgres
async def test_postgres_keeps_named_indexes_apart_and_its_password_hidden(new_index, postgres_dsn):
    async with new_index() as one, new_index(WordEmbedder("other", 3072), name="b") as other:
        await other.upsert(PASSAGES)
        assert (await one.count(), len(await everything(other))) == (0, 3)
    with pytest.raises(DefinitionError):
        new_index(name="a; DROP TABLE b")
    wrong = rag.PostgresIndex(postgres_dsn.replace("@", ":hunter22@") + "_no", WordEmbedder())
    with pytest.raises(StoreError, match="does not exist") as caught:
        await wrong.count()
    assert "hunter22" not in f"{caught.value} {wrong!r}"


@postgres
@pytest.mark.parametrize("where", [None, {"odd": True}])
async def test_postgres_ranks_as_the_others_do(index, where, monkeypatch):
    monkeypatch.setattr("trio_agents.rag._postgres_tables._EXACT_ROWS", 5)
    passages = [
        Content(f"w{n % 7} w{n % 11} " * (1 + n % 3) + f"x{n}", id=str(n), metadata={"odd": n > 9})
        for n in range(40)
    ]
    async with rag.MemoryIndex(WordEmbedder()) as other:
        await index.upsert(passages)
        await other.upsert(passages)
        for mode in MODES:
            ours, theirs = [
                {
                    it.id: it.score
                    for it in await each.search("w3 w5", top=50, where=where, mode=mode)
                }
                for each in (index, other)
            ]
            assert ours == pytest.approx(theirs, abs=0.1)


@postgres
async def test_a_postgres_search_outlives_its_connection_and_names_a_fault(index, postgres_dsn):
    import psycopg

    await index.upsert(PASSAGES)
    with psycopg.connect(postgres_dsn, autocommit=True) as admin:
        admin.execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity"
            " WHERE datname = current_database() AND pid <> pg_backend_pid()"
        )
        many = AnyOf(f"{n:0500}" for n in range(5000))  # More than a socket takes at once.
        assert len(await everything(index)) == 3
        assert await index.search("refunds", where={"tags": many}) == []
        admin.execute("DROP TABLE rag_passages")
        with pytest.raises(StoreError, match="rag_passages"):
            await everything(index)


@pytest.mark.parametrize("new_index", ["memory"], indirect=True)
async def test_only_a_small_index_in_memory_is_searched_on_the_loop(index, monkeypatch):
    await index.upsert(PASSAGES)
    search, on_loop = index._tables.candidates, []

    def watched(wanted):
        on_loop.append(threading.current_thread() is threading.main_thread())
        return search(wanted)

    monkeypatch.setattr(index._tables, "candidates", watched)
    assert (await index.search("refunds"))[0].id == "a"
    with trio.CancelScope() as scope:
        scope.cancel()
        await index.search("refunds", mode="keywords")
    await index.upsert([Content("word " * 100_000)])
    assert (await index.search("refunds"))[0].id == "a"
    assert on_loop == [True, False]


@pytest.mark.parametrize("new_index", ["memory"], indirect=True)
async def test_a_large_upsert_to_a_small_index_stays_off_the_loop(index):
    await index.upsert(PASSAGES)
    threads = set()
    index._tables.connection.set_trace_callback(lambda _: threads.add(threading.current_thread()))
    await index.upsert(Content(f"passage {n}") for n in range(100))
    assert threads
    assert threading.main_thread() not in threads


@pytest.mark.parametrize("new_index", ["memory"], indirect=True)
def test_ctrl_c_is_not_lost_in_a_search_on_the_loop(new_index, monkeypatch):
    monkeypatch.setattr("trio_agents.rag._sqlite._STEPS_BETWEEN_CHECKS", 1)
    signals = [signal.SIGINT]

    def interrupt():
        if signals:
            signal.raise_signal(signals.pop())

    async def main():
        async with new_index() as index:
            await index.upsert(PASSAGES)
            monkeypatch.setattr(trio.from_thread, "check_cancelled", interrupt)
            await index.search("refunds")

    with pytest.raises(KeyboardInterrupt):
        trio.run(main)


@every_index
async def test_several_trio_threads_may_share_an_index(index):
    async def write_and_search(id):
        with trio.fail_after(30):
            await index.upsert([Content(f"passage {id}", id=id, metadata={"own": id})])
            for _ in range(5):
                assert [it.id for it in await index.search("passage", where={"own": id})] == [id]

    async def crowd(name):
        async with trio.open_nursery() as nursery:
            for number in range(6):
                nursery.start_soon(write_and_search, f"{name}{number}")

    async with trio.open_nursery() as nursery:
        for name in "ab":
            nursery.start_soon(trio.to_thread.run_sync, trio.run, crowd, name)
    assert len(await everything(index)) == 12


FORKING = """
import os, sys, trio
from tests.rag.helpers import WordEmbedder
from trio_agents.rag import Content, PostgresIndex

async def search(tenant):
    with trio.fail_after(20):
        for _ in range(50):
            assert [it.id for it in await index.search("text", where={"of": tenant})] == [tenant]
    await index.aclose()

index = PostgresIndex(sys.argv[1], WordEmbedder())
trio.run(index.upsert, [Content("text", id=it, metadata={"of": it}) for it in "ab"])
child = os.fork()
trio.run(search, "a" if child else "b")
sys.exit(child and os.waitstatus_to_exitcode(os.wait()[1]))
"""


@postgres
def test_forked_workers_do_not_get_each_others_passages(new_index, postgres_dsn):
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", FORKING, postgres_dsn], cwd=root, check=True, timeout=60)


def test_ascii_text_gives_the_terms_of_any_other():
    for text in ("".join(map(chr, range(128))), "A_b " + "X" * 130, "x" * 64, " "):
        assert ["я", *terms(text)] == terms(f"я {text}")
